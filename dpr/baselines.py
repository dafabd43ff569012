"""Other ways to repair a policy, composed from the same parts, to compare the default with.

`LAGRANGIAN`, `PAPER` and `SIMULATOR_GRADIENT` can each be passed to `dpr.refine`, `dpr.sweep` or `dpr.loop.run`.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import parts
from dpr.accept import AcceptAll
from dpr.algorithm import refinement
from dpr.config import Config
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence.cases import Cases, Kind
from dpr.evidence.evidence import Evidence
from dpr.evidence.scales import shortfall
from dpr.falsification import Bayes
from dpr.falsification.plan import Plan, SearchState
from dpr.repair import irl, learning
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.exploration import Explored, Steps
from dpr.repair.max_ent import MaxEntRepair, MaxEntState, default_groups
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
    temperature: Scalar = parts.rate(MaxEntRepair.temperature, above_zero=True)  # type: ignore[arg-type]
    multiplier_rate: Scalar = parts.rate(10.0)
    updates: int = parts.size(MaxEntRepair.updates, 1, 10**5)
    groups: int | None = parts.size(None, 1, 10**6)
    group_size: int = parts.size(MaxEntRepair.group_size, 2, 10**6)

    @compiler.program(is_brief=True)
    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> LagrangianState:
        """The state before the first update."""
        return LagrangianState(learning.init(evidence.params), jnp.ones(()))

    @counting_program()
    def step(
        self, key: jax.Array, state: LagrangianState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[LagrangianState, Evaluator, Params]:
        """See `dpr.parts.Repair`."""
        problem, margins, scales = evaluator.problem, evidence.reference.margins, evidence.reference.scales

        def cost(trace: Trace) -> jax.Array:
            exact, smooth = (judge(problem, trace, t).scores for t in (None, self.temperature * scales.score))
            return shortfall(exact, margins, scales.score, smooth)

        def update(key: jax.Array, evaluator: Evaluator, state: LagrangianState) -> tuple[Evaluator, LagrangianState]:
            def advantage(runs: Explored) -> tuple[jax.Array, jax.Array]:
                costs = jax.vmap(jax.vmap(cost))(runs.trace)
                blend = centred(to_go(runs.trace.rewards)) + state.multiplier * centred(-costs)[..., None]
                return blend / (1 + state.multiplier), (costs >= 1).mean()

            shape = self.groups or default_groups(evaluator.cost), self.group_size
            arguments = advantage, scales.raw, self.noise, self.step_size, shape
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RewardOnlyRepair(MaxEntRepair):
    """The paper's repair: from the latest worst case, fit a reward (Eq. 2), and ascend that reward alone (Eq. 3).

    Attributes:
        step_size: The RMS change of the policy's raw output in one update, over its usual spread.
        noise: The typical exploration noise, in the same unit.
        entropy: λ of Eq. 3.
        anchor: The share of the drift on runs that were safe that each update takes back.
        temperature: That of the smooth robustness which ranks noisy runs, over that of a typical safe run.
        reward_model: A Flax module from features to one number.
        updates: The number of updates in a round.
        groups: The number of conditions in an update.
        group_size: The number of noisy runs from each.
        demonstrations: The user's own, or None.
        gradient: It has to stay "score".
        reward_share: It has no effect here.
        task: It has no effect here.
        return_tolerance: It has no effect here.
        learned_reward: It has no effect here.

    Example:
        >>> algorithm = refinement(WorstCaseSearch(), RewardOnlyRepair(entropy=0.1), AcceptAll())
    """

    anchor: Scalar = parts.rate(0.0)

    def _draw(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence, weights: jax.Array, count: int) -> Cases:
        worst = jnp.argmin(jnp.where(evidence.cases.are(Kind.LATEST), evidence.scores.min(1), jnp.inf))
        return jax.tree.map(lambda column: column[jnp.full(count, worst)], evidence.cases)

    def _advantages(
        self,
        key: jax.Array,
        state: MaxEntState,
        runs: Explored,
        costs: jax.Array,
        task_weight: Scalar,
        shown: Demonstrations | None,
    ) -> tuple[MaxEntState, Steps, jax.Array]:
        steps = Steps.of(key, runs.trace.is_live)
        reward, fit, rewards = irl.fit(state.reward, state.reward_fit, runs, steps, centred(-costs), shown)
        return state._replace(reward=reward, reward_fit=fit), steps, centred(to_go(rewards))


LAGRANGIAN = refinement(repair=LagrangianRepair(), accept=AcceptAll())
"""Fine-tuning with a Lagrangian penalty. The default search only tells it when to stop."""

PAPER = refinement(WorstCaseSearch(), RewardOnlyRepair(), AcceptAll())
"""The paper's own algorithm."""

SIMULATOR_GRADIENT = Config(gradient="simulator", learned_reward=False, anchor=0.0, task=0.0, return_tolerance=math.inf)
"""The default search and acceptance test, with gradients of robustness alone, taken through the simulator."""
