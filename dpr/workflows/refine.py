"""`refine`: run the compiled loop a round at a time, then measure what it did."""

import dataclasses
import numbers
import os
from typing import Any

import numpy as np

from dpr import batch
from dpr.config import Config
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import Snapshot, as_policy
from dpr.loop import Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair import irl
from dpr.repair.demonstrations import Demonstrations
from dpr.workflows import assess, checks, host, runs
from dpr.workflows.falsify import inert_conditions
from dpr.workflows.progress import Progress
from dpr.workflows.result import Refinement, unresolved
from dpr.workflows.verify import Verdict, conclude, verify


def refine(
    key: Any,
    problem: Problem,
    policy: Any,
    config: Config | None = None,
    *,
    demonstrations: Demonstrations | None = None,
    prove: bool = False,
    timeout: float = 60.0,
    samples: int | None = None,
    devices: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Refinement:
    """Repair the policy until the search finds no violation (Eqs. 1 to 4). Keywords change fields of `Config`.

    With `prove`, the result is verified for up to `timeout` seconds, and the repair goes on from any
    counterexample or undecided cells. `samples` fresh runs measure the harm done. `devices` share the rollouts.
    A run saves itself in the folder `checkpoint` after each round, and resumes from it.
    """
    checks.positive("timeout", timeout, numbers.Real)
    checks.num_rollouts("samples", samples, problem)
    (config or Config()).replace(**settings).check_sizes()
    key, given = as_key(key), (problem, as_policy(policy))
    problem, policy = checks.as_trainable(*given)
    config = checks.as_config(problem, policy, config, settings).replace(mesh=host.mesh(devices))
    demonstrations = checks.as_demonstrations(problem, policy, demonstrations)
    samples = samples or assess.default_samples(problem, policy)
    run = Progress(key, problem, policy, config, demonstrations, checkpoint)
    inert_conditions(runs.generator(key, "probe"), problem, policy)

    while True:
        run.finish(progress)
        rng, verdict = assess.generator(key, run.reopenings), None
        choice = assess.choose(rng, problem, policy, run.state, samples)
        if prove:
            verdict = verify(int(rng.integers(2**31)), problem, choice.policy, timeout, samples=256, progress=progress)
        doubts = _doubts(rng, verdict) if verdict and choice.status in assess.CLEAN else None
        # A thin margin is widened once only: each attempt at a proof may take the whole timeout.
        if doubts is None or (run.reopenings and doubts.score.min() > 0) or not run.reopen(doubts):
            break
    # Only now are the reported samples drawn, so that they decide nothing.
    assessment = assess.assess(key, problem, policy, run.state, choice, samples, doubts)
    return _thawed(_result(run, choice.policy, assessment, verdict), *given)


def _result(run: Progress, chosen: Policy, assessment: assess.Assessment, verdict: Verdict | None) -> Refinement:
    problem, state, rounds = run.problem, run.state, run.rounds
    before = runs.replays(problem, run.policy, assess.known(problem, run.policy, run.first))
    after = runs.replays(problem, chosen, assessment.seen)
    if verdict is not None:  # with all that has been seen since
        replays = after.merged(runs.Replays(unconfirmed=verdict.unconfirmed))
        if (example := verdict.counterexample) is not None:
            replays = replays.merged(runs.Replays((example,), (), runs.replay(problem, chosen, example)[1]))
        verdict = conclude(problem, chosen, verdict.proof, assessment.after, verdict.confidence, verdict.inert, replays)
    columns = {name: column for name, column in rounds._asdict().items() if name not in ("params", "is_run")}
    for name in ("robustness", "robustness_after"):
        columns[name] = np.array([runs.shown(score) for score in columns[name]])
    notes = _notes(run, assessment)
    for whose, replays in (("the original", before), ("the result", after)):
        if replays.unconfirmed:
            notes.append(f"With {whose}, {runs.unconfirmed_note(replays.unconfirmed)}.")
    return Refinement(
        policy=chosen,
        status=assessment.status,
        history={"round": np.arange(len(rounds.is_run)), **columns},
        harm=assessment.harm,
        counterexamples=before.confirmed,
        remaining=after.confirmed,
        unconfirmed=after.unconfirmed,
        unresolved=unresolved(problem, assessment.seen),
        notes=tuple(notes),
        verdict=verdict,
        learned=state.repair.reward if irl.has_learned(state.repair.reward_fit) else None,
        num_rollouts=int(state.num_rollouts),
        first_return=float(state.reference.outcome.total[: run.config.sample].mean()),
        original=run.policy,
        problem=problem,
        config=run.config,
        weights=rounds.params,
    )


def _notes(run: Progress, assessment: assess.Assessment) -> list[str]:
    """What stood in the way, and what to try."""
    status, episodes, notes = assessment.status, assessment.harm.episodes, []
    advice = "If such an end is wanted, ask for it in the rule, as in 'and eventually finished'."
    if status == Status.VIOLATED_AT_START:
        notes.append("Some starts break the rule before the policy acts: shrink the box, or start the window later.")
    if status == Status.DIVERGED:
        notes.append("Some runs reach NaN or infinity: check the policy's weights, the time step and the box.")
    if status not in assess.CLEAN and run.state.allowance == 1:
        notes.append("Safer policies were rejected for losing return; raise return_tolerance to allow them.")
    if status not in assess.CLEAN and run.state.evasions:
        notes.append(f"Policies were rejected for meeting the rule by ending episodes early. {advice}")
    if episodes and episodes.is_evasive:
        notes.append(f"{episodes.cut_short:,} of the fixed runs meet the rule by ending early. {advice}")
    if run.inherited:
        notes.append(
            f"The first {run.inherited} round(s) are from a checkpoint that could not be matched to this problem. "
            "Their history is as it was stored; the policies and cases were judged again."
        )
    return notes


def _thawed(result: Refinement, problem: Problem, policy: Policy | None) -> Refinement:
    """The result with the user's own problem and policy function."""
    original = Snapshot(result.problem, result.original).thawed(policy)
    chosen = original if result.policy is result.original else Snapshot(result.problem, result.policy).thawed(policy)
    verdict = result.verdict and dataclasses.replace(
        result.verdict, problem=problem, policy=chosen, judged=result.verdict
    )
    return dataclasses.replace(
        result, policy=chosen, original=original, problem=problem, verdict=verdict, judged=result
    )


def _doubts(rng: np.random.Generator, verdict: Verdict) -> runs.Runs | None:
    """Runs that speak against a clean search: the verdict's counterexample, or a sample of its undecided cells."""
    problem, policy = verdict.problem, verdict.policy
    if verdict.counterexample is not None:
        return runs.replay(problem, policy, verdict.counterexample)[0]
    cells = verdict.proof.undecided.take(slice(1024))
    if not len(cells.low) or not verdict.proof.run_seconds:  # if the prover could not start, no margin would help
        return None
    return runs.within(rng, problem, policy, cells, batch.cost(problem, policy).chunk)
