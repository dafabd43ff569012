"""A result as plain data: the contents of report.json."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import dpr
from dpr import theory
from dpr.composition import ROLES, Composition
from dpr.evaluate import identity
from dpr.types import Json
from dpr.workflows.falsify import Falsification
from dpr.workflows.result import Refinement
from dpr.workflows.runs import Counterexample
from dpr.workflows.verify import Verdict

FORMAT = 2

Result = Refinement | Falsification | Verdict


def record(result: Result, origin: Json) -> Json:
    """The result's problem is frozen. `origin` says how the run was made: its task, seed and command."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    data: Json = {
        **origin,
        "format": FORMAT,
        "versions": {"dpr": dpr.__version__, "python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "problem": identity.describe(result.problem),
        "summary": repr(result),
        "unconfirmed": _examples(result.unconfirmed),
    }
    if isinstance(result, Refinement):
        figures = theory.measure(jax.random.key(0), result)
        data |= {
            "kind": "refine",
            "status": result.status,
            "num_rollouts": result.num_rollouts,
            "counterexamples": _examples(result.counterexamples, "original.onnx") + _examples(result.remaining),
            "harm": dataclasses.asdict(result.harm),
            "unresolved": [dataclasses.asdict(part) for part in result.unresolved],
            "beyond_saving": result.beyond_saving and dataclasses.asdict(result.beyond_saving),
            "notes": result.notes,
            "history": result.history,
            "config": _settings(result.config),
            "theory": {name: {key: q._asdict() for key, q in part.items()} for name, part in figures.items()},
            "verdict": result.verdict and _verdict(result.verdict),
        }
    elif isinstance(result, Verdict):
        examples = _examples([result.counterexample] if result.counterexample else [])
        data |= {"kind": "verify", "status": result.status, "counterexamples": examples, "verdict": _verdict(result)}
    else:
        data |= {
            "kind": "falsify",
            "status": "falsified"
            if result.found
            else "does not replay"
            if result.unconfirmed
            else "no counterexample found",
            "num_rollouts": result.num_rollouts,
            "robustness": result.robustness,
            "counterexamples": _examples(result.counterexamples),
            "notes": result.notes,
            "inert": result.inert,
        }
    return plain(data)


def _settings(algorithm: Composition) -> dict[str, object]:
    settings = {name: x for name, x in algorithm.settings.items() if name not in ("mesh", "demonstrations")}
    return settings | {role: type(settings[role]).__name__ for role in ROLES}


def _examples(examples: Sequence[Counterexample], policy: str = "policy.onnx") -> list[Json]:
    return [
        {"policy": policy, "env": e.env, "key": jax.random.key_data(e.key), "robustness": e.robustness}
        for e in examples
    ]


def counterexample(entry: Json) -> Counterexample:
    """The inverse of one entry of "counterexamples"."""
    env = {name: np.asarray(value) for name, value in entry["env"].items()}
    return Counterexample(
        env, jax.random.wrap_key_data(jax.numpy.array(entry["key"], np.uint32)), float(entry["robustness"])
    )


def _verdict(verdict: Verdict) -> Json:
    fields = {
        name: value
        for name, value in vars(verdict).items()
        if name not in ("proof", "problem", "policy", "counterexample", "unconfirmed", "judged")
    }
    counts = {"proved_cells": len(verdict.proof.proved.low), "undecided_cells": len(verdict.proof.undecided.low)}
    return fields | counts


def plain(value: Any) -> Any:
    """Strict JSON has no infinity or NaN, so they become the strings "inf", "-inf" and "nan"."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | None) else str(value)
