"""Write a policy that is a JAX function as an ONNX model, by translating its jaxpr.

A value is an array while it does not depend on the observation. After that it is the name of a
tensor with a batch axis in front.
"""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

from dpr.errors import InputError
from dpr.policy.onnx_graph import dims
from dpr.policy.policy import Policy

_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "exp", "log",
       "sqrt", "sin", "cos", "tan", "atan", "tanh", "erf", "pow", "sign", "floor", "ceil", "and", "or", "not")},
    "logistic": "Sigmoid", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual",
    "eq": "Equal", "copy": "Identity", "stop_gradient": "Identity",
}  # fmt: skip
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


def to_onnx(
    policy: Policy, obs: Any, like: tuple[Sequence[onnx.ValueInfoProto], onnx.ValueInfoProto] | None = None
) -> onnx.ModelProto:
    """`obs` is an example observation. `like` gives inputs and an output whose names and shapes to keep."""
    leaves = jax.tree.leaves(obs)
    names = sorted(obs) if isinstance(obs, Mapping) else ["obs"]
    if len(names) != len(leaves):
        raise InputError("to be saved as ONNX, a policy must observe one array or a flat dict of arrays")
    traced = jax.make_jaxpr(policy.outputs)(obs)
    writer = _Writer()
    inputs = like[0] if like else [_declare(name, aval) for name, aval in zip(names, traced.in_avals, strict=True)]
    output = like[1] if like else _declare("logits" if policy.discrete else "action", traced.out_avals[0])
    args = [writer.reshape(value.name, aval.shape) for value, aval in zip(inputs, traced.in_avals, strict=True)]
    result = writer.tensor(writer.call(traced, args)[0])
    result = writer.reshape(writer.node("Cast", result, to=output.type.tensor_type.elem_type), dims(output)[1:])
    writer.nodes.append(helper.make_node("Identity", [result], [output.name]))
    graph = helper.make_graph(writer.nodes, "policy", inputs, [output], writer.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8, producer_name="dpr")


def _declare(name: str, aval: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(aval.dtype), ["batch", *aval.shape])


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []

    def tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        self.stored.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.stored)}"))
        return self.stored[-1].name

    def node(self, op: str, *args: Any, **attributes: Any) -> str:
        name = f"{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [self.tensor(arg) for arg in args], [name], **attributes))
        return name

    def reshape(self, x: str, shape: Iterable[Any]) -> str:
        return self.node("Reshape", x, np.array([-1, *shape], np.int64))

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
            if not any(isinstance(value, str) for value in inputs):
                results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            elif eqn.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
                results = self.call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
            else:
                results = self.translate(eqn, inputs)
            values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
        return [read(var) for var in jaxpr.outvars]

    def translate(self, eqn: core.JaxprEqn, args: list[Any]) -> Any:
        name, params, x = eqn.primitive.name, eqn.params, args[0]
        avals: list[Any] = [var.aval for var in eqn.invars]
        out: Any = eqn.outvars[0].aval
        one = np.ones((), out.dtype)
        if name in (*_ELEMENTWISE, "ne", "select_n"):  # a scalar operand must not broadcast along the batch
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
                return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(out.dtype))
            case "argmax":
                index = self.node("ArgMax", x, axis=params["axes"][0] + 1, keepdims=0)
                return self.node("Cast", index, to=helper.np_dtype_to_tensor_dtype(out.dtype))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return self.reshape(x, out.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], avals[0].shape, strict=True))
                spread = self.reshape(x, [sizes.get(axis, 1) for axis in range(out.ndim)])
                return self.node("Expand", spread, np.array([1, *out.shape], np.int64))
            case "transpose":
                return self.node("Transpose", x, perm=[0, *(axis + 1 for axis in params["permutation"])])
            case "slice":
                strides = params["strides"] or [1] * out.ndim
                return self.slice(x, params["start_indices"], params["limit_indices"], range(out.ndim), strides)
            case "split":
                edges = np.cumsum([0, *params["sizes"]])
                return [self.slice(x, [a], [b], [params["axis"]], [1]) for a, b in zip(edges, edges[1:], strict=False)]
            case "concatenate" | "stack":
                return self.join(args, avals, params.get("dimension", params.get("axis")), out)
            case "gather" if not isinstance(args[1], str):
                positions = np.arange(avals[0].size, dtype=np.int32).reshape(avals[0].shape)
                picked = np.asarray(eqn.primitive.bind(positions, args[1], **{**params, "fill_value": -1}))
                if picked.min() >= 0:
                    return self.node("Gather", self.reshape(x, [positions.size]), picked, axis=1)
            case "dot_general" if not params["dimension_numbers"][1][0]:
                return self.dot(args, avals, *params["dimension_numbers"][0])
        raise InputError(f"the policy uses '{name}', which cannot be written as ONNX")

    def join(self, args: list[Any], avals: list[Any], axis: Any, out: Any) -> str:
        observed = next(arg for arg in args if isinstance(arg, str))
        batch, parts = self.node("Shape", observed, end=1), []
        for arg, aval in zip(args, avals, strict=True):
            if not isinstance(arg, str):
                arg = self.node("Expand", arg, self.node("Concat", batch, np.array(aval.shape, np.int64), axis=0))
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
