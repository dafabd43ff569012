"""The default acceptance test: exact robustness on the known cases, a floor on return, and a cap on the step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpr import ending, parts
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.evidence import RETURN_TOLERANCE, Evidence, Trial
from dpr.evidence.scales import root
from dpr.types import Array, Flag, Params, Scalar

_MAX_TRIALS = 5  # the whole step and four halvings
_FIRST_ALLOWANCE = 1 / 16


class BacktrackingState(NamedTuple):
    allowance: Array  # the share of the tolerance in return that may be used; it doubles when it alone stops a step
    evasions: Array  # candidates that were rejected for cutting runs short


class _Search(NamedTuple):
    """The state of the search along one step."""

    num_trials: Array
    has_room: Flag  # whether the last trial was accepted with room to spare
    kept: Trial


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backtracking:
    """Accepts a candidate θ' that is safer than the incumbent θ, keeps its return and cuts no runs short (Eqs. 4 to 6).

    Safer means that Σ shortfall(θ'; e) < Σ shortfall(θ; e) over the known cases e. While the shorter step still
    leaves every case half of its margin, the step is halved, to keep the change small.

    Attributes:
        return_tolerance: The most that mean return may fall, over the spread of returns. A sixteenth is allowed at
            first, and twice as much each time that alone stops a safer policy.
        max_step: The most that the weights move in a round, over their norm. It is the constant C of Theorem 2.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(accept=Backtracking(max_step=0.1))
    """

    return_tolerance: Scalar = parts.rate(RETURN_TOLERANCE)
    max_step: Scalar = parts.rate(0.5, above_zero=True)

    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> BacktrackingState:
        """The state before the first candidate."""
        return BacktrackingState(compiler.constant(_FIRST_ALLOWANCE, float), compiler.constant(0, int))

    def step(
        self, key: jax.Array, state: BacktrackingState, evaluator: Evaluator, evidence: Evidence, candidate: Params
    ) -> tuple[BacktrackingState, Evaluator, Trial]:
        """See `dpr.parts.Accept`."""

        def attempt(evaluator: Evaluator, search: _Search) -> tuple[Evaluator, _Search]:
            params = shortened(candidate, evidence.params, self.max_step, search.num_trials)
            evaluator, trial = evidence.test(evaluator, params)
            search = self._judge(state, evidence, search, trial)
            can_pay = evaluator.room >= evaluator.filled(len(evidence.scores))
            return evaluator, search._replace(has_room=search.has_room & can_pay)

        first = _Search(compiler.constant(0, int), np.array(True), evidence.trial)
        evaluator, search = evaluator.repeat(lambda search: search.has_room, attempt, first, _MAX_TRIALS)
        trial = search.kept
        allowance = state.allowance + state.allowance * (trial.is_safer & ~trial.is_accepted)
        return BacktrackingState(allowance.clip(max=1), state.evasions + trial.is_evasive), evaluator, trial

    def notes(self, state: BacktrackingState) -> list[str]:
        """What stood in the way of a repair that is not complete."""
        notes = []
        if state.allowance == 1:
            notes.append("Safer policies were rejected for losing return; raise return_tolerance to allow them.")
        if state.evasions:
            notes.append(f"Policies were rejected for meeting the rule by ending episodes early. {ending.ADVICE}")
        return notes

    @compiler.program(is_brief=True)
    def _judge(self, state: BacktrackingState, evidence: Evidence, search: _Search, trial: Trial) -> _Search:
        keeps_return = trial.return_change >= -state.allowance * self.return_tolerance
        trial = trial._replace(is_accepted=trial.is_safer & keeps_return)
        has_half = trial.scores >= evidence.cases.targets(evidence.reference.margins) / 2
        has_room = trial.is_accepted & has_half.all(where=evidence.cases.is_in_box[:, None])
        kept = optax.tree.where((search.num_trials == 0) | has_room, trial, search.kept)
        return _Search(search.num_trials + 1, has_room, kept)


@compiler.program(is_brief=True)
def shortened(candidate: Params, incumbent: Params, max_step: Scalar, halvings: Array) -> Params:
    """The candidate with its step capped at `max_step` times the incumbent's norm, and then halved some times."""
    step = optax.tree.sub(candidate, incumbent)
    limit, length = (root(optax.tree.norm(x, squared=True)) for x in (incumbent, step))
    return optax.tree.add_scale(incumbent, jnp.minimum(max_step * limit, length) / length * 0.5**halvings, step)
