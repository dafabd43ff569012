"""`refine`: run the compiled loop a round at a time, then measure what it did."""

import functools
import numbers
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpr import batch, loop
from dpr.config import Config
from dpr.loop import LoopState, Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.workflows import checks, harm, host, runs
from dpr.workflows.checkpoint import Checkpoints, fingerprints
from dpr.workflows.falsify import inert_conditions
from dpr.workflows.result import Refinement, unresolved
from dpr.workflows.verify import Verdict, conclude, verify

_CLEAN = (Status.REPAIRED, Status.ALREADY_SAFE)
_MAX_REOPENINGS = 3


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
    key, policy = checks.as_key(key), checks.as_trainable(problem, policy)
    checks.positive("timeout", timeout, numbers.Real)
    config = checks.as_config(problem, policy, config, settings).replace(mesh=host.mesh(devices))
    demonstrations = checks.as_demonstrations(problem, policy, demonstrations)
    samples = batch.cost(problem, policy).affordable(1.5, 512, 2**16) if samples is None else samples
    checks.positive("samples", samples)
    inert_conditions(runs.generator(key, "probe"), problem, policy)

    run = _Run(key, problem, policy, config, demonstrations, checkpoint)
    while True:
        run.finish(progress)
        rng, verdict = runs.generator(key, f"check {run.reopenings}"), None
        status, result = run.choose(rng, samples)
        if prove:
            verdict = verify(int(rng.integers(2**31)), problem, result, timeout, samples=256, progress=progress)
        doubts = _doubts(rng, verdict) if verdict and status in _CLEAN else None
        # A thin margin is widened once only: each attempt at a proof may take the whole timeout.
        if doubts is None or (run.reopenings and doubts.score.min() > 0) or not run.reopen(doubts):
            break
    # Only now are the reported samples drawn, so that they decide nothing.
    measured, fresh = harm.measure(runs.generator(key, "harm"), problem, policy, result, samples)
    verdict = verdict and conclude(problem, result, verdict.proof, fresh, verdict.confidence, verdict.inert)
    return run.report(status, result, measured, host.concatenate([fresh, *filter(None, [doubts])]), verdict)


@functools.cache
def _compiled() -> tuple[Any, Any, Any]:
    jit = functools.partial(jax.jit, compiler_options=host.compiler_options())
    return jit(loop.init), jit(loop.advance, static_argnums=4), jit(loop.reopen)


