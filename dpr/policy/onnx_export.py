"""Write a policy that is a JAX function as an ONNX model, by translating its jaxpr.

A value that does not depend on the observation is computed here, as an array. It is wrapped as a `_Weight` if it comes
from the trainable weights. A value that does depend on the observation is the name of an ONNX tensor, which has an
extra batch axis in front.
"""

import dataclasses
import string
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend import core
from onnx import helper, numpy_helper

from dpr.errors import InputError, as_input_error
from dpr.policy.head import Atom, input_values, run_equation
from dpr.policy.onnx_graph import Graph, named_leaves
from dpr.policy.onnx_notes import Notes, write_notes
from dpr.policy.onnx_weights import layer_weights
from dpr.policy.onnx_wiring import dims, output_named
from dpr.policy.policy import Policy
from dpr.types import Array, Observation

_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "exp", "log",
       "sqrt", "sin", "cos", "tan", "atan", "tanh", "erf", "pow", "sign", "floor", "ceil", "and", "or", "not")},
    "logistic": "Sigmoid", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual",
    "eq": "Equal", "copy": "Identity", "distinct_copy": "Identity", "in_memory": "Identity",
    "stop_gradient": "Identity",
}  # fmt: skip
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
# Operations that only rearrange the values of their first operand.
_MOVES = ("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack",
          "gather", "rev", "copy", "distinct_copy", "in_memory", "convert_element_type", "neg")  # fmt: skip
_OPSET = 18

type _Value = Any  # an array, a `_Weight` or the name of a tensor, as described above
type _Integers = Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True)
class _Weight:
    value: Array
    is_pure: bool = True  # whether it holds trainable weights alone, with no frozen constant folded in


def to_onnx(policy: Policy, obs: Observation, like: Graph | None = None) -> onnx.ModelProto:
    """Translate a policy, for observations shaped like `obs`. The model takes the names and shapes of `like`."""
    leaves = named_leaves(obs)
    if len(leaves) != len(jax.tree.leaves(obs)) or not leaves or "" in leaves:
        raise InputError("to be saved as ONNX, the parts of a policy's observation need distinct names")
    # With `jit` enabled, a `jit` inside the policy could reuse an outdated trace.
    with (
        as_input_error("the policy does not fit the example observation", TypeError, ValueError, LookupError),
        jax.disable_jit(),
    ):
        traced = jax.make_jaxpr(lambda params, obs: policy.with_params(params).outputs(obs))(policy.params, obs)
    result_type = cast(ShapedArray, traced.out_avals[0])
    name = "logits" if policy.discrete else "action"
    inputs = [_declare(name, leaf) for name, leaf in leaves.items()]
    output = _declare(f"{name}_out" if name in leaves else name, result_type)
    writer = _Writer()
    args = [writer.reshape(name, x.shape) if x.size else np.zeros(x.shape, x.dtype) for name, x in leaves.items()]
    result = writer.call(traced, [*map(_Weight, jax.tree.leaves(policy.params)), *args])[0]
    if not isinstance(result, str):
        result = writer.repeat(result, result_type.shape, inputs[0].name)
    if like is not None:
        inputs, output = like.inputs, output_named(like.model.graph, like.output)
    result = writer.reshape(writer.node("Cast", result, to=output.type.tensor_type.elem_type), dims(output)[1:])
    writer.nodes.append(helper.make_node("Identity", [result], [output.name]))
    graph = helper.make_graph(writer.nodes, "policy", inputs, [output], writer.stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=8, producer_name="dpr")
    with as_input_error("the policy cannot be written as ONNX", onnx.shape_inference.InferenceError):
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=like is None)
    # Constants that the function closed over stay frozen in the file. So does a tensor that is computed from both
    # weights and constants, unless it is the weight of a layer.
    layers = layer_weights(model, output.name)
    weights = tuple(name for name, is_pure in writer.weights.items() if is_pure or name in layers)
    is_index = policy.discrete or (like is not None and like.is_float_index)
    write_notes(model, Notes(output.name, is_index, result_type.shape, weights or None))
    return model


def _declare(name: str, aval: ShapedArray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(aval.dtype), ["batch", *aval.shape])


def _element_type(dtype: object) -> int:
    if not isinstance(dtype, np.dtype):
        raise InputError(f"the policy uses the type {dtype}, which cannot be written as ONNX")
    return helper.np_dtype_to_tensor_dtype(dtype)


