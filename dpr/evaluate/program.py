"""A user's function, as it was at one moment."""

import functools
import itertools

import jax
import numpy as np
from jax.extend import core

from dpr import guards
from dpr.evaluate import fingerprint
from dpr.types import Function, PyTree

# JAX also caches the traces of the user's own `jit`s, loop bodies and branches. A context that it has not seen
# before makes all those caches miss.
_context = jax.make_user_context(None)
_serial_numbers = itertools.count()


class Program:
    """A function traced on arguments shaped like `examples`, with its own copy of every array that it read.

    Calling it replays the trace. Two programs are equal if they compute the same thing.

    `inline` sees through the function's `jit` calls, and unrolls its loops.
    """

    def __init__(self, function: Function, *examples: PyTree, inline: bool = False) -> None:
        with _context(next(_serial_numbers)), jax.disable_jit(inline), jax.default_matmul_precision("highest"):
            traced, self.shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
        self.jaxpr: core.ClosedJaxpr = detached(traced)
        self.is_x64: bool = jax.config.read("jax_enable_x64")
        self.__name__ = getattr(function, "__name__", "function")
        interface = f"{fingerprint.describe(examples)} -> {fingerprint.describe(self.shapes)}"
        self.fingerprint = fingerprint.of_program(self.jaxpr, interface)
        self._key = (*self.fingerprint[:-1], *map(id, self.fingerprint.unseen))

    def __call__(self, *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def has_loop(self) -> bool:
        return _has_loop(self.jaxpr.jaxpr)


def _has_loop(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive.name in ("scan", "while") or any(map(_has_loop, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def detached(value: PyTree) -> PyTree:
    """A jaxpr, or part of one, with `guards`, and with copies of its NumPy arrays, which the user can write to."""
    if isinstance(value, core.ClosedJaxpr):
        return core.ClosedJaxpr(_detached_equations(value.jaxpr), detached(list(value.consts)))
    if isinstance(value, core.Jaxpr):
        return _detached_equations(value)
    if isinstance(value, core.Literal):
        return core.Literal(detached(value.val), value.aval)
    if type(value) in (tuple, list):
        return type(value)(map(detached, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _detached_equations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    eqns = [
        eqn.replace(invars=detached(eqn.invars), params={key: detached(value) for key, value in eqn.params.items()})
        for eqn in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=guards.guarded(eqns), outvars=detached(jaxpr.outvars))
