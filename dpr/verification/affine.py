"""Affine forms in float64: arrays of values c + Σ gₖ εₖ ± r, where each symbol εₖ lies in [-1, 1].

The prover's own rounding. XLA reorders and fuses arithmetic, so directed rounding cannot be used. Instead every
radius holds a reserve of SLACK times its form's size, on top of the true error. Linear maps carry that reserve
along exactly as they carry the size, and each spends about 2⁻⁵² of it. A rule applies only a few of them before
`fit_to_type` puts in a new reserve. The rounding of the run that is being bounded is the subject of `rounding.py`.

A radius of NaN means that the value may be anything, NaN and infinity included.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dpr.types import Array, Flag, Scalar
from dpr.verification.types import Aval, Bounds, DType

SLACK = 2.0**-40  # the reserve, relative to a form's size: room for about 4,000 roundings in float64
LARGEST_WHOLE = 2.0**52  # up to which float64 adds whole numbers exactly
_FLOAT64_RANGE = 1e150  # sizes stay between its reciprocal and itself, so that the product of two fits in float64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Form:
    """An array of affine forms. The K symbols are numbered alike in all forms, which is how values stay correlated.

    A form with fewer rows does not depend on the later symbols. `rounding.py` explains the last three fields.
    """

    rows: jax.Array  # [1 + K, ...] the centre, then a generator for each symbol
    radius: jax.Array  # [...] error that is independent of every symbol and of every other radius
    limits: Bounds | None = None  # an interval that also holds the values, and may be tighter, as after a clip
    mass: jax.Array | None = None  # [...] at least `extent`, and at least the summed sizes of a sum's terms
    terms: jax.Array | None = None  # [...] the mass of a sum that XLA may regroup, or else 0; kept only with `limits`
    growth: jax.Array | None = None  # [...] the largest partial product of a product that XLA may regroup, or else 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.radius.shape

    @property
    def centre(self) -> jax.Array:
        return self.rows[0]

    @property
    def spread(self) -> jax.Array:
        """The farthest that a value can be from the centre."""
        return sum_rows(jnp.abs(self.rows[1:])) + self.radius

    @property
    def extent(self) -> jax.Array:
        """The farthest that a value can be from 0."""
        return jnp.abs(self.centre) + self.spread

    @property
    def size(self) -> jax.Array:
        """A bound on `extent`, which saves a sum over the symbols when the mass is known."""
        return self.extent if self.mass is None else self.mass

    @property
    def terms_bound(self) -> jax.Array | None:
        """`terms`, or an upper bound on it if the form has no limits and so did not keep it."""
        return self.size if self.limits is None else self.terms

    replace = dataclasses.replace

    @property
    def bounds(self) -> Bounds:
        """The range of the form, cut to its limits. A NaN in the form stays in the result."""
        centre, spread = self.centre, self.spread
        low, high = centre - spread, centre + spread
        if self.limits is None:
            return low, high
        least, most = self.limits
        return jnp.where(least > low, least, low), jnp.where(most < high, most, high)


type Operand = Form | Array | float  # anything but a form is known exactly


def sum_rows(rows: jax.Array) -> jax.Array:
    """The sum over symbols. Its rounding is within the reserve for up to 1,024 rows, and is added beyond."""
    return rows.sum(0) if len(rows) <= 1024 else rows.sum(0) * (1 + len(rows) * 2.0**-52)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def lift(value: Operand) -> Form:
    """The operand as a form. An integer that float64 may not hold exactly becomes unknown."""
    if isinstance(value, Form):
        return value
    dtype, value = jnp.result_type(value), jnp.asarray(value).astype(jnp.float64)
    size = jnp.abs(value)
    form = Form(value[None], SLACK * size, (value, value), size)
    return unknown_unless(form, size <= LARGEST_WHOLE) if dtype in (np.int64, np.uint64) else form


def hull(values: Sequence[jax.Array]) -> Bounds:
    """The least and the greatest of several arrays, element by element."""
    return functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)


def or_zeros(part: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """An optional field of a form, as an array."""
    return jnp.zeros(shape) if part is None else part


def interval(low: jax.Array, high: jax.Array) -> Form:
    """Any value between exact bounds."""
    radius = (high - low) / 2 + SLACK * (jnp.abs(low) + jnp.abs(high))
    return Form(((low + high) / 2)[None], radius, (low, high), jnp.maximum(jnp.abs(low), jnp.abs(high)))


def without_limits(form: Form) -> Form:
    return form.replace(limits=None, terms=None)


def widen(form: Form, count: int, shape: tuple[int, ...] | None = None) -> Form:
    """The same values with `count` rows, broadcast to `shape`."""
    shape = form.shape if shape is None else shape
    if (len(form.rows), form.shape) == (count, shape):
        return form
    rows = form.rows.reshape(len(form.rows), *[1] * (len(shape) - len(form.shape)), *form.shape)
    if len(rows) == 1:
        rows = jnp.where(_is_first(count, len(shape)), rows, 0)
    else:
        rows = jnp.pad(rows, [(0, count - len(rows))] + [(0, 0)] * len(shape))
    rest = form.replace(rows=None)  # type: ignore[arg-type]
    if shape != form.shape:
        rest = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), rest)
    return rest.replace(rows=jnp.broadcast_to(rows, (count, *shape)))


def align(*values: Operand) -> list[Form]:
    """The operands as forms with the same shape and the same number of rows."""
    forms = [lift(value) for value in values]
    count, shape = max(len(form.rows) for form in forms), np.broadcast_shapes(*(form.shape for form in forms))
    return [widen(form, count, shape) for form in forms]


def _is_first(count: int, ndim: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, (count, *[1] * ndim), 0) == 0


def combine(terms: Sequence[tuple[Scalar, Form]], offset: Bounds | None = None) -> Form:
    """Σ weight · form + offset, for aligned forms. The offset's bounds must already allow for their own rounding."""
    rows = functools.reduce(jnp.add, [form.rows * jnp.asarray(weight)[None] for weight, form in terms])
    radius = functools.reduce(jnp.add, [form.radius * jnp.abs(weight) for weight, form in terms])
    if offset is None:
        return Form(rows, radius)
    low, high = offset
    rows += jnp.where(_is_first(len(rows), rows.ndim - 1), ((low + high) / 2)[None], 0)
    return Form(rows, radius + (high - low) / 2 + SLACK * (jnp.abs(low) + jnp.abs(high)))


