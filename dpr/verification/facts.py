"""Narrowing bounds under the assumption that a Boolean, such as `done`, is true or is false.

This is constraint propagation. A backward pass carries the assumed range from the Boolean to its operands, through
logic, comparisons and operations that do not round. A forward pass then bounds again all that depends on them.

XLA may compute one expression twice with two results, for example once with a fused multiply-add. A comparison of
one result then says nothing about the other. So a value is narrowed only if it is *determined*, that is, the same
in every evaluation. That holds for a value in memory, and for the result of exact operations and at most one
float32 or float64 addition on such values.

Some devices read a subnormal number as 0 and others do not, so a value above 0 may be the least subnormal number.
The prover cannot compute with that number in float64. There the least normal one stands for it, as a mere sign,
and `without_sign_marks` has to remove it before arithmetic takes it for a size.
In bfloat16 even one device is inconsistent: a CPU finds that a subnormal x is both `>= 0` and `<= 0`, but not `== 0`.
So in that type a comparison is not determined, and says nothing about which subnormal number, or 0, a value is.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpr.types import PyTree, Scalar
from dpr.verification import affine
from dpr.verification.affine import Form, is_float
from dpr.verification.interpreter import Entry
from dpr.verification.types import Bounds, DType, Equation, as_function, operand_type, result_type
from dpr.verification.values import Value, bounds, is_concrete, map_forms

# A value's origin: it is as good as stored, it has passed one addition, or it is not determined.
_STORED, _SUM, _UNDETERMINED = range(3)
_SELECTIONS = {"slice", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "concatenate", "stack", "split"}
_SELECTIONS |= {"unstack", "dynamic_slice", "gather"}
_EXACT = {"neg", "max", "min", "clamp", "reduce_max", "reduce_min", "select_n", *_SELECTIONS}
_ORDERS = {"ge": (0, False), "gt": (0, True), "le": (1, False), "lt": (1, True)}  # (the larger operand, is it strict)

type Constraint = tuple[Value, Scalar, Scalar]  # a value, and the least and the most that it can be


class _Name(NamedTuple):
    """Identifies a determined value, however it was written. x - 1 and 1 - x have the same key and opposite signs."""

    key: Hashable
    sign: int = 1

    def __neg__(self) -> "_Name":
        return _Name(self.key, -self.sign)


class Facts:
    """Narrows the values on an interpreter's tape. `stored` lists those of its inputs that are in memory."""

    def __init__(self, tape: Iterable[Entry], stored: Sequence[Value]) -> None:
        self._tape = list(tape)
        self._sources = {id(x): entry for entry in self._tape for x in entry.results}
        self._origins = dict.fromkeys(map(id, stored), _STORED)
        self._names: dict[int, _Name] = {}
        self._leading: dict[Hashable, Hashable] = {}
        self._ranges: dict[Hashable, Bounds] = {}  # under the present assumption, by the key of a value's name
        for entry in self._tape:
            for position, x in enumerate(entry.results):
                self._origins[id(x)], self._names[id(x)] = self._describe(entry, position)

    def _sum_of(self, a: _Name, b: _Name) -> _Name:
        """A sum has the sign of its leading term, which is the one that came first when the pair was first seen."""
        pair = frozenset([a.key, b.key])
        leading = a if self._leading.setdefault(pair, a.key) == a.key else b
        return _Name((pair, a.sign * b.sign), leading.sign)

    def _origin(self, value: Value) -> int:
        return self._origins.get(id(value), _UNDETERMINED) if isinstance(value, Form) else _STORED

    def _is_determined_form(self, value: Value) -> bool:
        return isinstance(value, Form) and self._origin(value) != _UNDETERMINED

    def _name(self, value: Value) -> _Name:
        if is_concrete(value) and np.ndim(value) == 0:
            return _Name(("number", abs(np.asarray(value).item())), -1 if value < 0 else 1)
        return self._names.get(id(value), _Name(id(value)))

    def _describe(self, entry: Entry, position: int) -> tuple[int, _Name]:
        """The origin and the name of one of an operation's results."""
        eqn, result = entry.eqn, entry.results[position]
        name, dtype = eqn.primitive.name, result_type(eqn)
        own = _Name(id(result))
        if not isinstance(result, Form):
            return _STORED, own
        origin, names = max(map(self._origin, entry.args), default=_UNDETERMINED), list(map(self._name, entry.args))
        if name == "in_memory":
            return _STORED, own if origin == _UNDETERMINED else names[0]
        if origin == _UNDETERMINED or name.endswith("_to"):  # a total order tells -0 from 0, which names do not
            return _UNDETERMINED, own
        if name in ("add", "sub") and origin == _STORED and dtype in (np.float32, np.float64):
            return _SUM, self._sum_of(names[0], names[1] if name == "add" else -names[1])
        if name in ("neg", "abs") and is_float(dtype):
            return (origin, -names[0]) if name == "neg" else (_STORED, _Name(("abs", names[0].key)))
        if dtype == bool and operand_type(eqn) == jnp.bfloat16:
            return _UNDETERMINED, own
        own = _Name((entry.operation, position, *names))
        is_from_flag = name == "convert_element_type" and operand_type(eqn) == bool
        if is_from_flag or dtype == bool:
            return _STORED, own
        is_whole = not any(is_float(var.aval.dtype) for var in [*eqn.invars, *eqn.outvars])
        return origin if name in _EXACT or is_whole else _UNDETERMINED, own

    def assuming(self, flag: Value, truth: bool, tree: PyTree) -> PyTree:
        """The values in `tree`, for the runs in which `flag` has this truth value."""
        self._ranges = {}
        self._constrain(flag, float(truth), float(truth), True)
        new: dict[int, Value] = {}
        for entry in self._tape:
            results = entry.results
            if any(id(arg) in new for arg in entry.args):
                results = _repeated(entry, [new.get(id(arg), arg) for arg in entry.args])
            for old, result in zip(entry.results, results, strict=True):
                if self._is_determined_form(old) and (name := self._name(old)).key in self._ranges:
                    result = _narrowed(result, *_signed(name.sign, *self._ranges[name.key]))
                if result is not old:
                    new[id(old)] = result
        return map_forms(lambda form: new.get(id(form), form), tree)

    def _constrain(self, value: Value, low: Scalar, high: Scalar, is_kept: bool) -> None:
        """Propagate backwards the fact that some evaluation of `value` lies in this range.

        Without `is_kept` the range is not recorded, and is only passed on in search of further Booleans.
        """
        if not isinstance(value, Form) or id(value) not in self._sources:
            return
        low, high = _only_where(_is_number(value), *_onto(value.shape, low, high))
        entry = self._sources[id(value)]
        if result_type(entry.eqn) == jnp.bfloat16:
            tiny = affine.flush_limit(result_type(entry.eqn))
            low, high = jnp.where(jnp.abs(low) < tiny, -tiny, low), jnp.where(jnp.abs(high) < tiny, tiny, high)
        if is_kept and self._is_determined_form(value):
            self._record(self._name(value), low, high)
        name, args = entry.eqn.primitive.name, entry.args
        if name in _ORDERS:
            larger, is_strict = _ORDERS[name]
            x, y, dtype = args[larger], args[1 - larger], operand_type(entry.eqn)
            self._constrain_order(x, y, is_strict, low > 0, dtype)
            self._constrain_order(y, x, not is_strict, high < 1, dtype)
            return
        # The state before it was stored is not narrowed, or all that the plant computed from it would be redone.
        is_kept = (is_kept and name != "in_memory") or name in ("and", "or", "not", "eq", "ne")
        for constraint in _operand_ranges(entry, value, low, high):
            self._constrain(*constraint, is_kept)

    def _constrain_order(self, x: Value, y: Value, is_strict: bool, holds: jax.Array, dtype: DType) -> None:
        """Propagate the fact that x ≥ y, or x > y if it is strict, wherever it `holds`."""
        least, most, gap = _separated(bounds(y)[0], bounds(x)[1], is_strict, dtype)
        self._constrain(x, *_only_where(holds, least, jnp.inf), True)
        self._constrain(y, *_only_where(holds, -jnp.inf, most), True)
        if self._is_determined_form(x) and self._is_determined_form(y):
            self._record(self._sum_of(self._name(x), -self._name(y)), *_only_where(holds, gap, jnp.inf))

    def _record(self, name: _Name, low: jax.Array, high: jax.Array) -> None:
        low, high = _signed(name.sign, low, high)
        before = self._ranges.get(name.key, (low, high))
        self._ranges[name.key] = jnp.fmax(before[0], low), jnp.fmin(before[1], high)


