"""From the loop's last state to the policy and the status that are reported. `refine` and `sweep` both end here."""

from typing import NamedTuple

import jax
import numpy as np

from dpr import batch
from dpr.loop import RETAINED, LoopState, Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.reference import Cases
from dpr.workflows import harm, host, runs

CLEAN = (Status.REPAIRED, Status.ALREADY_SAFE)


class Choice(NamedTuple):
    status: Status
    policy: Policy  # the original itself, if nothing beat it


class Assessment(NamedTuple):
    status: Status
    harm: harm.Harm
    before: runs.Runs  # the original's, on fresh samples
    after: runs.Runs  # the chosen policy's, on the same
    seen: runs.Runs  # all of the chosen policy's: those, the loop's cases and any others


def default_samples(problem: Problem, policy: Policy) -> int:
    return batch.cost(problem, policy).affordable(1.5, 512, 2**16)


def generator(key: jax.Array, reopenings: int = 0) -> np.random.Generator:
    """For the choice that follows each time the loop ends."""
    return runs.generator(key, f"check {reopenings}")


def choose(rng: np.random.Generator, problem: Problem, original: Policy, state: LoopState, samples: int) -> Choice:
    """The best policy, unless a larger sample shows that it fails more often than the original."""
    status, best = Status.of(state.status), original.with_params(state.best.params)
    if state.best.round == 0:
        return Choice(status, original)
    if status not in CLEAN:
        counts = harm.Counts.of(*harm.paired(rng, problem, original, best, samples))
        if counts.after > counts.before:
            return Choice(Status.NOT_REPAIRED if status == Status.IMPROVED else status, original)
    return Choice(status, best)


def assess(
    key: jax.Array,
    problem: Problem,
    original: Policy,
    state: LoopState,
    choice: Choice,
    samples: int,
    others: runs.Runs | None = None,
) -> Assessment:
    """Measure the chosen policy on fresh samples. They choose nothing, but they can take back a clean status."""
    measured, before, after = harm.measure(runs.generator(key, "harm"), problem, original, choice.policy, samples)
    seen = host.concatenate([known(problem, choice.policy, state.cases), after, *filter(None, [others])])
    status = choice.status
    if status in CLEAN and ((seen.score < 0).any() or (measured.episodes and measured.episodes.is_evasive)):
        status = Status.NOT_REPAIRED if choice.policy is original else Status.IMPROVED
    return Assessment(status, measured, before, after, seen)


def known(problem: Problem, policy: Policy, cases: Cases) -> runs.Runs:
    """The policy's runs from those of the loop's cases that are inside the box."""
    first = len(cases.points) - RETAINED  # half of those before lie around the box
    rows = np.r_[: first // 2, first + np.flatnonzero(np.isfinite(cases.targets[first:, 0]))]
    return runs.run(problem, policy, cases.points[rows], cases.keys[rows], batch.cost(problem, policy).chunk)
