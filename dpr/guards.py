"""Keeping XLA from four rewrites that give wrong values.

- It writes `x.at[1:].set(x[:-1])`, the usual delay line, in place, and reads what it has just overwritten
  (XLA issue 49176).
- It merges two dynamic slices, as in `jnp.roll(x, n)[i]`, and forgets to clamp an index (XLA issue 49121). An update
  that may be dropped, and a lookup of one place, become such slices.
- It takes an integer's square or absolute value to be positive, even where that has wrapped around.
- On a CPU it fuses a large matrix product with a nearby sum or maximum, and then misreads a matrix whose entries are
  all equal. `compiler.options` turns that fusion off, but cannot do so under a user's own `jit`.

All four need one operation to feed another directly, so dpr puts a copy between them that XLA cannot see
through. `jnp.copy` and `lax.optimization_barrier` would be removed too early.

XLA also computes a value anew for each of its readers, and does not always round it alike. `in_memory` prevents that.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dpr.types import PyTree

distinct_copy = core.Primitive("distinct_copy")
in_memory = core.Primitive("in_memory")


def guarded(eqns: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """The equations, with a copy beside each one that is at risk and has none yet."""
    copies = [eqn for eqn in eqns if eqn.primitive is distinct_copy]
    copied = {id(var) for eqn in copies for var in (*eqn.invars, *eqn.outvars)}
    computed = {id(var) for eqn in eqns for var in eqn.outvars}
    result = []
    for eqn in eqns:
        if eqn.primitive.name == "optimization_barrier":
            result += [_copy(eqn, *pair, in_memory) for pair in zip(eqn.invars, eqn.outvars, strict=True)]
        elif eqn.primitive.name == "dot_general" and id(eqn.outvars[0]) not in copied:
            *operands, value = (core.Var(var.aval) for var in (*eqn.invars, *eqn.outvars))
            result += [_copy(eqn, *pair) for pair in zip(eqn.invars, operands, strict=True)]
            result += [eqn.replace(invars=[*operands], outvars=[value]), _copy(eqn, value, eqn.outvars[0])]
        elif _needs_own_array(eqn, computed) and id(eqn.invars[0]) not in copied:
            copy = core.Var(eqn.invars[0].aval)
            result += [_copy(eqn, eqn.invars[0], copy), eqn.replace(invars=[copy, *eqn.invars[1:]])]
        elif _may_wrap_to_negative(eqn) and id(eqn.outvars[0]) not in copied:
            value = core.Var(eqn.outvars[0].aval)
            result += [eqn.replace(outvars=[value]), _copy(eqn, value, eqn.outvars[0])]
        else:
            result.append(eqn)
    return result


def hidden(weights: PyTree) -> PyTree:
    """The same weights, but XLA cannot see whether their entries are equal. This guards the products of a policy that
    comes from a file, whose program is not traced by `evaluate`."""
    return jax.tree.map(in_memory.bind, weights)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Under `vmap`, whether the flag holds for any member: one value, on which the whole batch can branch."""
    return flag


@any_in_batch.def_vmap
def _(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags.any()), False


def _copy(beside: core.JaxprEqn, source: Any, target: core.Var, kind: core.Primitive = distinct_copy) -> core.JaxprEqn:
    return beside.replace(primitive=kind, invars=[source], outvars=[target], params={})


def _needs_own_array(eqn: Any, computed: set[int]) -> bool:
    name = eqn.primitive.name
    if name.startswith("scatter") or name == "dynamic_update_slice":
        update = eqn.invars[2 if name.startswith("scatter") else 1]
        return id(eqn.invars[0]) in computed or math.prod(update.aval.shape) > 1
    reads_one_place = name == "dynamic_slice" or (name == "gather" and math.prod(eqn.invars[1].aval.shape[:-1]) == 1)
    return reads_one_place and id(eqn.invars[0]) in computed


def _may_wrap_to_negative(eqn: Any) -> bool:
    return (
        eqn.primitive.name in ("abs", "square", "integer_pow", "mul")
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.signedinteger)
        and not any(isinstance(var, core.Literal) for var in eqn.invars)
    )


def _opaque_identity(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jax.lax.complex(_opaque_identity(x.real), _opaque_identity(x.imag))
    if jnp.issubdtype(x.dtype, jnp.integer):
        return ~(-x) + 1
    return _opaque_identity(x.astype(jnp.int8)) != 0 if x.dtype == bool else x


def _define_identity(primitive: core.Primitive, lowered: Callable[[jax.Array], jax.Array]) -> None:
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda aval: aval)
    ad.deflinear2(primitive, lambda cotangent, _: [cotangent])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=False))


_define_identity(distinct_copy, _opaque_identity)
_define_identity(in_memory, jax.lax.optimization_barrier)
