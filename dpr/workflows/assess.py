"""From the loop's last state to the policy and the figures that are reported. `refine` and `sweep` both end here.

Under a budget, each step takes a share of the rollouts that are still left.
"""

from typing import NamedTuple

import jax
import numpy as np

from dpr.evaluate import shares, threads
from dpr.evidence import status
from dpr.evidence.cases import Cases, Kind
from dpr.evidence.state import LoopState
from dpr.evidence.status import Status
from dpr.policy.policy import Policy
from dpr.workflows import harm, host, rescue
from dpr.workflows.runs import MAX_EXAMPLES, Replays, Runner, Runs


class Assessment(NamedTuple):
    """What a row of a sweep needs."""

    status: Status
    fresh: harm.Comparison  # of the original and the chosen policy
    seen: Runs  # all of the chosen policy's runs: the fresh ones, the loop's cases and any others


class Details(NamedTuple):
    """What `refine` reports besides."""

    harm: harm.Harm
    counterexamples: Replays  # of the original
    remaining: Replays  # of the chosen policy
    beyond_saving: rescue.BeyondSaving | None


def default_samples(runner: Runner) -> int:
    return runner.cost.affordable(1.5, 512, 2**16)


def generator(key: jax.Array, reopenings: int = 0) -> np.random.Generator:
    """For the choice that follows each time the loop ends."""
    return host.generator(key, f"check {reopenings}")


def choose(rng: np.random.Generator, runner: Runner, state: LoopState, samples: int) -> Policy:
    """The best policy, or the original itself if a larger sample shows that the best fails more often."""
    original = runner.evaluator.policy
    if state.best.round == 0:
        return original
    best = original.with_params(jax.device_put(state.best.params))
    if Status.of(state.status).is_clean:
        return best
    counts = harm.Counts.of(*harm.paired(rng, runner, best, runner.affordable(samples, shares.CHOICE)))
    return original if counts.after > counts.before else best


def assess(
    key: jax.Array, runner: Runner, state: LoopState, chosen: Policy, samples: int, others: Runs | None = None
) -> Assessment:
    """Measure the chosen policy on fresh samples. They choose nothing, but they can take back a clean status."""
    original, cases = runner.evaluator.policy, state.evidence.cases
    fresh = harm.Comparison.of(host.generator(key, "harm"), runner, chosen, runner.affordable(samples, shares.FRESH))
    seen = threads.concatenate([*filter(None, [_known(runner, chosen, cases, shares.KNOWN), fresh.after, others])])
    is_evasive = fresh.episodes is not None and fresh.episodes.is_evasive
    lowest = np.min([state.best.lowest, seen.scores.min(), -1 if is_evasive else np.inf])
    code = status.decide(lowest, np.array(chosen is not original), cases.is_violated_at_start)
    return Assessment(Status.of(code), fresh, seen)


def details(key: jax.Array, runner: Runner, state: LoopState, chosen: Policy, assessment: Assessment) -> Details:
    """Measure the harm on a wider box too, replay the counterexamples of both policies, and try to save the rest."""
    original, lost = runner.evaluator.policy, None
    if assessment.status in (Status.IMPROVED, Status.NOT_REPAIRED):
        failures = state.evidence.reference.scales, assessment.fresh.after, assessment.seen
        lost = rescue.beyond_saving(host.generator(key, "rescue"), runner, chosen, *failures)
    measured = harm.measure(host.generator(key, "wider"), runner, chosen, assessment.fresh)
    remaining = runner.replays(chosen, assessment.seen, min(MAX_EXAMPLES, (runner.room + 2) // 3))
    seen = [*filter(None, [_known(runner, original, state.first_cases, shares.ORIGINAL), assessment.fresh.before])]
    return Details(measured, runner.replays(original, threads.concatenate(seen)), remaining, lost)


def _known(runner: Runner, policy: Policy, cases: Cases, share: float) -> Runs | None:
    """Runs from the cases in the box. If a share of the room holds too few, those that a search found go first."""
    rows = np.flatnonzero(cases.is_in_box)
    if (count := runner.affordable(len(rows), share)) < len(rows):
        rows = rows[np.argsort(cases.are(Kind.SAMPLE)[rows], stable=True)[:count]]
    return runner.run(policy, cases.points[rows], cases.keys[rows]) if count else None