def without_sign_marks(value: Value, dtype: DType) -> Value:
    """A narrowed value, made fit for arithmetic."""
    return affine.fit_to_type(value, dtype) if isinstance(value, Form) and dtype == np.float64 else value


def _repeated(entry: Entry, args: list[Value]) -> Sequence[Value]:
    """The results of an operation on narrowed operands."""
    eqn, name, dtype = entry.eqn, entry.eqn.primitive.name, result_type(entry.eqn)
    if name == "in_memory" or name in _SELECTIONS or not is_float(dtype):
        return entry.operation(*args)
    operands = {id(x): without_sign_marks(x, var.aval.dtype) for x, var in zip(args, eqn.invars, strict=True)}
    results = entry.operation(*(operands[id(x)] for x in args))
    # Every rule allows for a small result to be flushed, so the margin of the goal x > 0 would lose its sign.
    kept = _range_if_unchanged(eqn, args)
    return results if kept is None else map_forms(lambda form: _narrowed(form, *kept), results)


def _range_if_unchanged(eqn: Equation, args: list[Value]) -> Bounds | None:
    """The range of a result that is just an operand, because the other term of the sum is exactly 0."""
    name = eqn.primitive.name
    if name not in ("add", "sub") or all(isinstance(x, Form) for x in args):
        return None
    side = int(isinstance(args[1], Form))
    sign = -1 if name == "sub" and side else 1
    return _only_where(bounds(args[1 - side])[0] == 0, *_signed(sign, *bounds(args[side])))


