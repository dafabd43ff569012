"""Evaluates the prover's traced computation on many cells in NumPy.

Compiling the bounds of one program takes most of a second, and evaluating them here a few milliseconds.
Every value has a last axis for the cells, of length 1 if it is the same in all of them. NumPy does the plain
operations on float64, integers and Booleans. XLA does the rest, and so decides all that concerns narrow types.
"""

import functools
import weakref

import jax
import numpy as np
from jax.extend import core

ONE_THREAD = {"xla_cpu_parallel_codegen_split_count": 1}  # compiling on several takes half as much CPU time again
QUICKLY = {"xla_backend_optimization_level": 0, **ONE_THREAD}
_PLAIN = {np.dtype(name) for name in ("float64", "int32", "int64", "bool")}
_ELEMENTWISE = {
    **{name: getattr(np, name) for name in "add abs sign floor ceil square sqrt exp log tanh sin cos".split()},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}
_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or}
_plans = weakref.WeakKeyDictionary()


def evaluate(closed, *args):
    """The outputs [C, ...] of a jaxpr for inputs [C, ...]."""
    with np.errstate(all="ignore"):
        results = _run(closed, *(np.moveaxis(x, 0, -1) for x in args))
    return [np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], len(args[0]))), -1, 0) for x in results]


def _run(closed, *args):
    if closed not in _plans:
        _plans[closed] = _plan(closed)
    constants, steps, outputs = _plans[closed]
    values = [*constants, *args]
    for function, inputs, has_many in steps:
        (values.extend if has_many else values.append)(function(*[values[i] for i in inputs]))
    return [values[i] for i in outputs]


def _plan(closed):
    """The constants, the steps and the outputs. Values are numbered in the order in which `_run` gets them."""
    jaxpr = closed.jaxpr
    read = [*(var for eqn in jaxpr.eqns for var in eqn.invars), *jaxpr.outvars]
    literals = [var for var in read if isinstance(var, core.Literal)]
    constants = [*closed.consts, *(np.asarray(var.val, var.aval.dtype) for var in literals)]
    order = [*jaxpr.constvars, *literals, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    number = {id(var): i for i, var in enumerate(order)}
    steps = [
        (_function(eqn), [number[id(var)] for var in eqn.invars], eqn.primitive.multiple_results) for eqn in jaxpr.eqns
    ]
    return [np.asarray(x)[..., None] for x in constants], steps, [number[id(var)] for var in jaxpr.outvars]


def _function(eqn):
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        return functools.partial(_run, params["jaxpr"])
    if name == "custom_jvp_call":
        return functools.partial(_run, params["call_jaxpr"])
    if name in ("while", "scan"):
        return functools.partial(_while if name == "while" else _scan, eqn)
    is_plain = all(var.aval.dtype in _PLAIN for var in [*eqn.invars, *eqn.outvars])
    return _move(eqn) or (is_plain and _arithmetic(eqn)) or _by_xla(eqn.primitive, tuple(params.items()))


def _move(eqn):
    params, shape = eqn.params, eqn.outvars[0].aval.shape
    match eqn.primitive.name:
        case "broadcast_in_dim":
            index = tuple(slice(None) if i in params["broadcast_dimensions"] else None for i in range(len(shape)))
            if eqn.invars[0].aval.size == eqn.outvars[0].aval.size > 0:
                return lambda x: x[index]
            ones = np.ones((*shape, 1), bool)
            return lambda x: np.where(ones, x[index], x[index])
        case "reshape" | "squeeze" if eqn.primitive.name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(*shape, x.shape[-1])
        case "distinct_copy" | "in_memory":
            return lambda x: x
        case "optimization_barrier":
            return lambda *xs: xs
        case "transpose":
            return lambda x: x.transpose(*params["permutation"], -1)
        case "rev":
            return lambda x: np.flip(x, params["dimensions"])
        case "slice":
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * 9))
            return lambda x: x[index]
        case "concatenate":
            return lambda *xs: np.concatenate(_alike(xs), params["dimension"])
        case "select_n" if eqn.invars[0].aval.dtype == bool and len(eqn.invars) == 3:
            return lambda which, no, yes: np.where(which, yes, no)
        case "pad" if all(low >= 0 and high >= 0 and not inner for low, high, inner in params["padding_config"]):
            index = tuple(
                slice(low, n - high) for (low, high, _), n in zip(params["padding_config"], shape, strict=True)
            )

            def pad(x, fill):
                result = np.empty((*shape, max(x.shape[-1], fill.shape[-1])), x.dtype)
                result[...], result[index] = fill, x
                return result

            return pad
    return None


def _arithmetic(eqn):
    name, params, dtype = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.dtype
    if name.removeprefix("reduce_") in _REDUCTIONS and "axes" in params:
        return lambda x: _REDUCTIONS[name.removeprefix("reduce_")].reduce(x, tuple(params["axes"]), dtype)
    if name == "convert_element_type" and (dtype == np.float64 or eqn.invars[0].aval.dtype != np.float64):
        return lambda x: x.astype(dtype)
    if name == "bitcast_convert_type" and dtype.itemsize == eqn.invars[0].aval.dtype.itemsize:
        return lambda x: x.view(dtype)
    if name == "iota":
        grid = np.indices((*params["shape"], 1), dtype)[params["dimension"]]
        return lambda: grid
    if name == "div" and dtype == np.float64:
        return np.divide
    return _ELEMENTWISE.get(name)


@functools.lru_cache(1024)  # each holds a megabyte or more
def _by_xla(primitive, params):
    def bind(*args):
        return primitive.bind(*args, **primitive.get_bind_params(dict(params)))

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def compiled(*args):
        axes = [-1 if x.shape[-1] > 1 else None for x in args]
        args = [x if axis else x[..., 0] for x, axis in zip(args, axes, strict=True)]
        return jax.vmap(bind, tuple(axes) if any(axes) else None, -1, axis_size=None if any(axes) else 1)(*args)

    if primitive.multiple_results:
        return lambda *args: [np.asarray(x) for x in compiled(*args)]
    return lambda *args: np.asarray(compiled(*args))


def _alike(values):
    count = max(x.shape[-1] for x in values)
    return [x if x.shape[-1] == count else x.repeat(count, -1) for x in values]


def _while(eqn, *args):
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = args[second:]
    while (goes_on := _run(params["cond_jaxpr"], *args[:first], *carry)[0]).any():
        following = _run(params["body_jaxpr"], *args[first:second], *carry)
        carry = [np.where(goes_on, new, old) for new, old in zip(following, carry, strict=True)]
    return carry


def _scan(eqn, *args):
    """A scanned input or output has one more axis than the body's own."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    first = sum(var.aval.ndim == aval.ndim for var, aval in zip(eqn.invars, body.in_avals, strict=True))
    num_carry = sum(var.aval.ndim == aval.ndim for var, aval in zip(eqn.outvars, body.out_avals, strict=True))
    consts, carry, ys = args[: first - num_carry], args[first - num_carry : first], [None] * length
    if not length:
        return [*carry, *(np.zeros((*var.aval.shape, 1), var.aval.dtype) for var in eqn.outvars[num_carry:])]
    for step in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = _run(body, *consts, *carry, *(x[step] for x in args[first:]))
        carry, ys[step] = results[:num_carry], results[num_carry:]
    return [*carry, *(np.stack(_alike(y)) for y in zip(*ys, strict=True))]
