"""Importing and tracing make millions of objects that last, and Python's collector walks them again and again."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 200_000  # new objects between two collections; Python's own 700 cost a first call a fifth of its time


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """Within this block, or a function that it decorates, look for cyclic garbage less often."""
    first, *others = gc.get_threshold()
    if not 0 < first < _THRESHOLD:  # the collector is off, or an outer block will restore its threshold
        yield
        return
    gc.set_threshold(_THRESHOLD, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
