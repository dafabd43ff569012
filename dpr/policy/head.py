"""Splits a traced policy into its trainable layers and its head: the fixed clip, squash or argmax that follows them.

The *cut* is the variable between the two, and its value is the policy's *raw output*.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr.types import Array, PyTree

type Head = Callable[[jax.Array], jax.Array]
type Atom = Any  # a jaxpr's `Var` or `Literal`; JAX's type for its `aval` has no shape or dtype
type _Values = dict[Atom, jax.Array]

# Functions of jax.numpy that are not inlined, because the prover has a rule for each as a whole.
WHOLE_CALLS = {"_interp", "searchsorted", "floor_divide", "remainder"}


def input_values(traced: core.ClosedJaxpr, args: Sequence[PyTree]) -> dict[Atom, PyTree]:
    """The value of each constant and argument of a program, by its variable."""
    return dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *args], strict=True))


def run_equation(eqn: core.JaxprEqn, args: Iterable[Array]) -> list[jax.Array]:
    """The results of one equation, as a list even if there is only one."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def call_inlined(traced: core.ClosedJaxpr, *args: jax.Array) -> list[jax.Array]:
    """Run a program with its `jit` calls inlined, so that tracing this function shows the layers inside them."""
    values = _run(traced.jaxpr.eqns, input_values(traced, args))
    return [_read(values, var) for var in traced.jaxpr.outvars]


def split_program(
    traced: core.ClosedJaxpr, params: Sequence[jax.Array], obs: Sequence[jax.Array]
) -> tuple[jax.Array, Head]:
    """The raw output and the head of a program whose arguments are these weights and then this observation."""
    jaxpr, output = traced.jaxpr, traced.jaxpr.outvars[0]
    eqns, weights = jaxpr.eqns, jaxpr.invars[: len(params)]
    weighted, observed = _reached(eqns, weights), _reached(eqns, jaxpr.invars[len(params) :])
    values = input_values(traced, [*params, *obs])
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
        if raw is logits:  # no noise was added, so the choices that were computed above still apply
            return head(values[cut])
        changed = dict(values)
        for branch, row, choice in zip(branches, raw, choices, strict=True):
            best = jnp.full(branch.aval.size, -jnp.inf, row.dtype).at[choice].max(row)
            changed[branch] = best.reshape(branch.aval.shape).astype(branch.aval.dtype)
        after = _reached(eqns, branches).difference(branches)
        return head(_run([eqn for eqn in eqns[:index] if after.intersection(eqn.outvars)], changed)[cut])

    return logits, branched_head


def _read(values: _Values, var: Atom) -> jax.Array:
    return jnp.asarray(var.val) if isinstance(var, core.Literal) else values[var]


def _run(eqns: Sequence[core.JaxprEqn], values: _Values) -> _Values:
    for eqn in eqns:
        args = [var.val if isinstance(var, core.Literal) else values[var] for var in eqn.invars]
        if eqn.primitive.name == "jit" and eqn.params["name"] not in WHOLE_CALLS:
            results = call_inlined(eqn.params["jaxpr"], *args)
        else:
            results = run_equation(eqn, args)
        values.update(zip(eqn.outvars, results, strict=True))
    return values


def _variables(atoms: Iterable[Atom]) -> set[Atom]:
    return {atom for atom in atoms if not isinstance(atom, core.Literal)}


def _reached(eqns: Sequence[core.JaxprEqn], sources: Iterable[Atom]) -> set[Atom]:
    """Some variables, and all that are computed from them."""
    found = set(sources)
    for eqn in eqns:
        found.update(eqn.outvars if _variables(eqn.invars) & found else ())
    return found


def _find_cut(
    eqns: Sequence[core.JaxprEqn], target: Atom, weighted: set[Atom], observed: set[Atom]
) -> tuple[int, Atom]:
    """Find the earliest variable that depends on the observation and lies on every path from the weights to `target`.

    The results are the number of equations that compute it, and the variable.
    """
    index, cut, live = len(eqns), target, _variables([target])
    for position in reversed(range(len(eqns))):
        if len(live & weighted) == 1 and live & weighted <= observed:
            index, (cut,) = position + 1, live & weighted
        if live.intersection(eqns[position].outvars):
            live = live.difference(eqns[position].outvars) | _variables(eqns[position].invars)
    return index, cut


def _find_branches(
    eqns: Sequence[core.JaxprEqn], cut: Atom, weights: Sequence[Atom], weighted: set[Atom], observed: set[Atom]
) -> list[Atom]:
    """The logits of each argmax, if the weights reach the cut through several of those and in no other way."""
    argmaxes = [eqn for eqn in eqns if eqn.primitive.name == "argmax" and weighted.intersection(eqn.outvars)]
    if len(argmaxes) < 2 or isinstance(cut, core.Literal):
        return []
    if cut in _reached([eqn for eqn in eqns if eqn.primitive.name != "argmax"], weights):
        return []
    scores: list[Atom] = [eqn.invars[0] for eqn in argmaxes if cut in _reached(eqns, eqn.outvars)]
    earliest = [_find_cut(eqns, score, weighted, observed)[1] for score in scores]  # before any softmax or mask
    branches = [a if a.aval.size == b.aval.size else b for a, b in zip(earliest, scores, strict=True)]
    return list(dict.fromkeys(branches))
