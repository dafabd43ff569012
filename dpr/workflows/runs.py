"""Batches of rollouts on the host. Every workflow goes through one compiled function per batch size."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import ending, stl
from dpr.evaluate import compiler
from dpr.evaluate.single import simulate
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, judge, rollout
from dpr.verification.cells import Cells
from dpr.workflows.host import concatenate, parallel

MAX_EXAMPLES = 16  # counterexamples that a result lists
_DISTINCT = 1e-3  # of the box's width: closer failures count as one


class Runs(NamedTuple):
    """Results of B rollouts, as NumPy arrays."""

    points: np.ndarray  # [B, D] on the unit cube
    values: np.ndarray  # [B, D] in the box's units
    keys: np.ndarray  # [B, 2] raw key data
    scores: np.ndarray  # [B, C]
    total: np.ndarray  # [B] returns
    digest: np.ndarray  # [B] a checksum of the trajectory
    endings: ending.Ending | None  # [B], if the system has a `done`

    @property
    def score(self) -> np.ndarray:
        return self.scores.min(1)

    def take(self, rows: Any) -> "Runs":
        return jax.tree.map(lambda column: column[rows], self)


@dataclasses.dataclass(frozen=True)
class Counterexample:
    """A run that breaks the specification: `dpr.robustness(problem, policy, env, key)` repeats it."""

    env: dict[str, Any]
    key: jax.Array
    robustness: float

    @property
    def place(self) -> str:
        return ", ".join(f"{name} = {np.array2string(x, 10**6, precision=5)}" for name, x in self.env.items())


def _run(problem: Problem, policy: Policy | None, points: jax.Array, keys: jax.Array) -> Any:
    def one(point: jax.Array, key: jax.Array) -> Any:
        values = problem.box.values(point)
        trace = rollout(problem.system, policy, problem.box.unpack(values), jax.random.wrap_key_data(key))
        return values, *_summary(problem, trace)

    return jax.vmap(one)(points, keys)


@jax.jit
def _summary(problem: Problem, trace: Trace) -> tuple[Any, ...]:
    return *judge(problem, trace), _digest(trace), ending.of(problem, trace)


def _digest(trace: Trace) -> jax.Array:
    bits = (jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in trace.signals.values())
    return sum((x.sum(dtype=jnp.uint32) for x in bits), jnp.uint32(0))


def generator(key: jax.Array, purpose: str) -> np.random.Generator:
    """Host-side randomness, which needs nothing compiled. One key gives independent samples for each purpose."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)), *purpose.encode()])


def fresh_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def run(problem: Problem, policy: Policy | None, points: Any, keys: Any, chunk: int) -> Runs:
    """Roll out every point, `chunk` at a time. The last chunk is padded with repeats."""
    points, count = np.asarray(points, problem.box.low.dtype), len(points)
    rows = (np.arange(count + -count % chunk) % count).reshape(-1, chunk)
    results = concatenate(parallel(lambda row: compiler.jit(_run)(problem, policy, points[row], keys[row]), rows))
    values, *rest = jax.tree.map(lambda column: column[:count], results)
    return Runs(points, values, keys, *rest)


def sample(rng: np.random.Generator, problem: Problem, policy: Policy | None, count: int, chunk: int) -> Runs:
    """Independent runs, uniform on the box."""
    return run(problem, policy, rng.random((count, problem.box.dim)), fresh_keys(rng, count), chunk)


def within(rng: np.random.Generator, problem: Problem, policy: Policy | None, cells: Cells, chunk: int) -> Runs:
    """Runs from the centre of each cell, then from random corners and inner points until a chunk is full."""
    count = len(cells.low)
    rows = np.arange(count + -count % chunk)
    place = rng.random((len(rows), problem.box.dim))
    place = np.where(rows[:, None] < count, 0.5, np.where(rng.random((len(rows), 1)) < 0.5, place.round(), place))
    low, high = cells.take(rows % count)
    return run(problem, policy, low + place * (high - low), fresh_keys(rng, len(rows)), chunk)