def reserve(form: Form) -> jax.Array:
    return SLACK * form.size


def renew_reserve(form: Form) -> Form:
    """The form with a new reserve for the prover's rounding."""
    return form.replace(radius=form.radius + reserve(form))


def outward(low: jax.Array, high: jax.Array, share: Scalar = SLACK) -> Bounds:
    """Bounds that allow for a relative error, by default that of the prover's rounding. Zero stays zero."""
    return low - share * jnp.abs(low), high + share * jnp.abs(high)


def flush_limit(dtype: DType) -> float:
    """Below this size a value may be flushed to zero. In float64 it is raised, so that no product underflows."""
    return max(float(jnp.finfo(dtype).tiny), 1 / _FLOAT64_RANGE)


def largest(dtype: DType) -> float:
    """The largest number of a floating-point type. In float64 it is lowered, so that no product overflows."""
    return min(float(jnp.finfo(dtype).max), _FLOAT64_RANGE)


def fit_to_type(form: Form, dtype: DType) -> Form:
    """Widen a result to cover its type's underflow, overflow or wrap-around, and give it a new reserve."""
    if not is_float(dtype):
        return _wrapped(form, dtype)
    tiny, limits, size = flush_limit(dtype), form.limits, form.size
    # Below a quarter of the largest number, a sum of two such values is finite and a reciprocal is not flushed.
    fits = size < largest(dtype) / 4
    if limits is not None:
        low, high = limits
        low = jnp.where(jnp.abs(low) < tiny, jnp.where(low < 0, -tiny, 0), low)
        limits = low, jnp.where(jnp.abs(high) < tiny, jnp.where(high > 0, tiny, 0), high)
    radius = jnp.where(fits, form.radius + SLACK * size + 4 * tiny, jnp.nan)
    return form.replace(radius=radius, limits=limits, mass=size)


def as_result(form: Form, aval: Aval) -> Form:
    """A rule's result, broadcast and fitted to the type that the program declares for it."""
    return fit_to_type(widen(form, len(form.rows), aval.shape), aval.dtype)


def _wrapped(form: Form, dtype: DType) -> Form:
    """The whole numbers in the form, modulo the type's range."""
    low, high = form.bounds
    low, high = jnp.ceil(low), jnp.floor(high)
    least, most = (0.0, 1.0) if dtype == bool else (float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
    is_exact = (low >= -LARGEST_WHOLE) & (high <= LARGEST_WHOLE)
    if most > LARGEST_WHOLE:
        fits, least, most = is_exact & (low >= least), np.nan, np.nan
    else:
        shift = jnp.floor((low - least) / (most - least + 1)) * (most - least + 1)
        low, high = low - shift, high - shift
        fits = is_exact & (high <= most)
    return interval(jnp.where(fits, low, least), jnp.where(fits, high, most))


def unknown_unless(form: Form, is_valid: Flag) -> Form:
    """The form, made unknown wherever `is_valid` is false."""
    return form.replace(radius=jnp.where(jnp.broadcast_to(is_valid, form.shape), form.radius, jnp.nan))


def name_errors(form: Form, count: int) -> Form:
    """Give each element's radius a new symbol, after the first `count` rows, so that its later uses can cancel."""
    named = jnp.diag(form.radius.ravel()).reshape(form.radius.size, *form.shape)
    return form.replace(rows=jnp.concatenate([widen(form, count).rows, named]), radius=reserve(form))


def absorb_symbols(form: Form, count: int) -> Form:
    """Move the symbols after the first `count` rows into the radius."""
    return form.replace(rows=form.rows[:count], radius=form.radius + sum_rows(jnp.abs(form.rows[count:])))
