"""How each first-order JAX primitive acts on affine forms.

A rule takes the equation and its operands, which are forms or exact arrays, and returns a form.
Integers and Booleans that a cell does not decide are forms with no symbols, that is, intervals.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpr.verification import arithmetic as ar
from dpr.verification import functions
from dpr.verification.affine import SLACK, Form, floor_of, interval, lift, settle, spoil, widen
from dpr.verification.functions import CURVES, power

Rule = Callable[..., Any]

MOVES = {  # primitives that only rearrange values, with how many leading operands are values (None: all)
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "unstack"]),
    **dict.fromkeys(["concatenate", "stack", "pad", "tile", "copy", "stop_gradient", "name", "device_put"]),
    **{"dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2},
}


def rearrange(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function that only moves, copies or sums elements to every part of some forms."""
    forms = [lift(value) for value in values]
    count = max(len(form.rows) for form in forms)
    rows = jax.vmap(function)(*(widen(form, count).rows for form in forms))
    parts = [function(*(form.radius for form in forms))]
    if any(isinstance(value, Form) and value.limits for value in values):
        parts += [function(*ends) for ends in zip(*(form.limits or form.bounds for form in forms), strict=True)]
    return jax.tree.map(lambda rows, radius, *limits: Form(rows, radius, limits or None), rows, *parts)


def _decided(values: Any, avals: Any) -> tuple[list[Any], Any]:
    """Integer operands as plain arrays, and whether that is all that they can be."""
    bounds = [lift(value).bounds for value in values]
    arrays = [
        low.astype(a.dtype) if isinstance(v, Form) else v for v, (low, _), a in zip(values, bounds, avals, strict=True)
    ]
    checks = [(low == high).all() for value, (low, high) in zip(values, bounds, strict=True) if isinstance(value, Form)]
    return arrays, functools.reduce(jnp.logical_and, checks) if checks else None


def _move(eqn: Any, *args: Any) -> Any:
    name, count = eqn.primitive.name, MOVES[eqn.primitive.name] or len(args)
    params = {**eqn.params, "fill_value": math.nan} if name == "gather" else eqn.params
    indices, is_decided = _decided(args[count:], [var.aval for var in eqn.invars[count:]])
    result = rearrange(lambda *xs: eqn.primitive.bind(*xs, *indices, **params), *args[:count])
    if is_decided is None:
        return result
    if name == "dynamic_update_slice" or params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        return spoil(result, is_decided)
    low, high = lift(args[0]).bounds  # an index that is not decided may pick any element
    is_known = jnp.isfinite(high - low).all()
    return ar.either(result, spoil(interval(low.min(), high.max()), is_known), is_decided, ~is_decided)


def _scatter(eqn: Any, operand: Any, indices: Any, updates: Any) -> Form:
    (indices,), is_decided = _decided([indices], [eqn.invars[1].aval])
    is_sum = eqn.primitive.name == "scatter-add"
    if is_sum:
        operand, updates = (_for_sum(lift(x), math.prod(lift(updates).shape)) for x in (operand, updates))
    options = {"dimension_numbers": eqn.params["dimension_numbers"], "mode": eqn.params["mode"]}
    scatter: Any = functools.partial(lax.scatter_add if is_sum else lax.scatter, **options)
    result = rearrange(lambda x, new: scatter(x, indices, new), operand, updates)
    return result if is_decided is None else spoil(result, is_decided)


def _for_sum(x: Form, terms: int) -> Form:
    x = settle(x, 1 + terms / 1024)
    return Form(x.rows, x.radius)


def _sum(eqn: Any, x: Any) -> Form:
    x = lift(x)
    add = functools.partial(eqn.primitive.bind, **eqn.params)
    result = rearrange(add, _for_sum(x, math.prod(x.shape)))
    if x.limits is None:
        return result
    (low, high), slack = x.limits, SLACK * (1 + math.prod(x.shape) / 1024)
    return Form(result.rows, result.radius, (add(low - slack * jnp.abs(low)), add(high + slack * jnp.abs(high))))


