"""Robustness from bounds on the predicates, through the same traversal as the exact semantics."""

import functools
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError
from dpr.stl.algebra import Exact
from dpr.stl.formula import Formula
from dpr.stl.predicates import Signals, break_ties, margin, nested, predicates, restore_ties
from dpr.stl.semantics import prepare
from dpr.stl.traversal import Traversal
from dpr.verification.interpreter import enclose
from dpr.verification.types import Aval, Bounds, DType
from dpr.verification.values import Opaque

Ranges = Mapping[str, Bounds]  # of each signal
Margins = Mapping[Formula, Bounds]  # of each predicate
Shapes = Mapping[str, jax.ShapeDtypeStruct]  # of one sample of each signal


def all_predicates(formula: Formula) -> list[Formula]:
    """Every predicate of the formula, nested ones included. An inner one comes before the one that holds it."""
    return [q for p in predicates(formula) for q in [*(r for part in nested(p) for r in all_predicates(part)), p]]


def margin_type(signals: Signals) -> DType:
    """The type to which the monitor converts each margin."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in signals.values()) else np.float32)


def _margin_bounds(predicate: Formula, signals: Ranges, inner: list[Bounds], example: Shapes, is_x64: bool) -> Bounds:
    """Bounds on a predicate at each sample, from bounds on the signals and on the formulas `inner` to it."""
    dtype = margin_type(example)

    def value(predicate: Formula, sample: Signals, inner: list[jax.Array]) -> jax.Array:
        return margin(predicate, sample, dict(zip(map(id, nested(predicate)), inner, strict=True))).astype(dtype)

    with jax.enable_x64(is_x64), jax.default_matmul_precision("highest"):
        traced = jax.make_jaxpr(value)(predicate, example, [jax.ShapeDtypeStruct((), dtype)] * len(inner))
    leaves = zip(jax.tree.leaves(predicate), cast(list[Aval], traced.in_avals), strict=False)
    constants = [(jnp.asarray(x, aval.dtype),) * 2 for x, aval in leaves]

    def at_sample(sample: Ranges, inner: list[Bounds]) -> Bounds:
        lows, highs = zip(*constants, *(sample[name] for name in sorted(sample)), *inner, strict=True)
        (result,) = enclose(traced, lows, highs)
        if isinstance(result, Opaque):
            raise NotImplementedError(result.reason)
        return result

    return jax.vmap(at_sample)(dict(signals), inner)


def traversal(formula: Formula, known: Margins, signals: Ranges, example: Shapes, dt: float, is_x64: bool) -> Traversal:
    """A traversal whose values are lower bounds, with ties broken.

    `known` has bounds at each sample for some of `all_predicates(formula)`. The others are worked out
    from the bounds on the `signals`, of which `example` gives one sample's shapes and types.
    `is_x64` is the user's setting, under which they are traced.
    """
    found, length = dict(known), len([*known.values(), *signals.values()][0][0])

    def leaf(ties: bool, predicate: Formula, sign: int) -> jax.Array:
        lower = found[predicate][0] if sign > 0 else -found[predicate][1]
        return break_ties(predicate, sign, lower) if ties else lower

    plain = Traversal(functools.partial(leaf, False), Exact(), length, dt)
    for predicate in all_predicates(formula):
        if predicate not in found:
            inner = [(plain(part, 0, length), -plain(part, 0, length, -1)) for part in nested(predicate)]
            found[predicate] = _margin_bounds(predicate, signals, inner, example, is_x64)
    return Traversal(functools.partial(leaf, True), Exact(), length, dt)


def robustness_bounds(formula: Formula | str, low: Signals, high: Signals, dt: float = 1.0) -> Bounds:
    """Lower and upper bounds on the robustness at each sample, over all traces between `low` and `high`."""
    formula, low = prepare(formula, low, dt)
    high = {name: jnp.asarray(x) for name, x in high.items()}
    if low.keys() != high.keys() or any(x.shape != high[n].shape or (x > high[n]).any() for n, x in low.items()):
        raise InputError("low and high need the same signals and shapes, with low at most high")
    ends = {name: (x, high[name]) for name, x in low.items()}
    example = {name: jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(*ends[name])) for name, x in low.items()}
    is_x64 = jax.config.read("jax_enable_x64")

    @jax.jit
    def both(ends: Ranges) -> Bounds:
        lower = traversal(formula, {}, jax.tree.map(lambda x: x.astype(jnp.float64), ends), example, dt, is_x64)
        return restore_ties(lower(formula, 0, lower.length)), -restore_ties(lower(formula, 0, lower.length, -1))

    with jax.enable_x64(True):
        return jax.device_get(both(ends))
