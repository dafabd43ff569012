"""Many rollouts at once: in chunks of bounded memory, on every core or on several devices.

Axis letters: B runs, D coordinates of the unit cube, C clauses.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpr import ending
from dpr.evaluate import compiler, threads
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, judge, rollout
from dpr.types import Array, PyTree

_CHUNKS_IN_A_CALL = 16  # from the host: enough to hide the cost of a call, and few enough for Ctrl-C to be prompt
_ROWS_IN_A_CALL = 4096  # and no more chunks than fill this, which an accelerator's do one at a time


class Runs(NamedTuple):
    """The results of B rollouts."""

    points: Array  # [B, D] on the unit cube
    values: Array  # [B, D] in the box's units
    keys: Array  # [B, 2] raw data of the simulator's keys
    scores: Array  # [B, C] robustness of each clause, negative exactly when it fails; inf in a row that was not run
    total: Array  # [B] returns
    digest: Array  # [B] a checksum of the trajectory
    endings: ending.Ending | None  # [B], if the system has a `done`

    @property
    def score(self) -> Array:
        """[B] The robustness of the whole rule."""
        return self.scores.min(1)

    def take(self, rows: Array | slice) -> "Runs":
        """Some of the rows."""
        return jax.tree.map(lambda column: column[rows], self)


class Scored(NamedTuple):
    """What it takes to judge B runs and to repeat them."""

    points: Array  # [B, D]
    keys: Array  # [B, 2]
    scores: Array  # [B, C]; inf in a row that is not in use

    @classmethod
    def of(cls, runs: "Runs | Scored") -> "Scored":
        return cls(runs.points, runs.keys, runs.scores)


def outcomes(
    problem: Problem,
    policy: Policy | None,
    points: Array,
    keys: Array,
    chunk: int = 256,
    mesh: Mesh | None = None,
    count: int | Array | None = None,
) -> Runs:
    """Simulate and judge a run at each point, `chunk` at a time. The last chunk is filled up with repeats.

    With a `count`, only the chunks that hold that many of the first rows are run, and there is no gradient.
    """
    size, keys = len(points), key_data(keys)
    rows = np.arange(size + -size % chunk) % size
    if not compiler.is_on_host():
        padded = (jnp.asarray(points, float)[rows], jnp.asarray(keys)[rows]) if size % chunk else (points, keys)
        return _run_chunks(problem, policy, *padded, count, chunk, mesh).take(slice(size))

    # Every call has the same shape, so that one compiled program serves every batch. The cores share the chunks.
    points, keys = np.asarray(points, jnp.result_type(float)), np.asarray(keys)
    num_chunks = math.ceil((size if count is None else count) / chunk)
    capacity = min(max(_ROWS_IN_A_CALL // chunk, 1), _CHUNKS_IN_A_CALL)
    stride = chunk * min(math.ceil(num_chunks / (1 if mesh else threads.num_workers())), capacity)

    def run(start: int) -> Runs:
        taken = rows[start : min(start + stride, num_chunks * chunk)]
        block = np.resize(taken, capacity * chunk)
        runs = _run_chunks(problem, policy, points.take(block, 0), keys.take(block, 0), len(taken), chunk, mesh)
        return runs.take(slice(len(taken)))

    starts = range(0, num_chunks * chunk, stride)
    runs = threads.concatenate(list(map(run, starts)) if mesh else threads.parallel(run, starts))
    if len(runs.points) < size:
        runs = threads.concatenate([runs, _blank(runs, size - len(runs.points))])
    return runs.take(slice(size))


def key_data(keys: Array) -> Array:
    """Raw data [..., 2] for the simulator's keys, from keys of any kind or from such data."""
    is_typed = jax.dtypes.issubdtype(keys.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(keys)[..., -2:] if is_typed else keys


def summarise(problem: Problem, point: jax.Array, values: jax.Array, key: Array, trace: Trace) -> Runs:
    """One run as a row, with no leading axis."""
    bits = (jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in trace.signals.values())
    digest = sum((x.sum(dtype=jnp.uint32) for x in bits), jnp.uint32(0))
    return Runs(point, values, key, *judge(problem, trace), digest, ending.of(problem, trace))


def vmap(function: Callable[..., PyTree], mesh: Mesh | None = None) -> Callable[..., PyTree]:
    """`jax.vmap`, with the batch spread over the devices of a mesh if there is one."""
    if mesh is None:
        return jax.vmap(function)

    def place(tree: PyTree, *axes: tuple[str, ...]) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*axes)))

    def mapped(*args: PyTree) -> PyTree:
        count = len(jax.tree.leaves(args)[0])
        rows = jnp.arange(padded(count, mesh)) % count
        results = jax.vmap(function)(*place(jax.tree.map(lambda x: x[rows], args), mesh.axis_names))
        return jax.tree.map(lambda x: x[:count], place(results))

    return mapped


def padded(count: int, mesh: Mesh | None) -> int:
    """The least size from `count` on that the mesh's devices can share equally."""
    return count + -count % (mesh.size if mesh else 1)


def chunked(function: Callable[..., PyTree], chunk: int, mesh: Mesh | None = None) -> Callable[..., PyTree]:
    """`vmap`, `chunk` rows at a time. The last chunk is filled up with repeats."""

    def mapped(*args: PyTree) -> PyTree:
        count = len(jax.tree.leaves(args)[0])
        if count <= chunk:
            return vmap(function, mesh)(*args)
        rows = np.arange(count + -count % chunk) % count
        chunks = jax.tree.map(lambda x: (x[rows] if count % chunk else x).reshape(-1, chunk, *x.shape[1:]), args)
        results = jax.lax.map(lambda args: vmap(function, mesh)(*args), chunks)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    return mapped


@compiler.program("chunk", "mesh")
def _run_chunks(
    problem: Problem,
    policy: Policy | None,
    points: jax.Array,
    keys: jax.Array,
    count: jax.Array | None,
    chunk: int,
    mesh: Mesh | None,
) -> Runs:
    if count is None or len(points) == chunk:
        return chunked(functools.partial(_run, problem, policy), chunk, mesh)(points, keys)
    problem, policy, points = compiler.without_gradient((problem, policy, points))
    run = jax.jit(vmap(functools.partial(_run, problem, policy), mesh))

    def fill(index: jax.Array, runs: Runs) -> Runs:
        new = run(*(jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk) for x in (points, keys)))
        return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, index * chunk, 0), runs, new)

    blank = _blank(run.eval_shape(points[:chunk], keys[:chunk]), len(points))
    return jax.lax.fori_loop(0, (count + chunk - 1) // chunk, fill, blank)


def _run(problem: Problem, policy: Policy | None, point: jax.Array, key: jax.Array) -> Runs:
    values = problem.box.values(point)
    trace = rollout(problem.system, policy, problem.box.unpack(values), jax.random.wrap_key_data(key))
    return summarise(problem, point, values, key, trace)


def _blank(like: Runs, size: int) -> Runs:
    """Rows that have not been run."""
    full = compiler.numpy().full
    zeros = jax.tree.map(lambda x: full((size, *x.shape[1:]), 0, x.dtype), like)
    return zeros._replace(scores=full(zeros.scores.shape, np.inf, zeros.scores.dtype))