def _unwrapped(value: _Value) -> Array:
    return value.value if isinstance(value, _Weight) else value


def _fold_constants(eqn: core.JaxprEqn, args: list[_Value]) -> list[_Value]:
    """The results of an equation that does not depend on the observation."""
    results = run_equation(eqn, map(_unwrapped, args))
    if eqn.primitive.name == "stop_gradient" or not any(isinstance(arg, _Weight) for arg in args):
        return results
    is_pure = eqn.primitive.name in _MOVES and isinstance(args[0], _Weight) and args[0].is_pure
    return [_Weight(result, is_pure) for result in results]


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []
        self.weights: dict[str, bool] = {}  # `is_pure` of each stored tensor that comes from trainable weights

    def tensor(self, value: _Value) -> str:
        if isinstance(value, str):
            return value
        name, array = f"constant_{len(self.stored)}", np.asarray(_unwrapped(value))
        self.stored.append(numpy_helper.from_array(array, name))
        if isinstance(value, _Weight) and jnp.issubdtype(array.dtype, jnp.floating):
            self.weights[name] = value.is_pure
        return name

    def cast(self, value: _Value, old: np.dtype, new: np.dtype) -> _Value:
        if old == new:
            return value
        if isinstance(value, str):
            return self.node("Cast", value, to=_element_type(new))
        array = np.asarray(_unwrapped(value)).astype(new)
        return _Weight(array, value.is_pure) if isinstance(value, _Weight) else array

    def repeat(self, constant: _Value, shape: Sequence[int], observed: str) -> str:
        """A constant with the batch axis of another tensor."""
        batch = self.node("Shape", observed, end=1)
        return self.node("Expand", constant, self.node("Concat", batch, np.array(shape, np.int64), axis=0))

    def node(self, op: str, *args: _Value, **attributes: Any) -> str:
        name = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [self.tensor(arg) for arg in args], [name], **attributes))
        return name

    def reshape(self, x: str, shape: Iterable[int]) -> str:
        return self.node("Reshape", x, np.array([-1, *shape], np.int64))

    def transpose(self, x: str, axes: Iterable[int]) -> str:
        return self.node("Transpose", x, perm=[0, *(axis + 1 for axis in axes)])

    def slice(self, x: str, starts: _Integers, stops: _Integers, axes: _Integers, strides: _Integers) -> str:
        return self.node("Slice", x, *(np.array(v, np.int64) for v in (starts, stops, np.add(axes, 1), strides)))

    def call(self, closed: core.ClosedJaxpr, args: Sequence[_Value]) -> list[_Value]:
        jaxpr, values = closed.jaxpr, input_values(closed, args)

        def read(var: Atom) -> _Value:
            is_literal = isinstance(var, core.Literal)
            return np.asarray(var.val, getattr(var.aval, "dtype", None)) if is_literal else values[var]

        for eqn in jaxpr.eqns:
            inputs = [read(var) for var in eqn.invars]
            if eqn.primitive.name in _CALLS and any(isinstance(value, str | _Weight) for value in inputs):
                results = self.call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
            elif any(isinstance(value, str) for value in inputs):
                results = self.translate(eqn, inputs)
                results = results if eqn.primitive.multiple_results else [results]
            else:
                results = _fold_constants(eqn, inputs)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def translate(self, eqn: core.JaxprEqn, args: list[_Value]) -> _Value:
        name, params, x = eqn.primitive.name, eqn.params, args[0]
        *avals, out = (cast(ShapedArray, var.aval) for var in (*eqn.invars, eqn.outvars[0]))
        one = np.ones((), helper.tensor_dtype_to_np_dtype(_element_type(out.dtype)))
        if name in (*_ELEMENTWISE, "ne", "select_n", "clamp"):  # a scalar operand must not broadcast along the batch
            is_low = [isinstance(arg, str) and aval.ndim < out.ndim for arg, aval in zip(args, avals, strict=True)]
            args = [self.reshape(arg, [1] * out.ndim) if low else arg for arg, low in zip(args, is_low, strict=True)]
        if name in _ELEMENTWISE:
            return self.node(_ELEMENTWISE[name], *args)
        if name in _REDUCTIONS:
            axes = np.array(params["axes"], np.int64) + 1
            return self.node(_REDUCTIONS[name], x, axes, keepdims=0) if axes.size else x
        match name:
            case "ne":
                return self.node("Not", self.node("Equal", *args))
            case "clamp":
                return self.node("Min", self.node("Max", args[1], args[0]), args[2])
            case "select_n" if avals[0].dtype == bool:
                return self.node("Where", args[0], args[2], args[1])
            case "integer_pow" | "square" | "rsqrt":
                return self.node("Pow", x, one * params.get("y", 2 if name == "square" else -0.5))
            case "log1p":
                return self.node("Log", self.node("Add", x, one))
            case "expm1":
                return self.node("Sub", self.node("Exp", x), one)
            case "erfc":
                return self.node("Sub", one, self.node("Erf", x))
            case "convert_element_type":
                return self.node("Cast", x, to=_element_type(out.dtype))
            case "argmax" | "argmin":
                index = self.node("ArgMax" if name == "argmax" else "ArgMin", x, axis=params["axes"][0] + 1, keepdims=0)
                return self.node("Cast", index, to=_element_type(out.dtype))
            case "reshape" | "squeeze":
                if name == "reshape" and params["dimensions"] is not None:
                    x = self.transpose(x, params["dimensions"])
                return self.reshape(x, out.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], avals[0].shape, strict=True))
                spread = self.reshape(x, [sizes.get(axis, 1) for axis in range(out.ndim)])
                return self.node("Expand", spread, np.array([1, *out.shape], np.int64))
            case "transpose":
                return self.transpose(x, params["permutation"])
            case "slice":
                strides = params["strides"] or [1] * out.ndim
                return self.slice(x, params["start_indices"], params["limit_indices"], range(out.ndim), strides)
            case "rev":
                count = len(params["dimensions"])
                return self.slice(x, [-1] * count, [np.iinfo(np.int64).min] * count, params["dimensions"], [-1] * count)
            case "split":
                edges = np.cumsum([0, *params["sizes"]])
                return [self.slice(x, [a], [b], [params["axis"]], [1]) for a, b in zip(edges, edges[1:], strict=False)]
            case "concatenate" | "stack":
                return self.join(args, avals, params["dimension" if name == "concatenate" else "axis"], out)
            case "gather" if not isinstance(args[1], str):
                positions = np.arange(avals[0].size, dtype=np.int32).reshape(avals[0].shape)
                picked = np.asarray(eqn.primitive.bind(positions, _unwrapped(args[1]), **{**params, "fill_value": -1}))
                if picked.min() >= 0:
                    return self.node("Gather", self.reshape(x, [positions.size]), picked, axis=1)
            case "dot_general" if not params["dimension_numbers"][1][0]:
                args = [self.cast(arg, aval.dtype, out.dtype) for arg, aval in zip(args, avals, strict=True)]
                return self.dot(args, avals, *params["dimension_numbers"][0])
        raise InputError(f"the policy uses '{name}', which cannot be written as ONNX")

    def join(self, args: list[_Value], avals: list[ShapedArray], axis: int, out: ShapedArray) -> str:
        observed = next(arg for arg in args if isinstance(arg, str))
        parts = []
        for arg, aval in zip(args, avals, strict=True):
            arg = arg if isinstance(arg, str) else self.repeat(arg, aval.shape, observed)
            parts.append(arg if aval.ndim == out.ndim else self.reshape(arg, np.insert(aval.shape, axis, 1)))
        return self.node("Concat", *parts, axis=axis + 1)

    def dot(self, args: list[_Value], avals: list[ShapedArray], left: Sequence[int], right: Sequence[int]) -> str:
        is_batched = [isinstance(arg, str) for arg in args]
        if is_batched == [True, False] and avals[1].ndim == 2 and (*left, *right) == (avals[0].ndim - 1, 0):
            return self.node("MatMul", *args)
        letters = [
            list(string.ascii_lowercase[start : start + aval.ndim]) for start, aval in zip((0, 12), avals, strict=True)
        ]
        for i, j in zip(left, right, strict=True):
            letters[1][j] = letters[0][i]
        free = "".join(c for side, other in (letters, letters[::-1]) for c in side if c not in other)
        terms = ["z" * batched + "".join(side) for batched, side in zip(is_batched, letters, strict=True)]
        return self.node("Einsum", *args, equation=f"{','.join(terms)}->z{free}")
