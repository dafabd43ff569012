"""Other ways to repair a policy, composed from the same parts, to compare the default with.

`LAGRANGIAN`, `PAPER` and `SIMULATOR_GRADIENT` can each be passed to `dpr.refine`, `dpr.sweep` or `dpr.loop.run`.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dpr import parts
from dpr.accept import AcceptAll
from dpr.algorithm import refinement
from dpr.config import Config
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence.cases import Kind
from dpr.evidence.evidence import Evidence
from dpr.evidence.scales import shortfall
from dpr.falsification import Bayes
from dpr.falsification.plan import Plan, SearchState
from dpr.repair import irl, learning
from dpr.repair.exploration import Explored, Steps
from dpr.repair.policy_step import centred, to_go
from dpr.rollout import Trace, judge
from dpr.types import Params, Scalar

__all__ = ["LAGRANGIAN", "PAPER", "SIMULATOR_GRADIENT", "LagrangianRepair", "RewardOnlyRepair", "WorstCaseSearch"]


class LagrangianState(NamedTuple):
    learner: learning.LearnerState
    multiplier: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LagrangianRepair:
    """Fine-tuning on uniform conditions for return - λ · shortfall, with λ rising while runs fail.

    Attributes:
        step_size: The RMS change of the policy's raw output in one update, over its usual spread. With the noise, it is
            the best of five settings on four of the benchmark problems.
        noise: The typical exploration noise, in the same unit.
        temperature: That of the smooth robustness which ranks noisy runs, over that of a typical safe run.
        updates: The number of updates in a round.
        groups: The number of conditions in an update.
        group_size: The number of noisy runs from each.
        multiplier_rate: The rise of λ in one update, over the share of its runs that fail.

    Example:
        >>> algorithm = refinement(repair=LagrangianRepair(step_size=0.05), accept=AcceptAll())
    """

    step_size: Scalar = parts.rate(0.12)
    noise: Scalar = parts.rate(0.3, above_zero=True)
    temperature: Scalar = parts.rate(0.05, above_zero=True)
    multiplier_rate: Scalar = parts.rate(10.0)
    updates: int = parts.size(8, 1, 10**5)
    groups: int = parts.size(32, 1, 10**6)
    group_size: int = parts.size(8, 2, 10**6)

    @compiler.program(is_brief=True)
    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> LagrangianState:
        """The state before the first update."""
        return LagrangianState(learning.init(evidence.params), jnp.ones(()))

    @counting_program()
    def step(
        self, key: jax.Array, state: LagrangianState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[LagrangianState, Evaluator, Params]:
        """See `dpr.parts.Repair`."""

        def update(key: jax.Array, evaluator: Evaluator, state: LagrangianState) -> tuple[Evaluator, LagrangianState]:
            def advantage(runs: Explored) -> tuple[jax.Array, jax.Array]:
                costs = _costs(evaluator, evidence, runs, self.temperature)
                blend = centred(to_go(runs.trace.rewards)) + state.multiplier * centred(-costs)[..., None]
                return blend / (1 + state.multiplier), (costs >= 1).mean()

            unit, shape = evidence.reference.scales.raw, (self.groups, self.group_size)
            arguments = advantage, unit, self.noise, self.step_size, shape
            evaluator, learner, failure_rate = learning.step(key, evaluator, state.learner, *arguments)
            return evaluator, LagrangianState(learner, state.multiplier + self.multiplier_rate * failure_rate)

        state = state._replace(learner=state.learner._replace(params=evidence.params))
        evaluator, state = learning.repeated(key, evaluator, update, state, self.updates)
        return state, evaluator, state.learner.params


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorstCaseSearch:
    """The paper's search: Bayesian optimisation alone, for the one worst case e* = argmin g(θ; e) (Eq. 1).

    Attributes:
        rollouts: How many each search takes.

    Example:
        >>> algorithm = refinement(search=WorstCaseSearch(64))
    """

    rollouts: int = parts.size(256, 1, 10**6)

    def step(
        self, key: jax.Array, state: None, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[None, Evaluator, parts.Findings]:
        """See `dpr.parts.Search`."""
        plan = Plan.alone(evaluator, self.rollouts, Bayes())

        def advance(evaluator: Evaluator, search: SearchState) -> tuple[Evaluator, SearchState]:
            return plan.advance(key, evaluator, evidence.params, search, np.array(plan.chunk))

        evaluator, search = evaluator.repeat(
            lambda _: np.True_, advance, plan.init(key, evaluator), self.rollouts // plan.chunk
        )
        return state, evaluator, parts.Findings(jax.tree.map(lambda column: column[:1], search.kept))


class RewardOnlyState(NamedTuple):
    learner: learning.LearnerState
    fit: irl.Fit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RewardOnlyRepair:
    """The paper's repair: from the latest worst case, fit a reward (Eq. 2), and ascend that reward alone (Eq. 3).

    The demonstrations are the policy's own noisy runs, weighted by how safe they are.

    Attributes:
        step_size: The RMS change of the policy's raw output in one update, over its usual spread.
        noise: The exploration noise, in the same unit.
        temperature: That of the smooth robustness which ranks noisy runs, over that of a typical safe run.
        reward_model: A Flax module from features to one number.
        updates: The number of updates in a round.
        groups: The number of groups of runs in an update.
        group_size: The number of noisy runs in each.

    Example:
        >>> algorithm = refinement(WorstCaseSearch(), RewardOnlyRepair(noise=0.1), AcceptAll())
    """

    step_size: Scalar = parts.rate(0.05)
    noise: Scalar = parts.rate(0.3, above_zero=True)
    temperature: Scalar = parts.rate(0.05, above_zero=True)
    reward_model: nn.Module | None = parts.choice(None)
    updates: int = parts.size(8, 1, 10**5)
    groups: int = parts.size(32, 1, 10**6)
    group_size: int = parts.size(8, 2, 10**6)

    @compiler.program(is_brief=True)
    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> RewardOnlyState:
        """The state before the first update."""
        reference = evidence.reference
        fit = irl.init(key, reference.scales.features, reference.num_choices, self.reward_model)
        return RewardOnlyState(learning.init(evidence.params), fit)

    @counting_program()
    def step(
        self, key: jax.Array, state: RewardOnlyState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[RewardOnlyState, Evaluator, Params]:
        """See `dpr.parts.Repair`."""
        worst = jnp.argmin(jnp.where(evidence.cases.are(Kind.LATEST), evidence.scores.min(1), jnp.inf))
        start = evidence.cases.points[worst], evidence.cases.keys[worst]

        def update(key: jax.Array, evaluator: Evaluator, state: RewardOnlyState) -> tuple[Evaluator, RewardOnlyState]:
            def advantage(runs: Explored) -> tuple[jax.Array, irl.Fit]:
                safety = centred(-_costs(evaluator, evidence, runs, self.temperature))
                steps = Steps.of(key, runs.trace.is_live)
                fit, rewards = irl.improve(state.fit, functools.partial(likelihood, runs, steps, safety))
                return centred(to_go(rewards)), fit

            unit, shape = evidence.reference.scales.raw, (self.groups, self.group_size)
            arguments = advantage, unit, self.noise, self.step_size, shape, start
            evaluator, learner, fit = learning.step(key, evaluator, state.learner, *arguments)
            return evaluator, RewardOnlyState(learner, fit)

        state = state._replace(learner=state.learner._replace(params=evidence.params))
        evaluator, state = learning.repeated(key, evaluator, update, state, self.updates)
        return state, evaluator, state.learner.params

    def reward(self, state: RewardOnlyState) -> irl.Reward | None:
        """The learned reward, or None if there has been nothing to learn from."""
        return state.fit.reward if state.fit.has_learned else None


def likelihood(runs: Explored, steps: Steps, safety: jax.Array, reward: irl.Reward) -> tuple[jax.Array, jax.Array]:
    """The max-ent loss of runs that count as demonstrated by the softmax of their `safety` [G, S], and the reward
    [G, S, N] along them. Dividing that by √N gives its sum a similar range at any horizon."""
    decisions, shape = runs.trace.decisions, runs.trace.is_live.shape
    values = jax.vmap(reward)(steps.take(decisions.obs), steps.take(decisions.action), steps.rows % shape[2] / shape[2])
    rewards = steps.spread(values, shape) / shape[2] ** 0.5
    return (irl.loss(rewards.sum(2), jax.nn.softmax(safety, axis=1)) * (safety != 0).any(1)).mean(), rewards


def _costs(evaluator: Evaluator, evidence: Evidence, runs: Explored, temperature: Scalar) -> jax.Array:
    """[G, S] Each run's shortfall."""
    margins, units = evidence.reference.margins, evidence.reference.scales.score

    def cost(trace: Trace) -> jax.Array:
        exact, smooth = (judge(evaluator.problem, trace, t).scores for t in (None, temperature * units))
        return shortfall(exact, margins, units, smooth)

    return jax.vmap(jax.vmap(cost))(runs.trace)


LAGRANGIAN = refinement(repair=LagrangianRepair(), accept=AcceptAll())
"""Fine-tuning with a Lagrangian penalty. The default search only tells it when to stop."""

PAPER = refinement(WorstCaseSearch(), RewardOnlyRepair(), AcceptAll())
"""The paper's own algorithm."""

SIMULATOR_GRADIENT = Config(gradient="simulator", learned_reward=False, anchor=0.0, task=0.0, return_tolerance=math.inf)
"""The default search and acceptance test, with gradients of robustness alone, taken through the simulator."""
