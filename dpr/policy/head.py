"""Cutting a traced policy into its trainable layers and the fixed head that follows them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

Head = Callable[[jax.Array], jax.Array]
_Values = dict[Any, Any]  # by the variables of a jaxpr

WHOLE_CALLS = {
    "_interp",
    "searchsorted",
    "floor_divide",
    "remainder",
}  # of jax.numpy; the prover bounds each as a whole


def call_inlined(traced: core.ClosedJaxpr, *args: Any) -> list[jax.Array]:
    """Run a program, and the programs of its `jit` calls in their place, so that a trace of this shows the layers."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))
    _run(jaxpr.eqns, values)
    return [_read(values, var) for var in jaxpr.outvars]


def split_program(traced: core.ClosedJaxpr, params: Sequence[Any], obs: Sequence[Any]) -> tuple[jax.Array, Head]:
    """The raw output and the head of a program that takes these weights and then this observation."""
    jaxpr, output = traced.jaxpr, traced.jaxpr.outvars[0]
    eqns, weights = jaxpr.eqns, jaxpr.invars[: len(params)]
    weighted, observed = _reached(eqns, weights), _reached(eqns, jaxpr.invars[len(params) :])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *params, *obs], strict=True))
    index, cut = _find_cut(eqns, output, weighted, observed)
    _run(eqns[:index], values)

    def head(raw: jax.Array) -> jax.Array:
        return raw if cut is output else _read(_run(eqns[index:], {**values, cut: raw}), output)

    branches = _find_branches(eqns[:index], cut, weights, weighted, observed)
    if not branches:
        return _read(values, cut), head
    # A branch with fewer choices repeats them to fill its row, so that every entry stands for a real choice.
    sizes = [branch.aval.size for branch in branches]
    choices = [np.arange(max(sizes)) % size for size in sizes]
    logits = jnp.stack([jnp.ravel(values[branch])[row] for branch, row in zip(branches, choices, strict=True)])

    def branched_head(raw: jax.Array) -> jax.Array:
        if raw is logits:  # without noise the choices are made already
            return head(values[cut])
        changed = dict(values)
        for branch, row, choice in zip(branches, raw, choices, strict=True):
            best = jnp.full(branch.aval.size, -jnp.inf, row.dtype).at[choice].max(row)
            changed[branch] = best.reshape(branch.aval.shape).astype(branch.aval.dtype)
        after = _reached(eqns, branches).difference(branches)
        return head(_run([eqn for eqn in eqns[:index] if after.intersection(eqn.outvars)], changed)[cut])

    return logits, branched_head


def _read(values: _Values, var: Any) -> jax.Array:
    return jnp.asarray(var.val) if isinstance(var, core.Literal) else values[var]


def _run(eqns: Sequence[core.JaxprEqn], values: _Values) -> _Values:
    for eqn in eqns:
        args = [var.val if isinstance(var, core.Literal) else values[var] for var in eqn.invars]
        if eqn.primitive.name == "jit" and eqn.params["name"] not in WHOLE_CALLS:
            results = call_inlined(eqn.params["jaxpr"], *args)
        else:
            results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return values


def _variables(atoms: Iterable[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, core.Literal)}


def _reached(eqns: Sequence[core.JaxprEqn], sources: Iterable[Any]) -> set[Any]:
    """Some variables, and all that are computed from them."""
    found = set(sources)
    for eqn in eqns:
        found.update(eqn.outvars if _variables(eqn.invars) & found else ())
    return found


def _find_cut(eqns: Sequence[core.JaxprEqn], target: Any, weighted: set[Any], observed: set[Any]) -> tuple[int, Any]:
    """The earliest value through which alone the weights reach the target, and how many equations precede it."""
    index, cut, live = len(eqns), target, _variables([target])
    for position in reversed(range(len(eqns))):
        if len(live & weighted) == 1 and live & weighted <= observed:
            index, (cut,) = position + 1, live & weighted
        if live.intersection(eqns[position].outvars):
            live = live.difference(eqns[position].outvars) | _variables(eqns[position].invars)
    return index, cut


def _find_branches(
    eqns: Sequence[core.JaxprEqn], cut: Any, weights: Sequence[Any], weighted: set[Any], observed: set[Any]
) -> list[Any]:
    """The logits of each argmax, if the weights reach the cut through several of those and in no other way."""
    argmaxes = [eqn for eqn in eqns if eqn.primitive.name == "argmax" and weighted.intersection(eqn.outvars)]
    if len(argmaxes) < 2 or isinstance(cut, core.Literal):
        return []
    if cut in _reached([eqn for eqn in eqns if eqn.primitive.name != "argmax"], weights):
        return []
    scores: list[Any] = [eqn.invars[0] for eqn in argmaxes if cut in _reached(eqns, eqn.outvars)]
    earliest = [_find_cut(eqns, score, weighted, observed)[1] for score in scores]  # before any softmax or mask
    branches = [a if a.aval.size == b.aval.size else b for a, b in zip(earliest, scores, strict=True)]
    return list(dict.fromkeys(branches))
