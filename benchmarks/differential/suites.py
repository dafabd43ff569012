"""The two kinds of generated program, and what is checked of each."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.differential import closed_loop, compare, conditions, goals, narrowing, programs


class Suite(NamedTuple):
    generate: Callable  # a seed, and whether to optimise -> a program and its jaxpr
    check: compare.Check
    build: Callable  # a program -> a closed loop


SUITES = {
    "programs": Suite(programs.generate, compare.BOUNDS, closed_loop.build),
    "conditions": Suite(conditions.generate, narrowing.CHECK, goals.build),
}
