"""How far a run, as XLA executes it, can be from real arithmetic. Each function widens a real result to cover it.

Let u be half the gap between 1 and the next number of the traced type. One operation multiplies its real result
by some 1 + δ with |δ| ≤ u, so u times the size joins the radius. Rounding is monotone, so the limits only move out
to the next numbers of the type, and a limit that is such a number stays: that keeps ties and whole-number
counters. Both cover δ = 0, and with it a fused multiply-add, excess precision and a cast that is skipped.
A radius is independent at each use, so it also covers an expression that is computed twice with two results.

XLA also regroups what was written, whenever it sees constants or divisors in it. Any value may be a constant.
- (x + a) + b becomes x + (a + b). The error is then relative to the *mass*, |x| + |a| + |b|, so every sum adds
  2u times its mass to the radius. The limits widen only if an operand is itself a sum, which `Form.terms` records.
  Terms that all have one sign keep that sign. With n constants, n > 2, each may be added to the largest in turn, so
  the sum that joins them adds (n - 2)u times its mass besides.
- (x · a) · b becomes x · (a · b), and x / a / b becomes x / (a · b). The relative error is the same, but a part of
  the product may overflow or be flushed to 0. The *growth*, the product of all factors above 1, bounds both.
- n terms of a reduction or a matrix product are added in any order, for an error of (1 + u)ⁿ - 1 times the mass.
  A matrix product, whose terms mostly cancel, has the closer bound of `summed_products`.
- exp(a) · exp(b) becomes exp(a + b), and the like, so such functions allow for a rounding of their argument too.
  Rewrites that only remove operations, as in log(exp(x)) and sqrt(x · x), come closer to the real result.

Division and the elementary functions are not correctly rounded: `tolerance` bounds their relative error.
`affine.fit_to_type` then covers values that are flushed to 0, and makes a value that may overflow unknown.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from dpr.types import Scalar
from dpr.verification import arithmetic
from dpr.verification.affine import SLACK, Form, Operand, align, flush_limit, is_float, lift, outward, unknown_unless
from dpr.verification.types import Bounds, DType


def unit(dtype: DTypeLike) -> float:
    """u, with room for a result that is rounded to a wider type first. Whole numbers are not rounded."""
    return float(jnp.finfo(dtype).eps) / 2 * (1 + 2.0**-10) if is_float(dtype) else 0.0


def tolerance(dtype: DType) -> float:
    """The relative error of an elementary function, apart from the rounding of its argument.

    On a CPU, the largest that was measured is 2.7u in 16 bits, 5.5u in float32 and 240u in float64.
    """
    return {2: 6, 4: 16, 8: 2048}[jnp.dtype(dtype).itemsize] * unit(dtype)


def accumulated(dtype: DTypeLike, count: int) -> float:
    """The relative error of `count` roundings, the run's and the prover's."""
    return math.expm1(min(count * unit(dtype), 100)) + SLACK * (1 + count / 1024)


def _to_grid(limits: Bounds, dtype: DType) -> Bounds:
    """The nearest numbers of the type that are not inside the limits."""
    spare = (1 << (52 - jnp.finfo(dtype).nmant)) - 1  # the bits of a float64 that the type lacks

    def cut(x: jax.Array, is_away_from_zero: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.int64) + jnp.where(is_away_from_zero, spare, 0)
        return lax.bitcast_convert_type(bits & ~spare, jnp.float64)

    low, high = limits
    return (cut(low, low < 0), cut(high, high > 0)) if spare else limits


def padded(limits: Bounds, pad: Scalar, signs: Bounds) -> Bounds:
    """Limits that are wider by `pad`, but do not pass 0 if `signs` does not."""
    low, high = limits[0] - pad, limits[1] + pad
    return jnp.where(signs[0] >= 0, jnp.maximum(low, 0), low), jnp.where(signs[1] <= 0, jnp.minimum(high, 0), high)


def _with_error(form: Form, share: Scalar, limits: Bounds | None) -> Form:
    """The form with `share` times its size added to the radius, and with new limits."""
    size = form.size
    error = share * size
    return form.replace(radius=form.radius + error, limits=limits, mass=size + error)


def rounded(form: Form, dtype: DType) -> Form:
    """Widen a real result by the error of one correctly rounded operation."""
    if not is_float(dtype):
        return form
    return _with_error(form, unit(dtype), form.limits and _to_grid(form.limits, dtype))


def approximate(form: Form, share: Scalar) -> Form:
    """Widen a real result by a relative error of at most `share`."""
    return _with_error(form, share, form.limits and outward(*form.limits, share + SLACK))


def _sum_of_present(*parts: jax.Array | None) -> jax.Array | None:
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None


def add(x: Operand, y: Operand, dtype: DType) -> Form:
    """The sum of x and y, as it is executed."""
    result = arithmetic.add(x, y)
    if not is_float(dtype):
        return result
    (a, b), share, limits, terms = align(x, y), 2 * unit(dtype), result.limits, None
    if a.limits and b.limits and limits:
        terms = result.size
        if (inherited := _sum_of_present(a.terms, b.terms)) is not None:
            terms = jnp.maximum(terms, inherited)
            signs = jnp.minimum(a.limits[0], b.limits[0]), jnp.maximum(a.limits[1], b.limits[1])
            limits = padded(limits, jnp.where(inherited > 0, (2 * share + SLACK) * terms, 0), signs)
        limits = _to_grid(limits, dtype)
    growth = None
    for form, other, value in ((a, b, y), (b, a, x)):
        if form.growth is not None and not isinstance(value, Form):  # XLA drops the addition of a constant 0
            growth = jnp.where(other.centre == 0, form.growth, 0)
    if a.growth is not None and b.growth is not None:  # x · c + y · c becomes (x + y) · c
        growth = jnp.where(jnp.minimum(a.growth, b.growth) > 0, a.growth + b.growth, 0)
        result = unknown_unless(result, growth * flush_limit(dtype) < 1)
    return _with_error(result, share, limits).replace(terms=terms, growth=growth)


def reordered(total: Form, count: int, dtype: DType) -> Form:
    """Widen a sum by `count` more roundings at the size of its mass."""
    error = accumulated(dtype, count) * total.size
    limits = total.limits and _to_grid((total.limits[0] - error, total.limits[1] + error), dtype)
    return total.replace(radius=total.radius + error, limits=limits, mass=total.size + error)


def growth_of(form: Form) -> jax.Array:
    """The most that the product of some of a value's factors can be."""
    least = jnp.maximum(form.size, 1)
    return least if form.growth is None else jnp.maximum(form.growth, least)


