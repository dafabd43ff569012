"""How the benchmarks time a compiled function."""

import statistics
import time

import jax


def timed(function, *args, repeats=7):
    """Seconds for the first call, which compiles, and the median of the later ones."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])
