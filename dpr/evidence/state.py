"""What the loop carries from round to round, and what it records of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpr.evaluate import compiler
from dpr.evidence.cases import Cases, Kind
from dpr.evidence.evidence import PATIENCE, Evidence, Trial
from dpr.evidence.status import Status, decide
from dpr.types import Array, Flag, Params, PyTree

STALL = 16  # rounds in a row with no progress, after which a refinement stops
_PROGRESS = 0.01  # the least share of the shortfall that an accepted candidate has to remove, to count as progress
_FEW_FAILURES = 4  # with no more than this in the fixed sample, the search's estimate ranks two policies better


class Best(NamedTuple):
    """The best policy that has been searched."""

    params: Params
    failures: Array  # in the fixed sample
    failure_rate: Array  # as its search estimated it
    round: Array  # in which it was searched; 0 is the original
    lowest: Array  # the lowest score known for it


class LoopState(NamedTuple):
    """A refinement between two rounds.

    Attributes:
        status: The code of a `dpr.Status`.
        round: The number of rounds that have run.
        idle_rounds: How many of the latest made no progress.
        num_rollouts: The evaluator's count.
        evidence: The known cases, and the incumbent with its scores on them.
        is_searched: Whether the search of the incumbent has finished.
        failure_rate: That search's estimate.
        best: The best policy that has been searched. `best.params` is the result.
        first_cases: The cases after the first search, which hold the original policy's counterexamples.
        search: The search's own state.
        repair: The repair's.
        accept: The acceptance test's.

    Example:
        >>> import dpr
        >>> state = dpr.loop.init(jax.random.key(0), *dpr.tasks.load("cruise"))
        >>> str(dpr.Status.of(state.status)), int(state.num_rollouts)
        ('running', 128)
    """

    status: Array
    round: Array
    idle_rounds: Array
    num_rollouts: Array
    evidence: Evidence
    is_searched: Array
    failure_rate: Array
    best: Best
    first_cases: Cases
    search: PyTree
    repair: PyTree
    accept: PyTree

    @classmethod
    def first(cls, evidence: Evidence, num_rollouts: Array, *part_states: PyTree) -> "LoopState":
        """The state before the first round. Any searched policy replaces its `best`."""
        running, zero, all_cases = (compiler.constant(n, int) for n in (Status.RUNNING.code, 0, len(evidence.scores)))
        one, below_zero, nan = (compiler.constant(x, float) for x in (1, -1, np.nan))
        best = Best(evidence.params, all_cases, one, zero, below_zero)
        return cls(
            running, zero, zero, num_rollouts, evidence, np.array(False), nan, best, evidence.cases, *part_states
        )

    @property
    def is_running(self) -> Array:
        """Whether the refinement has not ended."""
        return self.status == Status.RUNNING.code

    @property
    def is_stalled(self) -> Array:
        """Whether so many rounds have made no progress that more are not worth their rollouts."""
        return self.idle_rounds >= STALL

    def after(self, trial: Trial) -> "LoopState":
        """The state once a candidate has been accepted or rejected. One that was not run is taken for progress."""
        evidence = self.evidence.after(trial)
        is_idle = (evidence.rejections > 0) | (trial.shortfall_after > (1 - _PROGRESS) * trial.shortfall_before)
        idle_rounds = (self.idle_rounds + 1) * is_idle
        return self._replace(evidence=evidence, is_searched=evidence.rejections > 0, idle_rounds=idle_rounds)

    def reviewed(self, is_new: Flag, is_last: Flag) -> "LoopState":
        """With the best policy and the status brought up to date. `is_new` if the search has only just finished."""
        status, best, first_cases = _review(self._replace(search=None, repair=None, accept=None), is_new, is_last)
        return self._replace(status=status, best=best, first_cases=first_cases)


@compiler.program(is_brief=True)
def _review(state: LoopState, is_new: jax.Array, is_last: jax.Array) -> tuple[jax.Array, Best, Cases]:
    evidence, best, failure_rate = state.evidence, state.best, jnp.nan_to_num(state.failure_rate, nan=1)
    cases, lowest, scores = evidence.cases, evidence.lowest, evidence.scores.min(1)
    failures = ((scores < 0) & cases.are(Kind.SAMPLE)).sum()
    is_no_worse = (failures == best.failures) & ((failures > _FEW_FAILURES) | (failure_rate <= best.failure_rate))
    is_better = is_new & ((lowest > 0) | (best.lowest < 0) & ((failures < best.failures) | is_no_worse))
    best = optax.tree.where(is_better, Best(evidence.params, failures, failure_rate, state.round, lowest), best)

    is_hopeless = cases.is_violated_at_start | jnp.isneginf(scores).all(where=cases.are(Kind.SAMPLE))
    # A run that is already clean goes on only to widen a margin, and stops when that fails.
    is_clean = (is_new & (lowest > 0)) | ((best.lowest > 0) & (evidence.rejections >= PATIENCE))
    status = decide(best.lowest, best.round > 0, cases.is_violated_at_start)
    status = jnp.where(is_clean | is_hopeless | state.is_stalled | is_last, status, Status.RUNNING.code).astype(int)
    return status, best, optax.tree.where(state.round == 0, cases, state.first_cases)


class Round(NamedTuple):
    """What one round did. Its policy is the incumbent at its start. A figure that it did not measure is NaN.

    Attributes:
        is_run: False for the rounds after the end.
        num_rollouts: The rollouts so far.
        failure_rate: The search's estimate for the policy.
        robustness: The policy's lowest known robustness.
        params: The policy's weights.
        mean_return: The candidate's, on the fixed sample.
        is_accepted: Whether the candidate became the incumbent.
        shortfall_before: The policy's mean shortfall on the known cases.
        shortfall_after: The candidate's, on the same cases.
        robustness_after: The candidate's lowest robustness on them.

    Example:
        >>> import dpr
        >>> key, (problem, policy) = jax.random.key(0), dpr.tasks.load("cruise")
        >>> info = dpr.loop.step(key, problem, policy, dpr.loop.init(key, problem, policy))[1]
        >>> bool(info.shortfall_after < info.shortfall_before)
        True
    """

    is_run: Array
    num_rollouts: Array
    failure_rate: Array
    robustness: Array
    params: Params
    mean_return: Array
    is_accepted: Flag
    shortfall_before: Array
    shortfall_after: Array
    robustness_after: Array


def record(start: LoopState, searched: LoopState, end: LoopState) -> Round:
    """The row for a round, from the states at its start, after its search and at its end."""
    where = compiler.numpy().where
    is_run, trial, evidence = end.round > start.round, end.evidence.trial, searched.evidence
    rate, has_trial = where(is_run & ~start.is_searched, searched.failure_rate, np.nan), is_run & end.is_running
    is_tested = has_trial & (trial.shortfall_after >= 0)  # it is NaN for a candidate that was not run
    figures = (trial.mean_return, trial.shortfall_before, trial.shortfall_after, evidence.lowest_of(trial.scores))
    mean_return, *rest = (where(is_tested, x, np.nan) for x in figures)
    is_accepted = has_trial & trial.is_accepted
    return Round(is_run, end.num_rollouts, rate, evidence.lowest, evidence.params, mean_return, is_accepted, *rest)
