"""`verify`: search, sample and prove, and say exactly what that shows."""

import dataclasses
import enum
import numbers
import time
from typing import Any

import numpy as np

from dpr import batch
from dpr.errors import InputError
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import as_policy, freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.verification.cells import Cells
from dpr.verification.sampling import failure_bound
from dpr.workflows import checks, runs
from dpr.workflows.falsify import falsify
from dpr.workflows.prove import Proof, prove
from dpr.workflows.runs import Counterexample

_MAX_REPLAYS = 4  # of the failing runs in one batch: a verdict needs only one to fail again


class VerdictStatus(enum.StrEnum):
    PROVED = "proved"
    FALSIFIED = "falsified"
    UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """What is known about a policy on a box. Only the prover says `proved`."""

    status: VerdictStatus
    claim: str  # what `proved` means for this problem
    lower_bound: float  # on robustness over the whole box; -inf unless proved
    proved_volume: float  # share of the box
    failure_bound: float  # on the failure rate for uniform conditions, from fresh samples alone
    confidence: float  # of `failure_bound`
    num_failures: int
    num_samples: int
    counterexample: Counterexample | None
    unconfirmed: tuple[Counterexample, ...]  # runs that failed in a batch, but passed when replayed alone
    reason: str  # why the status is not `proved`
    inert: tuple[str, ...]  # conditions whose value made no difference to the trajectory
    proof: Proof  # the proved and the undecided cells
    problem: Problem
    policy: Policy | None
    judged: "Verdict | None" = None  # the same with `problem` and `policy` frozen as they were judged

    def __repr__(self) -> str:
        percent = np.floor(1e4 * self.proved_volume) / 100
        headline = {
            VerdictStatus.PROVED: f"robustness is at least {self.lower_bound:.4g}. {self.claim}",
            VerdictStatus.FALSIFIED: self.reason,
            VerdictStatus.UNKNOWN: f"{self.reason}. {percent:g}% of the box is proved.",
        }[self.status]
        return (
            f"{self.status}: {headline}\n{self.num_failures:,} of {self.num_samples:,} fresh samples fail, so the "
            f"failure rate is at most {self.failure_bound:.3g} at {100 * self.confidence:g}% confidence."
        )


def verify(
    key: Any,
    problem: Problem,
    policy: Any = None,
    timeout: float = 120.0,
    *,
    confidence: float = 0.99,
    samples: int | None = None,
    search: bool = True,
    cells: Cells | None = None,
    progress: bool | None = None,
) -> Verdict:
    """Try to falsify the specification, then to prove it for every point of the box within `timeout` seconds.

    `samples` fresh uniform runs give `failure_bound`. `cells` from an earlier proof are bounded again, not
    trusted. `search=False` leaves the status to the prover alone, which then never looks for a counterexample.
    """
    started = time.monotonic()
    checks.positive("timeout", timeout, numbers.Real)
    checks.num_rollouts("samples", samples, problem)
    key, given = as_key(key), (problem, as_policy(policy))
    problem, policy = frozen = freeze(*given)
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}")
    if cells is not None and np.shape(cells.low)[1:] != (problem.box.dim,):
        raise InputError(f"the cells do not have the box's {problem.box.dim} coordinate(s)")
    rng, cost = runs.generator(key, "verify"), batch.cost(problem, policy)
    samples = cost.affordable(min(1, timeout / 8), 256, 2**17) if samples is None else samples
    fresh = runs.sample(rng, problem, policy, samples, cost.chunk)
    replays = runs.Replays()
    inert: tuple[str, ...] = ()

    def confirm(seen: runs.Runs) -> Counterexample | None:
        nonlocal replays
        if search and not replays.confirmed:
            replays = replays.merged(runs.replays(problem, policy, seen, _MAX_REPLAYS))
        return replays.confirmed[0] if replays.confirmed else None

    def refute(cells: Cells) -> Counterexample | None:
        return confirm(runs.within(rng, problem, policy, cells, cost.chunk)) if search else None

    if search:
        budget = cost.affordable(min(1, timeout / 8), 256, min(2**16, checks.most_rollouts(problem)))
        found = falsify(int(rng.integers(2**31)), problem, policy, budget, progress=progress)
        inert, replays = found.inert, runs.Replays(found.counterexamples, found.unconfirmed, found.trace)
    if (example := confirm(fresh)) is None:
        proof = prove(problem, policy, timeout - (time.monotonic() - started), refute, cells, progress)
    else:
        proof = Proof.of_nothing(problem.box.dim, "", example)
    verdict = conclude(problem, policy, proof, fresh, confidence, inert, replays)
    return dataclasses.replace(verdict, problem=given[0], policy=frozen.thawed(given[1]), judged=verdict)


def conclude(
    problem: Problem,
    policy: Policy | None,
    proof: Proof,
    fresh: runs.Runs,
    confidence: float,
    inert: tuple[str, ...],
    replays: runs.Replays,
) -> Verdict:
    """The verdict from an attempt at a proof, independent uniform runs, and the failing runs that were replayed."""
    failures, samples = int((fresh.score < 0).sum()), len(fresh.score)
    example = next(iter(replays.confirmed), None)
    if problem.is_for_all_time and proof.proved.volume:  # a cell that is safe up to the horizon is not proved
        proof = Proof.of_nothing(problem.box.dim, _beyond_horizon(problem, proof), example)
    if example is not None:
        assert replays.trace is not None
        status, reason = VerdictStatus.FALSIFIED, "; ".join(runs.explain(problem, replays.trace))
    elif replays.unconfirmed:
        status, reason = VerdictStatus.UNKNOWN, runs.unconfirmed_note(replays.unconfirmed)
    elif len(proof.undecided.low) or failures:
        status, reason = VerdictStatus.UNKNOWN, proof.reason or "some of the fresh samples break the rule"
    else:
        status, reason = VerdictStatus.PROVED, ""
    return Verdict(
        status=status,
        claim=_claim(problem),
        lower_bound=runs.shown(np.float64(proof.lower_bound)) if status == VerdictStatus.PROVED else -np.inf,
        proved_volume=proof.proved.volume,
        failure_bound=failure_bound(failures, samples, confidence),
        confidence=confidence,
        num_failures=failures,
        num_samples=samples,
        counterexample=example,
        unconfirmed=replays.unconfirmed,
        reason=reason,
        inert=inert,
        proof=proof,
        problem=problem,
        policy=policy,
    )


def _beyond_horizon(problem: Problem, proof: Proof) -> str:
    share = np.floor(1e4 * proof.proved.volume) / 100 if len(proof.undecided.low) else 100
    return (
        f"a window to inf asks for all time, which a finite horizon cannot show. {share:g}% of the box is safe for "
        f"the first {problem.system.horizon * problem.system.dt:g} s; to ask only that, write end in place of inf"
    )


def _claim(problem: Problem) -> str:
    system = problem.system
    return (
        f"'{problem.spec}' holds from every point of {problem.box}, for the simulator as it executes, "
        f"floating-point rounding included: {system.horizon} steps of {system.dt:g} s, in discrete time."
    )
