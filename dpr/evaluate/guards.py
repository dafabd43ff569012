"""Keeping XLA from two rewrites of array updates and lookups that give wrong values in every supported release.

- It writes `x.at[1:].set(x[:-1])`, the usual delay line, in place, and reads what it has just overwritten
  (XLA issue 49176).
- It merges two dynamic slices, as in `jnp.roll(x, n)[i]`, and forgets to clamp an index (XLA issue 49121).

Both need the array to come straight from another operation, so dpr puts a copy between them that XLA cannot see
through. `jnp.copy` and `lax.optimization_barrier` would be removed too early.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

distinct_copy = core.Primitive("distinct_copy")


def guarded(eqns: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """The equations, with a copy of the array before each one that is at risk."""
    result: list[core.JaxprEqn] = []
    producers: dict[object, str] = {}
    for eqn in eqns:
        if _is_at_risk(eqn, producers):
            array, copy = eqn.invars[0], core.Var(eqn.invars[0].aval)
            result.append(eqn.replace(primitive=distinct_copy, invars=[array], outvars=[copy], params={}))
            eqn = eqn.replace(invars=[copy, *eqn.invars[1:]])
        result.append(eqn)
        producers.update(dict.fromkeys(eqn.outvars, eqn.primitive.name))
    return result


def _is_at_risk(eqn: core.JaxprEqn, producers: dict[object, str]) -> bool:
    name = eqn.primitive.name
    if not name.startswith(("scatter", "dynamic_")) or isinstance(eqn.invars[0], core.Literal):
        return False
    producer = producers.get(eqn.invars[0])
    if producer == distinct_copy.name:
        return False
    if name == "dynamic_slice":
        return producer is not None
    update = eqn.invars[2 if name.startswith("scatter") else 1]
    return math.prod(getattr(update.aval, "shape", ())) > 1  # a single element is read before it is written


def _opaque_identity(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jax.lax.complex(_opaque_identity(x.real), _opaque_identity(x.imag))
    if jnp.issubdtype(x.dtype, jnp.integer):
        return ~(-x) + 1
    return _opaque_identity(x.astype(jnp.int8)) != 0 if x.dtype == bool else x


distinct_copy.def_impl(lambda x: x)
distinct_copy.def_abstract_eval(lambda aval: aval)
ad.deflinear2(distinct_copy, lambda cotangent, _: [cotangent])
batching.defvectorized(distinct_copy)
mlir.register_lowering(distinct_copy, mlir.lower_fun(_opaque_identity, multiple_results=False))
