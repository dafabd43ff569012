"""Robustness from bounds on the predicates, through the same traversal as the exact semantics."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError
from dpr.stl.algebra import Exact
from dpr.stl.formula import Formula
from dpr.stl.predicates import break_ties, margin, nested, predicates, restore_ties
from dpr.stl.semantics import prepare
from dpr.stl.traversal import Traversal
from dpr.verification import arithmetic
from dpr.verification.affine import Bounds
from dpr.verification.interpreter import enclose
from dpr.verification.values import Opaque


def all_predicates(formula: Formula) -> list[Formula]:
    """Every predicate, after those that it has inside it."""
    return [q for p in predicates(formula) for q in [*(r for part in nested(p) for r in all_predicates(part)), p]]


def bounds(value: Any) -> Bounds:
    if isinstance(value, Opaque):
        raise NotImplementedError(value.reason)
    return arithmetic.ends(value)


def margin_type(signals: Mapping[str, Any]) -> Any:
    """The type to which the monitor converts each margin."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in signals.values()) else np.float32)


def traversal(
    formula: Formula,
    known: Mapping[int, Bounds],
    signals: Mapping[str, Bounds],
    example: Any,
    dt: float,
    is_closed: bool,
    is_x64: bool,
) -> Traversal:
    """A traversal whose values are lower bounds, with ties broken.

    `known` has bounds at each sample for some of `all_predicates(formula)`, by position. The others are worked
    out from the bounds on the `signals`, of which `example` gives one sample's shapes and types.
    `is_x64` is the user's setting, under which they are traced.
    """
    found: dict[Formula, Bounds] = {}
    length = len(jax.tree.leaves((dict(known), dict(signals)))[0])
    dtype = margin_type(example)

    def leaf(ties: bool, predicate: Formula, sign: int) -> jax.Array:
        lower = found[predicate][0] if sign > 0 else -found[predicate][1]
        return break_ties(predicate, sign, lower) if ties else lower

    plain = Traversal(functools.partial(leaf, False), Exact(), length, dt)
    for position, predicate in enumerate(all_predicates(formula)):
        if position in known:
            found[predicate] = known[position]
            continue
        inner = [(plain(part, 0, length), -plain(part, 0, length, -1)) for part in nested(predicate)]

        def value(predicate: Formula, sample: Any, inner: list[jax.Array]) -> jax.Array:
            return margin(predicate, sample, dict(zip(map(id, nested(predicate)), inner, strict=True))).astype(dtype)

        with jax.enable_x64(is_x64), jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(value)(predicate, example, [jax.ShapeDtypeStruct((), dtype)] * len(inner))

        def at_sample(sample: Any, inner: Any, traced: Any = traced, predicate: Formula = predicate) -> Bounds:
            constants = [
                (jnp.asarray(x, aval.dtype),) * 2
                for x, aval in zip(jax.tree.leaves(predicate), traced.in_avals, strict=False)
            ]
            lows, highs = zip(*constants, *(sample[name] for name in sorted(sample)), *inner, strict=True)
            (result,) = enclose(traced, lows, highs)
            return bounds(result) if isinstance(result, Opaque) else result

        found[predicate] = jax.vmap(at_sample)(dict(signals), inner)
    return Traversal(functools.partial(leaf, True), Exact(), length, dt, is_closed)


def robustness_bounds(formula: Formula | str, low: Mapping[str, Any], high: Mapping[str, Any], dt: float = 1.0) -> Any:
    """Lower and upper bounds on the robustness at each sample, over all traces between `low` and `high`."""
    formula, low = prepare(formula, low, dt)
    if low.keys() != high.keys() or any(
        jnp.shape(jnp.asarray(high[n])) != x.shape or (x > jnp.asarray(high[n])).any() for n, x in low.items()
    ):
        raise InputError("low and high need the same signals and shapes, with low at most high")
    ends = {name: (x, jnp.asarray(high[name])) for name, x in low.items()}
    example = {name: jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(*ends[name])) for name, x in low.items()}
    is_x64 = jax.config.read("jax_enable_x64")

    @jax.jit
    def both(ends: Any) -> Bounds:
        lower = traversal(formula, {}, jax.tree.map(lambda x: x.astype(jnp.float64), ends), example, dt, False, is_x64)
        return restore_ties(lower(formula, 0, lower.length)), -restore_ties(lower(formula, 0, lower.length, -1))

    with jax.enable_x64(True):
        return jax.device_get(both(ends))
