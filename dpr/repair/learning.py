"""Plain policy-gradient learning on uniformly random conditions, from the same parts as a repair."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr.policy.policy import Policy
from dpr.problem import Box, System
from dpr.repair import policy_step
from dpr.repair.exploration import Explored, Steps, explore, is_categorical
from dpr.rollout import decide


class LearnerState(NamedTuple):
    params: Any
    momentum: Any


def init(policy: Policy) -> LearnerState:
    return LearnerState(policy.params, policy_step.MOMENTUM.init(policy.params))


def step(
    key: jax.Array,
    system: System,
    box: Box,
    policy: Policy,
    state: LearnerState,
    advantage: Callable[[Explored], tuple[jax.Array, Any]],
    unit: Any,
    noise: Any,
    size: Any,
    shape: tuple[int, int],
) -> tuple[LearnerState, Any]:
    """One update on `shape` = (conditions, runs from each). `noise` and `size` are in `unit`s of the raw output.

    `advantage` maps the runs to their advantages [G, S, N] and to anything else, which is passed on.
    """
    box_key, run_key, noise_key, pick_key, state_key, step_key = jax.random.split(key, 6)
    policy, (groups, group_size) = policy.with_params(state.params), shape
    first = jax.eval_shape(lambda box: decide(system, policy, system.init(box.unpack(box.low), key)), box)
    unit = jnp.broadcast_to(unit, first.raw.shape)
    scale = jnp.broadcast_to(noise * unit, (groups, *unit.shape))
    envs, keys = box.sample(box_key, groups), jax.random.split(run_key, groups)
    runs = explore(noise_key, system, policy, envs, keys, scale, group_size, is_categorical(first.raw, first.action))
    advantages, info = advantage(runs)
    steps = Steps.of(pick_key, runs.trace.is_live)
    gradient = policy_step.score_gradient(policy, runs, steps, advantages, 0.0)[0]
    gradient, momentum = policy_step.MOMENTUM.update(gradient, state.momentum)
    observations = policy_step.visited(state_key, runs, steps)
    return LearnerState(policy_step.step(step_key, policy, gradient, observations, unit, size), momentum), info
