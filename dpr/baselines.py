"""Two simpler ways to repair a policy, built from the same parts, to compare the loop with."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr.config import Config
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair import learning
from dpr.repair.exploration import Explored
from dpr.repair.policy_step import centred, to_go
from dpr.repair.scales import Scales, shortfall
from dpr.rollout import judge

SIMULATOR_GRADIENT = Config(gradient="simulator", learned_reward=False, anchor=0.0, task=0.0, return_tolerance=math.inf)
"""The loop's search and acceptance, with gradients of robustness alone, taken through the simulator."""


class LagrangianState(NamedTuple):
    learner: learning.LearnerState
    multiplier: jax.Array


def lagrangian_init(policy: Policy) -> LagrangianState:
    return LagrangianState(learning.init(policy), jnp.ones(()))


def lagrangian_step(
    key: jax.Array, problem: Problem, policy: Policy, state: LagrangianState, scales: Scales, config: Config
) -> LagrangianState:
    """Fine-tune on uniform conditions for return - λ · shortfall, and raise λ while runs fail.

    It takes `config.groups * config.group_size` rollouts. `loop.init(...).reference.scales` gives the scales.
    """

    def advantage(runs: Explored) -> tuple[jax.Array, jax.Array]:
        def cost(trace: Any) -> jax.Array:
            exact, smooth = (judge(problem, trace, t).scores for t in (None, config.temperature * scales.score))
            return shortfall(exact, config.margin * scales.score, scales.score, smooth)

        costs = jax.vmap(jax.vmap(cost))(runs.trace)
        blend = centred(to_go(runs.trace.rewards)) + state.multiplier * centred(-costs)[..., None]
        return blend / (1 + state.multiplier), (costs >= 1).mean()

    shape: Any = (config.groups, config.group_size)
    arguments = (advantage, scales.raw, config.noise, config.step_size, shape)
    learner, failure_rate = learning.step(key, problem.system, problem.box, policy, state.learner, *arguments)
    return LagrangianState(learner, state.multiplier + 10 * failure_rate)
