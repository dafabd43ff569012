"""The known cases with the incumbent's scores on them, and the comparison of a candidate with it.

The *incumbent* is the last policy that was accepted. Axis letters: K cases, C clauses.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import ending
from dpr.evaluate import compiler
from dpr.evaluate.batch import Runs, Scored
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence import cases as known
from dpr.evidence.cases import NUM_ADDED, Cases, Kind
from dpr.evidence.reference import Reference
from dpr.evidence.scales import shortfall
from dpr.evidence.selection import diverse
from dpr.problem import Problem
from dpr.types import Array, Flag, Params

PATIENCE = 3  # rejections in a row after which a line of candidates is given up


class Trial(NamedTuple):
    """A candidate's results on the known cases, beside the incumbent's.

    Attributes:
        params: The candidate's weights.
        is_accepted: Whether it becomes the incumbent. This is for the acceptance test to set.
        scores: [K, C] Its robustness in each clause of each case. It is inf where it was not run.
        is_cut_short: [K] Whether a run meets the rule only by ending early.
        is_evasive: Whether more runs are cut short than the original policy's own endings explain.
        shortfall_before: The incumbent's mean shortfall from the margins. It is 0 if every case has its margin.
        shortfall_after: The candidate's, on the same cases.
        mean_return: The candidate's mean return on the fixed sample.
        return_change: The same less the original policy's, over the spread of returns.

    Example:
        >>> import dpr
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> evidence = dpr.loop.init(jax.random.key(0), problem, policy).evidence
        >>> _, trial = evidence.test(dpr.Evaluator.of(problem, policy), policy.params)
        >>> bool(abs(trial.return_change) < 1e-3)
        True
    """

    params: Params
    is_accepted: Flag
    scores: Array
    is_cut_short: Array
    is_evasive: Array
    shortfall_before: Array
    shortfall_after: Array
    mean_return: Array
    return_change: Array

    @property
    def is_safer(self) -> Array:
        """Whether the candidate falls less short than the incumbent, and not by ending runs early."""
        return (self.shortfall_after < self.shortfall_before) & ~self.is_evasive


class Evidence(NamedTuple):
    """What the parts of a refinement can know.

    Attributes:
        reference: The problem's scales and margins, measured on the original policy.
        cases: K conditions: a fixed sample of the box, one around it, and what the searches have found.
        params: The incumbent's weights.
        scores: [K, C] The incumbent's robustness in each clause of each case. It is inf where that is not known.
        trial: The last candidate's trial.
        rejections: How many candidates in a row have been rejected.

    Example:
        >>> import dpr
        >>> evidence = dpr.loop.init(jax.random.key(0), *dpr.tasks.load("cruise")).evidence
        >>> int(evidence.cases.are(dpr.parts.Kind.SAMPLE).sum()), bool(evidence.lowest < 0)
        (64, True)
    """

    reference: Reference
    cases: Cases
    params: Params
    scores: Array
    trial: Trial
    rejections: Array

    @classmethod
    def first(cls, params: Params, reference: Reference, cases: Cases, scores: Array) -> "Evidence":
        """The evidence about the original policy, before any search."""
        return cls(reference, cases, params, scores, _untested(params, scores), compiler.constant(0, int))

    @property
    def lowest(self) -> Array:
        """The incumbent's lowest known robustness in the box."""
        return self.lowest_of(self.scores)

    def lowest_of(self, scores: Array) -> Array:
        """The lowest of some `scores` [K, C] on the cases in the box."""
        return compiler.numpy().min(scores, where=self.cases.is_in_box[:, None], initial=np.inf)

    def shortfalls(self, scores: Array) -> jax.Array:
        """[K] How far some `scores` [K, C] fall short of the margins. A value above 1 means that the run fails."""
        targets = self.cases.targets(self.reference.margins)
        return jax.vmap(shortfall, (0, 0, None))(scores, targets, self.reference.scales.score)

    def test(self, evaluator: Evaluator, params: Params) -> tuple[Evaluator, Trial]:
        """Run a candidate from every case. No gradient flows through the results."""
        cases = self.cases
        count = (np.arange(1, len(cases.kinds) + 1) * ~cases.are(Kind.EMPTY)).max()  # the free rows come last
        evaluator, runs = evaluator.run(*compiler.without_gradient((params, cases.points, cases.keys, count)))
        return evaluator, _compare(self, runs)._replace(params=params)

    def untested(self, params: Params) -> Trial:
        """The trial of a candidate that is not run at all."""
        return _untested(params, self.scores)

    def after(self, trial: Trial) -> "Evidence":
        """The evidence once a candidate has been accepted or rejected."""
        accepted, rejected = (
            (trial.params, trial.scores, 0 * self.rejections),
            (self.params, self.scores, self.rejections + 1),
        )
        params, scores, rejections = jax.tree.map(
            functools.partial(compiler.numpy().where, trial.is_accepted), accepted, rejected
        )
        trial = trial._replace(is_accepted=rejections == 0)
        return self._replace(params=params, scores=scores, trial=trial, rejections=rejections)

    @property
    def cost_of_including(self) -> int:
        """The most rollouts that `including` makes, but for the repeats that fill up a chunk."""
        return 0 if self.reference.usual is None else NUM_ADDED

    def including(self, evaluator: Evaluator, runs: Runs | Scored) -> tuple[Evaluator, "Evidence"]:
        """Add the most varied failures among the incumbent's `runs`, and then its nearest misses.

        They take the place of the retained cases that it passes best. A near miss never displaces a failure.
        """
        runs, original = _most_varied(evaluator.problem, self.reference.scales.score, Scored.of(runs)), None
        if self.reference.usual is not None:  # how long a run has to last depends on the original policy's
            evaluator, original = evaluator.run(evaluator.policy.params, runs.points, runs.keys)
        cases, scores = _retain(evaluator.problem, self, runs, original)
        return evaluator, self._replace(cases=cases, scores=scores)


