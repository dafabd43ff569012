"""Robustness of a formula on a trace."""

import dataclasses
import functools
import math
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp

from dpr.errors import InputError
from dpr.stl.algebra import Algebra, Exact, Smooth, SmoothingError
from dpr.stl.formula import Formula, signal
from dpr.stl.parser import read
from dpr.stl.predicates import Signals, break_ties, check_names, margin, nested
from dpr.stl.traversal import Traversal, reach


def monitor(signals: Signals, dt: float, algebra: Algebra, *, is_closed: bool = False, ties: bool = False) -> Traversal:
    """A traversal of this trace. With `ties` no value is 0, and its sign is the Boolean verdict."""
    length = len(next(iter(signals.values())))
    dtype = jnp.result_type(*signals.values(), float, jnp.float32)

    @functools.cache
    def values(predicate: Formula) -> jax.Array:
        inner = {id(p): monitor(signals, dt, Exact())(p, 0, length) for p in nested(predicate)}
        return jax.vmap(functools.partial(margin, predicate))(signals, inner).astype(dtype)

    def leaf(predicate: Formula, sign: int) -> jax.Array:
        signed = values(predicate) if sign > 0 else -values(predicate)
        return break_ties(predicate, sign, signed) if ties else signed

    return Traversal(leaf, algebra, length, dt, is_closed, dtype)


def prepare(formula: Formula | str, signals: Signals, dt: float) -> tuple[Formula, dict[str, jax.Array]]:
    """Parse the formula and check it against the trace."""
    formula = read(formula).formula if isinstance(formula, str) else formula
    arrays = {name: jnp.asarray(values) for name, values in signals.items()}
    lengths = {name: len(values) if values.ndim else 0 for name, values in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise InputError(f"signals need the same, positive number of samples on their first axis: {lengths}")
    if not 0 < dt < math.inf:
        raise InputError(f"dt must be positive, not {dt}")
    check_names(formula, arrays)
    needed, length = reach(formula, dt) + 1, max(lengths.values())
    if needed > length:
        message = f"the trace is too short: it has {length} samples and the formula's windows need {needed}"
        warnings.warn(message, stacklevel=3)
    return formula, arrays


def evaluate(
    formula: Formula | str,
    signals: Signals,
    dt: float = 1.0,
    *,
    temperature: Any = None,
    mode: Literal["lower", "logsumexp"] = "lower",
) -> jax.Array:
    """Robustness at every sample, with windows cut to the trace. Time is the first axis of each signal.

    A `temperature` gives the smooth robustness, which is within `temperature * smoothing_error(...)`
    of the exact one and, in the mode "lower", never above it.

    >>> evaluate("eventually[0,1] (x > 1)", {"x": [0.0, 3.0, 2.0]}).tolist()
    [2.0, 2.0, 1.0]
    """
    return _evaluate(*_with_predicates_called(*prepare(formula, signals, dt)), float(dt), temperature, mode)


def _with_predicates_called(formula: Formula, signals: Signals) -> tuple[Formula, Signals]:
    """Each Python predicate as one more signal. Compiled code would keep what the function read when it was traced."""
    values: dict[str, jax.Array] = {}

    def visit(part: Formula) -> Formula:
        if part.op != "function":
            return dataclasses.replace(part, args=tuple(map(visit, part.args)))
        name = f"predicate {len(values)} of the formula"
        values[name] = jax.vmap(lambda sample: margin(part, sample, {}))(signals)
        return signal(name)

    if not any(part.op == "function" for part in formula.walk()):
        return formula, signals
    return visit(formula), {**signals, **values}


@functools.partial(jax.jit, static_argnums=(2, 4))
def _evaluate(formula: Formula, signals: Signals, dt: float, temperature: Any, mode: Any) -> jax.Array:
    traversal = monitor(signals, dt, Exact() if temperature is None else Smooth(temperature, mode))
    return traversal(formula, 0, traversal.length)


def satisfied(formula: Formula | str, signals: Signals, dt: float = 1.0) -> jax.Array:
    """The Boolean verdict at every sample. A strict comparison fails at a tie, and NaN never holds."""
    formula, signals = prepare(formula, signals, dt)
    traversal = monitor(signals, dt, Exact(), ties=True)
    return traversal(formula, 0, traversal.length) > 0


def smoothing_error(formula: Formula, length: int, dt: float = 1.0) -> float:
    """The most by which smooth robustness at temperature 1 differs from the exact one, on `length` samples."""
    traversal = Traversal(lambda *_: jnp.zeros(length), SmoothingError(), length, dt)
    errors = traversal(formula, 0, length)
    return float(jnp.where(jnp.isfinite(errors), errors, 0).max())
