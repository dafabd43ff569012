"""Signal temporal logic (STL): formulas, their parser and their robustness.

The robustness ρ(p, t) of a formula p at sample t is positive where p holds and negative where it fails, and its size
says by how much. Windows are given in seconds. In the equations here, [a, b] is the same window in samples.
"""

from dpr.stl.explanation import Violation, explain
from dpr.stl.formula import (
    END,
    Formula,
    always,
    conjuncts,
    constant,
    eventually,
    fall,
    historically,
    next,
    once,
    predicate,
    prev,
    rise,
    signal,
    since,
    unless,
    until,
)
from dpr.stl.parser import ParseError, inf_as_end, parse
from dpr.stl.semantics import evaluate, satisfied, smoothing_error

__all__ = [
    "END", "Formula", "ParseError", "Violation", "always", "conjuncts", "constant", "evaluate", "eventually",
    "explain", "fall", "historically", "inf_as_end", "next", "once", "parse", "predicate", "prev", "rise",
    "satisfied", "signal", "since", "smoothing_error", "unless", "until",
]  # fmt: skip
