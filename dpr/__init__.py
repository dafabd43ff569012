"""Data-driven policy refinement: find where a policy breaks a safety rule, repair it, and prove the result."""

import importlib
from typing import TYPE_CHECKING, Any

from dpr.garbage import seldom_collected

if TYPE_CHECKING:
    from dpr import accept, baselines, falsification, loop, parts, repair, stl, tasks, theory
    from dpr.algorithm import refinement
    from dpr.config import Config
    from dpr.errors import InputError
    from dpr.evaluate.evaluator import Evaluator
    from dpr.evaluate.single import robustness, simulate
    from dpr.evidence.status import Status
    from dpr.policy.files import load_policy, save_policy
    from dpr.policy.policy import Policy
    from dpr.problem import Box, Problem, System, piecewise
    from dpr.repair.demonstrations import Demonstrations
    from dpr.report import plot
    from dpr.report.folder import load_run, save_run
    from dpr.tasks.brax import from_brax
    from dpr.workflows.falsify import falsify
    from dpr.workflows.refine import refine
    from dpr.workflows.sweep import sweep
    from dpr.workflows.train import train
    from dpr.workflows.verify import verify

__version__ = "0.1.0"
__all__ = [
    "Box", "Config", "Demonstrations", "Evaluator", "InputError", "Policy", "Problem", "Status", "System", "accept",
    "baselines", "falsification", "falsify", "from_brax", "load_policy", "load_run", "loop", "parts", "piecewise",
    "plot", "refine", "refinement", "repair", "robustness", "save_policy", "save_run", "simulate", "stl", "sweep",
    "tasks", "theory", "train", "verify",
]  # fmt: skip

_MODULES = {
    **{name: name for name in "accept baselines falsification loop parts repair stl tasks theory".split()},
    "batch": "evaluate.batch",
    "plot": "report.plot",
}
_HOMES = {
    "errors": "InputError",
    "config": "Config",
    "evidence.status": "Status",
    "algorithm": "refinement",
    "evaluate.evaluator": "Evaluator",
    "policy.files": "load_policy save_policy",
    "policy.policy": "Policy",
    "problem": "Box Problem System piecewise",
    "repair.demonstrations": "Demonstrations",
    "report.folder": "load_run save_run",
    "evaluate.single": "robustness simulate",
    "tasks.brax": "from_brax",
    **{f"workflows.{name}": name for name in ("falsify", "refine", "sweep", "train", "verify")},
}


@seldom_collected()
def __getattr__(name: str) -> Any:
    """Import on first use, so that `import dpr` and `dpr --help` do not wait for JAX."""
    if name in __all__ and name != "InputError":
        importlib.import_module("dpr.evaluate.compiler").check_version()
    if name in _MODULES:
        return importlib.import_module(f"dpr.{_MODULES[name]}")
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"dpr.{module}"), name)
    raise AttributeError(f"module 'dpr' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
