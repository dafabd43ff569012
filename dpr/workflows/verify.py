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
    failures, example = int((fresh.score < 0).sum()), None
    inert: tuple[str, ...] = ()

    def confirm(seen: runs.Runs) -> Counterexample | None:
        return next((example for example, _ in runs.confirmed(problem, policy, seen, 4) if example), None)

    def refute(cells: Cells) -> Counterexample | None:
        return confirm(runs.within(rng, problem, policy, cells, cost.chunk))

    if search:
        budget = cost.affordable(min(1, timeout / 8), 256, 2**16)
        found = falsify(int(rng.integers(2**31)), problem, policy, budget, progress=progress)
        example, inert = found.counterexamples[0] if found.found else confirm(fresh), found.inert
    if example is None:
        left = timeout - (time.monotonic() - started)
        proof = prove(problem, policy, left, refute if search else lambda cells: None, cells, progress)
        example = proof.counterexample
    else:
        whole = Cells.whole(problem.box.dim)
        proof = Proof(whole.take(slice(0)), whole, np.inf, "")

    status, reason = _judge(problem, policy, proof, example, failures)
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


def _judge(
    problem: Problem, policy: Policy | None, proof: Proof, example: Counterexample | None, failures: int
) -> tuple[VerdictStatus, str]:
    if example is not None:
        return VerdictStatus.FALSIFIED, "; ".join(runs.explain(problem, runs.replay(problem, policy, example)[1]))
    if len(proof.undecided.low):
        return VerdictStatus.UNKNOWN, proof.reason
    if failures:
        return VerdictStatus.UNKNOWN, "the rule holds in real arithmetic, but some floating-point runs break it"
    return VerdictStatus.PROVED, ""


def _claim(problem: Problem) -> str:
    system = problem.system
    return (
        f"'{problem.spec}' holds from every point of {problem.box}, for the simulator as written: "
        f"{system.horizon} steps of {system.dt:g} s, in discrete time and real arithmetic."
    )