def _untested(params: Params, like: Array) -> Trial:
    no, nan, scores = np.array(False), compiler.constant(np.nan, float), np.full(like.shape, np.inf, like.dtype)
    return Trial(params, no, scores, np.zeros(len(like), bool), no, nan, nan, nan, nan)


@compiler.program(is_brief=True)
def _compare(evidence: Evidence, runs: Runs) -> Trial:
    evidence, runs = jax.lax.stop_gradient((evidence, runs))
    cases, reference = evidence.cases, evidence.reference
    changes, is_sample = runs.total - reference.returns, cases.are(Kind.SAMPLE)
    trial = _untested(None, runs.scores)._replace(
        scores=runs.scores,
        shortfall_before=evidence.shortfalls(evidence.scores).mean(),
        shortfall_after=evidence.shortfalls(runs.scores).mean(),
        mean_return=runs.total.mean(where=is_sample),
        return_change=jnp.nan_to_num(changes.mean(where=is_sample & jnp.isfinite(changes))) / reference.scales.total,
    )
    if runs.endings is None or cases.due is None or reference.usual is None:
        return trial
    is_cut = ending.shortness(runs.scores, runs.endings, cases.due) > 0
    # The runs that used to fail are counted apart, or the many safe ones would hide them.
    groups = (cases.is_in_box & cases.due.is_failing, cases.is_in_box & ~cases.due.is_failing)
    among_failing, among_safe = (ending.is_excessive(is_cut, group, reference.usual) for group in groups)
    return trial._replace(is_cut_short=is_cut, is_evasive=among_failing | among_safe)


@compiler.program(is_brief=True)
def _most_varied(problem: Problem, units: jax.Array, runs: Scored) -> Scored:
    lowest = (runs.scores / units[None]).min(1)
    lowest = jnp.where(
        (runs.scores < 0).any(1), jnp.minimum(lowest, -1e-30), lowest
    )  # a failing tie may have been divided to 0
    rows = diverse(runs.points * problem.box.is_free[None], lowest, min(NUM_ADDED, len(lowest)))
    is_repeat = jnp.tril(rows[:, None] == rows[None], -1).any(1)  # if there are too few distinct runs
    runs = jax.tree.map(lambda column: column[rows], runs)
    return runs._replace(scores=jnp.where(is_repeat[:, None], jnp.inf, runs.scores))


@compiler.program(is_brief=True)
def _retain(problem: Problem, evidence: Evidence, runs: Scored, original: Runs | None) -> tuple[Cases, jax.Array]:
    old, usual = evidence.cases, evidence.reference.usual
    due = None
    if original is not None and original.endings is not None and usual is not None:
        due = ending.baseline(problem, usual, original.scores, original.endings)
    new = known.at(
        problem, runs.points, runs.keys, jnp.where((runs.scores < jnp.inf).any(1), Kind.LATEST, Kind.EMPTY), due
    )
    slack = jnp.maximum((evidence.scores / evidence.reference.scales.score[None]).min(1), -1e30)
    slack = jnp.where(old.are(Kind.EMPTY), jnp.inf, jnp.where(old.are(Kind.LATEST, Kind.EARLIER), slack, -jnp.inf))
    rows = jax.lax.top_k(slack, len(runs.points))[1]
    is_needed = (evidence.scores[rows] < 0).any(1) & ~(runs.scores < 0).any(1)
    rows = jnp.where(is_needed | new.are(Kind.EMPTY), len(slack), rows)
    old = old._replace(kinds=jnp.where(old.are(Kind.LATEST), Kind.EARLIER, old.kinds))
    return jax.tree.map(lambda x, added: x.at[rows].set(added, mode="drop"), (old, evidence.scores), (new, runs.scores))