class _Run:
    """The loop's state and history, kept in step with a checkpoint if there is one."""

    def __init__(
        self, key: jax.Array, problem: Problem, policy: Policy, config: Config, shown: Any, folder: Any
    ) -> None:
        self.key, self.problem, self.policy, self.config, self.shown = key, problem, policy, config, shown
        self.state: LoopState
        self.rounds: Any = None
        self.store, self.reopenings, self.first = None, 0, None
        init, advance, _ = _compiled()
        arguments = (jax.random.fold_in(key, 0), problem, policy, config)
        if folder is not None:
            self.store = Checkpoints(
                Path(folder), fingerprints(key, problem, policy, (config.replace(mesh=None), shown))
            )
            state = init.eval_shape(*arguments)
            like = (*advance.eval_shape(key, problem, policy, state, 1, config, shown), state.cases)
            if saved := self.store.restore(like):
                (self.state, self.rounds, self.first), self.reopenings = saved[0], saved[1]["reopenings"]
                return
        self.state = jax.device_get(init(*arguments))

    def finish(self, progress: bool | None) -> None:
        with host.progress_bar(progress, "refine", self.config.rounds, "round") as bar:
            bar.update(int(self.state.round))
            while Status.of(self.state.status) == Status.RUNNING:
                arguments = (self.key, self.problem, self.policy, self.state, 1, self.config, self.shown)
                self.state, latest = jax.device_get(_compiled()[1](*arguments))
                self.rounds = latest if self.rounds is None else host.concatenate([self.rounds, latest])
                self.first = self.state.cases if self.first is None else self.first
                if self.store:
                    self.store.save((self.state, self.rounds, self.first), {"reopenings": self.reopenings})
                bar.set_postfix_str(f"lowest robustness {runs.shown(latest.robustness[0]):.3g}", refresh=False)
                bar.update()

    def choose(self, rng: np.random.Generator, samples: int) -> tuple[Status, Policy]:
        """The best policy, unless a larger sample shows that it fails more often than the original."""
        status, best = Status.of(self.state.status), self.policy.with_params(self.state.best.params)
        if self.state.best.round == 0:
            return status, self.policy
        if status not in _CLEAN:
            counts = harm.Counts.of(*harm.paired(rng, self.problem, self.policy, best, samples))
            if counts.after > counts.before:
                return Status.NOT_REPAIRED if status == Status.IMPROVED else status, self.policy
        return status, best

    def reopen(self, doubts: runs.Runs) -> bool:
        """Go on repairing from these runs, if there is room and if they give the repair something to do."""
        state, config = self.state, self.config
        if self.reopenings >= _MAX_REOPENINGS or state.round + 2 > config.rounds or state.num_rollouts >= config.budget:
            return False
        doubts = doubts.take(np.resize(np.argsort(doubts.score), loop.CAUGHT))
        state = jax.device_get(_compiled()[2](self.problem, state, doubts.points, doubts.keys, doubts.scores, config))
        if Status.of(state.status) != Status.RUNNING:
            return False
        self.state, self.reopenings = state, self.reopenings + 1
        return True

    def known(self, cases: Any, policy: Policy) -> runs.Runs:
        """The policy's runs from those of the loop's cases that are inside the box."""
        count: Any = self.config.sample
        rows = np.r_[:count, 2 * count + np.flatnonzero(np.isfinite(cases.targets[2 * count :, 0]))]
        return runs.run(
            self.problem, policy, cases.points[rows], cases.keys[rows], batch.cost(self.problem, policy).chunk
        )

    def report(self, status: Status, result: Policy, measured: harm.Harm, fresh: runs.Runs, verdict: Any) -> Refinement:
        problem, rounds = self.problem, self.rounds
        seen = host.concatenate([self.known(self.state.cases, result), fresh])
        before = runs.counterexamples(problem, self.policy, self.known(self.first, self.policy))
        after = runs.counterexamples(problem, result, seen)
        if status in _CLEAN and (seen.score < 0).any():
            status = Status.NOT_REPAIRED if result is self.policy else Status.IMPROVED
        columns = {name: column for name, column in rounds._asdict().items() if name not in ("params", "is_run")}
        for name in ("robustness", "robustness_after"):
            columns[name] = np.array([runs.shown(score) for score in columns[name]])
        notes = _NOTES.get(status, ())
        if status not in _CLEAN and self.state.allowance == 1:
            notes += ("Safer policies were rejected for losing return; raise return_tolerance to allow them.",)
        return Refinement(
            policy=result,
            status=status,
            history={"round": np.arange(len(rounds.is_run)), **columns},
            harm=measured,
            counterexamples=before,
            remaining=after,
            unresolved=unresolved(problem, seen),
            notes=notes,
            verdict=verdict,
            reward=self.state.repair.reward,
            num_rollouts=int(self.state.num_rollouts),
            first_return=float(self.state.reference.outcome.total[: self.config.sample].mean()),
            original=self.policy,
            problem=problem,
            config=self.config,
            weights=rounds.params,
        )


_NOTES: dict[Status, tuple[str, ...]] = {
    Status.VIOLATED_AT_START: (
        "Some starts break the rule before the policy acts: shrink the box, or start the window later.",
    ),
    Status.DIVERGED: ("Some runs reach NaN or infinity: check the policy's weights, the time step and the box.",),
}


def _doubts(rng: np.random.Generator, verdict: Verdict) -> runs.Runs | None:
    """Runs that speak against a clean search: the verdict's counterexample, or a sample of its undecided cells."""
    problem, policy = verdict.problem, verdict.policy
    if (example := verdict.counterexample) is not None:
        values, trace = problem.box.pack(example.env), runs.replay(problem, policy, example)[1]
        row = (problem.box.point(values), values, jax.random.key_data(example.key), runs.judged(problem, trace))
        return runs.Runs(*(np.asarray(x)[None] for x in (*row, trace.total, np.uint32(0))))
    cells = verdict.proof.undecided.take(slice(1024))
    if not len(cells.low) or not verdict.proof.run_seconds:  # if the prover could not start, no margin would help
        return None
    return runs.within(rng, problem, policy, cells, batch.cost(problem, policy).chunk)
