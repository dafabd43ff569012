"""`refine`: run the loop a round at a time, then measure what it did."""

import dataclasses
import numbers
from collections.abc import Sequence

import jax
import numpy as np

from dpr import ending, parts
from dpr.composition import Composition, Setting
from dpr.config import Settings, compose
from dpr.evaluate import shares, threads
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import PolicyLike, as_policy, thawed
from dpr.evidence.cases import Kind
from dpr.evidence.state import STALL
from dpr.evidence.status import Status
from dpr.falsification import StagedSearch
from dpr.garbage import seldom_collected
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.types import PathLike, Seed
from dpr.workflows import assess, checks, host, runs, verify
from dpr.workflows.falsify import probe
from dpr.workflows.progress import Progress
from dpr.workflows.result import Refinement, unresolved
from dpr.workflows.runs import Runner

_MAX_CELLS = 1024  # of the undecided ones, in which to look for thin margins


@seldom_collected()
def refine(
    key: Seed,
    problem: Problem,
    policy: PolicyLike,
    config: Settings = None,
    *,
    demonstrations: Demonstrations | None = None,
    prove: bool = False,
    timeout: float = 60.0,
    samples: int | None = None,
    devices: Sequence[jax.Device] | None = None,  # type: ignore[valid-type]
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **settings: Setting,
) -> Refinement:
    """Repair the policy until the search finds no violation (Eqs. 1 to 4).

    Args:
        key: A seed or a JAX key.
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path or a Flax module.
        config: A `dpr.Config` or the result of `dpr.refinement`. None gives the defaults.
        demonstrations: Runs for the repair to learn from.
        prove: Whether to verify the result. The repair then goes on from any counterexample or undecided cells.
        timeout: The seconds for each attempt at a proof.
        samples: The number of fresh runs that measure the harm done. The default is a second or two's worth.
        devices: Devices to share the rollouts, such as `jax.devices()`.
        checkpoint: A folder in which the run saves itself after each round, and from which it resumes.
        progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.
        **settings: Changes to `config`: any setting, or another `search`, `repair` or `accept` part.

    Returns:
        A `Refinement`, which has the repaired `policy`, its `status`, the `harm` done and the `history`.

    Example:
        >>> import dpr
        >>> str(refine(0, *dpr.tasks.load("cruise")).status)
        'repaired'
    """
    checks.positive("timeout", timeout, numbers.Real)
    checks.num_rollouts("samples", samples, problem)
    settings |= {} if demonstrations is None else {"demonstrations": demonstrations}
    settings |= {} if devices is None else {"mesh": host.mesh(devices)}
    algorithm = compose(config).replace(**settings).checked()
    key, policy = as_key(key), as_policy(policy)
    evaluator, algorithm = checks.fitted(checks.trainable(problem, policy), algorithm)
    runner, verifier = Runner(evaluator), Runner(evaluator.keeping(algorithm.share(1 - shares.VERIFIER)))
    with threads.meanwhile(lambda: _compile_last_step(key, evaluator, algorithm, prove)):
        run = Progress(key, evaluator, algorithm, checkpoint, is_verified=prove)
        warn_of_inert_conditions(key, runner)
        run.finish(progress)
    samples = samples or assess.default_samples(runner)

    while True:
        state, rng = run.state, assess.generator(key, run.reopenings)
        runner.leave(state.num_rollouts + prove * algorithm.share(shares.VERIFIER))
        chosen = assess.choose(rng, runner, state, samples)
        attempt = (
            verify.attempt(as_key(int(rng.integers(2**31))), verifier, chosen, timeout, progress) if prove else None
        )
        cases = (
            _verifier_cases(rng, verifier, chosen, attempt) if attempt and Status.of(state.status).is_clean else None
        )
        # A thin margin is widened once only: each attempt at a proof may take the whole timeout.
        if cases is None or (run.reopenings and cases.score.min() > 0) or not run.reopen(cases):
            break
        run.finish(progress)
    runner.evaluator = runner.evaluator.replace(count=runner.evaluator.count + verifier.count)
    runner.leave(run.state.num_rollouts)
    # Only now are the reported samples drawn, so that they decide nothing.
    assessment = assess.assess(key, runner, run.state, chosen, samples, cases)
    return _thawed(_result(run, runner, algorithm, chosen, assessment, attempt), problem, policy)


def _compile_last_step(key: jax.Array, evaluator: Evaluator, algorithm: Composition, prove: bool) -> None:
    """The prover, or else the later stages of the search. Neither is needed until the repair is over."""
    if prove:
        verify.compile_if_quick(evaluator)
    elif isinstance(algorithm.search, StagedSearch):
        algorithm.search.plan(evaluator).compile_later_stages(parts.keys(key, 0)[0], evaluator, evaluator.policy.params)


def warn_of_inert_conditions(key: jax.Array, runner: Runner) -> None:
    allowed = runner.affordable(max(runner.evaluator.chunk, 2 * runner.problem.box.dim + 2), shares.PROBE)
    probe(host.generator(key, "probe"), runner, runner.evaluator.policy, allowed, runner.evaluator.chunk)


