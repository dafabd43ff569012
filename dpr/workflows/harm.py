"""Do no harm: the original and the repaired policy, side by side on fresh samples."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dpr import ending
from dpr.evaluate import compiler, shares
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem
from dpr.rollout import Trace
from dpr.types import Array, Params
from dpr.verification.sampling import failure_bound
from dpr.workflows import runs
from dpr.workflows.runs import Runner, Runs

WIDENING = 0.2  # of the box, to see how the policies do just outside it
_DRIFT_RUNS = 64  # each has many states


@dataclasses.dataclass(frozen=True)
class Counts:
    """Both policies ran from the same conditions with the same keys."""

    samples: int
    fixed: int
    still_failing: int
    newly_broken: int

    @classmethod
    def of(cls, before: Runs, after: Runs) -> "Counts":
        was, now = before.score < 0, after.score < 0
        return cls(len(was), int((was & ~now).sum()), int((was & now).sum()), int((~was & now).sum()))

    @property
    def before(self) -> int:
        return self.fixed + self.still_failing

    @property
    def after(self) -> int:
        return self.still_failing + self.newly_broken

    @property
    def has_moved(self) -> bool:
        """Whether most of the runs that fail now used to be safe."""
        return self.newly_broken > self.still_failing


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> "Estimate":
        values = np.asarray(values, float)
        values = values[np.isfinite(values)]
        if len(values) < 2:
            return cls(np.nan, np.nan, np.nan)
        half = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
        return cls(float(values.mean()), float(values.mean() - half), float(values.mean() + half))

    def __str__(self) -> str:
        return f"{self.mean:.5g} ± {self.high - self.mean:.2g}"


@dataclasses.dataclass(frozen=True)
class Episodes:
    """How long the runs in the box last before `done`."""

    length_before: Estimate  # in steps
    length_after: Estimate
    early_before: int  # runs that end before the horizon
    early_after: int
    cut_short: int  # fixed runs that end early, though the rule does not ask for that end
    is_evasive: bool  # whether that is more than the original's own endings explain

    @classmethod
    def of(cls, problem: Problem, before: Runs, after: Runs) -> "Episodes | None":
        if before.endings is None or after.endings is None:
            return None
        lengths = [np.asarray(seen.endings.length) for seen in (before, after) if seen.endings]
        was, now = (int((length < problem.system.horizon).sum()) for length in lengths)
        count, is_evasive = _cut_short(problem, before.scores, before.endings, after.scores, after.endings)
        return cls(Estimate.of(lengths[0]), Estimate.of(lengths[1]), was, now, int(count), bool(is_evasive))


@compiler.program(is_brief=True)
def _cut_short(
    problem: Problem, old_scores: jax.Array, old: ending.Ending, new_scores: jax.Array, new: ending.Ending
) -> tuple[jax.Array, jax.Array]:
    usual = ending.norm(problem, old)
    original = ending.baseline(problem, usual, old_scores, old)
    is_cut = ending.shortness(new_scores, new, original) > 0
    return (is_cut & original.is_failing).sum(), ending.is_excessive(is_cut, original.is_failing, usual)


@dataclasses.dataclass(frozen=True)
class Harm:
    """None of these samples played a part in the repair, or in choosing its result."""

    box: Counts
    wider: Counts  # on the box widened by 20%
    failure_bound: float  # on the repaired policy's failure rate in the box, at 99% confidence
    robustness_before: float  # the lowest in the box
    robustness_after: float
    return_before: Estimate | None  # None if the system has no reward
    return_after: Estimate | None
    return_change: Estimate | None
    drift: float  # RMS change of the action over its usual spread; for a discrete one, the share that changed
    episodes: Episodes | None  # None if the system has no `done`

    def rows(self) -> list[tuple[str, str, str]]:
        """A label, the value before and the value after."""
        rows = []
        for place, counts in (("the box", self.box), ("a box 20% wider", self.wider)):
            rows.append((f"failures in {counts.samples:,} runs on {place}", f"{counts.before:,}", f"{counts.after:,}"))
            changes = f"{counts.fixed:,} / {counts.still_failing:,} / {counts.newly_broken:,}"
            rows.append(("  fixed / still failing / newly broken", "", changes))
        rows.append(("failure rate on the box is at most (99% confidence)", "", f"{self.failure_bound:.2g}"))
        rows.append(("lowest robustness on the box", f"{self.robustness_before:.4g}", f"{self.robustness_after:.4g}"))
        if self.return_change is not None:
            rows.append(("mean return (95% interval)", str(self.return_before), str(self.return_after)))
            rows.append(("  change, paired", "", str(self.return_change)))
        if (episodes := self.episodes) is not None:
            rows.append(("mean episode length (steps)", str(episodes.length_before), str(episodes.length_after)))
            rows.append(("  episodes that end early", f"{episodes.early_before:,}", f"{episodes.early_after:,}"))
        return [*rows, ("action drift", "", f"{self.drift:.3f}")]

    def __str__(self) -> str:
        rows = [("", "before", "after"), *self.rows()]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{label:<{a}}  {before:>{b}}  {after:>{c}}" for label, before, after in rows)


def paired(rng: np.random.Generator, runner: Runner, new: Policy, count: int, **changes: object) -> tuple[Runs, Runs]:
    """Runs of the original policy and of the new one, from the same fresh conditions."""
    old = runner.evaluator.policy
    before = runner.sample(rng, old, count, **changes)
    return before, before if new is old else runner.run(new, before.points, before.keys, **changes)


class Comparison(NamedTuple):
    """The original policy and a new one, from the same fresh conditions of the box."""

    before: Runs
    after: Runs
    drift: float
    episodes: Episodes | None

    @classmethod
    def of(cls, rng: np.random.Generator, runner: Runner, new: Policy, count: int) -> "Comparison":
        before, after = paired(rng, runner, new, count)
        return cls(before, after, drift(runner, new, before), Episodes.of(runner.problem, before, after))


def measure(rng: np.random.Generator, runner: Runner, new: Policy, inside: Comparison) -> Harm:
    """The figures of a comparison inside the box, and those of a smaller one on a wider box."""
    problem, before, after, count = runner.problem, inside.before, inside.after, len(inside.before.points)
    wide = Problem.tree_unflatten(problem.system, (_widened(problem.box), problem.spec))
    counts = Counts.of(before, after)
    returns: list[Estimate | None] = [None] * 3
    if problem.system.reward is not None:
        with np.errstate(invalid="ignore"):
            returns = [Estimate.of(values) for values in (before.total, after.total, after.total - before.total)]
    return Harm(
        counts,
        Counts.of(*paired(rng, runner, new, runner.affordable(max(count // 4, 1), shares.WIDER), problem=wide)),
        failure_bound(counts.after, count),
        runs.shown(before.score.min()),
        runs.shown(after.score.min()),
        returns[0],
        returns[1],
        returns[2],
        inside.drift,
        inside.episodes,
    )


def drift(runner: Runner, new: Policy, starts: Runs) -> float:
    """How much the action changes in the states that the original policy visits from the first of these starts."""
    if new is runner.evaluator.policy:
        return 0.0
    count = runner.cost.within_budget(_DRIFT_RUNS, shares.DRIFT)
    some, is_brief = starts.take(slice(count)), runner.evaluator.is_brief(count)
    after, value = _drift(runner.evaluator, new.params, some.points, some.keys, is_brief=is_brief)
    runner.adopt(after)
    return float(value)


@compiler.program(is_brief=True)
def _widened(box: Box) -> Box:
    return box.widen(WIDENING)


@counting_program()
def _drift(evaluator: Evaluator, params: Params, points: jax.Array, keys: jax.Array) -> tuple[Evaluator, jax.Array]:
    old, envs = evaluator.policy, jax.vmap(evaluator.problem.box.env)(points)

    def actions(trace: Trace, _: jax.Array) -> tuple[jax.Array, ...]:
        decisions = trace.decisions
        return decisions.action, jax.vmap(old.with_params(params))(decisions.obs), trace.is_live & trace.is_finite

    evaluator, (before, after, mask) = evaluator.simulate(old.params, envs, keys, keep=actions)
    before, after, mask = (x.reshape(mask.size, -1) for x in (before, after, mask))
    if not jnp.issubdtype(before.dtype, jnp.inexact):
        return evaluator, (before != after).mean(where=mask)
    spread = before.var(0, where=mask).sum()
    return evaluator, jnp.sqrt(jnp.square(after - before).mean(0, where=mask).sum() / jnp.where(spread > 0, spread, 1))
