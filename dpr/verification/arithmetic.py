"""Sums, products, extremes, comparisons and choices on affine forms, in real arithmetic.

A plain array is an exact value. The limits of a sum or a product are rounded to the nearest float64.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpr.verification import affine
from dpr.verification.affine import SLACK, Form, Operand, align, combine, is_float, lift
from dpr.verification.types import Bounds, DType


def negate(x: Operand) -> Operand:
    if not isinstance(x, Form):
        return -jnp.asarray(x).astype(jnp.float64) if is_float(jnp.result_type(x)) else negate(lift(x))
    return x.replace(rows=-x.rows, limits=x.limits and (-x.limits[1], -x.limits[0]))


def add(x: Operand, y: Operand) -> Form:
    x, y = align(x, y)
    limits = x.limits and y.limits and (x.limits[0] + y.limits[0], x.limits[1] + y.limits[1])
    return Form(x.rows + y.rows, x.radius + y.radius, limits, x.size + y.size)


def subtract(x: Operand, y: Operand) -> Form:
    return add(x, negate(y))


def multiply(x: Operand, y: Operand) -> Form:
    """The product, linearised at the centres.

    With dx and dy the deviations from the centres, scaled to the same spread, the rest is dx · dy. That equals
    ((dx + dy)² - (dx - dy)²) / 4, so the first square bounds it from above and the second from below.
    """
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
            jnp.minimum(jnp.square((affine.sum_rows(jnp.abs(s)) + own) / (2 * area + 1e-300)), 1)
            for s in (a + b, a - b)
        )
        middle, mass = x.centre * y.centre, (jnp.abs(x.centre) + dx) * (jnp.abs(y.centre) + dy)
        slack = 2 * SLACK * mass
        offset = -middle - below * area - slack, above * area - middle + slack
        result = combine([(y.centre, x), (x.centre, y)], offset)
    # The two limits of an exact factor are equal, so one of them is enough.
    limits = x.limits and y.limits and affine.hull([a * b for a in x.limits for b in y.limits[is_scaling:]])
    return Form(result.rows, result.radius, limits, mass)


def _finite(value: Operand, dtype: DType) -> Operand:
    """Replace an infinite constant by a finite one that is beyond every value that a form can have."""
    edge = affine.largest(dtype) if is_float(dtype) else 2.0**64
    return value if isinstance(value, Form) else jnp.clip(jnp.asarray(value).astype(jnp.float64), -edge, edge)


def ends(x: Operand) -> Bounds:
    """The bounds of an operand. Unlike a form, an exact value can have infinite bounds."""
    return x.bounds if isinstance(x, Form) else (jnp.asarray(x).astype(jnp.float64),) * 2


def _gap(x: Operand, y: Operand) -> Bounds:
    """Bounds on x - y, whose signs are right though their last digits are rounded."""
    if isinstance(x, Form) and isinstance(y, Form):
        return subtract(x, y).bounds
    (x_low, x_high), (y_low, y_high) = ends(x), ends(y)
    return x_low - y_high, x_high - y_low


def _if_same(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    """`terms` or `growth` after a choice between two values. If XLA finds them equal, it regroups across it."""
    return None if a is None or b is None else jnp.minimum(a, b)


def maximum(x: Operand, y: Operand, dtype: DType) -> Form:
    """y + relu(x - y), with relu bounded by its secant and a parallel line."""
    if not isinstance(x, Form):
        x, y = y, x
    is_no_op = None if isinstance(y, Form) else jnp.asarray(y) == -jnp.inf  # XLA then drops the operation
    x, y = _finite(x, dtype), _finite(y, dtype)
    low, high = _gap(x, y)
    least, most = map(jnp.maximum, ends(x), ends(y))
    slope = jnp.where(low >= 0, 1, jnp.where(high <= 0, 0, high / (high - low)))
    error = jnp.maximum(jnp.maximum(-slope * low, (1 - slope) * high), 0)
    x, y = align(x, y)
    result = combine([(slope, x), (1 - slope, y)], (0 * error, error))
    mass = slope * x.extent + (1 - slope) * y.extent + error
    if is_no_op is None:
        terms, growth = _if_same(x.terms_bound, y.terms_bound), _if_same(x.growth, y.growth)
    else:
        is_no_op = jnp.broadcast_to(is_no_op, x.shape)
        terms, growth = jax.tree.map(lambda part: jnp.where(is_no_op, part, 0), (x.terms_bound, x.growth))
        mass = jnp.where(is_no_op, x.size, mass)
    return Form(result.rows, result.radius, (least, most), mass, terms, growth)


def minimum(x: Operand, y: Operand, dtype: DType) -> Form:
    return lift(negate(maximum(negate(x), negate(y), dtype)))


def truth(surely: jax.Array, never: jax.Array) -> Form:
    """A Boolean as an interval: [1, 1] where it is surely true, [0, 0] where it never is, and else [0, 1]."""
    return affine.interval(surely.astype(jnp.float64), (~never).astype(jnp.float64))


def compare(op: str, x: Operand, y: Operand) -> Form:
    """A comparison with a value that may be NaN is undecided."""
    low, high = _gap(x, y)
    if op in ("eq", "ne"):
        surely, never = (low >= 0) & (high <= 0), (low > 0) | (high < 0)
    else:
        surely, never = (low > 0, high <= 0) if op in ("gt", "le") else (low >= 0, high < 0)
    return truth(surely, never) if op in ("eq", "gt", "ge") else truth(never, surely)


def either(x: Operand, y: Operand, is_x: jax.Array, is_y: jax.Array) -> Form:
    """x where it is known to be x, y where it is known to be y, and elsewhere a form that covers both."""
    x, y = align(x, y)
    half = subtract(x, y).extent / 2
    both = combine([(jnp.full(x.shape, 0.5), x), (jnp.full(x.shape, 0.5), y)], (-half, half))
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    options = [
        (x.rows, x.radius, x_low, x_high, x.size),
        (y.rows, y.radius, y_low, y_high, y.size),
        (both.rows, both.radius, jnp.minimum(x_low, y_low), jnp.maximum(x_high, y_high), (x.size + y.size) / 2 + half),
    ]

    def pick(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return jnp.where(jnp.broadcast_to(is_x, a.shape), a, jnp.where(jnp.broadcast_to(is_y, a.shape), b, c))

    def inherit(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
        """XLA can drop a choice whose outcome it knows, but the prover then knows that outcome too."""
        if a is None and b is None:
            return None
        return pick(*(affine.or_zeros(part, x.shape) for part in (a, b, _if_same(a, b))))

    rows, radius, low, high, mass = map(pick, *options)
    return Form(rows, radius, (low, high), mass, inherit(x.terms_bound, y.terms_bound), inherit(x.growth, y.growth))


def select(which: Operand, *cases: Operand) -> Form:
    """Cover each case that `which` may pick. An index that may be out of range may pick any of them."""
    low, high = ends(which)
    is_valid = (low >= 0) & (high < len(cases))
    result = lift(cases[0])
    for index, case in enumerate(cases[1:], 1):
        result = either(result, case, is_valid & (high < index), is_valid & (low >= index))
    return result


def bilinear(function: Callable[[jax.Array, jax.Array], jax.Array], x: Operand, y: Operand) -> Form:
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
