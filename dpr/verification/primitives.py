"""The one table of the primitives that the prover knows, with the types and parameters that each rule handles.

Anything else, be it a primitive, a type, a parameter or a parameter's value, is refused by name.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpr.verification import indexing, rules
from dpr.verification.affine import is_float
from dpr.verification.functions import CURVES
from dpr.verification.types import Aval, DType, Equation

FLOATS = frozenset(map(np.dtype, [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]))
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
WHOLE = INTEGERS | {np.dtype(bool)}
NUMBERS, ALL = FLOATS | INTEGERS, FLOATS | WHOLE

type Check = Callable[[Any], bool]


class Rule(NamedTuple):
    """How the interpreter treats one primitive. `kind` says when it calls `apply`.

    - "exact": if an operand is a form. On exact operands the primitive itself is executed.
    - "rounds": as for "exact", but also whenever the result is floating-point, since that is rounded.
    - "moves": as for "exact". The elements keep their values, so they need no new check for overflow.
    - "always": whatever the operands are.
    - "same": never, since the result is the operand.
    - "runs": never, since the interpreter reads the primitive's sub-programs.
    """

    kind: Literal["rounds", "exact", "moves", "always", "same", "runs"]
    apply: rules.Apply | None  # if it is needed but None, the operands have to be exact
    types: frozenset[DType]  # of every operand and result
    params: Mapping[str, Check] = {}


def _any(*names: str) -> dict[str, Check]:
    """Parameters that are handled whatever their value."""
    return dict.fromkeys(names, lambda value: True)


def _only(*values: object) -> Check:
    return lambda value: value in values


def _is_precision(value: object) -> bool:
    """Whether it is a plain precision. A `DotAlgorithm` brings types of its own, which no rule handles."""
    return value is None or (isinstance(value, tuple) and all(isinstance(part, lax.Precision) for part in value))


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_runs = functools.partial(Rule, "runs", None, ALL)
_moves = functools.partial(Rule, "moves", indexing.move, ALL)
_Mode = lax.GatherScatterMode
_UNSHARDED = {"sharding": _only(None), "out_sharding": _only(None)}
_ACCURATE = {"accuracy": _only(None)}
_AXES = _any("axes") | _UNSHARDED
_RUNNING = _any("axis", "reverse")
_MODE = {"mode": _only(_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS)}
_INDEXED = _any("dimension_numbers", "indices_are_sorted", "unique_indices") | _MODE
_SCATTER = _INDEXED | _any("update_jaxpr") | {"update_consts": lambda consts: not len(consts)}
_CUSTOM = _any("call_jaxpr", "num_consts", "symbolic_zeros")
_PRODUCT = _any("dimension_numbers", "preferred_element_type") | {"precision": _is_precision} | _UNSHARDED
_WINDOWS = _any("window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count")
_PLACEMENT = _any("in_shardings", "out_shardings", "in_layouts", "out_layouts", "donated_invars", "ctx_mesh")

RULES: dict[str, Rule] = {
    # Sub-programs. Derivatives are never run, so what defines them does not matter.
    "jit": _runs(_any("jaxpr", "name", "keep_unused", "inline") | _PLACEMENT | {"compiler_options_kvs": _only(())}),
    **_each("closed_call core_call", _runs(_any("call_jaxpr", "name"))),
    **_each("remat2 checkpoint", _runs(_any("jaxpr", "prevent_cse", "differentiated", "policy"))),
    "custom_jvp_call": _runs(_CUSTOM | _any("jvp_jaxpr_fun")),
    "custom_vjp_call": _runs(_CUSTOM | _any("fwd_jaxpr_thunk", "bwd", "out_trees")),
    "cond": _runs(_any("branches", "branches_platforms")),
    "scan": _runs(_any("jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out")),
    "while": _runs(_any("cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts")),
    "platform_index": Rule("always", rules.platform_index, INTEGERS, _any("platforms")),
    # Moving elements.
    **_each("copy distinct_copy in_memory stop_gradient optimization_barrier", Rule("same", None, ALL)),
    "name": Rule("same", None, ALL, _any("name")),
    "device_put": Rule("same", None, ALL, _any("devices", "srcs", "copy_semantics")),
    "broadcast_in_dim": _moves(_any("shape", "broadcast_dimensions") | _UNSHARDED),
    "reshape": _moves(_any("new_sizes", "dimensions") | _UNSHARDED),
    **_each("squeeze rev", _moves(_any("dimensions"))),
    **_each("stack unstack", _moves(_any("axis"))),
    "transpose": _moves(_any("permutation")),
    "slice": _moves(_any("start_indices", "limit_indices", "strides")),
    "split": _moves(_any("sizes", "axis")),
    "concatenate": _moves(_any("dimension")),
    "pad": _moves(_any("padding_config")),
    "tile": _moves(_any("reps")),
    "dynamic_slice": Rule("moves", indexing.look_up, ALL, _any("slice_sizes")),
    "gather": Rule("moves", indexing.look_up, ALL, _INDEXED | _any("slice_sizes", "fill_value")),
    "dynamic_update_slice": Rule("moves", indexing.update_slice, ALL),
    "scatter": Rule("moves", indexing.scatter, ALL, _SCATTER | {"update_jaxpr": _only(None)}),
    # In the other scatters, `update_jaxpr` is the operation that the primitive is named for.
    "scatter-add": Rule("rounds", indexing.scatter, NUMBERS, _SCATTER),
    **_each("scatter-sub scatter-mul scatter-min scatter-max", Rule("exact", rules.on_decided, WHOLE, _SCATTER)),
    "select_n": Rule("exact", rules.select, ALL),
    "iota": Rule("exact", None, NUMBERS, _any("dtype", "shape", "dimension") | _UNSHARDED),
    "sort": Rule("exact", None, ALL, _any("dimension", "num_keys") | {"is_stable": _only(True)}),
    # Arithmetic.
    "convert_element_type": Rule("rounds", rules.convert, ALL, _any("new_dtype", "weak_type") | _UNSHARDED),
    **_each("add add_any", Rule("rounds", rules.add, NUMBERS)),
    "sub": Rule("rounds", rules.subtract, NUMBERS),
    "neg": Rule("exact", rules.negate, NUMBERS),
    "abs": Rule("exact", rules.curve, NUMBERS),
    "mul": Rule("rounds", rules.multiply, NUMBERS, {"out_dtype": _only(None)}),
    "square": Rule("rounds", rules.square, NUMBERS),
    "one_minus_square": Rule("rounds", rules.one_minus_square, FLOATS),
    "div": Rule("rounds", rules.divide, NUMBERS),
    "rem": Rule("rounds", rules.remainder, NUMBERS),
    "integer_pow": Rule("rounds", rules.integer_power, NUMBERS, {"y": lambda y: abs(y) <= 1024}),
    "pow": Rule("rounds", rules.power, NUMBERS),
    "max": Rule("rounds", rules.maximum, ALL),
    "min": Rule("rounds", rules.minimum, ALL),
    "clamp": Rule("rounds", rules.clamp, ALL),
    **_each("floor ceil sign", Rule("rounds", rules.step_function, NUMBERS)),
    "round": Rule("rounds", rules.step_function, FLOATS, _any("rounding_method")),
    **{name: Rule("rounds", rules.curve, FLOATS, _ACCURATE) for name in CURVES if name not in ("abs", "square")},
    **_each("sin cos", Rule("rounds", rules.sinusoid, FLOATS, _ACCURATE)),
    "tan": Rule("rounds", rules.tan, FLOATS, _ACCURATE),
    "rsqrt": Rule("rounds", rules.rsqrt, FLOATS, _ACCURATE),
    "atan2": Rule("rounds", rules.atan2, FLOATS),
    # Reductions and matrix products.
    "reduce_sum": Rule("rounds", rules.add_up, NUMBERS, _AXES),
    "cumsum": Rule("rounds", rules.add_up, NUMBERS, _RUNNING),
    "reduce_prod": Rule("rounds", rules.fold(rules.factor), NUMBERS, _AXES),
    "reduce_max": Rule("rounds", rules.fold(rules.maximum), ALL, _AXES),
    "reduce_min": Rule("rounds", rules.fold(rules.minimum), ALL, _AXES),
    **_each("argmax argmin", Rule("exact", rules.arg_extreme, ALL, _any("axes", "index_dtype"))),
    "dot_general": Rule("rounds", rules.bilinear, ALL, _PRODUCT),
    "conv_general_dilated": Rule("rounds", rules.bilinear, NUMBERS, _PRODUCT | _WINDOWS),
    **_each("cumprod cummax cummin", Rule("exact", rules.on_decided, WHOLE, _RUNNING)),
    # Truth values and bits.
    **_each("lt le gt ge eq ne", Rule("exact", rules.compare, ALL)),
    **_each("lt_to le_to eq_to", Rule("exact", rules.compare_in_total_order, ALL)),
    "is_finite": Rule("exact", rules.is_finite, ALL),
    **_each("and or xor not", Rule("exact", rules.logic, WHOLE)),
    **_each("reduce_and reduce_or", Rule("exact", rules.logic, WHOLE, _AXES)),
    "reduce_xor": Rule("exact", rules.on_decided, WHOLE, _AXES),
    **_each("shift_left shift_right_logical shift_right_arithmetic", Rule("exact", rules.on_decided, INTEGERS)),
    **_each("population_count clz", Rule("exact", rules.on_decided, INTEGERS)),
    "bitcast_convert_type": Rule("exact", rules.on_decided, INTEGERS, _any("new_dtype")),
}

_HARMLESS = {"debug_print", "debug_callback"}  # they return nothing and cannot reach a value


def is_supported(aval: Aval) -> bool:
    """Whether this is an array of a type that forms can hold: not complex, a key, a reference or a token."""
    return type(aval).__name__ == "ShapedArray" and aval.dtype in ALL


def refusal(eqn: Equation) -> str | None:
    """Why no rule applies to this equation, if none does."""
    name, rule = eqn.primitive.name, RULES.get(eqn.primitive.name)
    if rule is None:
        return f"the prover does not support the primitive '{name}'"
    for key, value in eqn.params.items():
        if key not in rule.params or not rule.params[key](value):
            shown = "" if "jaxpr" in key else f"={' '.join(str(value).split())[:60]}"
            return f"the prover does not support '{name}' with the parameter {key}{shown}"
    if rule.kind in ("runs", "same"):  # a value of another type only passes through
        return None
    for var in [*eqn.invars, *eqn.outvars]:
        if not is_supported(var.aval) or var.aval.dtype not in rule.types:
            return f"the prover does not support '{name}' on the type {var.aval.str_short()}"
    return _mismatch(eqn)


def _mismatch(eqn: Equation) -> str | None:
    """Why an equation is refused although each of its parameters and types is supported by itself, if it is."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if RULES[name].apply is rules.bilinear:
        from_floats = any(is_float(var.aval.dtype) for var in eqn.invars)
        if result.dtype == bool or (from_floats and not is_float(result.dtype)):
            return f"the prover does not support '{name}' with a result of the type {result.dtype}"
    if name == "conv_general_dilated" and jax.default_backend() != "cpu":
        return f"the prover supports '{name}' only on a CPU: elsewhere it may be computed by a Fourier transform"
    if name == "iota":
        most = 2 ** (jnp.finfo(result.dtype).nmant + 1) if is_float(result.dtype) else jnp.iinfo(result.dtype).max
        if result.shape[eqn.params["dimension"]] - 1 > most:
            return f"the prover does not support an 'iota' that is too long for the type {result.dtype}"
    return None


def effect(jaxpr: core.Jaxpr) -> str | None:
    """The reason to refuse a whole program, if it has an effect that may change a value."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in RULES:
            if reason := next(filter(None, map(effect, core.jaxprs_in_params(eqn.params))), None):
                return reason
        elif name not in _HARMLESS and (eqn.effects or not eqn.outvars):
            return f"the prover does not support the primitive '{name}', which has an effect"
    return None