def _is_number(form: Form) -> jax.Array:
    """A comparison with NaN is false whatever the NaN was computed from, so a value that may be NaN tells nothing."""
    return ~jnp.isnan(form.radius)


def _only_where(holds: jax.Array, low: Scalar, high: Scalar) -> Bounds:
    """This range where `holds`, and no constraint elsewhere."""
    return jnp.where(holds, low, -jnp.inf), jnp.where(holds, high, jnp.inf)


def _signed(sign: int, low: jax.Array, high: jax.Array) -> Bounds:
    return (low, high) if sign > 0 else (-high, -low)


def _onto(shape: tuple[int, ...], low: Scalar, high: Scalar) -> Bounds:
    """A range for an operand, from those for all the elements that it is broadcast to."""
    full = np.broadcast_shapes(shape, jnp.shape(low), jnp.shape(high))
    axes = [axis for axis in range(len(full)) if not shape or shape[axis] != full[axis]]
    low, high = jnp.broadcast_to(low, full), jnp.broadcast_to(high, full)
    return (low.max(axes).reshape(shape), high.min(axes).reshape(shape)) if axes else (low, high)


def _least_positive(dtype: DType) -> float:
    """The least number of the type that is above 0, or in float64 the mark that stands for it."""
    return max(float(jnp.finfo(dtype).smallest_subnormal), float(np.finfo(np.float64).tiny))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _separated(low: jax.Array, high: jax.Array, is_strict: bool, dtype: DType) -> tuple[jax.Array, ...]:
    """The least x, the greatest y and the least computed x - y, if low ≤ y ≤ x ≤ high, or y < x if it is strict."""
    if not is_strict:
        return low, high, jnp.zeros(())
    if not is_float(dtype):
        return low + 1, high - 1, jnp.ones(())
    tiny, half = affine.flush_limit(dtype), float(jnp.finfo(dtype).eps) / 2 if dtype.itemsize > 2 else 0.0

    def step(x: jax.Array) -> jax.Array:
        """A lower bound on the gap to the next number of the type if x is such a number, and otherwise 0."""
        is_in_type = lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant) == x
        return jnp.where(x == 0, _least_positive(dtype), jnp.where(is_in_type & jnp.isfinite(x), half * jnp.abs(x), 0))

    is_clear = (low * half > tiny) | (high * half < -tiny)  # near 0, the difference of two numbers may be flushed
    least, most = low + step(low), high - step(high)
    if dtype == np.float64:  # half a step would be rounded away
        least, most = jnp.fmax(least, jnp.nextafter(low, jnp.inf)), jnp.fmin(most, jnp.nextafter(high, -jnp.inf))
    return least, most, jnp.where(is_clear, tiny, 0.0)


