"""What the user brings: a box of conditions, a simulator and a specification."""

from dpr.problem.conditions import Box, Env, piecewise
from dpr.problem.problem import Problem
from dpr.problem.system import System

__all__ = ["Box", "Env", "Problem", "System", "piecewise"]
