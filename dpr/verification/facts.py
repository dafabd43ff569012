"""What follows from assuming that a truth value is true, or false, for the values that were computed around it.

A range is demanded of the truth value and passed back to its operands, through logic, comparisons and operations
that do not round. Whatever depends on a value that was narrowed is then bounded again.

XLA may compute one expression twice with two results, for example once with a fused multiply-add. What a comparison
saw of one says nothing of the other. So only a value that is *determined*, the same in every evaluation, is narrowed:
one in memory, or the result of exact operations and at most one float32 or float64 addition on such values.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpr.verification import affine
from dpr.verification.affine import Bounds, Form, is_float
from dpr.verification.arithmetic import ends
from dpr.verification.interpreter import Entry
from dpr.verification.values import is_concrete, map_forms

_STORED, _SUM, _LOOSE = range(3)  # how a value came about; all but the last are determined
_SELECTIONS = {"slice", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "concatenate", "stack", "split"}
_SELECTIONS |= {"unstack", "dynamic_slice", "gather"}
_EXACT = {"neg", "max", "min", "clamp", "reduce_max", "reduce_min", "select_n", *_SELECTIONS}
_FAR = -jnp.inf, jnp.inf
_ORDERS = {"ge": (0, False), "gt": (0, True), "le": (1, False), "lt": (1, True)}  # the larger operand; is it strict?


class _Name(NamedTuple):
    """A determined value, up to its sign, however it was written: x - 1 is -(1 + -x)."""

    key: Hashable
    sign: int = 1

    def __neg__(self) -> "_Name":
        return _Name(self.key, -self.sign)


_ZERO = _Name(("number", 0))


class Facts:
    """The operations on an interpreter's tape. `stored` lists those of its inputs that are in memory."""

    def __init__(self, tape: Iterable[Entry], stored: Sequence[Any]) -> None:
        self._tape = list(tape)
        self._sources = {id(x): entry for entry in self._tape for x in entry.results}
        self._origins = dict.fromkeys(map(id, stored), _STORED)
        self._names: dict[int, _Name] = {}
        self._leading: dict[Hashable, Hashable] = {}
        for entry in self._tape:
            for position, x in enumerate(entry.results):
                self._origins[id(x)], self._names[id(x)] = self._describe(entry, position)

    def _sum_of(self, a: _Name, b: _Name) -> _Name:
        """A sum has the sign of its leading term, which is the one that came first when the pair was first seen."""
        pair = frozenset([a.key, b.key])
        leading = a if self._leading.setdefault(pair, a.key) == a.key else b
        return _Name((pair, a.sign * b.sign), leading.sign)

    def _origin(self, value: Any) -> int:
        return self._origins.get(id(value), _LOOSE) if isinstance(value, Form) else _STORED

    def _name(self, value: Any) -> _Name:
        if is_concrete(value) and np.ndim(value) == 0:
            return _Name(("number", abs(np.asarray(value).item())), -1 if value < 0 else 1)
        return self._names.get(id(value), _Name(id(value)))

    def _describe(self, entry: Entry, position: int) -> tuple[int, _Name]:
        name, result = entry.name, entry.results[position]
        own = _Name(id(result))
        if not isinstance(result, Form):
            return _STORED, own
        origin, names = max(map(self._origin, entry.args), default=_LOOSE), list(map(self._name, entry.args))
        if name == "store":
            return _STORED, own if origin == _LOOSE else names[0]
        dtype = entry.step.eqn.outvars[0].aval.dtype
        if origin == _LOOSE:
            return _LOOSE, own
        if name in ("add", "sub"):
            a, b = names[0], names[1] if name == "add" else -names[1]
            # In these types `affine.within` flushes the smallest numbers, so x - 0 would lose the fact that x > 0.
            if dtype in (np.float16, np.float64) and _ZERO in names:
                return origin, a if names[1] == _ZERO else b
            if origin == _STORED and dtype in (np.float32, np.float64):
                return _SUM, self._sum_of(a, b)
        if name in ("neg", "abs") and is_float(dtype):
            return (origin, -names[0]) if name == "neg" else (_STORED, _Name(("abs", names[0].key)))
        own = _Name((entry.step, position, *names))
        is_from_flag = name == "convert_element_type" and entry.step.eqn.invars[0].aval.dtype == bool
        if is_from_flag or dtype == bool:
            return _STORED, own
        is_whole = not any(is_float(var.aval.dtype) for var in [*entry.step.eqn.invars, *entry.step.eqn.outvars])
        return origin if name in _EXACT or is_whole else _LOOSE, own

    def assuming(self, flag: Any, truth: bool, tree: Any) -> Any:
        """The values in `tree`, for the runs in which `flag` has this truth value."""
        ranges: dict[Hashable, Bounds] = {}
        self._demand(ranges, flag, jnp.asarray(float(truth)), jnp.asarray(float(truth)), True)
        new: dict[int, Form] = {}
        for entry in self._tape:
            results = entry.results
            if any(id(arg) in new for arg in entry.args):
                results = entry.step(*(new.get(id(arg), arg) for arg in entry.args))
            for old, result in zip(entry.results, results, strict=True):
                if isinstance(old, Form) and self._origin(old) != _LOOSE and (name := self._name(old)).key in ranges:
                    result = _narrowed(result, *_signed(name.sign, *ranges[name.key]))
                if result is not old:
                    new[id(old)] = result
        return map_forms(lambda form: new.get(id(form), form), tree)

    def _demand(self, ranges: dict[Hashable, Bounds], value: Any, low: Any, high: Any, is_kept: bool) -> None:
        """Some evaluation of `value` lies in this range. Without `is_kept`, that only leads on to truth values."""
        if not isinstance(value, Form) or id(value) not in self._sources:
            return
        low, high = _onto(value.shape, low, high)
        may_be_nan = jnp.isnan(value.radius)  # a comparison with NaN is false, whatever the NaN was computed from
        low, high = jnp.where(may_be_nan, -jnp.inf, low), jnp.where(may_be_nan, jnp.inf, high)
        if is_kept and self._origin(value) != _LOOSE:
            _record(ranges, self._name(value), low, high)
        entry = self._sources[id(value)]
        name, args = entry.name, entry.args
        if name in _ORDERS:
            larger, is_strict = _ORDERS[name]
            x, y, dtype = args[larger], args[1 - larger], entry.step.eqn.invars[0].aval.dtype
            self._order(ranges, x, y, is_strict, low > 0, dtype)
            self._order(ranges, y, x, not is_strict, high < 1, dtype)
            return
        # The state before it was stored is not narrowed again: all that the plant computed from it would follow.
        is_kept = (is_kept and name != "store") or name in ("and", "or", "not", "eq", "ne")
        for operand, *bounds in _operand_ranges(entry, value, low, high):
            self._demand(ranges, operand, bounds[0], bounds[1], is_kept)

    def _order(self, ranges: dict[Hashable, Bounds], x: Any, y: Any, is_strict: bool, holds: Any, dtype: Any) -> None:
        """x ≥ y, or x > y, wherever it `holds`."""
        least, most, gap = _separated(ends(y)[0], ends(x)[1], is_strict, dtype)
        self._demand(ranges, x, jnp.where(holds, least, -jnp.inf), jnp.inf, True)
        self._demand(ranges, y, -jnp.inf, jnp.where(holds, most, jnp.inf), True)
        if isinstance(x, Form) and isinstance(y, Form) and max(self._origin(x), self._origin(y)) != _LOOSE:
            gap = jnp.where(holds, jnp.broadcast_to(gap, holds.shape), -jnp.inf)
            _record(ranges, self._sum_of(self._name(x), -self._name(y)), gap, jnp.full(gap.shape, jnp.inf))


