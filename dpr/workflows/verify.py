"""`verify`: search, sample and prove, and say exactly what that shows."""

import dataclasses
import enum
import numbers
import time
from typing import NamedTuple

import jax
import numpy as np

from dpr.errors import InputError
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import PolicyLike, as_policy, thawed
from dpr.garbage import seldom_collected
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.types import Seed
from dpr.verification.cells import Cells
from dpr.verification.sampling import failure_bound
from dpr.workflows import checks, host, runs
from dpr.workflows.falsify import Search
from dpr.workflows.prove import Proof, bounder, prove
from dpr.workflows.runs import Counterexample, Runner

CONFIDENCE = 0.99
_MAX_REPLAYS = 4  # of the failing runs in one batch: a verdict needs only one to fail again
_QUICK_OPERATIONS = 300  # in a rollout; the prover compiles one this small in about the time that a search takes
_QUICK_CELLS = 2048  # undecided ones, after which a proof is no longer a quick one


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


class Attempt(NamedTuple):
    """What the search and the prover found."""

    proof: Proof
    replays: runs.Replays
    inert: tuple[str, ...]


@seldom_collected()
def verify(
    key: Seed,
    problem: Problem,
    policy: PolicyLike = None,
    timeout: float = 120.0,
    *,
    confidence: float = CONFIDENCE,
    samples: int | None = None,
    search: bool = True,
    cells: Cells | None = None,
    progress: bool | None = None,
) -> Verdict:
    """Prove the specification for every point of the box, or find a counterexample, or say that neither was done.

    Args:
        key: A seed or a JAX key.
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path, a Flax module, a function of the observation, or None.
        timeout: The seconds after which the prover stops. Compiling counts, but cannot be cut short.
        confidence: That of the bound on the failure rate.
        samples: The number of fresh uniform runs from which that bound comes. The default is a second's worth.
        search: False leaves the status to the prover alone, which then never looks for a counterexample.
        cells: Those of an earlier proof, to start from. They are bounded again, not trusted.
        progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.

    Returns:
        A `Verdict`, whose `status` is "proved", "falsified" or "unknown".

    Example:
        >>> import dpr
        >>> str(verify(0, *dpr.tasks.load("cruise")).status)
        'falsified'
    """
    started = time.monotonic()
    checks.positive("timeout", timeout, numbers.Real)
    checks.num_rollouts("samples", samples, problem)
    key, policy = as_key(key), as_policy(policy)
    runner = Runner(Evaluator.of(problem, policy))
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}")
    if cells is not None and np.shape(cells.low)[1:] != (problem.box.dim,):
        raise InputError(f"the cells do not have the box's {problem.box.dim} coordinate(s)")
    frozen, samples = runner.evaluator.policy, samples or runner.cost.affordable(min(1, timeout / 8), 256, 2**17)
    fresh = runner.sample(host.generator(key, "verify"), frozen, samples)
    if search:
        found = attempt(key, runner, frozen, timeout, progress, cells, fresh, started)
    else:
        proof = prove(runner.problem, frozen, started + timeout - time.monotonic(), lambda _: False, cells, progress)
        found = Attempt(proof, runs.Replays(), ())
    verdict = conclude(runner.problem, frozen, found, fresh, confidence)
    return dataclasses.replace(verdict, problem=problem, policy=thawed(frozen, policy), judged=verdict)


def compile_if_quick(evaluator: Evaluator) -> None:
    """Compile the prover ahead of need, unless that takes so long that it would be a pity to find it needless."""
    if evaluator.cost.operations <= _QUICK_OPERATIONS:
        bounder(evaluator.problem, evaluator.policy)


def attempt(
    key: jax.Array,
    runner: Runner,
    policy: Policy | None,
    timeout: float,
    progress: bool | None,
    cells: Cells | None = None,
    fresh: runs.Runs | None = None,
    started: float | None = None,
) -> Attempt:
    """Search and prove, until there is a counterexample or a proof. `fresh` are runs that have been made already.

    A proof of the run as it executes makes the search needless, so a proof that may be quick goes first.
    """
    problem, deadline = runner.problem, (started or time.monotonic()) + timeout
    budget = runner.cost.affordable(min(1, timeout / 8), 256, min(2**16, checks.most_rollouts(problem)))
    budget = max(runner.affordable(budget, 1 / 2), 2)  # one to search with, if there is room, and one to replay
    rng, search, num_undecided = host.generator(key, "refute"), Search(key, runner, policy, budget), 0

    def is_refuted(seen: runs.Runs | None) -> bool:
        if seen is not None and not search.replays.confirmed:
            search.replays = search.replays.merged(runner.replays(policy, seen, _MAX_REPLAYS))
        if runner.cost.operations > _QUICK_OPERATIONS or num_undecided > _QUICK_CELLS:
            search.finish(progress)
        return bool(search.replays.confirmed)

    def refute(cells: Cells) -> bool:
        nonlocal num_undecided
        num_undecided += len(cells.low)
        return is_refuted(runner.within(rng, policy, cells))

    proof = Proof.of_nothing(problem.box.dim, "")
    if not is_refuted(fresh) and not refute(proof.undecided):
        proof = prove(problem, policy, deadline - time.monotonic(), refute, cells, progress)
        if len(proof.undecided.low):
            search.finish(progress)
    return Attempt(proof, search.replays, search.inert)


def conclude(
    problem: Problem, policy: Policy | None, found: Attempt, fresh: runs.Runs, confidence: float = CONFIDENCE
) -> Verdict:
    """The verdict from an attempt at a proof, and from independent uniform runs."""
    failures, samples, (proof, replays, inert) = int((fresh.score < 0).sum()), len(fresh.score), found
    example = next(iter(replays.confirmed), None)
    if problem.is_for_all_time and proof.proved.volume:  # a cell that is safe up to the horizon is not proved
        proof = Proof.of_nothing(problem.box.dim, _beyond_horizon(problem, proof))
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
        lower_bound=runs.shown(np.array(proof.lower_bound)) if status == VerdictStatus.PROVED else -np.inf,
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
