"""Functions of one variable on affine forms. Each is replaced by its secant, plus a bound on the difference."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dpr.verification.affine import SLACK, Form, combine, hull, unknown_unless


class Curve(NamedTuple):
    """What `apply` has to know about a function."""

    value: Callable[[Array], Array]
    tangent_points: Callable[[Array], Sequence[Array]]  # every point where the slope is the given one, and any kink
    is_defined: Callable[[Array, Array], Array | bool] = lambda low, high: True  # throughout an interval
    span: tuple[float, float] = (-math.inf, math.inf)  # the range of its values
    turns_at_zero: bool = False  # otherwise it is monotone wherever it is defined
    is_exact: bool = False  # its values are not rounded, so that a tie can be proved


def _secant(x: Form, value: Callable[[Array], Array]) -> tuple[Array, Array, Array, Array, Array]:
    low, high = x.bounds
    at_low, at_high = value(low), value(high)
    return low, high, at_low, at_high, jnp.where(high > low, (at_high - at_low) / (high - low), 0)


def line(slope: Array, x: Form, below: Array, above: Array) -> Form:
    """slope · x + [below, above]."""
    middle = slope * x.centre
    mass = jnp.maximum(jnp.abs(middle + below), jnp.abs(middle + above)) + jnp.abs(slope) * x.spread
    return combine([(slope, x)], (below, above)).replace(mass=mass)


def apply(curve: Curve, x: Form) -> Form:
    """f(x) - slope · x is extreme at the ends of the interval or where a tangent has that slope."""
    low, high, at_low, at_high, slope = _secant(x, curve.value)
    inner = [jnp.where(point > low, jnp.minimum(point, high), low) for point in curve.tangent_points(slope)]
    offsets = [at_low - slope * low, at_high - slope * high, *(curve.value(point) - slope * point for point in inner)]
    slack = SLACK * (jnp.abs(at_low) + jnp.abs(at_high) + 2 * jnp.abs(slope) * x.size)
    below, above = hull(offsets)
    result = line(slope, x, below - slack, above + slack)
    least, most = hull([at_low, at_high, *([curve.value(jnp.clip(0, low, high))] if curve.turns_at_zero else [])])
    if not curve.is_exact:
        least, most = least - SLACK * jnp.abs(least) - 1e-300, most + SLACK * jnp.abs(most) + 1e-300
    limits = jnp.maximum(least, curve.span[0]), jnp.minimum(most, curve.span[1])
    return unknown_unless(result.replace(limits=limits), curve.is_defined(low, high))


def sinusoid(function: Callable[[Array], Array], x: Form) -> Form:
    """sin or cos. Since f'' = -f, the range of f also bounds how far it bends from its secant."""
    low, high, at_low, at_high, slope = _secant(x, function)
    bend = jnp.square(high - low) / 8
    least = jnp.maximum(jnp.minimum(at_low, at_high) - bend - SLACK, -1)
    most = jnp.minimum(jnp.maximum(at_low, at_high) + bend + SLACK, 1)
    is_narrow = bend < 1
    slope = jnp.where(is_narrow, slope, 0)
    offset, slack = at_low - slope * low, SLACK * (1 + 2 * jnp.abs(slope) * x.size)
    below = jnp.where(is_narrow, offset + jnp.minimum(least, 0) * bend - slack, -1)
    above = jnp.where(is_narrow, offset + jnp.maximum(most, 0) * bend + slack, 1)
    return line(slope, x, below, above).replace(limits=(least, most))


def _plus_minus(point: Array) -> Sequence[Array]:
    return point, -point


def _tanh_tangent(slope: Array) -> Array:
    return jnp.log((1 + jnp.sqrt(1 - slope)) / jnp.sqrt(slope))


def power(exponent: float, floor: float = 0.0) -> Curve:
    """x to a constant power. Negative powers need |x| above `floor`, below which it may be flushed to 0."""
    is_whole = float(exponent).is_integer()
    is_even = is_whole and exponent % 2 == 0

    def value(x: Array) -> Array:
        return x ** int(exponent) if is_whole else jnp.sqrt(x) if exponent == 0.5 else x**exponent

    def tangent_points(slope: Array) -> Sequence[Array]:
        return [slope / 2] if exponent == 2 else _plus_minus(jnp.abs(slope / exponent) ** (1 / (exponent - 1)))

    def is_defined(low: Array, high: Array) -> Array | bool:
        return ((low > floor) | (is_whole & (high < -floor))) if exponent < 0 else is_whole or low >= 0

    span = (0 if is_even or not is_whole else -math.inf, math.inf)
    return Curve(value, tangent_points, is_defined, span, is_even and exponent > 0)


def _erf_tangents(slope: Array) -> Sequence[Array]:
    return _plus_minus(jnp.sqrt(-jnp.log(jnp.abs(slope) * math.sqrt(math.pi) / 2)))


def _is_in_unit_range(low: Array, high: Array) -> Array:
    return (low >= -1) & (high <= 1)


def _asin_tangents(slope: Array) -> Sequence[Array]:
    return _plus_minus(jnp.sqrt(1 - 1 / slope**2))


CURVES = {
    "abs": Curve(jnp.abs, lambda s: [0 * s], span=(0, math.inf), turns_at_zero=True, is_exact=True),
    "square": power(2),
    "sqrt": power(0.5),
    "exp": Curve(jnp.exp, lambda s: [jnp.log(s)], span=(0, math.inf)),
    "exp2": Curve(jnp.exp2, lambda s: [jnp.log2(s / math.log(2))], span=(0, math.inf)),
    "expm1": Curve(jnp.expm1, lambda s: [jnp.log(s)], span=(-1, math.inf)),
    "log": Curve(jnp.log, lambda s: [1 / s], lambda low, high: low > 0),
    "log2": Curve(jnp.log2, lambda s: [1 / (s * math.log(2))], lambda low, high: low > 0),
    "log1p": Curve(jnp.log1p, lambda s: [1 / s - 1], lambda low, high: low > -1),
    "tanh": Curve(jnp.tanh, lambda s: _plus_minus(_tanh_tangent(s)), span=(-1, 1)),
    "logistic": Curve(jax.lax.logistic, lambda s: _plus_minus(2 * _tanh_tangent(4 * s)), span=(0, 1)),
    "erf": Curve(jax.lax.erf, _erf_tangents, span=(-1, 1)),
    "erfc": Curve(jax.lax.erfc, _erf_tangents, span=(0, 2)),
    "atan": Curve(jnp.arctan, lambda s: _plus_minus(jnp.sqrt(1 / s - 1))),
    "asin": Curve(jnp.arcsin, _asin_tangents, _is_in_unit_range),
    "acos": Curve(jnp.arccos, _asin_tangents, _is_in_unit_range),
    "sinh": Curve(jnp.sinh, lambda s: _plus_minus(jnp.arccosh(s))),
    "cosh": Curve(jnp.cosh, lambda s: [jnp.arcsinh(s)], span=(1, math.inf), turns_at_zero=True),
    "asinh": Curve(jnp.arcsinh, lambda s: _plus_minus(jnp.sqrt(1 / s**2 - 1))),
}
