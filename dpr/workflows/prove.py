"""Branch and bound: bound cells in batches, cut those that are undecided, and look in them for a real failure."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import numpy as np

from dpr.evaluate import compiler, threads
from dpr.evaluate.snapshot import freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.types import PyTree
from dpr.verification.cells import Cells, partition
from dpr.verification.reach import Reach
from dpr.workflows import host

_MAX_CELLS = 2_000_000  # waiting at once
_BACKENDS = ("cpu", "gpu")  # a TPU only emulates float64, on which the prover's own rounding relies


@dataclasses.dataclass(frozen=True)
class Proof:
    """Cells are in the unit cube. The proved and the undecided ones together cover it."""

    proved: Cells
    undecided: Cells
    lower_bound: float  # on robustness over the proved cells
    reason: str  # why it stopped short, or ""
    compile_seconds: float = 0.0
    run_seconds: float = 0.0

    @classmethod
    def of_nothing(cls, dim: int, reason: str) -> "Proof":
        """The whole cube is undecided."""
        whole = Cells.whole(dim)
        return cls(whole.take(slice(0)), whole, np.inf, reason)


def _batch_size() -> int:
    return 4 if jax.default_backend() == "cpu" else 512


@functools.lru_cache(16)
def _program(structure: PyTree, shapes: tuple[jax.ShapeDtypeStruct, ...], free: tuple[int, ...]) -> jax.stages.Compiled:
    """The bounds for a batch of cells. One serves all problems and policies of the same shape."""
    problem, policy = jax.tree.unflatten(structure, shapes)
    bound = jax.jit(jax.vmap(Reach(problem, policy, free), (None, None, 0, 0)))
    with jax.enable_x64(True):
        cells = jax.ShapeDtypeStruct((_batch_size(), problem.box.dim), np.float64)
        return bound.lower(problem, policy, cells, cells).compile(compiler.options())


def bounder(problem: Problem, policy: Policy | None) -> Callable[[Cells], tuple[np.ndarray, np.ndarray]]:
    """A function from cells to their lower bounds and blame. Raises NotImplementedError if there is none."""
    if (backend := jax.default_backend()) not in _BACKENDS:
        raise NotImplementedError(f"the prover does not cover the rounding of a {backend}: set JAX_PLATFORMS=cpu")
    leaves, structure = jax.tree.flatten(tuple(freeze(problem, policy)))
    leaves = [jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)) for leaf in leaves]
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    program = _program(structure, shapes, tuple(np.flatnonzero(problem.box.is_free).tolist()))
    arguments = jax.tree.unflatten(structure, leaves)

    def bound(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        count = len(cells.low)
        batches = (np.arange(count + -count % _batch_size()) % count).reshape(-1, _batch_size())
        with jax.enable_x64(True):
            parts = threads.parallel(lambda rows: compiler.to_numpy(program(*arguments, *cells.take(rows))), batches)
        lower, blame = threads.concatenate(parts)
        return lower[:count], blame[:count]

    return bound


def prove(
    problem: Problem,
    policy: Policy | None,
    timeout: float,
    refute: Callable[[Cells], bool],
    hints: Cells | None = None,
    progress: bool | None = None,
) -> Proof:
    """The largest cells go first. `timeout` includes compiling, which cannot itself be cut short.

    `refute` is given the cells that a wave leaves undecided, and ends the proof by returning True.
    """
    started, is_free = time.monotonic(), np.asarray(problem.box.is_free)
    whole = Cells.whole(len(is_free))
    none = whole.take(slice(0))
    try:
        bound = bounder(problem, policy)
    except NotImplementedError as error:
        return Proof.of_nothing(len(is_free), str(error))
    compiled = time.monotonic()
    frontier = whole if hints is None else partition(hints, is_free)
    proved, stuck, lowest, is_refuted = [none], [none], np.inf, False
    wave = _batch_size() * threads.num_workers()
    with host.progress_bar(progress, "prove", 100, "%") as bar:
        while len(frontier.low) and not is_refuted and len(frontier.low) < _MAX_CELLS:
            if (before := time.monotonic()) > started + timeout:
                break
            now, later = frontier.take(slice(wave)), frontier.take(slice(wave, None))
            lower, blame = bound(now)
            if len(now.low) == wave and time.monotonic() - before < 0.25:
                wave *= 2
            is_proved = lower > 0
            proved.append(now.take(is_proved))
            lowest = lower[is_proved].min(initial=lowest)
            bar.update(round(100 * proved[-1].volume, 4))
            children, small = now.take(~is_proved).split(blame[~is_proved], is_free)
            stuck.append(small)
            frontier = threads.concatenate([later, children])
            is_refuted = not is_proved.all() and refute(now.take(~is_proved))
    undecided = threads.concatenate([frontier, *stuck])
    reason = "time ran out" if len(frontier.low) else "some cells are too small to cut and still undecided"
    reason = "there are too many undecided cells" if len(frontier.low) >= _MAX_CELLS else reason
    reason = reason if len(undecided.low) and not is_refuted else ""
    times = compiled - started, time.monotonic() - compiled
    return Proof(threads.concatenate(proved), undecided, float(lowest), reason, *times)
