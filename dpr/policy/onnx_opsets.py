"""What one node means in its own opset. Arraything about it that dpr does not implement is refused by name."""

import functools
from typing import Any

import onnx
from onnx import TensorProto, defs, numpy_helper

from dpr.errors import InputError
from dpr.policy.onnx_ops import BINARY, OPERATORS, Operator, flatten
from dpr.types import Array, PyTree

STANDARD_DOMAINS = ("", "ai.onnx")
_TYPES = {"BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64))}

# Attributes that never change the result: they are hints, or concern training or 8-bit floats, which are refused.
_IGNORED = {"consumed_inputs", "momentum", "ratio", "seed", "saturate", "round_mode", "storage_order"}
# Attributes that are implemented for one value alone.
_FIXED = {"training_mode": 0, "is_test": 1, "spatial": 1, "stash_type": TensorProto.FLOAT, "ceil_mode": 0}
_CHOICES = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "mode": ("constant", "reflect", "edge", "wrap"),
    "approximate": ("none", "tanh"),
}
# The oldest opset that is read, for operators whose first form no runtime implements.
_OLDEST = {"Cast": 6, "Tile": 6, "Pad": 2}
_NEWEST = 29  # an operator that a later opset redefines may mean something else


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators that a model uses."""
    version = max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
    if version > defs.onnx_opset_version():
        raise InputError(f"the policy uses ONNX opset {version}, which the onnx package does not know yet: upgrade it")
    return version


def check_type(element_type: int, owner: str) -> None:
    is_known = element_type in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(element_type) if is_known else str(element_type)
    if name not in _TYPES:
        raise InputError(f"unsupported ONNX type {name} in {owner}: export the policy in float32")


def check_operators(nodes: list[onnx.NodeProto]) -> None:
    names = {node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}" for node in nodes}
    if unsupported := names - OPERATORS.keys():
        raise InputError(f"unsupported ONNX operator: {', '.join(sorted(unsupported))}")


def read_node(node: onnx.NodeProto, opset: int) -> Operator:
    """The node as a function of its inputs."""
    op, function = node.op_type, OPERATORS[node.op_type]
    attributes = _attributes(node, opset)
    if op == "Split":
        attributes["num_outputs"] = len(node.output)
    elif op == "Cast":
        check_type(attributes.get("to", TensorProto.UNDEFINED), "Cast")
    elif op == "BatchNormalization" and any(node.output[1:]):
        raise InputError("the ONNX operator BatchNormalization is in training mode: export in evaluation mode")
    elif op in ("Softmax", "LogSoftmax") and opset < 13:
        return functools.partial(_over_trailing_axes, function, attributes.get("axis", 1))
    elif op in BINARY and opset < 7:
        return functools.partial(_aligned, function, attributes.get("axis") if attributes.get("broadcast") else None)
    elif op == "PRelu" and opset < 7:  # one slope for each channel
        return lambda x, slope: _aligned(function, 1 if slope.ndim == 1 and x.ndim > 1 else None, x, slope)
    elif op == "Gemm" and opset < 29:  # it is defined on matrices, but old exporters also give it images
        attributes.pop("broadcast", None)
        return lambda a, *rest: function(flatten(a), *rest, **attributes)
    elif op == "Concat" and opset < 4:
        attributes.setdefault("axis", 1)
    elif op == "Selu" and opset < 6:
        attributes = {"alpha": 1.6732, "gamma": 1.0507, **attributes}
    # An attribute that later became an input, such as the axes of Squeeze, has the name of that argument.
    return functools.partial(function, **attributes)


def _attributes(node: onnx.NodeProto, opset: int) -> dict[str, PyTree]:
    """The node's attributes that its function takes. Unsupported ones are refused."""
    op = node.op_type
    types, max_inputs = _signature(op, opset)
    if len(node.input) > max_inputs:
        raise InputError(f"the ONNX operator {op} has {len(node.input)} inputs, but only {max_inputs} in opset {opset}")
    attributes: dict[str, PyTree] = {"is_test": 0} if "is_test" in types else {}
    for attribute in node.attribute:
        if types.get(attribute.name) != attribute.type:
            raise InputError(f"unsupported attribute '{attribute.name}' of the ONNX operator {op} in opset {opset}")
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            check_type(value.data_type, op)
            value = numpy_helper.to_array(value)
        attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    for name, value in attributes.items():
        if (name in _FIXED and value != _FIXED[name]) or (name in _CHOICES and value not in _CHOICES[name]):
            hint = ": export in evaluation mode" if name in ("training_mode", "is_test") else ""
            raise InputError(f"the ONNX operator {op} is not supported with {name}={value}{hint}")
    return {name: value for name, value in attributes.items() if name not in _IGNORED and name not in _FIXED}


@functools.cache
def _signature(op: str, opset: int) -> tuple[dict[str, int], int]:
    """The type of each attribute, and the largest number of inputs."""
    schema: Any  # the stub of `OpSchema` lacks the `value` of an attribute's type
    try:
        schema = defs.get_schema(op, opset)
    except defs.SchemaError:  # onnxruntime's tools wrote some, such as LayerNormalization, before they were standard
        schema = defs.get_schema(op) if defs.has(op) else None
    if schema is None or opset < _OLDEST.get(op, 1) or schema.since_version > _NEWEST:
        raise InputError(f"unsupported ONNX operator: {op} of opset {opset}")
    return {name: attribute.type.value for name, attribute in schema.attributes.items()}, schema.max_input


def _over_trailing_axes(function: Operator, axis: int, x: Array) -> Array:
    """Before opset 13, Softmax treats `axis` and all later axes as one."""
    return function(flatten(x, axis=axis)).reshape(x.shape)


def _aligned(function: Operator, axis: int | None, a: Array, b: Array) -> Array:
    """Before opset 7, the axes of the second operand may line up with those of the first from `axis` on."""
    if axis is not None and b.size > 1:
        b = b.reshape(*b.shape, *[1] * (len(a.shape[axis:]) - b.ndim))
    return function(a, b)