def _signed(sign: int, low: jax.Array, high: jax.Array) -> Bounds:
    return (low, high) if sign > 0 else (-high, -low)


def _record(ranges: dict[Hashable, Bounds], name: _Name, low: jax.Array, high: jax.Array) -> None:
    low, high = _signed(name.sign, low, high)
    before = ranges.get(name.key, (low, high))
    ranges[name.key] = jnp.fmax(before[0], low), jnp.fmin(before[1], high)


def _onto(shape: tuple[int, ...], low: Any, high: Any) -> Bounds:
    """A range for an operand, from those for all the elements that it is broadcast to."""
    full = np.broadcast_shapes(shape, jnp.shape(low), jnp.shape(high))
    axes = [axis for axis in range(len(full)) if not shape or shape[axis] != full[axis]]
    low, high = jnp.broadcast_to(low, full), jnp.broadcast_to(high, full)
    return (low.max(axes).reshape(shape), high.min(axes).reshape(shape)) if axes else (low, high)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _separated(low: jax.Array, high: jax.Array, is_strict: bool, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """If x ≤ high is above y ≥ low: the least x, the greatest y, and the least x - y as it is computed."""
    if not is_strict:
        return low, high, jnp.zeros(())
    if not is_float(dtype):
        return low + 1, high - 1, jnp.ones(())
    tiny, half = affine.floor_of(dtype), float(jnp.finfo(dtype).eps) / 2 if dtype.itemsize > 2 else 0.0
    # A comparison reads a subnormal number as 0, except in float16, which it widens first.
    smallest = float(jnp.finfo(dtype).smallest_subnormal if dtype == np.float16 else jnp.finfo(dtype).tiny)

    def step(x: jax.Array) -> jax.Array:
        """No more than the distance from x to the next number, if x is one. Otherwise nothing."""
        is_number = lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant) == x
        return jnp.where(x == 0, smallest, jnp.where(is_number & jnp.isfinite(x), half * jnp.abs(x), 0))

    is_clear = (low * half > tiny) | (high * half < -tiny)  # near 0, the difference of two numbers may be flushed
    least, most = low + step(low), high - step(high)
    if dtype == np.float64:  # half a step would be rounded away
        least, most = jnp.fmax(least, jnp.nextafter(low, jnp.inf)), jnp.fmin(most, jnp.nextafter(high, -jnp.inf))
    return least, most, jnp.where(is_clear, tiny, 0.0)


