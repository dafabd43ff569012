"""The value of a predicate at one sample."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dpr.errors import InputError, unknown_name
from dpr.stl.formula import ARITHMETIC, COMPARISONS, NUMERIC, Formula
from dpr.stl.traversal import is_predicate
from dpr.types import Scalar

type Signals = Mapping[str, Any]  # by name: arrays, nested lists of numbers, or only shapes and types


def predicates(formula: Formula) -> list[Formula]:
    """The outermost comparisons and numbers of a formula, in order."""
    return [formula] if is_predicate(formula) else [p for arg in formula.args for p in predicates(arg)]


def nested(predicate: Formula) -> list[Formula]:
    """The formulas that a predicate uses as numbers, such as `prev x` in `x - (prev x) < 1`."""
    return [p for arg in predicate.args for p in (nested(arg) if arg.op in NUMERIC else [arg])]


def check_names(formula: Formula, signals: Signals) -> None:
    """Refuse unknown signals, and signals whose name the text used for something else."""
    for name in sorted(formula.reserved & signals.keys()):
        raise InputError(
            f"'{name}' is a signal, but the formula uses it as an operator or defines it; "
            "rename the signal, or write == to compare"
        )
    for part in formula.walk():
        if part.op == "signal" and part.detail[0] not in signals:
            raise unknown_name("signal", part.detail[0], signals)


def is_flag(part: Formula, signals: Signals) -> bool:
    """Whether the part is a Boolean signal."""
    return part.op == "signal" and signals[part.detail[0]].dtype == bool


def is_flag_test(part: Formula, signals: Signals) -> bool:
    """Whether the part compares a Boolean signal with `true` or `false`, as `crashed == false` does."""
    return (
        part.op in ("==", "!=")
        and any(side.op == "truth" for side in part.args)
        and any(is_flag(side, signals) for side in part.args)
    )


def margin(predicate: Formula, sample: Signals, inner: Mapping[int, jax.Array]) -> jax.Array:
    """By how much the predicate holds. `inner` has the value of each nested formula, by `id`."""

    def number(part: Formula) -> Scalar:
        if id(part) in inner:
            return inner[id(part)]
        match part.op:
            case "literal" | "truth":
                return part.detail
            case "constant":
                return _scalar(part, part.value)
            case "function":
                return _scalar(part, part.detail(sample))
            case "signal":
                return _scalar(part, _component(part, sample[part.detail[0]]))
            case "pow" if part.args[1].op == "literal" and part.args[1].detail in range(-64, 65):
                return jnp.asarray(number(part.args[0])) ** int(part.args[1].detail)
        return ARITHMETIC[part.op](*map(number, part.args))

    if predicate.op not in COMPARISONS:
        return jnp.asarray(2 * number(predicate) - 1 if is_flag(predicate, sample) else number(predicate))
    if is_flag_test(predicate, sample):
        flag, truth = sorted(predicate.args, key=lambda side: side.op == "truth")
        is_asserted = (truth.detail > 0) == (predicate.op == "==")
        return margin(flag, sample, inner) * (1 if is_asserted else -1)
    left, right = map(number, predicate.args)
    gap = jnp.subtract(right, left) if predicate.op in ("<", "<=") else jnp.subtract(left, right)
    return -abs(gap) if predicate.op == "==" else abs(gap) if predicate.op == "!=" else gap


def break_ties(predicate: Formula, sign: int, values: jax.Array) -> jax.Array:
    """Replace 0 by a tiny number: positive if the predicate, negated when `sign` is -1, holds at equality."""
    holds = (predicate.op not in ("<", ">", "!=")) == (sign > 0)
    tiny = jnp.finfo(values.dtype).tiny
    return values + jnp.where(values == 0, tiny if holds else -tiny, 0)


def restore_ties(values: jax.Array) -> jax.Array:
    """Undo `break_ties`."""
    is_tie = jnp.abs(values) <= jnp.finfo(values.dtype).tiny
    return values - jax.lax.stop_gradient(jnp.where(is_tie, values, 0))


def _component(part: Formula, value: jax.Array) -> jax.Array:
    indices = part.detail[1:]
    if len(indices) > value.ndim or any(not -n <= i < n for i, n in zip(indices, value.shape, strict=False)):
        raise InputError(f"'{part}' is out of range: one sample of '{part.detail[0]}' has shape {value.shape}")
    return value[indices]


def _scalar(part: Formula, given: Scalar | None) -> jax.Array:
    value = jnp.asarray(given)
    if value.size != 1:
        raise InputError(
            f"'{part}' must be one number per sample but has shape {value.shape}; "
            f"pick a component, as in {part}[0], or use jax.vmap for a batch of traces"
        )
    if part.op == "function" and value.dtype == bool:
        value = 2 * value - 1
    return value.reshape(()).astype(jnp.result_type(value, 0.0))
