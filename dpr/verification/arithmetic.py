"""Sums, products, extremes, comparisons and choices on affine forms. A plain array is an exact value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dpr.verification.affine import SLACK, Form, align, combine, exact, interval, lift, outward, reserve, settle, total


def negate(x: Any) -> Any:
    if not isinstance(x, Form):
        return -jnp.asarray(x).astype(jnp.float64)
    return Form(-x.rows, x.radius, x.limits and (-x.limits[1], -x.limits[0]))


def add(x: Any, y: Any) -> Form:
    x, y = align(x, y)
    limits = x.limits and y.limits and outward(x.limits[0] + y.limits[0], x.limits[1] + y.limits[1])
    return Form(x.rows + y.rows, x.radius + y.radius, limits)


def subtract(x: Any, y: Any) -> Form:
    return add(x, negate(y))


def _product_limits(x: Form, y: Form) -> Any:
    if x.limits is None or y.limits is None:
        return None
    ends = [a * b for a in x.limits for b in y.limits]
    return outward(functools.reduce(jnp.minimum, ends), functools.reduce(jnp.maximum, ends))


def multiply(x: Any, y: Any) -> Form:
    """The part that is not linear, dx·dy, is ((dx + dy)² - (dx - dy)²) / 4, once both have the same spread."""
    if not isinstance(x, Form):
        x, y = y, x
    is_scaling = not isinstance(y, Form)
    x, y = align(x, y)
    if is_scaling:
        result = combine([(y.centre, x)])
    else:
        a, b = x.rows[1:] * y.spread[None], y.rows[1:] * x.spread[None]
        own, area = x.radius * y.spread + y.radius * x.spread, x.spread * y.spread
        above, below = (
            jnp.minimum(jnp.square((total(jnp.abs(s)) + own) / (2 * area + 1e-300)), 1) for s in (a + b, a - b)
        )
        middle = x.centre * y.centre
        slack = 2 * SLACK * (jnp.abs(x.centre) + x.spread) * (jnp.abs(y.centre) + y.spread)
        result = combine([(y.centre, x), (x.centre, y)], -middle - below * area - slack, above * area - middle + slack)
    return Form(result.rows, result.radius, _product_limits(x, y))


def _finite(value: Any, dtype: Any) -> Any:
    """An infinite constant as one beyond every value that a form can have."""
    edge = min(float(jnp.finfo(dtype).max), 1e150) if jnp.issubdtype(dtype, jnp.floating) else 2.0**64
    return value if isinstance(value, Form) else jnp.clip(jnp.asarray(value).astype(jnp.float64), -edge, edge)


def _gap(x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """Bounds on x - y."""
    if isinstance(x, Form) and isinstance(y, Form):
        return subtract(x, y).bounds
    (x_low, x_high), (y_low, y_high) = (v.bounds if isinstance(v, Form) else exact(v).limits for v in (x, y))  # type: ignore[misc]
    return outward(x_low - y_high, x_high - y_low)


def maximum(x: Any, y: Any, dtype: Any) -> Form:
    """y + relu(x - y), with relu bounded by its secant and a parallel line."""
    x, y = _finite(x, dtype), _finite(y, dtype)
    low, high = _gap(x, y)
    limits = tuple(jnp.maximum(a, b) for a, b in zip(lift(x).bounds, lift(y).bounds, strict=True))
    slope = jnp.where(low >= 0, 1, jnp.where(high <= 0, 0, high / (high - low)))
    error = jnp.maximum(jnp.maximum(-slope * low, (1 - slope) * high), 0)
    result = combine(list(zip((slope, 1 - slope), align(x, y), strict=True)), 0 * error, error)
    return Form(result.rows, result.radius, limits)  # type: ignore[arg-type]


def minimum(x: Any, y: Any, dtype: Any) -> Form:
    return negate(maximum(negate(x), negate(y), dtype))


def truth(surely: jax.Array, never: jax.Array) -> Form:
    return interval(surely.astype(jnp.float64), (~never).astype(jnp.float64))


def compare(op: str, x: Any, y: Any) -> Form:
    """A comparison with a value that may be NaN is undecided."""
    low, high = _gap(x, y)
    cases = {
        "gt": (low > 0, high <= 0),
        "ge": (low >= 0, high < 0),
        "eq": ((low >= 0) & (high <= 0), (low > 0) | (high < 0)),
    }
    surely, never = cases[{"le": "gt", "lt": "ge", "ne": "eq"}.get(op, op)]
    return truth(surely, never) if op in cases else truth(never, surely)


def either(x: Any, y: Any, is_x: jax.Array, is_y: jax.Array) -> Form:
    """x where it is known to be x, y where it is known to be y, and elsewhere a form that covers both."""
    x, y = align(x, y)
    gap = subtract(x, y)
    half = (jnp.abs(gap.centre) + gap.spread) / 2
    both = combine([(jnp.full(x.shape, 0.5), x), (jnp.full(x.shape, 0.5), y)], -half, half)
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    options = [(x.rows, x.radius, x_low, x_high), (y.rows, y.radius, y_low, y_high),
               (both.rows, both.radius, jnp.minimum(x_low, y_low), jnp.maximum(x_high, y_high))]  # fmt: skip
    rows, radius, low, high = (
        jnp.where(jnp.broadcast_to(is_x, a.shape), a, jnp.where(jnp.broadcast_to(is_y, a.shape), b, c))
        for a, b, c in zip(*options, strict=True)
    )
    return Form(rows, radius, (low, high))


def select(which: Any, *cases: Any) -> Form:
    low, high = lift(which).bounds
    result = lift(cases[0])
    for index, case in enumerate(cases[1:], 1):
        result = either(result, case, high < index, low >= index)
    return result


def bilinear(function: Callable[[jax.Array, jax.Array], jax.Array], x: Any, y: Any, terms: int) -> Form:
    """A matrix product or a convolution, each of whose outputs sums at most `terms` products."""
    if not isinstance(x, Form) and isinstance(y, Form):
        return bilinear(lambda a, b: function(b, a), y, x, terms)
    is_linear = not isinstance(y, Form)
    x, y = settle(lift(x), 1 + terms / 1024), lift(y)
    rows, radius = jax.vmap(function, (0, None))(x.rows, y.centre), function(x.radius, jnp.abs(y.centre))
    if is_linear:
        return Form(rows, radius)
    y = settle(y, 1 + terms / 1024)
    other = jax.vmap(function, (None, 0))(x.centre, y.rows.at[0].set(0))
    error = function(jnp.abs(x.centre), y.radius) + function(x.spread, y.spread + reserve(y) * (1 + terms / 1024))
    return add(Form(rows, radius), Form(other, error))
