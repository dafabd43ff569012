"""Searching the unit cube for low robustness. Every method has the interface `Method`."""

from dpr.errors import unknown_name
from dpr.falsification.baselines import Corners, CrossEntropy, Halton, Pulses, Uniform
from dpr.falsification.bayes import Bayes
from dpr.falsification.method import Method, Objective, run, step

METHODS: dict[str, Method] = {
    "bayes": Bayes(),
    "lcb": Bayes("lcb"),
    "thompson": Bayes("thompson"),
    "uniform": Uniform(),
    "halton": Halton(),
    "corners": Corners(),
    "cross_entropy": CrossEntropy(),
}


def as_method(method: Method | str) -> Method:
    if isinstance(method, str) and method not in METHODS:
        raise unknown_name("search method", method, METHODS)
    return METHODS[method] if isinstance(method, str) else method


__all__ = [
    "METHODS",
    "Bayes",
    "Corners",
    "CrossEntropy",
    "Halton",
    "Method",
    "Objective",
    "Pulses",
    "Uniform",
    "run",
    "step",
]
