"""`verify`: search, sample and prove, and say exactly what that shows."""

import dataclasses
import enum
import numbers
import time
from typing import Any

import numpy as np

from dpr import batch
from dpr.errors import InputError
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.verification.cells import Cells
from dpr.verification.sampling import failure_bound
from dpr.workflows import checks, runs
from dpr.workflows.falsify import falsify
from dpr.workflows.prove import Proof, prove
from dpr.workflows.runs import Counterexample

_ROUNDING = "the rule holds in real arithmetic, but some floating-point runs break it"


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
    reason: str  # why the status is not `proved`
    inert: tuple[str, ...]  # conditions whose value made no difference to the trajectory
    proof: Proof  # the proved and the undecided cells
    problem: Problem
    policy: Policy | None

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
    key, policy = checks.as_key(key), checks.as_policy(problem, policy)
    checks.positive("timeout", timeout, numbers.Real)
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}")
    if cells is not None and np.shape(cells.low)[1:] != (problem.box.dim,):
        raise InputError(f"the cells do not have the box's {problem.box.dim} coordinate(s)")
    rng, cost = runs.generator(key, "verify"), batch.cost(problem, policy)
    samples = cost.affordable(min(1, timeout / 8), 256, 2**17) if samples is None else samples
    checks.positive("samples", samples)
    fresh = runs.sample(rng, problem, policy, samples, cost.chunk)
    example, has_failed = None, False
    inert: tuple[str, ...] = ()

    def refute(cells: Cells) -> Counterexample | None:
        return _confirm(problem, policy, runs.within(rng, problem, policy, cells, cost.chunk))

    if search:
        budget = cost.affordable(min(1, timeout / 8), 256, 2**16)
        found = falsify(int(rng.integers(2**31)), problem, policy, budget, progress=progress)
        example = found.counterexamples[0] if found.found else _confirm(problem, policy, fresh)
        inert, has_failed = found.inert, bool((found.runs.score < 0).any())
    if example is None:
        left = timeout - (time.monotonic() - started)
        proof = prove(problem, policy, left, refute if search else lambda cells: None, cells, progress)
        example = proof.counterexample
    else:
        whole = Cells.whole(problem.box.dim)
        proof = Proof(whole.take(slice(0)), whole, np.inf, "")

    proof = dataclasses.replace(proof, counterexample=example, reason=proof.reason or _ROUNDING * has_failed)
    return conclude(problem, policy, proof, fresh, confidence, inert, search)


def conclude(
    problem: Problem,
    policy: Policy | None,
    proof: Proof,
    fresh: runs.Runs,
    confidence: float,
    inert: tuple[str, ...],
    search: bool = True,
) -> Verdict:
    """The verdict from an attempt at a proof and independent uniform runs."""
    failures, samples = int((fresh.score < 0).sum()), len(fresh.score)
    example = proof.counterexample or (_confirm(problem, policy, fresh) if search else None)
    if example is not None:
        status, trace = VerdictStatus.FALSIFIED, runs.replay(problem, policy, example)[1]
        reason = "; ".join(runs.explain(problem, trace))
    elif len(proof.undecided.low) or proof.reason or failures:
        status, reason = VerdictStatus.UNKNOWN, proof.reason or _ROUNDING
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
        reason=reason,
        inert=inert,
        proof=proof,
        problem=problem,
        policy=policy,
    )


def _confirm(problem: Problem, policy: Policy | None, seen: runs.Runs) -> Counterexample | None:
    return next((example for example, _ in runs.confirmed(problem, policy, seen, 4) if example), None)


def _claim(problem: Problem) -> str:
    system = problem.system
    return (
        f"'{problem.spec}' holds from every point of {problem.box}, for the simulator as written: "
        f"{system.horizon} steps of {system.dt:g} s, in discrete time and real arithmetic."
    )
