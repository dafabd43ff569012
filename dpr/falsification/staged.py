"""The search of `dpr.falsify`, as a part of the refinement loop."""

import dataclasses

import jax

from dpr import parts
from dpr.evaluate import compiler, shares
from dpr.evaluate.cost import Cost
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.evidence import Evidence
from dpr.falsification.method import Method
from dpr.falsification.plan import Plan, SearchState, as_method
from dpr.types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagedSearch:
    """Corners and a Halton screen, a gradient descent, then a guided method, until a batch has a failure (Eq. 1).

    While the incumbent fails on a known case, the search is one batch, which adds variety. Most rollouts therefore go
    to the last search, where they decide whether the repair is complete.

    Attributes:
        method: The guided method, or its name in `METHODS`.
        screen: The number of clean rollouts after which the search gives up. The default is 262,144, or fewer for a
            slow simulator.
        guided_steps: The number of batches of the guided method after a large screen. 0 leaves out the descent too.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(search=StagedSearch("cross_entropy", screen=8192))
    """

    method: Method | str = parts.choice("bayes")
    screen: int | None = parts.size(None, 1, 10**9)
    guided_steps: int = parts.size(32, 0, 10**5)

    def __post_init__(self) -> None:
        as_method(self.method)

    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> SearchState:
        """The state between two searches."""
        return _idle(self.plan(evaluator).init(key, evaluator))

    def step(
        self, key: jax.Array, state: SearchState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[SearchState, Evaluator, parts.Findings]:
        """One batch. See `dpr.parts.Search`."""
        plan, screen = self.plan(evaluator), screen_size(self, evaluator.cost)

        def room(evaluator: Evaluator, state: SearchState) -> Array:
            return compiler.numpy().minimum(screen - (evaluator.count - state.start), evaluator.room)

        evaluator, state = evaluator.when(state.start < 0, lambda e, _: (e, plan.init(key, e)), state)
        evaluator, state = plan.advance(key, evaluator, evidence.params, state, room(evaluator, state))
        is_spent = room(evaluator, state) < plan.chunk
        is_finished = is_spent | (state.kept.scores < 0).any() | (evidence.lowest < 0)
        # One failure is added, so that a longer clean screen gives a lower estimate.
        findings = parts.Findings(state.kept, (state.num_failures + 1) / (state.num_uniform + 1), is_finished)
        return evaluator.when(is_finished, lambda e, s: (e, _idle(s)), state)[1], evaluator, findings

    def plan(self, evaluator: Evaluator) -> Plan:
        """How one search spends its rollouts."""
        return Plan.staged(evaluator, screen_size(self, evaluator.cost), as_method(self.method), self.guided_steps)


def screen_size(search: parts.Search, cost: Cost) -> int:
    """The search's setting `screen`. By default it is as many rollouts as take about 100 s, from 4,096 to 262,144."""
    return cost.within_budget(getattr(search, "screen", None) or cost.affordable(100, 4096, 2**18), shares.SCREEN)


def _idle(state: SearchState) -> SearchState:
    return state._replace(start=0 * state.start - 1)
