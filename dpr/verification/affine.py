"""Affine forms in float64: arrays of values c + Σ gₖ εₖ ± r, where each symbol εₖ lies in [-1, 1].

Rounding. XLA reorders and fuses arithmetic, so directed rounding cannot be used. Instead every radius
holds a reserve of SLACK times its form's magnitude, on top of the true error. Linear maps carry that
reserve along exactly as they carry the magnitude, and each spends about 2⁻⁵² of it; `MAX_AGE` of them
spend less than half. Every other operation, and `settle`, puts in a new reserve.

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
MAX_AGE = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Form:
    """Symbols are numbered alike in all forms; a form with fewer rows does not depend on the later ones."""

    rows: jax.Array  # [1 + K, ...] the centre, then a generator for each symbol
    radius: jax.Array  # [...] error that is shared with nothing
    limits: tuple[jax.Array, jax.Array] | None = None  # a range known apart from the form, as after a clip

    @property
    def shape(self) -> tuple[int, ...]:
        return self.radius.shape

    @property
    def centre(self) -> jax.Array:
        return self.rows[0]

    @functools.cached_property
    def spread(self) -> jax.Array:
        """The farthest that a value can be from the centre."""
        return total(jnp.abs(self.rows[1:])) + self.radius

    @property
    def bounds(self) -> tuple[jax.Array, jax.Array]:
        low, high = self.centre - self.spread, self.centre + self.spread
        if self.limits is None:
            return low, high
        return jnp.where(self.limits[0] > low, self.limits[0], low), jnp.where(
            self.limits[1] < high, self.limits[1], high
        )


def total(rows: jax.Array) -> jax.Array:
    """The sum over symbols. Its rounding is within the reserve for up to 1,024 rows, and is added beyond."""
    return rows.sum(0) if len(rows) <= 1024 else rows.sum(0) * (1 + len(rows) * 2.0**-52)


def exact(value: Any) -> Form:
    """A known value."""
    value = jnp.asarray(value).astype(jnp.float64)
    return Form(value[None], SLACK * jnp.abs(value), (value, value))


def lift(value: Any) -> Form:
    return value if isinstance(value, Form) else exact(value)


def interval(low: jax.Array, high: jax.Array) -> Form:
    """Any value between exact bounds."""
    radius = (high - low) / 2 + SLACK * (jnp.abs(low) + jnp.abs(high))
    return Form(((low + high) / 2)[None], radius, (low, high))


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
    radius, limits = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (form.radius, form.limits))
    return Form(jnp.broadcast_to(rows, (count, *shape)), radius, limits)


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
    return SLACK * (jnp.abs(form.centre) + form.spread)


def settle(form: Form, times: float = 1.0) -> Form:
    """Renew the reserve for rounding, `times` over."""
    return Form(form.rows, form.radius + times * reserve(form), form.limits)


def outward(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Bounds that allow for the rounding of one sum or product. Zero, which is exact, stays zero."""
    return low * jnp.where(low > 0, 1 - SLACK, 1 + SLACK), high * jnp.where(high > 0, 1 + SLACK, 1 - SLACK)


def floor_of(dtype: Any) -> float:
    """Below this size a value may be flushed to zero. In float64 it is raised, so that no product underflows."""
    return max(float(jnp.finfo(dtype).tiny), 1e-150)


def within(form: Form, dtype: Any) -> Form:
    """The form of a result stored as `dtype`, where it can underflow or overflow.

    The reserve in a radius bounds the magnitude, so a small radius rules out overflow.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        low, high = jnp.ceil(form.bounds[0]), jnp.floor(form.bounds[1])
        least, most = (0, 1) if dtype == bool else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        fits = (low >= max(float(least), -(2.0**52))) & (high <= min(float(most), 2.0**52))
        return interval(jnp.where(fits, low, jnp.nan), jnp.where(fits, high, jnp.nan))
    tiny, limits = floor_of(dtype), form.limits
    radius = jnp.where(form.radius < SLACK * min(float(jnp.finfo(dtype).max), 1e150) / 4, form.radius + tiny, jnp.nan)
    if limits is not None:
        low, high = limits
        limits = (
            jnp.where(jnp.abs(low) < tiny, -tiny * (low < 0), low),
            jnp.where(jnp.abs(high) < tiny, tiny * (high > 0), high),
        )
    return Form(form.rows, radius, limits)


def spoil(form: Form, is_valid: jax.Array) -> Form:
    """Unknown wherever `is_valid` is false."""
    return Form(form.rows, jnp.where(jnp.broadcast_to(is_valid, form.shape), form.radius, jnp.nan), form.limits)


def name_errors(form: Form, count: int) -> Form:
    """Give each element's radius a new symbol, after the first `count` rows, so that its later uses can cancel."""
    named = jnp.diag(form.radius.ravel()).reshape(-1, *form.shape)
    return Form(jnp.concatenate([widen(form, count).rows, named]), reserve(form), form.limits)


def forget(form: Form, count: int) -> Form:
    """Move the symbols after the first `count` rows into the radius."""
    return Form(form.rows[:count], form.radius + total(jnp.abs(form.rows[count:])), form.limits)
