"""The search of one round: calling the search part until it has finished, and keeping what it finds."""

from typing import NamedTuple

import jax
import numpy as np

from dpr import parts
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.cases import Cases
from dpr.evidence.state import LoopState
from dpr.guards import any_in_batch
from dpr.types import Array, Flag, PyTree


class _Progress(NamedTuple):
    state: PyTree  # the part's own
    known: tuple[Cases, Array]  # with the incumbent's scores on them
    failure_rate: Array
    is_finished: Array
    has_stepped: Array
    is_cut_off: Flag  # by the budget


def search(
    key: jax.Array, evaluator: Evaluator, part: parts.Search, state: LoopState, may_wait: Array | None = None
) -> tuple[Evaluator, LoopState, Flag]:
    """Search the incumbent, unless that has been done. No gradient flows through a search.

    The flag says whether the search asked for more rollouts than the budget has left. It then says nothing about the
    incumbent, whatever it reports.

    Under `vmap`, a search that `may_wait` is left unfinished as soon as another member of the batch is ready to repair.
    """
    fixed, part, old = compiler.without_gradient((evaluator, part, state))

    def goes_on(progress: _Progress) -> Array:
        is_due = old.is_running & ~progress.is_finished
        if may_wait is None:
            return is_due
        others_are_ready = any_in_batch(fixed.is_active & old.is_running & progress.is_finished)
        return is_due & ~(may_wait & progress.has_stepped & others_are_ready)

    def step(evaluator: Evaluator, progress: _Progress) -> tuple[Evaluator, _Progress]:
        allowed = evaluator.keeping(evaluator.filled(old.evidence.cost_of_including))
        own, after, found = parts.step(part, parts.keys(key, evaluator.count)[0], progress.state, allowed, old.evidence)
        evaluator, is_finished = evaluator.replace(count=after.count), found.is_finished | after.has_refused

        def retain(evaluator: Evaluator, _: PyTree) -> tuple[Evaluator, tuple[Cases, Array]]:
            evaluator, evidence = old.evidence.including(evaluator, found.runs)
            return evaluator, (evidence.cases, evidence.scores)

        evaluator, known = evaluator.when(found.is_finished & ~after.has_refused, retain, progress.known)
        return evaluator, _Progress(own, known, found.failure_rate, is_finished, np.array(True), after.has_refused)

    known = old.evidence.cases, old.evidence.scores
    fixed, end = fixed.repeat(
        goes_on, step, _Progress(old.search, known, old.failure_rate, old.is_searched, np.array(False), np.array(False))
    )
    evidence = state.evidence._replace(cases=end.known[0], scores=end.known[1])
    state = state._replace(
        search=end.state, evidence=evidence, is_searched=end.is_finished, failure_rate=end.failure_rate
    )
    return evaluator.replace(count=fixed.count), state, end.is_cut_off
