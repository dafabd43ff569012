"""Robustness of a formula on a trace."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError, warn
from dpr.stl.algebra import Algebra, Exact, Smooth, SmoothingError, SmoothingMode
from dpr.stl.formula import Formula, signal, substitute
from dpr.stl.parser import read
from dpr.stl.predicates import Signals, break_ties, check_names, margin, nested
from dpr.stl.traversal import Traversal, reach
from dpr.types import Scalar


def monitor(signals: Signals, dt: float, algebra: Algebra, *, is_closed: bool = False, ties: bool = False) -> Traversal:
    """A traversal of this trace. With `ties`, no value is exactly 0, so that its sign is the Boolean verdict."""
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


def _parsed(formula: Formula | str) -> Formula:
    return read(formula).formula if isinstance(formula, str) else formula


def check_seconds(name: str, seconds: Scalar) -> None:
    """Refuse a length of time that is not one positive, finite number."""
    if not (is_real(seconds) and np.size(seconds) == 1 and 0 < seconds < math.inf):
        raise InputError(f"{name} must be a positive number of seconds, not {seconds!r}")


def is_real(value: object) -> bool:
    """Whether it is a real number or an array of them, and so not text, None or a list."""
    return isinstance(value, numbers.Real) or (hasattr(value, "dtype") and jnp.can_cast(value.dtype, np.float64))


def prepare(formula: Formula | str, signals: Signals, dt: float) -> tuple[Formula, dict[str, jax.Array]]:
    """Parse the formula and check it against the trace."""
    formula = _parsed(formula)
    arrays = {name: jnp.asarray(values) for name, values in signals.items()}
    lengths = {name: len(values) if values.ndim else 0 for name, values in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise InputError(f"signals need the same, positive number of samples on their first axis: {lengths}")
    check_seconds("dt", dt)
    check_names(formula, arrays)
    needed, length = reach(formula, dt) + 1, max(lengths.values())
    if needed > length:
        message = f"the trace is too short: it has {length} samples and the formula's windows need {needed}"
        warn(message)
    return formula, arrays


def evaluate(
    formula: Formula | str,
    signals: Signals,
    dt: float = 1.0,
    *,
    temperature: Scalar | None = None,
    mode: SmoothingMode = "lower",
) -> jax.Array:
    """Compute the robustness of a formula at every sample of a trace. Windows are cut to the trace.

    Each operator's equation is given with its function, such as `always`, or under `Formula`. A temperature τ
    replaces the minimum and maximum of n values with smooth functions:

        min(x) ≈ −τ log Σ exp(−x / τ)
        max(x) ≈ τ log Σ exp(x / τ), less τ log n in the mode "lower"

    Args:
        formula: A formula or its text.
        signals: An array for each name, with time on the first axis.
        dt: The seconds between samples.
        temperature: A positive number for the smooth robustness, or None for the exact one. The two differ by at most
            `temperature * smoothing_error(formula, length, dt)`.
        mode: With "lower" the smooth value is never above the exact one. With "logsumexp" it can be on either side.

    Returns:
        One value for each sample. The first is the robustness of the whole trace.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate("eventually[0,1] (x > 1)", {"x": [0.0, 3.0, 2.0]}).tolist()
        [2.0, 2.0, 1.0]
    """
    if isinstance(temperature, numbers.Real) and not 0 < float(temperature) < math.inf:
        raise InputError(f"temperature must be positive, not {temperature}; leave it out for the exact robustness")
    return _evaluate(*_with_predicates_called(*prepare(formula, signals, dt)), float(dt), temperature, mode)


def _with_predicates_called(formula: Formula, signals: Signals) -> tuple[Formula, Signals]:
    """Evaluate each Python predicate now, and put a signal with its values in its place.

    Inside `jit` the function would be traced only once, and later changes to what it reads would be missed.
    """
    values: dict[str, jax.Array] = {}

    def as_signal(part: Formula) -> Formula:
        name = f"predicate {len(values)} of the formula"
        values[name] = jax.vmap(lambda sample: margin(part, sample, {}))(signals)
        return signal(name)

    return substitute(formula, "function", as_signal), {**signals, **values}


@functools.partial(jax.jit, static_argnums=(2, 4))
def _evaluate(
    formula: Formula, signals: Signals, dt: float, temperature: Scalar | None, mode: SmoothingMode
) -> jax.Array:
    traversal = monitor(signals, dt, Exact() if temperature is None else Smooth(temperature, mode))
    return traversal(formula, 0, traversal.length)


def satisfied(formula: Formula | str, signals: Signals, dt: float = 1.0) -> jax.Array:
    """Decide whether a formula holds, at every sample of a trace.

    This is the sign of the robustness, except at 0: there a strict comparison fails and any other holds. NaN never
    holds.

    Args:
        formula: A formula or its text.
        signals: An array for each name, with time on the first axis.
        dt: The seconds between samples.

    Returns:
        One Boolean for each sample. The first is the verdict on the whole trace.

    Example:
        >>> from dpr import stl
        >>> stl.satisfied("x > 1", {"x": [0.0, 1.0, 2.0]}).tolist()
        [False, False, True]
    """
    formula, signals = prepare(formula, signals, dt)
    traversal = monitor(signals, dt, Exact(), ties=True)
    return traversal(formula, 0, traversal.length) > 0


def smoothing_error(formula: Formula | str, length: int, dt: float = 1.0) -> float:
    """Bound the gap between the smooth and the exact robustness, on any trace of a given length.

        |smooth robustness − exact robustness| ≤ temperature × smoothing_error

    A minimum or maximum of n values adds log n, and the terms add up along the deepest path of the formula.

    Args:
        formula: A formula or its text.
        length: The number of samples in the trace.
        dt: The seconds between samples.

    Returns:
        The largest gap at temperature 1.

    Example:
        >>> from dpr import stl
        >>> round(stl.smoothing_error("x > 0 and x < 1", length=1), 3)  # log 2
        0.693
    """
    traversal = Traversal(lambda *_: jnp.zeros(length), SmoothingError(), length, dt)
    errors = traversal(_parsed(formula), 0, length)
    return float(jnp.where(jnp.isfinite(errors), errors, 0).max())