def shown(score: Any) -> float:
    """A score as the robustness that users see: a tie is 0."""
    return 0.0 if abs(score) <= np.finfo(score.dtype).tiny else float(score)


def case(problem: Problem, runs: Runs, row: int) -> Counterexample:
    key = jax.random.wrap_key_data(runs.keys[row])
    return Counterexample(problem.box.unpack(runs.values[row]), key, shown(runs.score[row]))


def replay(problem: Problem, policy: Policy | None, example: Counterexample) -> tuple[Runs, Trace]:
    """One run on its own, as `dpr.robustness` makes it, and its trace. In a batch, rounding can differ."""
    trace = simulate(problem, policy, example.env, example.key)
    values = np.asarray(problem.box.pack(example.env))
    point = (values - problem.box.low) / np.where(problem.box.is_free, problem.box.high - problem.box.low, 1)
    row = Runs(point, values, np.asarray(jax.random.key_data(example.key)), *_summary(problem, trace))
    return jax.tree.map(lambda x: np.asarray(x)[None], row), trace


class Replays(NamedTuple):
    """Failing runs of a batch, each run again on its own. Both groups have the worst first."""

    confirmed: tuple[Counterexample, ...] = ()  # failed again
    unconfirmed: tuple[Counterexample, ...] = ()  # passed; here with their robustness in the batch
    trace: Trace | None = None  # of the worst confirmed one

    def merged(self, other: "Replays") -> "Replays":
        confirmed = _worst_first(self.confirmed + other.confirmed)
        trace = self.trace if self.confirmed and self.confirmed[0] is confirmed[0] else other.trace
        return Replays(confirmed, _worst_first(self.unconfirmed + other.unconfirmed), trace)


def replays(problem: Problem, policy: Policy | None, seen: Runs, limit: int = MAX_EXAMPLES) -> Replays:
    """Replay up to `limit` distinct violations: the worst, then each time the most distant."""
    failing, found = seen.take(seen.score < 0), Replays()
    points, distance = failing.points * np.asarray(problem.box.is_free), np.full(len(failing.points), np.inf)
    for turn in range(min(limit, len(points))):
        row = int(np.argmax(distance) if turn else np.argmin(failing.score))
        if distance[row] < _DISTINCT:
            break
        example = case(problem, failing, row)
        alone, trace = replay(problem, policy, example)
        again = dataclasses.replace(example, robustness=shown(alone.score[0]))
        found = found.merged(Replays((again,), (), trace) if alone.score[0] < 0 else Replays((), (example,)))
        distance = np.minimum(distance, np.abs(points - points[row]).max(1))
    return found


def _worst_first(examples: tuple[Counterexample, ...]) -> tuple[Counterexample, ...]:
    return tuple(sorted(examples, key=lambda example: example.robustness))[:MAX_EXAMPLES]


def unconfirmed_note(examples: tuple[Counterexample, ...]) -> str:
    """What to tell the user about runs that failed in a batch only."""
    return (
        f"{len(examples)} run(s) broke the rule in a batch but not when replayed alone, the worst with robustness "
        f"{examples[0].robustness:.4g} at {examples[0].place}. Either rounding decides the outcome there, or the "
        "simulator does not repeat itself"
    )


def explain(problem: Problem, trace: Trace) -> list[str]:
    """Why a run fails, one line for each failing clause."""
    if not trace.is_finite:
        return ["the run is not finite: the simulator or the policy produced NaN or infinity"]
    return [str(violation) for violation in stl.explain(problem.spec, trace.signals, problem.system.dt, is_closed=True)]


@functools.cache
def compiled(method: Any) -> tuple[Any, Any, Any]:
    """A search method's `init`, `ask` and `tell`, compiled apart from any simulator. Keys are raw data."""
    wrap = jax.random.wrap_key_data
    init = jax.jit(lambda key, *args: method.init(wrap(key), *args), static_argnums=2)
    return init, jax.jit(lambda key, *args: method.ask(wrap(key), *args), static_argnums=2), jax.jit(method.tell)
