"""Branch and bound: bound cells in batches, cut those that are undecided, and look in them for a real failure."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpr.evaluate import compiler
from dpr.evaluate.snapshot import freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.verification.cells import Cells, partition
from dpr.verification.reach import Reach
from dpr.workflows import host
from dpr.workflows.runs import Counterexample

_MAX_CELLS = 2_000_000  # waiting at once


@dataclasses.dataclass(frozen=True)
class Proof:
    """Cells are in the unit cube. The proved and the undecided ones together cover it."""

    proved: Cells
    undecided: Cells
    lower_bound: float  # on robustness over the proved cells
    reason: str  # why it stopped short, or ""
    counterexample: Counterexample | None = None
    compile_seconds: float = 0.0
    run_seconds: float = 0.0

    @classmethod
    def of_nothing(cls, dim: int, reason: str, counterexample: Counterexample | None = None) -> "Proof":
        """The whole cube is undecided."""
        whole = Cells.whole(dim)
        return cls(whole.take(slice(0)), whole, np.inf, reason, counterexample)


def _batch_size() -> int:
    return 4 if jax.default_backend() == "cpu" else 512


@functools.lru_cache(16)
def _compiled(structure: Any, shapes: tuple[Any, ...], free: tuple[int, ...]) -> Any:
    """Compiled once for all problems and policies of the same shape."""
    problem, policy = jax.tree.unflatten(structure, shapes)
    bound = jax.jit(jax.vmap(Reach(problem, policy, free), (None, None, 0, 0)))
    with jax.enable_x64(True):
        cells = jax.ShapeDtypeStruct((_batch_size(), problem.box.dim), np.float64)
        return bound.lower(problem, policy, cells, cells).compile(compiler.options())


def bounder(problem: Problem, policy: Policy | None) -> Callable[[Cells], tuple[np.ndarray, np.ndarray]]:
    """A function from cells to their lower bounds and blame. Raises NotImplementedError if there is none."""
    leaves, structure = jax.tree.flatten(tuple(freeze(problem, policy)))
    leaves = [jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)) for leaf in leaves]
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    compiled = _compiled(structure, shapes, tuple(np.flatnonzero(problem.box.is_free).tolist()))
    arguments = jax.tree.unflatten(structure, leaves)

    def bound(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        count = len(cells.low)
        batches = (np.arange(count + -count % _batch_size()) % count).reshape(-1, _batch_size())
        with jax.enable_x64(True):
            lower, blame = host.concatenate(
                host.parallel(lambda rows: compiled(*arguments, *cells.take(rows)), batches)
            )
        return lower[:count], blame[:count]

    return bound


def prove(
    problem: Problem,
    policy: Policy | None,
    timeout: float,
    refute: Callable[[Cells], Counterexample | None],
    hints: Cells | None = None,
    progress: bool | None = None,
) -> Proof:
    """The largest cells go first. `timeout` includes compiling, which cannot itself be cut short."""
    started, is_free = time.monotonic(), np.asarray(problem.box.is_free)
    whole = Cells.whole(len(is_free))
    none = whole.take(slice(0))
    try:
        bound = bounder(problem, policy)
    except NotImplementedError as error:
        return Proof.of_nothing(len(is_free), str(error))
    compiled = time.monotonic()
    frontier = whole if hints is None else partition(hints, is_free)
    proved, stuck, lowest, example = [none], [none], np.inf, None
    wave = _batch_size() * host.num_workers()
    with host.progress_bar(progress, "prove", 100, "%") as bar:
        while len(frontier.low) and example is None and len(frontier.low) < _MAX_CELLS:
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
            frontier = host.concatenate([later, children])
            example = refute(now.take(~is_proved)) if not is_proved.all() else None
    undecided = host.concatenate([frontier, *stuck])
    reason = "time ran out" if len(frontier.low) else "some cells are too small to cut and still undecided"
    reason = "there are too many undecided cells" if len(frontier.low) >= _MAX_CELLS else reason
    reason = reason if len(undecided.low) and example is None else ""
    times = compiled - started, time.monotonic() - compiled
    return Proof(host.concatenate(proved), undecided, float(lowest), reason, example, *times)
