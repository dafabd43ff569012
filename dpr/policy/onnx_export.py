"""Write a policy that is a JAX function as an ONNX model, by translating its jaxpr.

A value is an array while it does not depend on the observation, wrapped as a `_Weight` if it comes from the
trainable weights. After that it is the name of a tensor with a batch axis in front.
"""

import dataclasses
import string
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

from dpr.errors import InputError, one_line
from dpr.policy.onnx_graph import Graph, named_leaves
from dpr.policy.onnx_notes import Notes, write_notes
from dpr.policy.onnx_weights import layer_weights
from dpr.policy.onnx_wiring import dims
from dpr.policy.policy import Policy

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
          "gather", "rev", "copy", "distinct_copy", "convert_element_type", "neg")  # fmt: skip
_OPSET = 18


@dataclasses.dataclass(frozen=True)
class _Weight:
    value: Any
    is_pure: bool = True  # whether it holds trainable weights alone, with no frozen constant folded in


def to_onnx(policy: Policy, obs: Any, like: Graph | None = None) -> onnx.ModelProto:
    """`obs` has the shapes and types of an observation. `like` is a graph whose names and shapes to keep."""
    leaves = named_leaves(obs)
    if len(leaves) != len(jax.tree.leaves(obs)) or not leaves or "" in leaves:
        raise InputError("to be saved as ONNX, the parts of a policy's observation need distinct names")
    try:
        with jax.disable_jit():  # the policy as it is now, and not as its own `jit` last saw it
            traced = jax.make_jaxpr(lambda params, obs: policy.with_params(params).outputs(obs))(policy.params, obs)
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"the policy does not fit the example observation: {one_line(error)}") from error
    result_type: Any = traced.out_avals[0]
    name = "logits" if policy.discrete else "action"
    inputs = [_declare(name, leaf) for name, leaf in leaves.items()]
    output = _declare(f"{name}_out" if name in leaves else name, result_type)
    writer = _Writer()
    args = [writer.reshape(name, x.shape) if x.size else np.zeros(x.shape, x.dtype) for name, x in leaves.items()]
    result = writer.call(traced, [*map(_Weight, jax.tree.leaves(policy.params)), *args])[0]
    if not isinstance(result, str):
        result = writer.repeat(result, result_type.shape, inputs[0].name)
    if like is not None:
        inputs, output = like.inputs, next(value for value in like.model.graph.output if value.name == like.output)
    result = writer.reshape(writer.node("Cast", result, to=output.type.tensor_type.elem_type), dims(output)[1:])
    writer.nodes.append(helper.make_node("Identity", [result], [output.name]))
    graph = helper.make_graph(writer.nodes, "policy", inputs, [output], writer.stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=8, producer_name="dpr")
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=like is None)
    except onnx.shape_inference.InferenceError as error:
        raise InputError(f"the policy cannot be written as ONNX ({one_line(error)})") from None
    # What the function closed over stays frozen in the file. So does a mixture, unless it is the weight of a layer.
    layers = layer_weights(model, output.name)
    weights = tuple(name for name, is_pure in writer.weights.items() if is_pure or name in layers)
    is_index = policy.discrete or (like is not None and like.is_cast_back)
    write_notes(model, Notes(output.name, is_index, result_type.shape, weights or None))
    return model


def _declare(name: str, aval: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(aval.dtype), ["batch", *aval.shape])


def _element_type(dtype: Any) -> int:
    if not isinstance(dtype, np.dtype):
        raise InputError(f"the policy uses the type {dtype}, which cannot be written as ONNX")
    return helper.np_dtype_to_tensor_dtype(dtype)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, _Weight) else value


