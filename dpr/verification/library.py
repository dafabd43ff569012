"""Functions of `jax.numpy` that are bounded as a whole, because bounding their steps one by one is too loose.

A call's name is not enough to recognise it: its program has to be exactly the one that the function traces to.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr.evaluate import fingerprint, program
from dpr.policy.head import WHOLE_CALLS
from dpr.verification import affine, arithmetic, functions, primitives, rounding, rules
from dpr.verification.affine import Form, Operand, is_float, lift
from dpr.verification.indexing import rearrange
from dpr.verification.types import Aval, DType, Equation
from dpr.verification.values import Value, first_opaque, is_concrete

_MAX_PAIRS = 2**20  # the most points times entries of the table, since the rules compare each with each

type Candidate = tuple[Callable[..., jax.Array], Callable[..., Form]]
"""A function of `jax.numpy` with its static arguments fixed, and its rule, which takes the same operands."""


def _least(values: jax.Array, is_counted: jax.Array) -> jax.Array:
    return jnp.where(is_counted, values, jnp.inf).min(1)


def _most(values: jax.Array, is_counted: jax.Array) -> jax.Array:
    return jnp.where(is_counted, values, -jnp.inf).max(1)


def _polyline(dtype: DType, x: Form, xp: Form, fp: Form) -> Form:
    """Linear interpolation in the table (xp, fp), bounded by a secant and by the knots farthest from that secant.

    Uncertainty in xp is treated as the same uncertainty in x. The symbols of fp are interpolated with the weights
    at the centre of x, and `drift` covers the change of those weights over the range of x.
    """
    knots, heights, unit = xp.centre, fp.centre, rounding.unit(dtype) + affine.SLACK
    shift = xp.spread.max() + 2 * unit * (x.size + xp.size.max()) + affine.flush_limit(dtype)
    x = affine.without_limits(x.replace(radius=x.radius + shift))
    low, high = x.bounds
    gaps = jnp.diff(knots)

    def weights(points: jax.Array) -> jax.Array:
        """[points, knots] The weight of each knot in the value at each point."""
        passed = jnp.clip((points[:, None] - knots[None, :-1]) / gaps[None], 0, 1)
        return -jnp.diff(passed, axis=1, prepend=1.0, append=0.0)

    at_low, at_middle, at_high = weights(low), weights(x.centre), weights(high)
    is_inside = (low[:, None] <= knots[None]) & (knots[None] <= high[:, None])
    is_used = is_inside | (at_low > 0) | (at_high > 0)
    first, last = ((part * heights[None]).sum(1) for part in (at_low, at_high))
    slope = (last - first) / (high - low)
    offsets = jnp.column_stack([heights[None] - slope[:, None] * knots[None], first - slope * low, last - slope * high])
    is_corner = jnp.pad(is_inside, [(0, 0), (0, 2)], constant_values=True)

    # A run rounds two differences, a quotient, a product and a sum, of numbers no larger than twice the heights.
    size, spread = _most(fp.size[None], is_used), _most(fp.spread[None], is_used)
    flushed = 8 * affine.flush_limit(dtype) * (1 + size) * (1 + 1 / gaps.min())
    error = (2 * rounding.tolerance(dtype) + 12 * unit) * size + flushed + affine.SLACK * jnp.abs(slope) * x.size
    drift = 2 * jnp.minimum((high - low) / gaps.min(), 1) * spread
    below, above = _least(offsets, is_corner) - error - drift, _most(offsets, is_corner) + error + drift
    table = Form(fp.rows.at[0].set(0) @ at_middle.T, at_middle @ fp.radius, mass=spread)
    result = arithmetic.add(functions.line(slope, x, below, above), table)

    least = jnp.minimum(jnp.minimum(first, last), _least(heights[None], is_inside)) - spread - error
    most = jnp.maximum(jnp.maximum(first, last), _most(heights[None], is_inside)) + spread + error
    # `interp` treats knots that are closer than this as one.
    is_increasing = (gaps > 2 * xp.spread.max() + 2 * float(np.spacing(jnp.finfo(dtype).eps))).all()
    fits = 4 * (1 + xp.size.max()) * (1 + size) * (1 + 1 / gaps.min()) < float(jnp.finfo(dtype).max)
    result = result.replace(limits=(least, most), mass=result.size + size, terms=size)
    return affine.unknown_unless(result, is_increasing & fits & jnp.isfinite(fp.spread).all())


def _interp(sides: Sequence[bool], types: Sequence[DType], dtype: DType, *args: Operand) -> Form:
    """`args` are x, xp and fp, then `left` and `right` where `sides` says that the call has them."""
    x, xp, fp = map(lift, args[:3])
    result = _polyline(dtype, rearrange(jnp.ravel, x), xp, fp)
    result = rearrange(lambda part: part.reshape(x.shape), result)
    # The run converts integers to `dtype` before it compares with the table's ends, and large ones are rounded.
    x, xp, _, *values = (rounding.cast(v, old, dtype) for v, old in zip(args, types, strict=True))
    for (op, end), value in zip(itertools.compress([("lt", 0), ("gt", -1)], sides), values, strict=True):
        knot = rearrange(lambda part, end=end: part[end], xp)
        result = arithmetic.select(arithmetic.compare(op, x, knot), result, value)
    return result


def _searchsorted(side: str, table: Operand, x: Operand) -> Form:
    """In a sorted table, the place of x is the number of entries before it."""
    table, x = lift(table), lift(x)
    is_before = arithmetic.compare("lt" if side == "left" else "le", table, rearrange(lambda v: v[..., None], x))
    count = affine.interval(*(end.sum(-1) for end in is_before.bounds))
    low, high = table.bounds
    return affine.unknown_unless(count, (high[:-1] <= low[1:]).all() & jnp.isfinite(table.radius).all())


def _floored_division(name: str, dtype: DType, *args: Operand) -> Form:
    """`floor_divide` or `remainder`, of integers."""
    x, y = (affine.fit_to_type(lift(arg), dtype) for arg in args)
    return rules.whole_remainder(x, y, jnp.floor, y) if name == "remainder" else rules.whole_quotient(x, y, jnp.floor)


def _interp_with(sides: Sequence[bool], x: jax.Array, xp: jax.Array, fp: jax.Array, *beyond: jax.Array) -> jax.Array:
    return jnp.interp(x, xp, fp, **dict(zip(itertools.compress(["left", "right"], sides), beyond, strict=True)))


def _candidates(name: str, avals: Sequence[Aval], result: Aval) -> Iterator[Candidate]:
    """The functions that a call of this name and these types may be, if the rule handles those types.

    The function converts its operands to a common type. The rules do not cover a conversion that narrows a float.
    """
    ranks, types = [aval.ndim for aval in avals], [aval.dtype for aval in avals]
    if name == "_interp" and ranks[1:3] == [1, 1] and 1 < avals[1].size <= _MAX_PAIRS / max(avals[0].size, 1):
        # Whole numbers are rounded on the way in, which is within the error that the rule allows for its operands.
        is_widened = [rounding.holds(result.dtype, t) or not is_float(t) for t in types]
        has_own_heights = types[2] == result.dtype or (not is_float(types[2]) and result.dtype == np.float32)
        is_uniform = result.dtype in types[:2] and has_own_heights and all(is_widened)
        for sides in itertools.product([False, True], repeat=2):
            if is_uniform and sum(sides) == len(avals) - 3 and not any(ranks[3:]) and result.dtype.itemsize > 2:
                function = functools.partial(_interp_with, sides)
                rule = functools.partial(_interp, sides, types, result.dtype)
                yield function, rule
                if ranks[0]:
                    yield jax.vmap(function, (0, *[None] * (len(avals) - 1))), rule
    has_equal_types = len(avals) == 2 and types[0] == types[1]
    if name == "searchsorted" and has_equal_types and ranks[0] == 1 and avals[0].size * avals[1].size <= _MAX_PAIRS:
        for side, method in itertools.product(["left", "right"], ["scan", "scan_unrolled", "sort", "compare_all"]):
            yield functools.partial(jnp.searchsorted, side=side, method=method), functools.partial(_searchsorted, side)
    if len(avals) == 2 and {result.dtype, *types} <= primitives.INTEGERS and name in ("floor_divide", "remainder"):
        yield getattr(jnp, name), functools.partial(_floored_division, name, result.dtype)


@functools.lru_cache(256)
def _recognise(name: str, closed: core.ClosedJaxpr) -> Callable[..., Form] | None:
    """The jitted rule for this program, if any. It may have been traced with or without x64, so both are tried."""
    avals = cast(list[Aval], [*closed.in_avals, *closed.out_avals])
    if len(closed.out_avals) != 1 or closed.consts or not all(primitives.is_supported(a) and a.size for a in avals):
        return None
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals[:-1]]
    own = _fingerprint(closed)
    modes = [True] if any(aval.dtype.itemsize == 8 for aval in avals) else [False, True]
    for (function, rule), is_x64 in itertools.product(_candidates(name, avals[:-1], avals[-1]), modes):
        with jax.enable_x64(is_x64), jax.numpy_rank_promotion("allow"):
            calls = jax.make_jaxpr(function)(*shapes).eqns
        if [_fingerprint(call.params["jaxpr"]) for call in calls if "jaxpr" in call.params] == [own]:
            return jax.jit(lambda *args, rule=rule: affine.as_result(rule(*args), avals[-1]))
    return None


def _fingerprint(closed: core.ClosedJaxpr) -> fingerprint.Fingerprint:
    """A fingerprint that is the same whether or not the program already has the copies that `guards` inserts."""
    return fingerprint.of_program(program.detached(closed), "")


def apply(eqn: Equation, args: Sequence[Value]) -> Form | None:
    """The result of a jitted call, if it is one of these functions and an operand is not exact."""
    name = eqn.params["name"]
    if name not in WHOLE_CALLS or first_opaque(args) or not any(isinstance(arg, Form) for arg in args):
        return None
    has_knots = name == "_interp" and len(args) > 2 and is_concrete(args[1]) and np.ndim(args[1]) == 1
    if has_knots and not (np.diff(np.asarray(args[1], float)) > 0).all():
        return None  # a table with jumps is read step by step
    rule = _recognise(name, eqn.params["jaxpr"])
    return None if rule is None else rule(*args)
