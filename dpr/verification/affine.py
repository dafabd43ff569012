"""Affine forms in float64: arrays of values c + Σ gₖ εₖ ± r, where each symbol εₖ lies in [-1, 1].

The prover's own rounding. XLA reorders and fuses arithmetic, so directed rounding cannot be used. Instead every
radius holds a reserve of SLACK times its form's size, on top of the true error. Linear maps carry that reserve
along exactly as they carry the size, and each spends about 2⁻⁵² of it. A rule applies only a few of them before
`within` puts in a new reserve. The rounding of the run that is being bounded is the subject of `rounding.py`.

A radius of NaN means that the value may be anything, NaN and infinity included.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SLACK = 2.0**-40
LARGEST_WHOLE = 2.0**52  # up to which float64 adds whole numbers exactly

Bounds = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Form:
    """Symbols are numbered alike in all forms; a form with fewer rows does not depend on the later ones."""

    rows: jax.Array  # [1 + K, ...] the centre, then a generator for each symbol
    radius: jax.Array  # [...] error that is shared with nothing
    limits: Bounds | None = None  # a range known apart from the form, as after a clip
    mass: jax.Array | None = None  # [...] at least `extent`, and at least the summed sizes of a sum's terms
    terms: jax.Array | None = None  # [...] beside `limits`: the mass of a sum that XLA may regroup, or else 0
    growth: jax.Array | None = None  # [...] the largest part of a product that XLA may regroup, or else 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.radius.shape

    @property
    def centre(self) -> jax.Array:
        return self.rows[0]

    @property
    def spread(self) -> jax.Array:
        """The farthest that a value can be from the centre."""
        return total(jnp.abs(self.rows[1:])) + self.radius

    @property
    def extent(self) -> jax.Array:
        """The farthest that a value can be from 0."""
        return jnp.abs(self.centre) + self.spread

    @property
    def size(self) -> jax.Array:
        """A bound on `extent`, which saves a sum over the symbols when the mass is known."""
        return self.extent if self.mass is None else self.mass

    @property
    def hidden(self) -> jax.Array | None:
        """`terms`, or the most that it can be if it was not kept."""
        return self.size if self.limits is None else self.terms

    def replace(self, **changes: Any) -> Form:
        return dataclasses.replace(self, **changes)

    @property
    def bounds(self) -> Bounds:
        centre, spread = self.centre, self.spread
        low, high = centre - spread, centre + spread
        if self.limits is None:
            return low, high
        return jnp.where(self.limits[0] > low, self.limits[0], low), jnp.where(
            self.limits[1] < high, self.limits[1], high
        )


def total(rows: jax.Array) -> jax.Array:
    """The sum over symbols. Its rounding is within the reserve for up to 1,024 rows, and is added beyond."""
    return rows.sum(0) if len(rows) <= 1024 else rows.sum(0) * (1 + len(rows) * 2.0**-52)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def exact(value: Any) -> Form:
    """A known value. A whole number that float64 may not hold is unknown."""
    dtype, value = jnp.result_type(value), jnp.asarray(value).astype(jnp.float64)
    size = jnp.abs(value)
    form = Form(value[None], SLACK * size, (value, value), size)
    return spoil(form, size <= LARGEST_WHOLE) if dtype in (np.int64, np.uint64) else form


def lift(value: Any) -> Form:
    return value if isinstance(value, Form) else exact(value)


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
    rest = form.replace(rows=None)
    if shape != form.shape:
        rest = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), rest)
    return rest.replace(rows=jnp.broadcast_to(rows, (count, *shape)))


def align(*values: Any) -> list[Form]:
    """Forms of one shape with the same rows."""
    forms = [lift(value) for value in values]
    count, shape = max(len(form.rows) for form in forms), np.broadcast_shapes(*(form.shape for form in forms))
    return [widen(form, count, shape) for form in forms]


def _is_first(count: int, ndim: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, (count, *[1] * ndim), 0) == 0


def combine(terms: Sequence[tuple[Any, Form]], low: Any = None, high: Any = None) -> Form:
    """Σ weight · form + [low, high], for aligned forms. The interval must allow for its own rounding."""
    rows = functools.reduce(jnp.add, [form.rows * jnp.asarray(weight)[None] for weight, form in terms])
    radius = functools.reduce(jnp.add, [form.radius * jnp.abs(weight) for weight, form in terms])
    if low is None:
        return Form(rows, radius)
    rows += jnp.where(_is_first(len(rows), rows.ndim - 1), ((low + high) / 2)[None], 0)
    return Form(rows, radius + (high - low) / 2 + SLACK * (jnp.abs(low) + jnp.abs(high)))


def reserve(form: Form) -> jax.Array:
    return SLACK * form.size


def settle(form: Form) -> Form:
    """Renew the reserve for rounding."""
    return form.replace(radius=form.radius + reserve(form))


def outward(low: jax.Array, high: jax.Array, share: Any = SLACK) -> Bounds:
    """Bounds that allow for a relative error, by default that of the prover's rounding. Zero stays zero."""
    return low - share * jnp.abs(low), high + share * jnp.abs(high)


def floor_of(dtype: Any) -> float:
    """Below this size a value may be flushed to zero. In float64 it is raised, so that no product underflows."""
    return max(float(jnp.finfo(dtype).tiny), 1e-150)


def within(form: Form, dtype: Any) -> Form:
    """The form of a result of this type, which can underflow, overflow or wrap around. It has a new reserve."""
    if not is_float(dtype):
        return _wrapped(form, dtype)
    tiny, limits, size = floor_of(dtype), form.limits, form.size
    # Below a quarter of the largest number, a sum of two such values is finite and a reciprocal is not flushed.
    fits = size < min(float(jnp.finfo(dtype).max), 1e150) / 4
    if limits is not None:
        low, high = limits
        limits = (
            jnp.where(jnp.abs(low) < tiny, jnp.where(low < 0, -tiny, 0), low),
            jnp.where(jnp.abs(high) < tiny, jnp.where(high > 0, tiny, 0), high),
        )
    radius = jnp.where(fits, form.radius + SLACK * size + 4 * tiny, jnp.nan)
    return form.replace(radius=radius, limits=limits, mass=size)


def _wrapped(form: Form, dtype: Any) -> Form:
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


def spoil(form: Form, is_valid: Any) -> Form:
    """Unknown wherever `is_valid` is false."""
    return form.replace(radius=jnp.where(jnp.broadcast_to(is_valid, form.shape), form.radius, jnp.nan))


def name_errors(form: Form, count: int) -> Form:
    """Give each element's radius a new symbol, after the first `count` rows, so that its later uses can cancel."""
    named = jnp.diag(form.radius.ravel()).reshape(form.radius.size, *form.shape)
    return form.replace(rows=jnp.concatenate([widen(form, count).rows, named]), radius=reserve(form))


def forget(form: Form, count: int) -> Form:
    """Move the symbols after the first `count` rows into the radius."""
    return form.replace(rows=form.rows[:count], radius=form.radius + total(jnp.abs(form.rows[count:])))
