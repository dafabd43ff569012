"""Follows the data flow of an ONNX graph: which tensors depend on which."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import TensorProto

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
LAYERS = ("Gemm", "MatMul", "Conv", "Einsum", "LayerNormalization", "RMSNormalization")
# Operators that pass on the values of their first input.
VIEWS = ("Identity", "Transpose", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Operators that exporters use to keep an action within limits.
SQUASHES = ("Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Softmax", "Clip", "Min", "Max", "Where", "Sign", "Sin",
            "Cos", "Atan", "Erf", "ArgMax", "ArgMin")  # fmt: skip
# From this position on, an operator reads only the shape or the type of its inputs.
_FIRST_UNREAD = {"Shape": 0, "Size": 0, "CastLike": 1, "RandomNormalLike": 0, "RandomUniformLike": 0}


def dims(value: onnx.ValueInfoProto) -> list[int]:
    """The declared shape for one observation: a free axis has length 1."""
    return [max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim]


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no stored value."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def output_named(graph: onnx.GraphProto, name: str) -> onnx.ValueInfoProto:
    return next(value for value in graph.output if value.name == name)


def operands(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values the node reads."""
    return node.input[: _FIRST_UNREAD.get(node.op_type)]


def needed(nodes: Sequence[onnx.NodeProto], output: str) -> list[onnx.NodeProto]:
    """The nodes that must run to compute a tensor, in order."""
    wanted, found = {output}, []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(name for name in node.input if name)
            found.append(node)
    return found[::-1]


def upstream(nodes: Sequence[onnx.NodeProto], output: str, stop_at: Iterable[str] = ()) -> set[str]:
    """A tensor and those whose values reach it, without looking past the operators `stop_at`."""
    found = {output}
    for node in reversed(nodes):
        if not found.isdisjoint(node.output) and node.op_type not in stop_at:
            found.update(name for name in operands(node) if name)
    return found


def downstream(nodes: Sequence[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """Some tensors and those that their values reach."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(operands(node)):
            found.update(name for name in node.output if name)
    return found
