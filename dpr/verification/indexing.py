"""Rules that move elements: reshaping, slicing, look-ups and updates, at indices that a cell may not decide.

XLA compiles the prover too, so its own indexing needs the same guard as the simulator's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpr.guards import distinct_copy
from dpr.verification import arithmetic, rounding
from dpr.verification.affine import Form, interval, lift, spoil, widen, without_limits

Equation = Any  # a JaxprEqn on arrays; its own type does not say that they have shapes

_MAX_PAIRS = 2**16  # of a result's and a table's elements; beyond that, an open index may pick the whole table


def rearrange(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function that only moves or copies elements, or sums those without limits, to all parts of forms."""
    forms = [lift(value) for value in values]
    count = max(len(form.rows) for form in forms)

    def moved(parts: Sequence[jax.Array | None]) -> Any:
        if all(part is None for part in parts):
            return None
        return function(*(jnp.zeros(f.shape) if part is None else part for f, part in zip(forms, parts, strict=True)))

    parts = {
        "rows": jax.vmap(function)(*(widen(form, count).rows for form in forms)),
        "radius": moved([form.radius for form in forms]),
        "mass": moved([form.size for form in forms]),
        "growth": moved([form.growth for form in forms]),
    }
    if any(isinstance(value, Form) and value.limits for value in values):
        parts["low"], parts["high"] = map(moved, zip(*(form.limits or form.bounds for form in forms), strict=True))
        parts["terms"] = moved([form.hidden for form in forms])
    parts = {name: part for name, part in parts.items() if part is not None}

    def assemble(*arrays: jax.Array) -> Form:
        fields: dict[str, Any] = dict(zip(parts, arrays, strict=True))
        limits = (fields.pop("low"), fields.pop("high")) if "low" in fields else None
        return Form(**fields, limits=limits)

    return jax.tree.map(assemble, *parts.values())


def move(eqn: Equation, *args: Any) -> Any:
    """A primitive whose operands are all values, and none an index."""
    return rearrange(functools.partial(eqn.primitive.bind, **eqn.params), *args)


def extremes(values: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], list[Any], jax.Array]:
    """The least and the greatest that integer operands can be, in their own types, and whether each is known."""
    lows, highs, is_known = [], [], jnp.array(True)
    for value, var in zip(values, variables, strict=True):
        low = high = value
        if isinstance(value, Form):
            bounds = value.bounds
            is_known &= jnp.isfinite(bounds[1] - bounds[0]).all()
            low, high = (x.astype(var.aval.dtype) for x in bounds)
        lows.append(low)
        highs.append(high)
    return lows, highs, is_known


def decided(values: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], jax.Array]:
    """Integer operands as plain arrays, and whether that is all that they can be."""
    lows, highs, is_decided = extremes(values, variables)
    for low, high in zip(lows, highs, strict=True):
        is_decided &= True if low is high else (low == high).all()
    return lows, is_decided


def look_up(eqn: Equation, table: Any, *indices: Any) -> Form:
    """`dynamic_slice` and `gather`. An index out of range is clamped, unless the mode fills in for it."""
    lows, highs, is_known = extremes(indices, eqn.invars[1:])
    fills = eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    params = {**eqn.params, "mode": lax.GatherScatterMode.CLIP} if fills else eqn.params

    def read(at: Sequence[Any], array: jax.Array) -> jax.Array:
        return eqn.primitive.bind(distinct_copy.bind(array), *at, **params)

    table = lift(table)
    result = rearrange(functools.partial(read, lows), table)
    if any(isinstance(index, Form) for index in indices):
        # Along each axis, the place that is read never falls as the index grows.
        places = [lax.broadcasted_iota(jnp.int32, table.shape, axis) for axis in range(len(table.shape))]
        is_decided, is_reached = jnp.ones(result.shape, bool), jnp.ones((1, 1), bool)
        for place in places:
            first, last = read(lows, place), read(highs, place)
            is_decided &= first == last
            if place.size * first.size <= _MAX_PAIRS:
                flat = place.reshape(1, -1)
                is_reached &= (first.reshape(-1, 1) <= flat) & (flat <= last.reshape(-1, 1))
        low, high = (x.reshape(1, -1) for x in table.bounds)
        ends = jnp.where(is_reached, low, jnp.inf).min(1), jnp.where(is_reached, high, -jnp.inf).max(1)
        hull = spoil(interval(*ends), (~is_reached | jnp.isfinite(high - low)).all(1))
        hull = rearrange(lambda x: jnp.broadcast_to(x, (is_decided.size,)).reshape(is_decided.shape), hull)
        result = spoil(arithmetic.either(result, hull, is_decided, ~is_decided), is_known)
    if not fills:
        return result
    marking = {**eqn.params, "fill_value": 0}
    is_low_inside, is_high_inside = (
        eqn.primitive.bind(jnp.ones(table.shape), *at, **marking) > 0 for at in (lows, highs)
    )
    fill = eqn.params["fill_value"]
    fill = jnp.nan if fill is None else jnp.asarray(fill, eqn.outvars[0].aval.dtype)
    is_outside = ~is_low_inside & decided(indices, eqn.invars[1:])[1]
    return spoil(arithmetic.either(result, fill, is_low_inside & is_high_inside, is_outside), is_known)


def update_slice(eqn: Equation, operand: Any, update: Any, *indices: Any) -> Form:
    starts, is_decided = decided(indices, eqn.invars[2:])
    result = rearrange(lambda x, new: eqn.primitive.bind(distinct_copy.bind(x), new, *starts), operand, update)
    return spoil(result, is_decided)


def scatter(eqn: Equation, operand: Any, indices: Any, updates: Any) -> Form:
    """Setting or adding at indices. Which of several values is set at one place is up to the device."""
    (indices,), is_decided = decided([indices], eqn.invars[1:2])
    options = {"dimension_numbers": eqn.params["dimension_numbers"], "mode": eqn.params["mode"]}
    operand, updates, dtype = lift(operand), lift(updates), eqn.outvars[0].aval.dtype

    def add(x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.scatter_add(distinct_copy.bind(x), indices, new, **options)

    hits = add(jnp.zeros(operand.shape), jnp.ones(updates.shape))
    if eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        is_decided &= hits.sum() == math.prod(updates.shape)
    if eqn.primitive.name == "scatter":
        result = rearrange(lambda x, new: lax.scatter(distinct_copy.bind(x), indices, new, **options), operand, updates)
        return spoil(result, is_decided & (hits <= 1))
    result = rearrange(add, without_limits(operand), without_limits(updates))
    result = rounding.summed(result, 1 + math.prod(updates.shape), dtype)
    return spoil(result, is_decided & ((hits <= 1) | (not eqn.params["unique_indices"])))
