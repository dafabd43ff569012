"""Running compiled work from Python: on every core, with a progress bar."""

import concurrent.futures
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm


def progress_bar(shown: bool | None, label: str, total: float, unit: str) -> tqdm:
    """By default, a bar shows on a terminal or in a notebook, once a second has passed."""
    is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules if shown is None else shown
    return tqdm(desc=label, total=total, unit=unit, disable=not is_shown, leave=False, delay=0 if shown else 1)


def mesh(devices: Any) -> jax.sharding.Mesh | None:
    """A one-axis mesh over a list of devices, such as `jax.devices()`, which may span several hosts."""
    return None if devices is None else jax.sharding.Mesh(np.array(devices), ("runs",))


def num_workers() -> int:
    """XLA runs a small CPU program on one core, so chunks are run side by side from threads."""
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`function` of each item, in order, as NumPy arrays. Threads get the caller's precision."""
    is_x64 = jax.config.read("jax_enable_x64")

    def call(item: Any) -> Any:
        with jax.enable_x64(is_x64):
            return jax.device_get(function(item))

    items = list(items)
    if len(items) == 1:
        return [call(items[0])]
    pool = concurrent.futures.ThreadPoolExecutor(num_workers())
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)


def concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