@jax.jit
def _narrowed(form: Form, low: jax.Array, high: jax.Array) -> Form:
    """Intersect the form's bounds with a range. If they are disjoint, no run meets it, and any limits are sound."""
    least, most = form.bounds
    low, high = jnp.where(low > least, jnp.minimum(low, most), least), jnp.where(high < most, high, most)
    return form.replace(limits=(low, jnp.maximum(low, high)), terms=form.terms_bound)


def _operand_ranges(entry: Entry, result: Form, low: jax.Array, high: jax.Array) -> list[Constraint]:
    """What a range of an operation's result implies for its operands."""
    eqn, args = entry.eqn, entry.args
    name, old, new = eqn.primitive.name, operand_type(eqn) if args else None, result_type(eqn)
    if name == "in_memory":
        return [(args[0], low, high)]
    is_true, is_false = (low > 0).astype(float), (high < 1).astype(float)
    if name in _SELECTIONS:
        return _selected(entry, result, low, high)
    if name == "convert_element_type" and old == bool:
        return [(args[0], is_true, 1 - is_false)]
    if name == "convert_element_type" and new == bool:
        return [(args[0], *_only_where(is_false, 0.0, 0.0))]
    if name == "not" and new == bool:
        return [(args[0], is_false, 1 - is_true)]
    if name in ("eq", "ne"):
        is_equal = is_true if name == "eq" else is_false
        return [(x, *_only_where(is_equal, *bounds(y))) for x, y in (args, args[::-1])]
    if name == "neg" and is_float(new):
        return [(args[0], -high, -low)]
    if name == "abs" and is_float(new):
        least, most = bounds(args[0])
        return [(args[0], jnp.where(least > -low, low, -high), jnp.where(most < low, -low, high))]
    if name == "select_n" and old == bool and len(args) == 3:
        misses = [(bounds(x)[1] < low) | (bounds(x)[0] > high) for x in args[1:]]
        return [(args[0], misses[0].astype(float), 1.0 - misses[1])]
    # On Booleans, `or` is the maximum and `and` is the minimum.
    sign = {"max": 1, "min": -1, **({"or": 1, "and": -1} if new == bool else {})}.get(name.removeprefix("reduce_"))
    if sign is None:
        return []
    low, high = _signed(sign, low, high)
    tops = [_signed(sign, *bounds(x))[1] for x in args]
    # No operand is above a maximum. One also has to reach its lower bound if no other can.
    if "axes" in eqn.params:
        low, high = (jnp.expand_dims(x, eqn.params["axes"]) for x in (low, high))
        can_reach = ~(tops[0] < low)
        is_alone = [can_reach.sum(eqn.params["axes"], keepdims=True) == can_reach]
    else:
        is_alone = [top < low for top in tops[::-1]]
    return [(x, *_signed(sign, jnp.where(alone, low, -jnp.inf), high)) for x, alone in zip(args, is_alone, strict=True)]


def _selected(entry: Entry, result: Form, low: jax.Array, high: jax.Array) -> list[Constraint]:
    """Pass ranges back to the elements that were copied. Applying the operation to element numbers finds them."""
    eqn, args = entry.eqn, entry.args
    count = 1 if eqn.primitive.name in ("dynamic_slice", "gather") else len(args)
    if any(isinstance(x, Form) for x in args[count:]) or eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        return []
    edges = np.cumsum([0, *(var.aval.size for var in eqn.invars[:count])])
    numbers = [np.arange(a, b).reshape(var.aval.shape) for a, b, var in zip(edges, edges[1:], eqn.invars, strict=False)]
    places = as_function(eqn)(*numbers, *args[count:])
    if eqn.primitive.multiple_results:
        places = places[[x is result for x in entry.results].index(True)]
    lows, highs = jnp.full(edges[-1], -jnp.inf).at[places].max(low), jnp.full(edges[-1], jnp.inf).at[places].min(high)
    return [(x, lows[own], highs[own]) for x, own in zip(args, numbers, strict=False)]
