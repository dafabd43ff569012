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
from dpr.evidence.evidence import Evidence, Trial
from dpr.evidence.scales import root
from dpr.types import Array, Flag, Params, Scalar

_MAX_TRIALS = 5  # the whole step and four halvings
_FIRST_ALLOWANCE = 1 / 16
_HEADROOM = 4  # times the loss that was seen, since a rejected candidate is dropped before it is finished


class BacktrackingState(NamedTuple):
    allowance: Array  # the share of the tolerance in return that may be used; it doubles when it alone stops a step
    loss: Array  # the most return that a safer candidate has lost, over the spread of returns
    evasions: Array  # candidates that were rejected for cutting runs short


class _Search(NamedTuple):
    """The state of the search along one step."""

    num_trials: Array
    may_halve: Flag  # whether a shorter step than the last may do
    kept: Trial


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backtracking:
    """Accepts a candidate θ' that is safer than the incumbent θ, keeps its return and cuts no runs short (Eqs. 4 to 6).

    Safer means that Σ shortfall(θ'; e) < Σ shortfall(θ; e) over the known cases e. While the shorter step still
    leaves every case half of its margin, the step is halved, to keep the change small. A step that leaves no failure
    but loses too much return is halved too.

    Attributes:
        return_tolerance: The most that mean return may fall, over the spread of returns. A sixteenth is allowed at
            first, and twice as much each time that alone stops a safer policy. Under a budget, at least the share of it
            that has been spent is allowed.
        max_step: The most that the weights move in a round, over their norm. It is the constant C of Theorem 2.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(accept=Backtracking(max_step=0.1))
    """

    return_tolerance: Scalar = parts.rate(0.32)
    max_step: Scalar = parts.rate(0.5, above_zero=True)

    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> BacktrackingState:
        """The state before the first candidate."""
        return BacktrackingState(*map(compiler.constant, (_FIRST_ALLOWANCE, 0, 0), (float, float, int)))

    def step(
        self, key: jax.Array, state: BacktrackingState, evaluator: Evaluator, evidence: Evidence, candidate: Params
    ) -> tuple[BacktrackingState, Evaluator, Trial]:
        """See `dpr.parts.Accept`."""

        if evaluator.limit is not None:  # there may be no rounds left in which to ask for more
            used = (evaluator.count / compiler.numpy().maximum(evaluator.limit, 1)).astype(state.allowance.dtype)
            state = state._replace(allowance=state.allowance.clip(used, 1))

        def attempt(evaluator: Evaluator, search: _Search) -> tuple[Evaluator, _Search]:
            params = shortened(candidate, evidence.params, self.max_step, search.num_trials)
            evaluator, trial = evidence.test(evaluator, params)
            search = self._judge(state, evidence, search, trial)
            can_pay = evaluator.room >= evaluator.filled(len(evidence.scores))
            return evaluator, search._replace(may_halve=search.may_halve & can_pay)

        first = _Search(compiler.constant(0, int), np.array(True), evidence.trial)
        evaluator, search = evaluator.repeat(lambda search: search.may_halve, attempt, first, _MAX_TRIALS)
        trial = search.kept
        allowance = state.allowance + state.allowance * (trial.is_safer & ~trial.is_accepted)
        loss = compiler.numpy().where(trial.is_safer, state.loss.clip(min=-trial.return_change), state.loss)
        return BacktrackingState(allowance.clip(max=1), loss, state.evasions + trial.is_evasive), evaluator, trial

    def notes(self, state: BacktrackingState) -> list[str]:
        """What stood in the way of a repair that is not complete."""
        notes = []
        if state.loss > self.return_tolerance:
            notes.append(
                f"Safer policies were rejected for losing return, up to {state.loss:.2g} times its spread; set "
                f"return_tolerance={float(f'{_HEADROOM * state.loss:.1g}'):g} to allow them."
            )
        if state.evasions:
            notes.append(f"Policies were rejected for meeting the rule by ending episodes early. {ending.ADVICE}")
        return notes

    @compiler.program(is_brief=True)
    def _judge(self, state: BacktrackingState, evidence: Evidence, search: _Search, trial: Trial) -> _Search:
        keeps_return = trial.return_change >= -state.allowance * self.return_tolerance
        trial = trial._replace(is_accepted=trial.is_safer & keeps_return)
        is_in_box, targets = evidence.cases.is_in_box[:, None], evidence.cases.targets(evidence.reference.margins)
        is_clean = trial.is_safer & (trial.scores > 0).all(where=is_in_box)
        has_room = is_clean & (trial.scores >= targets / 2).all(where=is_in_box)
        is_better = trial.is_accepted & jnp.where(search.kept.is_accepted, has_room, is_clean)
        kept = optax.tree.where((search.num_trials == 0) | is_better, trial, search.kept)
        return _Search(search.num_trials + 1, jnp.where(trial.is_accepted, has_room, is_clean), kept)


@compiler.program(is_brief=True)
def shortened(candidate: Params, incumbent: Params, max_step: Scalar, halvings: Array) -> Params:
    """The candidate with its step capped at `max_step` times the incumbent's norm, and then halved some times."""
    step = optax.tree.sub(candidate, incumbent)
    limit, length = (root(optax.tree.norm(x, squared=True)) for x in (incumbent, step))
    return optax.tree.add_scale(incumbent, jnp.minimum(max_step * limit, length) / length * 0.5**halvings, step)