def _fold(combine: Rule) -> Rule:
    """A reduction, by combining halves."""

    def rule(eqn: Any, x: Any) -> Form:
        axes, shape = eqn.params["axes"], eqn.outvars[0].aval.shape
        x = rearrange(lambda v: jnp.moveaxis(v, axes, range(len(axes))).reshape(-1, *shape), x)
        while (size := x.shape[0]) > 1:
            a, b, odd = rearrange(lambda v, half=size // 2: jnp.split(v, [half, 2 * half]), x)
            x = rearrange(lambda *parts: jnp.concatenate(parts), combine(eqn, a, b), odd)
        return rearrange(lambda v: v[0], x)

    return rule


def _arg_extreme(eqn: Any, x: Any) -> Form:
    """The range of the indices that no other element is sure to beat."""
    x = rearrange(
        lambda v: jnp.moveaxis(v, eqn.params["axes"][0], -1), x if eqn.primitive.name == "argmax" else ar.negate(x)
    )
    lead = ar.subtract(*rearrange(lambda v: (v[..., :, None], v[..., None, :]), x)).bounds[1]
    is_possible = ~(lead < 0).any(-1) | jnp.isnan(lead).any((-1, -2))[..., None]
    first, last = jnp.argmax(is_possible, -1), x.shape[-1] - 1 - jnp.argmax(is_possible[..., ::-1], -1)
    return interval(first.astype(jnp.float64), last.astype(jnp.float64))


def _monotone(function: Callable[[jax.Array], jax.Array], x: Any) -> Form:
    """A step function that never falls."""
    return interval(*map(function, lift(x).bounds))


def _dtype(eqn: Any) -> Any:
    return eqn.outvars[0].aval.dtype


def _reciprocal(eqn: Any, x: Any) -> Any:
    floor = floor_of(_dtype(eqn))
    if isinstance(x, Form):
        return functions.apply(power(-1, floor), x)
    x = jnp.asarray(x).astype(jnp.float64)
    return jnp.where(jnp.abs(x) >= floor, 1 / x, jnp.nan)  # its rounding is that of one more linear map


def _divide(eqn: Any, x: Any, y: Any) -> Form:
    return ar.multiply(x, _reciprocal(eqn, y))


def _power(eqn: Any, x: Any, y: Any = None) -> Any:
    literal = getattr(eqn.invars[-1], "val", None)
    exponent = eqn.params["y"] if y is None else None if literal is None or np.ndim(literal) else float(
        np.asarray(literal, eqn.invars[-1].aval.dtype))  # fmt: skip
    if exponent is None:
        return functions.apply(CURVES["exp"], ar.multiply(functions.apply(CURVES["log"], lift(x)), y))
    if exponent in (0, 1):
        return lift(x if exponent else jnp.ones(eqn.outvars[0].aval.shape))
    return functions.apply(power(exponent, floor_of(_dtype(eqn)) if exponent < 0 else 0), lift(x))


def _atan2(eqn: Any, y: Any, x: Any) -> Form:
    """By whichever of the right, upper, lower and left half-planes holds the whole cell."""
    over_x, over_y = (functions.apply(CURVES["atan"], _divide(eqn, a, b)) for a, b in ((y, x), (x, y)))
    (x_low, x_high), (y_low, y_high) = lift(x).bounds, lift(y).bounds
    half_turn = jnp.full(over_x.shape, 3.1415928)
    anywhere = spoil(interval(-half_turn, half_turn), jnp.isfinite(x_high + y_high))
    is_clear, is_right = (y_low > 0) | (y_high < 0), x_low > 0
    sideways = ar.either(ar.subtract(jnp.sign(y_low) * (math.pi / 2), over_y), anywhere, is_clear, ~is_clear)
    return ar.either(over_x, sideways, is_right, ~is_right)


def _convert(eqn: Any, x: Any) -> Form:
    old, new = eqn.invars[0].aval.dtype, _dtype(eqn)
    if new == bool and old != bool:
        return ar.compare("ne", x, 0.0)
    if jnp.issubdtype(new, jnp.integer):
        return _monotone(jnp.trunc, x)
    return lift(x)


def _compare(eqn: Any, x: Any, y: Any) -> Form:
    if x is y:  # a test for NaN
        x, y = spoil(lift(jnp.zeros(lift(x).shape)), ~jnp.isnan(lift(x).radius)), 0.0
    return ar.compare(eqn.primitive.name, x, y)


def _logic(function: Callable[..., jax.Array]) -> Rule:
    """A monotone function of Booleans."""

    def rule(eqn: Any, *args: Any) -> Form:
        ends = [(low > 0, ~(high < 1)) for low, high in (lift(arg).bounds for arg in args)]
        surely, possibly = (function(eqn, *side) for side in zip(*ends, strict=True))
        return ar.truth(surely, ~possibly)

    return rule


def _bilinear(eqn: Any, x: Any, y: Any) -> Form:
    options = {**eqn.params, "preferred_element_type": np.dtype(np.float64), "precision": None}
    terms = min(math.prod(var.aval.shape) for var in eqn.invars)
    return ar.bilinear(functools.partial(eqn.primitive.bind, **options), x, y, terms)


def on_decided(eqn: Any, *args: Any) -> Form:
    """Any operation on integers, where the cell decides them."""
    arrays, is_decided = _decided(args, [var.aval for var in eqn.invars])
    return spoil(lift(eqn.primitive.bind(*arrays, **eqn.params)), is_decided)


def _bind(eqn: Any, *args: Any) -> jax.Array:
    return eqn.primitive.bind(*args, **eqn.params)


def _maximum(eqn: Any, x: Any, y: Any) -> Form:
    return ar.maximum(x, y, _dtype(eqn))


def _minimum(eqn: Any, x: Any, y: Any) -> Form:
    return ar.minimum(x, y, _dtype(eqn))


RULES: dict[str, Rule] = {
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(["scatter", "scatter-add"], _scatter),
    **dict.fromkeys(["reduce_sum", "cumsum"], _sum),
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne"], _compare),
    **dict.fromkeys(["dot_general", "conv_general_dilated"], _bilinear),
    **dict.fromkeys(["add", "add_any"], lambda eqn, x, y: ar.add(x, y)),
    **dict.fromkeys(["pow", "integer_pow"], _power),
    **{name: lambda eqn, x: functions.apply(CURVES[eqn.primitive.name], lift(x)) for name in CURVES},
    **{name: lambda eqn, x: _monotone(functools.partial(_bind, eqn), x) for name in ("floor", "ceil", "round", "sign")},
    "sub": lambda eqn, x, y: ar.subtract(x, y),
    "neg": lambda eqn, x: lift(ar.negate(x)),
    "mul": lambda eqn, x, y: functions.apply(CURVES["square"], lift(x)) if x is y else ar.multiply(x, y),
    "one_minus_square": lambda eqn, x: ar.subtract(1.0, functions.apply(CURVES["square"], lift(x))),
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda eqn, low, x, high: _minimum(eqn, _maximum(eqn, x, low), high),
    "reduce_max": _fold(_maximum),
    "reduce_min": _fold(_minimum),
    "reduce_prod": _fold(lambda eqn, x, y: ar.multiply(x, y)),
    "sin": lambda eqn, x: functions.wave(jnp.sin, lift(x)),
    "cos": lambda eqn, x: functions.wave(jnp.cos, lift(x)),
    "tan": lambda eqn, x: _divide(eqn, functions.wave(jnp.sin, lift(x)), functions.wave(jnp.cos, lift(x))),
    "atan2": _atan2,
    "rsqrt": lambda eqn, x: functions.apply(power(-0.5, floor_of(_dtype(eqn))), lift(x)),
    "is_finite": lambda eqn, x: ar.truth(jnp.isfinite(lift(x).radius), jnp.zeros(lift(x).shape, bool)),
    "select_n": lambda eqn, *args: ar.select(*args),
    "convert_element_type": _convert,
}
REAL_RULES: dict[str, Rule] = {
    "div": _divide,
    "rem": lambda eqn, x, y: ar.subtract(x, ar.multiply(_monotone(jnp.trunc, _divide(eqn, x, y)), y)),
}
BOOLEAN_RULES: dict[str, Rule] = {
    **dict.fromkeys(["and", "or", "reduce_and", "reduce_or"], _logic(_bind)),
    "not": lambda eqn, x: ar.compare("eq", x, 0.0),
    "xor": lambda eqn, x, y: ar.compare("ne", x, y),
}


def find(eqn: Any) -> Rule | None:
    name, dtype = eqn.primitive.name, _dtype(eqn)
    if any(jnp.issubdtype(var.aval.dtype, jnp.complexfloating) for var in [*eqn.invars, *eqn.outvars]):
        return None
    special = BOOLEAN_RULES if dtype == bool else REAL_RULES if jnp.issubdtype(dtype, jnp.floating) else {}
    is_integer = not any(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in [*eqn.invars, *eqn.outvars])
    fallback = on_decided if is_integer and not eqn.primitive.multiple_results else None
    return special.get(name) or RULES.get(name) or fallback
