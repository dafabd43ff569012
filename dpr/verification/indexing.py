"""Rules that move elements: reshaping, slicing, look-ups and updates, at indices that may vary within a cell.

XLA compiles the prover too, so its own indexing needs the same guard as the simulator's.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from dpr.guards import distinct_copy
from dpr.types import Array, PyTree
from dpr.verification import arithmetic, rounding
from dpr.verification.affine import Form, Operand, interval, lift, or_zeros, unknown_unless, widen, without_limits
from dpr.verification.types import Equation, Variable, as_function, result_type

# The most elements of a result times elements of a table. Beyond it, an undecided index may pick the whole table.
_MAX_PAIRS = 2**16


def rearrange(function: Callable[..., PyTree], *values: Operand) -> PyTree:
    """Apply a function that only moves or copies elements to every field of some forms.

    It may also add elements, if the forms have no limits. Each array that it returns becomes a form.
    """
    forms = [lift(value) for value in values]
    count = max(len(form.rows) for form in forms)
    rows = jax.vmap(function)(*(widen(form, count).rows for form in forms))
    low = high = terms = absent = jax.tree.map(lambda _: None, rows)

    def moved(parts: Sequence[jax.Array | None]) -> PyTree:
        if all(part is None for part in parts):
            return absent
        return function(*(or_zeros(part, form.shape) for form, part in zip(forms, parts, strict=True)))

    def assemble(rows: jax.Array, radius: jax.Array, low: jax.Array, high: jax.Array, *rest: jax.Array) -> Form:
        return Form(rows, radius, None if low is None else (low, high), *rest)

    radius, mass, growth = map(moved, zip(*((form.radius, form.size, form.growth) for form in forms), strict=True))
    if any(isinstance(value, Form) and value.limits for value in values):
        low, high = map(moved, zip(*(form.limits or form.bounds for form in forms), strict=True))
        terms = moved([form.terms_bound for form in forms])
    return jax.tree.map(assemble, rows, radius, low, high, mass, terms, growth)


def move(eqn: Equation, *args: Operand) -> Form | list[Form]:
    """The rule for a primitive that moves elements and takes no index as an operand."""
    return rearrange(as_function(eqn), *args)


def _extremes(values: Sequence[Operand], variables: Sequence[Variable]) -> tuple[list, list, jax.Array]:
    """The least and the greatest that integer operands can be, in their own types, and whether all are known."""
    lows, highs, is_known = list(values), list(values), jnp.array(True)
    for i, (value, var) in enumerate(zip(values, variables, strict=True)):
        if isinstance(value, Form):
            low, high = value.bounds
            is_known &= jnp.isfinite(high - low).all()
            lows[i], highs[i] = low.astype(var.aval.dtype), high.astype(var.aval.dtype)
    return lows, highs, is_known


def decided(values: Sequence[Operand], variables: Sequence[Variable]) -> tuple[list[Array], jax.Array]:
    """Integer operands as plain arrays, and whether each has only that one value throughout the cell."""
    lows, highs, is_decided = _extremes(values, variables)
    for low, high in zip(lows, highs, strict=True):
        is_decided &= True if low is high else (low == high).all()
    return lows, is_decided


def look_up(eqn: Equation, table: Operand, *indices: Operand) -> Form:
    """`dynamic_slice` and `gather`. An index out of range is clamped, unless the mode fills in for it."""
    lows, highs, is_known = _extremes(indices, eqn.invars[1:])
    fills = eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    clamped = as_function(eqn, mode=lax.GatherScatterMode.CLIP) if fills else as_function(eqn)

    def read(at: Sequence[Array], array: jax.Array) -> jax.Array:
        return clamped(distinct_copy.bind(array), *at)

    table = lift(table)
    result = rearrange(functools.partial(read, lows), table)
    if any(isinstance(index, Form) for index in indices):
        # Along each axis, the position that is read is monotone in the index, so the extreme indices enclose it.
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
        hull = unknown_unless(interval(*ends), (~is_reached | jnp.isfinite(high - low)).all(1))
        hull = rearrange(lambda x: jnp.broadcast_to(x, (is_decided.size,)).reshape(is_decided.shape), hull)
        result = unknown_unless(arithmetic.either(result, hull, is_decided, ~is_decided), is_known)
    if not fills:
        return result
    is_inside = [as_function(eqn, fill_value=0)(jnp.ones(table.shape), *at) > 0 for at in (lows, highs)]
    fill = eqn.params["fill_value"]
    fill = jnp.nan if fill is None else jnp.asarray(fill, result_type(eqn))
    is_outside = ~is_inside[0] & decided(indices, eqn.invars[1:])[1]
    return unknown_unless(arithmetic.either(result, fill, is_inside[0] & is_inside[1], is_outside), is_known)


def update_slice(eqn: Equation, operand: Operand, update: Operand, *indices: Operand) -> Form:
    starts, is_decided = decided(indices, eqn.invars[2:])
    result = rearrange(lambda x, new: eqn.primitive.bind(distinct_copy.bind(x), new, *starts), operand, update)
    return unknown_unless(result, is_decided)


def scatter(eqn: Equation, operand: Operand, indices: Operand, updates: Operand) -> Form:
    """Setting or adding at indices. If several values are set at one position, the device decides which one stays."""
    (indices,), is_decided = decided([indices], eqn.invars[1:2])
    options = {"dimension_numbers": eqn.params["dimension_numbers"], "mode": eqn.params["mode"]}
    operand, updates, dtype = lift(operand), lift(updates), result_type(eqn)

    def add(x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.scatter_add(distinct_copy.bind(x), indices, new, **options)

    hits = add(jnp.zeros(operand.shape), jnp.ones(updates.shape))
    if eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        is_decided &= hits.sum() == math.prod(updates.shape)
    if eqn.primitive.name == "scatter":
        result = rearrange(lambda x, new: lax.scatter(distinct_copy.bind(x), indices, new, **options), operand, updates)
        return unknown_unless(result, is_decided & (hits <= 1))
    result = rearrange(add, without_limits(operand), without_limits(updates))
    result = rounding.summed(result, 1 + math.prod(updates.shape), dtype)
    return unknown_unless(result, is_decided & ((hits <= 1) | (not eqn.params["unique_indices"])))
