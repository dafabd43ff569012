"""`falsify`: look for conditions in which a policy breaks the specification."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpr import batch
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import as_policy, freeze
from dpr.falsification import Bayes, Corners, Halton, Method, Pulses, as_method, polish
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, outcome
from dpr.workflows import checks, runs
from dpr.workflows.host import concatenate, progress_bar
from dpr.workflows.runs import Counterexample, Runs

_DEAR = 2048  # with a budget up to this, every rollout is chosen with care
_SINGLY = 256  # and up to this, one at a time


@dataclasses.dataclass(frozen=True, repr=False)
class Falsification:
    """What a search saw. `robustness`, `env` and `key` belong to its worst run, violation or not."""

    found: bool
    robustness: float
    env: dict[str, np.ndarray]
    key: jax.Array
    num_rollouts: int
    counterexamples: tuple[Counterexample, ...]  # distinct, worst first; each was replayed alone
    unconfirmed: tuple[Counterexample, ...]  # runs that failed in a batch, but passed when replayed alone
    inert: tuple[str, ...]  # conditions whose value made no difference to the trajectory
    problem: Problem
    policy: Policy | None
    runs: Runs  # every rollout of the search
    trace: Trace | None  # of the worst counterexample
    judged: "Falsification | None" = None  # the same with `problem` and `policy` frozen as they were in the search

    @functools.cached_property
    def explanation(self) -> list[str]:
        """Which clauses the worst counterexample breaks, when, and by how much."""
        return [] if self.trace is None else runs.explain((self.judged or self).problem, self.trace)

    @property
    def notes(self) -> list[str]:
        return self.explanation + ([runs.unconfirmed_note(self.unconfirmed)] if self.unconfirmed else [])

    def __repr__(self) -> str:
        verdict = "No counterexample that replays" if self.unconfirmed else "No counterexample"
        verdict = f"{len(self.counterexamples)} counterexample(s)" if self.found else verdict
        place = Counterexample(self.env, self.key, self.robustness).place
        lines = [f"{verdict} in {self.num_rollouts:,} rollouts.", f"Lowest robustness {self.robustness:.4g} at {place}"]
        return "\n".join(lines + self.notes)


def falsify(
    key: Any,
    problem: Problem,
    policy: Any = None,
    budget: int | None = None,
    *,
    method: Method | str | None = None,
    stop_early: bool = True,
    progress: bool | None = None,
) -> Falsification:
    """Search the box for the lowest robustness (Eq. 1), in at most `budget` rollouts.

    By default: corners, a low-discrepancy screen as large as the budget allows, a gradient polish and Bayesian
    optimisation. `method` runs one method alone instead. The search ends with the first batch that
    holds a counterexample, unless `stop_early` is false. The default budget is a few seconds' worth.
    """
    checks.num_rollouts("budget", budget, problem)
    key, policy = as_key(key), as_policy(policy)
    frozen = freeze(problem, policy)
    cost = batch.cost(*frozen)
    budget = cost.affordable(10, 256, 2**18) if budget is None else budget
    with progress_bar(progress, "falsify", budget, "rollout") as bar:
        size = 1 if budget <= _SINGLY else 4 if budget <= _DEAR else min(cost.chunk, 2 ** int(np.log2(budget / 32)))
        search = _Search(runs.generator(key, "falsify"), *frozen, int(budget), size, stop_early, bar)
        inert = search.probe()
        if method is None:
            search.by_default()
        else:
            search.follow(as_method(method), budget)
    found = search.result(inert)
    return dataclasses.replace(found, problem=problem, policy=frozen.thawed(policy), judged=found)


def inert_conditions(rng: np.random.Generator, problem: Problem, policy: Policy | None) -> tuple[str, ...]:
    """The conditions whose value makes no difference to the trajectory, with a warning that names them."""
    chunk = batch.cost(problem, policy).chunk
    allowed = max(chunk, 2 * problem.box.dim + 2)
    return _probe(rng, problem, lambda points, keys: runs.run(problem, policy, points, keys, chunk), allowed)


def _probe(rng: np.random.Generator, problem: Problem, evaluate: Callable[..., Runs], allowed: int) -> tuple[str, ...]:
    """Move each coordinate alone, from a few points, in at most `allowed` rollouts."""
    free = np.flatnonzero(problem.box.is_free)
    trials = min(allowed // (len(free) + 1), 16)
    if trials < 2 or not len(free):
        return ()
    points = np.repeat(rng.random((trials, 1, problem.box.dim)), len(free) + 1, axis=1)
    points[:, 1 + np.arange(len(free)), free] = points[:, 0, free] < 0.5
    keys = np.repeat(runs.fresh_keys(rng, trials), len(free) + 1, axis=0)
    result = evaluate(points.reshape(len(keys), -1), keys)
    digests = result.digest.reshape(trials, -1)
    is_inert = (digests[:, 1:] == digests[:, :1]).all(0) & ~np.isneginf(result.score).all()
    inert = tuple(problem.box.labels[i] for i in free[is_inert])
    if inert:
        warnings.warn(f"no effect on any signal or action in {trials} trials: {', '.join(inert)}", stacklevel=4)
    return inert


@dataclasses.dataclass
class _Search:
    """Spends a budget, `size` rollouts at a time, and keeps every result."""

    rng: np.random.Generator
    problem: Problem
    policy: Policy | None
    budget: int
    size: int
    stop_early: bool
    bar: Any
    spent: int = 0
    states: dict[Method, tuple[Any, int]] = dataclasses.field(default_factory=dict)  # with the batches told
    seen: list[Runs] = dataclasses.field(default_factory=list)
    replays: runs.Replays = runs.Replays()

    @property
    def left(self) -> int:
        """Rollouts to search with. Some are kept back to replay counterexamples."""
        if self.stop_early and self.replays.confirmed:
            return 0
        reserve = min(self.budget // 8 + 1, runs.MAX_EXAMPLES) if not self.stop_early else 1
        return self.budget - self.spent - (reserve if self.budget > 1 else 0)

    def evaluate(self, points: Any, keys: np.ndarray | None = None) -> Runs:
        keys = runs.fresh_keys(self.rng, len(points)) if keys is None else keys
        result = runs.run(self.problem, self.policy, points, keys, self.size)
        self.seen.append(result)
        self.spend(len(points) + -len(points) % self.size)
        if self.stop_early and (result.score < 0).any():
            self.confirm(result)
        return result

    def spend(self, count: int) -> None:
        self.spent += count
        self.bar.update(count)

    def confirm(self, seen: Runs) -> None:
        """Replay distinct violations alone."""
        is_alone = self.budget == 1  # the only rollout already ran alone
        limit = min(runs.MAX_EXAMPLES, self.budget - self.spent + is_alone)
        latest = runs.replays(self.problem, self.policy, seen, limit)
        self.spend(0 if is_alone else len(latest.confirmed + latest.unconfirmed))
        self.replays = self.replays.merged(latest)

    def probe(self) -> tuple[str, ...]:
        """Look for inert conditions, if that takes little of the budget."""
        allowed = self.budget // 10 if self.budget > _DEAR else min(self.budget // 10, 32)
        return _probe(self.rng, self.problem, self.evaluate, allowed)

    def follow(self, method: Method, limit: int, count: int | None = None) -> None:
        """Let one method spend up to `limit` rollouts, `count` at a time."""
        count = count or self.size
        if min(limit, self.left) < self.size:
            return
        init, ask, tell = runs.compiled(method)
        state, told = self.states.get(method, (None, 0))
        if state is None:
            state = init(runs.fresh_keys(self.rng, 1)[0], self.problem.box.is_free, len(self.problem.clauses))
        if isinstance(method, Bayes) and self.seen[told:]:  # it learns from the other stages: the lowest and the latest
            seen = concatenate(self.seen[told:])
            lowest = np.argsort(seen.scores, axis=0, kind="stable").ravel()[: method.capacity // 2]
            rows = list(dict.fromkeys([*lowest, *range(len(seen.points))[::-1][: method.capacity]]))[: method.capacity]
            state = tell(state, seen.points[rows], seen.scores[rows])
        end = self.spent + limit
        while (room := min(end - self.spent, self.left)) >= self.size:
            state, points = ask(runs.fresh_keys(self.rng, 1)[0], state, count)
            result = self.evaluate(np.asarray(points)[: room - room % self.size])
            state = tell(state, result.points, result.scores)
        self.states[method] = state, len(self.seen)

    def by_default(self) -> None:
        free = int(np.sum(self.problem.box.is_free))
        sizes = tuple(math.prod(shape) for _, shape in self.problem.box.shapes)
        has_signals = free > 16 and max(sizes) >= 8  # long arrays, as of a disturbance in time
        if self.budget <= _DEAR:
            self.follow(Corners(), min(2**free, max(self.budget // 16, min(self.budget // 3, 8), 1), 32))
            self.follow(Pulses(sizes) if has_signals else Halton(), min(self.budget // 16, 16))
            while self.left >= self.size:
                self.follow(Bayes(), 48 if has_signals else self.left)
                self.follow(Pulses(sizes), 64)
            return
        self.follow(Corners(), min(max(2**free, self.size), self.budget // 8))
        self.follow(Pulses(sizes), self.budget // 4 * has_signals)
        guided = min(self.budget // 4, 32 * self.size)
        self.follow(Halton(), self.left - guided, min(16 * self.size, 2**16))
        self.polish()
        self.follow(Bayes(), self.left, min(self.size, 32))

    def polish(self) -> None:
        if self.left < 8 * polish.STEPS + self.size:
            return
        seen = concatenate(self.seen)
        lowest = seen.take(np.argsort(seen.score)[: min(8, self.size)])
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # the simulator has no gradient
            points = _polish(self.problem, self.policy, lowest.points, lowest.keys)
            self.spend(len(points) * polish.STEPS)
            self.evaluate(points, lowest.keys)

    def result(self, inert: tuple[str, ...]) -> Falsification:
        seen = concatenate(self.seen)
        if not self.stop_early:
            self.confirm(seen)
        examples, unconfirmed, trace = self.replays
        worst = examples[0] if examples else runs.case(self.problem, seen, seen.score.argmin())
        summary = (bool(examples), worst.robustness, worst.env, worst.key, self.spent)
        return Falsification(*summary, examples, unconfirmed, inert, self.problem, self.policy, seen, trace)


@jax.jit
def _polish(problem: Problem, policy: Policy | None, points: jax.Array, keys: jax.Array) -> jax.Array:
    def descend(point: jax.Array, key: jax.Array) -> jax.Array:
        return polish.polish(lambda x: outcome(problem, policy, x, jax.random.wrap_key_data(key)).score, point)

    return jax.vmap(descend)(points, keys)