def regrouped(form: Form, growth: jax.Array, is_regrouped: jax.Array | bool, dtype: DType) -> Form:
    """Widen a product whose factors may be multiplied in another order, where `is_regrouped`."""
    share, lost = 4 * unit(dtype) + SLACK, 4 * flush_limit(dtype) * jnp.where(is_regrouped, growth, 0)
    limits = form.limits and padded(outward(*form.limits, jnp.where(is_regrouped, share, 0)), lost, form.limits)
    form = form.replace(radius=form.radius + lost, limits=limits, mass=form.size + lost, growth=growth)
    return unknown_unless(form, lost < 1)


def _unless_underflowing(result: Form, factors: tuple[Operand, ...], dtype: DType) -> Form:
    """Unknown if an exact float64 factor is so small that the prover's own product of limits could underflow to 0."""
    for factor in factors:
        if dtype == jnp.float64 and not isinstance(factor, Form):
            result = unknown_unless(result, (factor == 0) | (jnp.abs(factor) >= flush_limit(dtype)))
    return result


def product(result: Form, x: Operand, y: Operand, dtype: DType) -> Form:
    """Widen `result`, the real product of x and y, to cover its execution."""
    if not is_float(dtype):
        return result
    result, (x, y) = _unless_underflowing(result, (x, y), dtype), align(x, y)
    growth = growth_of(x) * growth_of(y)
    if result.limits:
        # A constant factor may be 1, which XLA drops. A float64 product is not rounded inside a fused multiply-add.
        parts = [a.terms * b.size for a, b in ((x, y), (y, x)) if a.terms is not None]
        limits = outward(*result.limits) if dtype == jnp.float64 else result.limits
        result = result.replace(limits=limits, terms=_sum_of_present(*parts))
    if (inherited := _sum_of_present(x.growth, y.growth)) is not None:
        result = regrouped(result, growth, inherited > 0, dtype)
    return rounded(result, dtype).replace(growth=growth)


def quotient(result: Form, x: Operand, y: Operand, reciprocal: Operand, dtype: DType) -> Form:
    """Widen `result`, the real quotient of x and y. XLA may execute it as a product with the reciprocal of y."""
    result, (x, y, reciprocal) = _unless_underflowing(result, (x, reciprocal), dtype), align(x, y, reciprocal)
    growth = growth_of(x) * jnp.maximum(growth_of(y) * reciprocal.size, 1)
    terms = None if result.limits is None or x.terms is None else x.terms * reciprocal.size
    return approximate(regrouped(result, growth, True, dtype), tolerance(dtype)).replace(terms=terms)


def summed(result: Form, count: int, dtype: DType) -> Form:
    """Widen a real sum of `count` terms to cover any order of addition. The result has no limits."""
    result = _with_error(result, accumulated(dtype, count), None)
    return result.replace(radius=result.radius + count * flush_limit(dtype)) if is_float(dtype) else result


def summed_products(result: Form, cancelled: jax.Array, count: int, dtype: DType) -> Form:
    """Widen a real sum of `count` products, whose size is below their mass by at least `cancelled`.

    A partial sum is at most the sum of the positive terms, or of the negative ones: the mass less half of what
    cancels. A rounding is at most u times the power of two below that. Each product is also rounded once.
    """
    mass = result.size
    partial = mass * (1 + accumulated(dtype, count + 1)) - cancelled / 2
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(partial, jnp.int64) >> 52 << 52, jnp.float64)
    of_sums = count * (unit(dtype) * power_of_two + flush_limit(dtype))
    error = of_sums + (unit(dtype) + SLACK * (1 + count / 1024)) * mass
    return result.replace(radius=result.radius + error, mass=mass + error)


def cast(x: Operand, old: DType, new: DType) -> Form:
    """A number converted to the floating-point type `new`."""
    return lift(x) if holds(new, old) else rounded(lift(x), new)


def holds(wide: DType, narrow: DType) -> bool:
    """Whether the floating-point type `wide` has every value of the type `narrow`."""
    info = jnp.finfo(wide)
    if not is_float(narrow):
        return 8 * jnp.dtype(narrow).itemsize <= info.nmant + 1
    return info.nmant >= jnp.finfo(narrow).nmant and info.nexp >= jnp.finfo(narrow).nexp
