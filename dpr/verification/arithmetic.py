"""Sums, products, extremes, comparisons and choices on affine forms, in real arithmetic.

A plain array is an exact value. The limits of a sum or a product are rounded to the nearest float64.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dpr.verification.affine import SLACK, Bounds, Form, align, combine, exact, interval, is_float, lift, total


def negate(x: Any) -> Any:
    if not isinstance(x, Form):
        return -jnp.asarray(x).astype(jnp.float64) if is_float(jnp.result_type(x)) else negate(exact(x))
    return x.replace(rows=-x.rows, limits=x.limits and (-x.limits[1], -x.limits[0]))


def add(x: Any, y: Any) -> Form:
    x, y = align(x, y)
    limits = x.limits and y.limits and (x.limits[0] + y.limits[0], x.limits[1] + y.limits[1])
    return Form(x.rows + y.rows, x.radius + y.radius, limits, x.size + y.size)


def subtract(x: Any, y: Any) -> Form:
    return add(x, negate(y))


def _product_limits(x: Form, y: Form, is_scaling: bool) -> Bounds | None:
    if x.limits is None or y.limits is None:
        return None
    ends = [a * b for a in x.limits for b in y.limits[is_scaling:]]
    return functools.reduce(jnp.minimum, ends), functools.reduce(jnp.maximum, ends)


def multiply(x: Any, y: Any) -> Form:
    """The part that is not linear, dx·dy, is ((dx + dy)² - (dx - dy)²) / 4, once both have the same spread."""
    if not isinstance(x, Form):
        x, y = y, x
    is_scaling = not isinstance(y, Form) and is_float(jnp.result_type(y))
    x, y = align(x, y)
    if is_scaling:
        result, mass = combine([(y.centre, x)]), x.size * y.size
    else:
        dx, dy = x.spread, y.spread
        a, b = x.rows[1:] * dy[None], y.rows[1:] * dx[None]
        own, area = x.radius * dy + y.radius * dx, dx * dy
        above, below = (
            jnp.minimum(jnp.square((total(jnp.abs(s)) + own) / (2 * area + 1e-300)), 1) for s in (a + b, a - b)
        )
        middle, mass = x.centre * y.centre, (jnp.abs(x.centre) + dx) * (jnp.abs(y.centre) + dy)
        slack = 2 * SLACK * mass
        result = combine([(y.centre, x), (x.centre, y)], -middle - below * area - slack, above * area - middle + slack)
    return Form(result.rows, result.radius, _product_limits(x, y, is_scaling), mass)


def _finite(value: Any, dtype: Any) -> Any:
    """An infinite constant as one beyond every value that a form can have."""
    edge = min(float(jnp.finfo(dtype).max), 1e150) if is_float(dtype) else 2.0**64
    return value if isinstance(value, Form) else jnp.clip(jnp.asarray(value).astype(jnp.float64), -edge, edge)


def ends(x: Any) -> Bounds:
    """The bounds of a form, or an exact value twice, which may be infinite."""
    return x.bounds if isinstance(x, Form) else (jnp.asarray(x).astype(jnp.float64),) * 2


def _gap(x: Any, y: Any) -> Bounds:
    """Bounds on x - y, whose signs are right though their last digits are rounded."""
    if isinstance(x, Form) and isinstance(y, Form):
        return subtract(x, y).bounds
    (x_low, x_high), (y_low, y_high) = ends(x), ends(y)
    return x_low - y_high, x_high - y_low


def _if_same(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    """The terms or the growth of a choice between two values that XLA may find to be one, and then drop the choice."""
    return None if a is None or b is None else jnp.minimum(a, b)


def maximum(x: Any, y: Any, dtype: Any) -> Form:
    """y + relu(x - y), with relu bounded by its secant and a parallel line."""
    if not isinstance(x, Form):
        x, y = y, x
    is_idle = False if isinstance(y, Form) else jnp.asarray(y) == -jnp.inf  # XLA then drops the operation
    x, y = _finite(x, dtype), _finite(y, dtype)
    low, high = _gap(x, y)
    limits = tuple(jnp.maximum(a, b) for a, b in zip(ends(x), ends(y), strict=True))
    slope = jnp.where(low >= 0, 1, jnp.where(high <= 0, 0, high / (high - low)))
    error = jnp.maximum(jnp.maximum(-slope * low, (1 - slope) * high), 0)
    x, y = align(x, y)
    result = combine([(slope, x), (1 - slope, y)], 0 * error, error)
    mass = slope * x.extent + (1 - slope) * y.extent + error
    if is_idle is False:
        return result.replace(
            limits=limits, mass=mass, terms=_if_same(x.hidden, y.hidden), growth=_if_same(x.growth, y.growth)
        )
    is_idle = jnp.broadcast_to(is_idle, x.shape)
    terms, growth = jax.tree.map(lambda part: jnp.where(is_idle, part, 0), (x.hidden, x.growth))
    return result.replace(limits=limits, mass=jnp.where(is_idle, x.size, mass), terms=terms, growth=growth)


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
    half = subtract(x, y).extent / 2
    both = combine([(jnp.full(x.shape, 0.5), x), (jnp.full(x.shape, 0.5), y)], -half, half)
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    options = [
        (x.rows, x.radius, x_low, x_high, x.size),
        (y.rows, y.radius, y_low, y_high, y.size),
        (both.rows, both.radius, jnp.minimum(x_low, y_low), jnp.maximum(x_high, y_high), (x.size + y.size) / 2 + half),
    ]

    def pick(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return jnp.where(jnp.broadcast_to(is_x, a.shape), a, jnp.where(jnp.broadcast_to(is_y, a.shape), b, c))

    def inherit(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
        """If XLA knows the outcome of a choice, then so does the cell."""
        if a is None and b is None:
            return None
        return pick(*(jnp.zeros(x.shape) if part is None else part for part in (a, b, _if_same(a, b))))

    rows, radius, low, high, mass = map(pick, *options)
    return Form(rows, radius, (low, high), mass, inherit(x.hidden, y.hidden), inherit(x.growth, y.growth))


def select(which: Any, *cases: Any) -> Form:
    """An index that may be out of range may pick any case."""
    low, high = ends(which)
    is_valid = (low >= 0) & (high < len(cases))
    result = lift(cases[0])
    for index, case in enumerate(cases[1:], 1):
        result = either(result, case, is_valid & (high < index), is_valid & (low >= index))
    return result


def bilinear(function: Callable[[jax.Array, jax.Array], jax.Array], x: Any, y: Any) -> Form:
    """A matrix product or a convolution."""
    if not isinstance(x, Form) and isinstance(y, Form):
        return bilinear(lambda a, b: function(b, a), y, x)
    is_linear = not isinstance(y, Form) and is_float(jnp.result_type(y))
    x, y = lift(x), lift(y)
    weights = jnp.abs(y.centre)
    rows, radius = jax.vmap(function, (0, None))(x.rows, y.centre), function(x.radius, weights)
    if is_linear:
        return Form(rows, radius, mass=function(x.size, weights))
    other = jax.vmap(function, (None, 0))(x.centre, y.rows.at[0].set(0))
    error = function(jnp.abs(x.centre), y.radius) + function(x.spread, y.spread)
    return add(Form(rows, radius), Form(other, error)).replace(mass=function(x.extent, y.extent))
