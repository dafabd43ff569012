"""A refinement in progress: the loop's state and history on the host, in step with a checkpoint if there is one."""

import functools
from pathlib import Path

import jax
import numpy as np

from dpr import loop, parts, searching
from dpr.composition import Composition
from dpr.evaluate import compiler, shares, threads
from dpr.evaluate.batch import Runs
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.cases import NUM_ADDED
from dpr.evidence.evidence import Evidence
from dpr.evidence.state import LoopState, Round, record
from dpr.evidence.status import Status
from dpr.falsification import StagedSearch
from dpr.types import PathLike
from dpr.workflows import checkpoint, custom, host, runs, salvage

_MAX_REOPENINGS = 3  # each may be followed by an attempt at a proof, which can take the whole timeout


class Progress:
    """Starts a run, or takes up the one in `folder`.

    If the result `is_verified`, the default search ends with its screen. The verifier has the same later stages, and
    needs them only if it finds no proof.
    """

    def __init__(
        self,
        key: jax.Array,
        evaluator: Evaluator,
        algorithm: Composition,
        folder: PathLike | None = None,
        is_verified: bool = False,
    ) -> None:
        self.key, self.algorithm = key, algorithm.map_parts(custom.prepared)
        self.evaluator = algorithm.for_loop(evaluator)
        self.state: LoopState
        self.rounds: list[Round] = []
        self.reopenings = 0
        self.inherited = 0  # rounds whose history comes from a checkpoint that could not be taken at its word
        self.store = saved = None
        problem, policy = evaluator.problem, evaluator.policy
        if folder is not None:
            settings = self.algorithm.replace(mesh=None)
            self.store = checkpoint.Checkpoints.of(Path(folder).expanduser(), key, problem, policy, settings)
            saved = self.store.load()
        search = algorithm.search
        if is_verified and isinstance(search, StagedSearch) and search == StagedSearch(screen=search.screen):
            self.algorithm = self.algorithm.replace(search=StagedSearch(screen=search.screen, guided_steps=0))
        if saved is not None and saved.is_trusted:
            self._resume(saved)
            return
        remains = saved and salvage.read(saved, problem, policy)
        self.state = loop.init(key, problem, policy, self.algorithm)
        if remains:
            self._judge_again(remains)

    @property
    def history(self) -> Round:
        """A row for each round so far."""
        return threads.concatenate(self.rounds)

    @property
    def is_spent(self) -> bool:
        """Whether there are too few rollouts left for another round."""
        return bool(self.algorithm.is_spent(self.evaluator.replace(count=self.state.num_rollouts), self.state.evidence))

    def finish(self, progress: bool | None) -> LoopState:
        """Run rounds until the loop ends."""
        key = parts.keys(self.key, self.state.round)[0]
        compiling = functools.partial(self._compile_repair, key, self.state)
        with (
            host.progress_bar(progress, "refine", self.algorithm.rounds, "round") as bar,
            threads.meanwhile(compiling),
        ):
            bar.update(int(self.state.round))
            while self.state.is_running:
                self.state, latest = loop.step(
                    self.key, self.evaluator.problem, self.evaluator.policy, self.state, self.algorithm
                )
                self.rounds.append(jax.tree.map(lambda x: np.asarray(x)[None], latest))
                if self.store:
                    notes = {"reopenings": self.reopenings, "inherited": self.inherited}
                    self.store.save(checkpoint.Contents(self.state, self.history), notes)
                bar.set_postfix_str(f"lowest robustness {runs.shown(latest.robustness):.3g}", refresh=False)
                bar.update()
        return self.state

    def reopen(self, seen: Runs) -> bool:
        """Go on repairing from these runs of the result, if there is room and if they fail or lack the margin."""
        state = self.state
        is_spent = state.round + 2 > self.algorithm.rounds or self.is_spent
        if self.reopenings >= _MAX_REOPENINGS or is_spent or (seen.scores >= state.evidence.reference.margins).all():
            return False
        lowest = seen.take(np.resize(np.argsort(seen.score), NUM_ADDED))
        evaluator, evidence = state.evidence.including(self.evaluator.replace(count=state.num_rollouts), lowest)
        self.state = state._replace(
            status=compiler.constant(Status.RUNNING.code, int),
            idle_rounds=0 * state.idle_rounds,
            num_rollouts=evaluator.count,
            evidence=evidence,
            best=state.best._replace(lowest=np.minimum(state.best.lowest, seen.score.min())),
        )
        self.reopenings += 1
        return True

    @compiler.dry_run()
    def _compile_repair(self, key: jax.Array, state: LoopState) -> None:
        """If a known case fails, the repair will be needed as soon as the search is over."""
        if state.is_running and state.evidence.lowest < 0:
            self.algorithm.repair.step(key, state.repair, self.evaluator, state.evidence)

    def _resume(self, saved: checkpoint.Saved) -> None:
        def contents(key: jax.Array) -> checkpoint.Contents:
            state = loop.init(key, self.evaluator.problem, self.evaluator.policy, self.algorithm)
            return checkpoint.Contents(state, record(state, state, state))

        self.state, history = saved.tree(jax.eval_shape(contents, self.key))
        self.rounds, self.reopenings, self.inherited = [history], saved.note("reopenings"), saved.note("inherited")

    def _judge_again(self, remains: salvage.Remains) -> None:
        """Put a checkpoint's cases and policies into a new run, and believe none of its results."""
        state, original = self.state, self.evaluator.policy.params
        # A budget is not charged for the stored rounds, which may have used more than all of it.
        stored = remains.rounds.num_rollouts[-1] if self.evaluator.limit is None else 0
        evaluator = self.evaluator.replace(count=state.num_rollouts + stored)

        def with_cases(points: np.ndarray, keys: np.ndarray) -> Evidence:
            nonlocal evaluator
            rows = slice(-evaluator.cost.within_budget(len(points), shares.CASES), None)
            (evaluator, seen), evidence = evaluator.run(original, points[rows], keys[rows]), self.state.evidence
            for start in range(0, len(seen.points), NUM_ADDED):
                evaluator, evidence = evidence.including(evaluator, seen.take(slice(start, start + NUM_ADDED)))
            return evidence

        first_cases, state = with_cases(*remains.first).cases, state._replace(evidence=with_cases(*remains.cases))
        # The best policy goes first, so that it stays the result if it is still clean.
        for number, params in (remains.best, (0, original), remains.incumbent):
            if state.is_running and evaluator.room >= self.algorithm.reserves(evaluator, state.evidence)[0]:
                evaluator, trial = state.evidence.test(evaluator, params)
                evidence = state.evidence.after(trial._replace(is_accepted=True))
                state = state._replace(
                    round=compiler.constant(number, int), evidence=evidence, is_searched=np.array(False)
                )
                key = parts.keys(self.key, 0)[1]
                evaluator, state, is_cut_off = searching.search(key, evaluator, self.algorithm.search, state)
                state = state.reviewed(not is_cut_off, is_cut_off)
        self.rounds, self.inherited = [remains.rounds], len(remains.rounds.is_run)
        self.state = state._replace(
            round=compiler.constant(self.inherited, int),
            num_rollouts=evaluator.count,
            first_cases=first_cases,
            repair=salvage.with_reward(state.repair, remains),
        )
