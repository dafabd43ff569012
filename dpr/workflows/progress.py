"""A refinement in progress: the loop's state and history on the host, in step with a checkpoint if there is one."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpr import batch, loop
from dpr.config import Config
from dpr.evaluate import compiler
from dpr.loop import LoopState, Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.workflows import checkpoint, host, runs, salvage

_MAX_REOPENINGS = 3


class Progress:
    """Starts a run, or takes up the one in `folder`. The problem and the policy are frozen."""

    def __init__(
        self,
        key: jax.Array,
        problem: Problem,
        policy: Policy,
        config: Config,
        demonstrations: Demonstrations | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.key, self.problem, self.policy, self.config, self.shown = key, problem, policy, config, demonstrations
        self.state: LoopState
        self.rounds: Any = None  # a `loop.Round` with a row for each
        self.first: Any = None  # the cases after the first search, which hold the original's counterexamples
        self.reopenings = 0
        self.inherited = 0  # rounds whose history comes from a checkpoint that could not be taken at its word
        self.store = saved = None
        if folder is not None:
            settings = (config.replace(mesh=None), demonstrations)
            self.store = checkpoint.Checkpoints.of(Path(folder).expanduser(), key, problem, policy, settings)
            saved = self.store.load()
        init, arguments = compiler.jit(loop.init), (jax.random.fold_in(key, 0), problem, policy, config)
        if saved is not None and saved.is_trusted:
            state = init.eval_shape(*arguments)
            _, rounds = compiler.jit(loop.advance, 4).eval_shape(key, problem, policy, state, 1, config, demonstrations)
            self.state, self.rounds, self.first = saved.tree(checkpoint.Contents(state, rounds, state.cases))
            self.reopenings, self.inherited = saved.note("reopenings"), saved.note("inherited")
            return
        remains = saved and salvage.read(saved, problem, policy)
        self.state = jax.device_get(init(*arguments))
        if remains:
            self._judge_again(remains)

    def finish(self, progress: bool | None) -> LoopState:
        with host.progress_bar(progress, "refine", self.config.rounds, "round") as bar:
            bar.update(int(self.state.round))
            while Status.of(self.state.status) == Status.RUNNING:
                arguments = (self.key, self.problem, self.policy, self.state, 1, self.config, self.shown)
                self.state, latest = jax.device_get(compiler.jit(loop.advance, 4)(*arguments))
                self.rounds = latest if self.rounds is None else host.concatenate([self.rounds, latest])
                self.first = self.state.cases if self.first is None else self.first
                if self.store:
                    notes = {"reopenings": self.reopenings, "inherited": self.inherited}
                    self.store.save(checkpoint.Contents(self.state, self.rounds, self.first), notes)
                bar.set_postfix_str(f"lowest robustness {runs.shown(latest.robustness[0]):.3g}", refresh=False)
                bar.update()
        return self.state

    def reopen(self, doubts: runs.Runs) -> bool:
        """Go on repairing from these runs, if there is room and if they give the repair something to do."""
        state, config = self.state, self.config
        if self.reopenings >= _MAX_REOPENINGS or state.round + 2 > config.rounds or state.num_rollouts >= config.budget:
            return False
        doubts = doubts.take(np.resize(np.argsort(doubts.score), loop.CAUGHT))
        arguments = (self.problem, self.policy, state, doubts.points, doubts.keys, doubts.scores, config)
        state = jax.device_get(compiler.jit(loop.reopen)(*arguments))
        if Status.of(state.status) != Status.RUNNING:
            return False
        self.state, self.reopenings = state, self.reopenings + 1
        return True

    def _judge_again(self, remains: salvage.Remains) -> None:
        """Put a checkpoint's cases and policies into a new run, and believe none of its results."""
        problem, policy, config = self.problem, self.policy, self.config

        def with_cases(points: np.ndarray, keys: np.ndarray) -> LoopState:
            seen = runs.run(problem, policy, points, keys, batch.cost(problem, policy).chunk)
            return compiler.jit(loop.retain)(problem, policy, self.state, seen.points, seen.keys, seen.scores, config)

        self.first = jax.device_get(with_cases(*remains.first).cases)
        state = jax.device_get(with_cases(*remains.cases))
        # The best policy goes first, so that it stays the result if it is still clean.
        for number, params in (remains.best, (0, policy.params), remains.incumbent):
            if Status.of(state.status) == Status.RUNNING:
                state = state._replace(round=np.asarray(number, state.round.dtype))
                key = jax.random.fold_in(jax.random.fold_in(self.key, 0), number)
                state = jax.device_get(compiler.jit(loop.adopt)(key, problem, policy, state, params, config))
        self.rounds, self.inherited = remains.rounds, len(remains.rounds.is_run)
        self.state = state._replace(
            round=np.asarray(self.inherited, state.round.dtype),
            num_rollouts=state.num_rollouts + remains.rounds.num_rollouts[-1],
            repair=salvage.with_reward(state.repair, remains.reward),
        )
