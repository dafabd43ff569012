"""Using every core from the host. XLA runs a small CPU program on one core, and releases the GIL while it does."""

import concurrent.futures
import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from dpr.types import PyTree

_FEEDERS = 4  # threads that keep an accelerator busy; each holds a chunk in its memory


def num_workers() -> int:
    """How many programs are worth running side by side."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores if jax.default_backend() == "cpu" else min(cores, _FEEDERS)


def parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`function` of each item, in order."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    pool = concurrent.futures.ThreadPoolExecutor(num_workers())
    try:
        return list(pool.map(_as_if_from_here(function), items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def meanwhile(function: Callable[[], object]) -> Iterator[None]:
    """Call `function` from another thread while the block runs, to compile what the block will need later.

    Its result and its errors are dropped: whatever goes wrong there goes wrong again when the block gets to it.
    """
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(_as_if_from_here(function))
        yield


def concatenate(trees: list[PyTree]) -> PyTree:
    """Pytrees of NumPy arrays, joined along the first axis."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def _as_if_from_here[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """The function with this thread's precision and context variables, which another thread would not have."""
    is_x64, context = jax.config.read("jax_enable_x64"), contextvars.copy_context()

    def call(*args: object) -> Result:
        with jax.enable_x64(is_x64):
            return context.copy().run(function, *args)

    return call
