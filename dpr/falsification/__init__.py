"""Searching the unit cube for low robustness. Every method has the interface `Method`."""

from dpr.falsification.bayes import Bayes
from dpr.falsification.designs import Corners, CrossEntropy, Halton, Pulses, Uniform
from dpr.falsification.method import Method, Objective, run, step
from dpr.falsification.plan import METHODS, as_method
from dpr.falsification.staged import StagedSearch

__all__ = [
    "METHODS", "Bayes", "Corners", "CrossEntropy", "Halton", "Method", "Objective", "Pulses", "StagedSearch", "Uniform",
    "as_method", "run", "step",
]  # fmt: skip