@jax.jit
def _narrowed(form: Form, low: jax.Array, high: jax.Array) -> Form:
    """A range that misses the form's is an assumption that no run meets, and then any limits will do."""
    least, most = form.bounds
    low, high = jnp.where(low > least, jnp.minimum(low, most), least), jnp.where(high < most, high, most)
    return form.replace(limits=(low, jnp.maximum(low, high)), terms=form.hidden)


def _operand_ranges(entry: Entry, result: Form, low: jax.Array, high: jax.Array) -> list[tuple[Any, Any, Any]]:
    """Each operand about which a range of the result says something, with its range."""
    name, args = entry.name, entry.args
    if name == "store":
        return [(args[0], low, high)]
    eqn = entry.step.eqn
    old, new = eqn.invars[0].aval.dtype if args else None, eqn.outvars[0].aval.dtype
    is_true, is_false = (low > 0).astype(float), (high < 1).astype(float)
    if name in _SELECTIONS:
        return _selected(entry, result, low, high)
    if name == "convert_element_type" and old == bool:
        return [(args[0], is_true, 1 - is_false)]
    if name == "convert_element_type" and new == bool:
        return [(args[0], jnp.where(is_false, 0, -jnp.inf), jnp.where(is_false, 0, jnp.inf))]
    if name == "not" and new == bool:
        return [(args[0], is_false, 1 - is_true)]
    if name in ("eq", "ne"):
        is_equal = is_true if name == "eq" else is_false
        return [
            (
                x,
                *(
                    jnp.where(is_equal, jnp.broadcast_to(end, low.shape), far)
                    for end, far in zip(ends(y), _FAR, strict=True)
                ),
            )
            for x, y in (args, args[::-1])
        ]
    if name == "neg" and is_float(new):
        return [(args[0], -high, -low)]
    if name == "abs" and is_float(new):
        least, most = ends(args[0])
        return [(args[0], jnp.where(least > -low, low, -high), jnp.where(most < low, -low, high))]
    if name == "select_n" and old == bool and len(args) == 3:
        misses = [(ends(x)[1] < low) | (ends(x)[0] > high) for x in args[1:]]
        return [(args[0], misses[0].astype(float), 1.0 - misses[1])]
    # On truth values, `or` is the maximum and `and` is the minimum.
    sign = {"max": 1, "min": -1, **({"or": 1, "and": -1} if new == bool else {})}.get(name.removeprefix("reduce_"))
    if sign is None:
        return []
    low, high = _signed(sign, low, high)
    tops = [_signed(sign, *ends(x))[1] for x in args]
    if "axes" in eqn.params:
        low, high = (jnp.expand_dims(x, eqn.params["axes"]) for x in (low, high))
        can_reach = ~(tops[0] < low)
        is_alone = [can_reach.sum(eqn.params["axes"], keepdims=True) == can_reach]
    else:
        is_alone = [top < low for top in tops[::-1]]
    return [(x, *_signed(sign, jnp.where(alone, low, -jnp.inf), high)) for x, alone in zip(args, is_alone, strict=True)]


def _selected(entry: Entry, result: Form, low: jax.Array, high: jax.Array) -> list[tuple[Any, Any, Any]]:
    """Ranges go back to the elements that the result's were copied from, found by moving their numbers."""
    eqn, args = entry.step.eqn, entry.args
    count = 1 if entry.name in ("dynamic_slice", "gather") else len(args)
    if any(isinstance(x, Form) for x in args[count:]) or eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        return []
    edges = np.cumsum([0, *(var.aval.size for var in eqn.invars[:count])])
    shapes = [var.aval.shape for var in eqn.invars[:count]]
    numbers = [np.arange(a, b).reshape(shape) for a, b, shape in zip(edges, edges[1:], shapes, strict=False)]
    places = eqn.primitive.bind(*numbers, *args[count:], **eqn.params)
    if eqn.primitive.multiple_results:
        places = places[[x is result for x in entry.results].index(True)]
    lows, highs = jnp.full(edges[-1], -jnp.inf).at[places].max(low), jnp.full(edges[-1], jnp.inf).at[places].min(high)
    return [(x, lows[own], highs[own]) for x, own in zip(args, numbers, strict=False)]
