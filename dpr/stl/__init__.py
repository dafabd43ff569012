"""Signal temporal logic: formulas, their parser and their robustness."""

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