def _fold(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """The results of an equation that does not depend on the observation."""
    results = eqn.primitive.bind(*map(_plain, args), **eqn.primitive.get_bind_params(eqn.params))
    results = results if eqn.primitive.multiple_results else [results]
    if eqn.primitive.name == "stop_gradient" or not any(isinstance(arg, _Weight) for arg in args):
        return results
    is_pure = eqn.primitive.name in _MOVES and isinstance(args[0], _Weight) and args[0].is_pure
    return [_Weight(result, is_pure) for result in results]


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []
        self.weights: dict[str, bool] = {}  # the stored tensors that come from trainable weights, and if purely so

    def tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name, array = f"constant_{len(self.stored)}", np.asarray(_plain(value))
        self.stored.append(numpy_helper.from_array(array, name))
        if isinstance(value, _Weight) and jnp.issubdtype(array.dtype, jnp.floating):
            self.weights[name] = value.is_pure
        return name

    def cast(self, value: Any, old: Any, new: Any) -> Any:
        if old == new:
            return value
        if isinstance(value, str):
            return self.node("Cast", value, to=_element_type(new))
        array = np.asarray(_plain(value)).astype(new)
        return _Weight(array, value.is_pure) if isinstance(value, _Weight) else array

    def repeat(self, constant: Any, shape: Sequence[int], observed: str) -> str:
        """A constant with the batch axis of another tensor."""
        batch = self.node("Shape", observed, end=1)
        return self.node("Expand", constant, self.node("Concat", batch, np.array(shape, np.int64), axis=0))

    def node(self, op: str, *args: Any, **attributes: Any) -> str:
        name = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [self.tensor(arg) for arg in args], [name], **attributes))
        return name

    def reshape(self, x: str, shape: Iterable[Any]) -> str:
        return self.node("Reshape", x, np.array([-1, *shape], np.int64))

    def transpose(self, x: str, axes: Iterable[int]) -> str:
        return self.node("Transpose", x, perm=[0, *(axis + 1 for axis in axes)])

    def slice(self, x: str, starts: Any, stops: Any, axes: Any, strides: Any) -> str:
        return self.node("Slice", x, *(np.array(v, np.int64) for v in (starts, stops, np.add(axes, 1), strides)))

    def call(self, closed: core.ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(var: Any) -> Any:
            return (
                np.asarray(var.val, getattr(var.aval, "dtype", None)) if isinstance(var, core.Literal) else values[var]
            )

        for eqn in jaxpr.eqns:
            inputs = [read(var) for var in eqn.invars]
            if eqn.primitive.name in _CALLS and any(isinstance(value, str | _Weight) for value in inputs):
                results = self.call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
            elif any(isinstance(value, str) for value in inputs):
                results = self.translate(eqn, inputs)
                results = results if eqn.primitive.multiple_results else [results]
            else:
                results = _fold(eqn, inputs)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def translate(self, eqn: core.JaxprEqn, args: list[Any]) -> Any:
        name, params, x = eqn.primitive.name, eqn.params, args[0]
        avals: list[Any] = [var.aval for var in eqn.invars]
        out: Any = eqn.outvars[0].aval
        one = np.ones((), helper.tensor_dtype_to_np_dtype(_element_type(out.dtype)))
        if name in (*_ELEMENTWISE, "ne", "select_n", "clamp"):  # a scalar operand must not broadcast along the batch
            is_low = [isinstance(arg, str) and aval.ndim < out.ndim for arg, aval in zip(args, avals, strict=True)]
            args = [self.reshape(arg, [1] * out.ndim) if low else arg for arg, low in zip(args, is_low, strict=True)]
        if name in _ELEMENTWISE:
            return self.node(_ELEMENTWISE[name], *args)
        if name in _REDUCTIONS:
            return self.node(_REDUCTIONS[name], x, np.array(params["axes"], np.int64) + 1, keepdims=0) if params[
                "axes"] else x  # fmt: skip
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
                return self.join(args, avals, params.get("dimension", params.get("axis")), out)
            case "gather" if not isinstance(args[1], str):
                positions = np.arange(avals[0].size, dtype=np.int32).reshape(avals[0].shape)
                picked = np.asarray(eqn.primitive.bind(positions, _plain(args[1]), **{**params, "fill_value": -1}))
                if picked.min() >= 0:
                    return self.node("Gather", self.reshape(x, [positions.size]), picked, axis=1)
            case "dot_general" if not params["dimension_numbers"][1][0]:
                args = [self.cast(arg, aval.dtype, out.dtype) for arg, aval in zip(args, avals, strict=True)]
                return self.dot(args, avals, *params["dimension_numbers"][0])
        raise InputError(f"the policy uses '{name}', which cannot be written as ONNX")

    def join(self, args: list[Any], avals: list[Any], axis: Any, out: Any) -> str:
        observed = next(arg for arg in args if isinstance(arg, str))
        parts = []
        for arg, aval in zip(args, avals, strict=True):
            arg = arg if isinstance(arg, str) else self.repeat(arg, aval.shape, observed)
            parts.append(arg if aval.ndim == out.ndim else self.reshape(arg, np.insert(aval.shape, axis, 1)))
        return self.node("Concat", *parts, axis=axis + 1)

    def dot(self, args: list[Any], avals: list[Any], left: Sequence[int], right: Sequence[int]) -> str:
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