def _result(
    run: Progress,
    runner: Runner,
    algorithm: Composition,
    chosen: Policy,
    assessment: assess.Assessment,
    attempt: verify.Attempt | None,
) -> Refinement:
    problem, state, rounds, verdict = runner.problem, run.state, run.history, None
    details = assess.details(run.key, runner, state, chosen, assessment)
    if attempt is not None:  # with all that has been seen since
        attempt = attempt._replace(replays=details.remaining.merged(attempt.replays))
        verdict = verify.conclude(problem, chosen, attempt, assessment.fresh.after)
    columns = {name: column for name, column in rounds._asdict().items() if name not in ("params", "is_run")}
    for name in ("robustness", "robustness_after"):
        columns[name] = np.array([runs.shown(score) for score in columns[name]])
    return Refinement(
        policy=chosen,
        status=assessment.status,
        history={"round": np.arange(len(rounds.is_run)), **columns},
        harm=details.harm,
        counterexamples=details.counterexamples.confirmed,
        remaining=details.remaining.confirmed,
        unconfirmed=details.remaining.unconfirmed,
        unresolved=unresolved(problem, assessment.seen),
        beyond_saving=details.beyond_saving,
        notes=tuple(_notes(run, assessment.status, details)),
        verdict=verdict,
        num_rollouts=int(state.num_rollouts) + runner.count,
        first_return=float(state.evidence.reference.returns[state.evidence.cases.are(Kind.SAMPLE)].mean()),
        original=runner.evaluator.policy,
        problem=problem,
        config=algorithm,
        weights=rounds.params,
        repair_state=state.repair,
    )


def _notes(run: Progress, status: Status, details: assess.Details) -> list[str]:
    """What stood in the way, and what to try."""
    episodes, notes = details.harm.episodes, []
    if status == Status.VIOLATED_AT_START:
        notes.append("Some starts break the rule before the policy acts: shrink the box, or start the window later.")
    if status == Status.DIVERGED:
        notes.append("Some runs reach NaN or infinity: check the policy's weights, the time step and the box.")
    if not status.is_clean and hasattr(run.algorithm.accept, "notes"):
        notes += run.algorithm.accept.notes(run.state.accept)
    if episodes and episodes.is_evasive:
        notes.append(f"{episodes.cut_short:,} of the fixed runs meet the rule by ending early. {ending.ADVICE}")
    if details.beyond_saving is not None:
        notes.append(str(details.beyond_saving))
    if status in (Status.IMPROVED, Status.NOT_REPAIRED):
        notes += _limits_reached(run, is_explained=bool(notes))
    if (counts := details.harm.box).has_moved:
        notes.append(
            f"The failures have moved: {counts.newly_broken:,} of the {counts.after:,} fresh runs that fail were safe "
            "under the original policy."
        )
    if run.inherited:
        notes.append(
            f"The first {run.inherited} round(s) are from a checkpoint that could not be matched to this problem. "
            "Their history is as it was stored; the policies and cases were judged again."
        )
    for whose, replays in (("the original", details.counterexamples), ("the result", details.remaining)):
        if replays.unconfirmed:
            notes.append(f"With {whose}, {runs.unconfirmed_note(replays.unconfirmed)}.")
    return notes


def _limits_reached(run: Progress, is_explained: bool) -> list[str]:
    """Why the loop stopped. If it stopped by itself and another note says what binds, there is nothing to add."""
    rounds, budget = run.algorithm.rounds, run.algorithm.budget
    if Status.of(run.state.status).is_clean:
        missed = "The last search missed failures that the report found; raise screen, or budget if there is one."
        return [] if is_explained else [missed]
    if run.state.is_stalled:
        advice = "larger updates, such as groups=32 and sample=512, may let it go on"
        return [] if is_explained else [f"The repair stopped after {STALL} rounds with no progress; {advice}."]
    if run.state.round >= rounds:
        return [f"The repair used all of its {rounds:,} round(s); raise rounds to let it go on."]
    if run.evaluator.limit is not None:
        return [f"The repair was held to a budget of {budget:,.0f} rollouts; raise budget to let it go on."]
    return ["The repair used its default number of rollouts; set a budget to let it go on."] if run.is_spent else []


def _thawed(result: Refinement, problem: Problem, policy: Policy | None) -> Refinement:
    """The result with the user's own problem and policy function."""
    original = thawed(result.original, policy)
    chosen = original if result.policy is result.original else thawed(result.policy, policy)
    verdict = result.verdict and dataclasses.replace(
        result.verdict, problem=problem, policy=chosen, judged=result.verdict
    )
    return dataclasses.replace(
        result, policy=chosen, original=original, problem=problem, verdict=verdict, judged=result
    )


def _verifier_cases(
    rng: np.random.Generator, runner: Runner, policy: Policy, attempt: verify.Attempt
) -> runs.Runs | None:
    """Runs that speak against a clean search: the verifier's counterexample, or a sample of its undecided cells."""
    if attempt.replays.confirmed:
        return runner.replay(policy, attempt.replays.confirmed[0])[0] if runner.room else None
    cells = attempt.proof.undecided.take(slice(_MAX_CELLS))
    if not len(cells.low) or not attempt.proof.run_seconds:  # if the prover could not start, no margin would help
        return None
    return runner.within(rng, policy, cells)
