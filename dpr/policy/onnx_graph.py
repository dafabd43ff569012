"""An ONNX model as a policy, and back with new weights."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import numpy_helper

from dpr.errors import InputError, unknown_name
from dpr.policy.onnx_ops import OPERATORS
from dpr.policy.policy import Policy

_LAYERS = ("Gemm", "MatMul", "Conv", "Einsum", "LayerNormalization")
_VIEWS = ("Identity", "Transpose", "Cast", "Reshape", "Squeeze", "Unsqueeze")


@dataclasses.dataclass(frozen=True)
class Graph:
    """A model without the values of its trainable weights, so that equal architectures share compiled code."""

    template: bytes = dataclasses.field(repr=False)
    output: str

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.template)

    @functools.cached_property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        stored = {tensor.name for tensor in self.model.graph.initializer}
        return [value for value in self.model.graph.input if value.name not in stored]

    def __call__(self, params: Mapping[str, jax.Array], obs: Any) -> jax.Array:
        graph = self.model.graph
        constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name not in params}
        values = {**constants, **params, **self._feed(obs)}
        with jax.numpy_rank_promotion("allow"):
            for node in _needed(graph, self.output):
                args = [values[name] if name else None for name in node.input]
                attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
                if node.op_type == "Split":
                    attributes["num_outputs"] = len(node.output)
                if any(isinstance(arg, jax.Array) for arg in args):
                    result = OPERATORS[node.op_type](*args, **attributes)
                else:  # shapes and indices have to stay concrete under jit
                    with jax.ensure_compile_time_eval():
                        result = jax.tree.map(np.asarray, OPERATORS[node.op_type](*args, **attributes))
                values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=False))
        output = jnp.asarray(values[self.output])
        if output.size == 1 and jnp.issubdtype(output.dtype, jnp.integer):
            return output.reshape(())
        return output if output.ndim == 0 else output.reshape([n for n in output.shape if n != 1] or [1])

    def _feed(self, obs: Any) -> dict[str, jax.Array]:
        names = [value.name for value in self.inputs]
        if not isinstance(obs, Mapping) and len(names) == 1:
            obs = {names[0]: jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(obs)])}
        if not isinstance(obs, Mapping) or not obs.keys() >= set(names):
            raise InputError(f"the policy reads the inputs {names}: observe must return a dict with these keys, "
                             "or one array for a single input")  # fmt: skip
        feed = {}
        for value in self.inputs:
            shape, given = [n if isinstance(n, int) else 1 for n in dims(value)], jnp.asarray(obs[value.name])
            if given.size != math.prod(shape):
                raise InputError(f"the policy takes {math.prod(shape)} numbers in its input '{value.name}', "
                                 f"but the observation has {given.size}")  # fmt: skip
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            feed[value.name] = given.reshape(shape).astype(jax.dtypes.canonicalize_dtype(dtype))
        return feed

    def filled(self, params: Mapping[str, Any]) -> onnx.ModelProto:
        """The original model with these weights."""
        model = onnx.load_from_string(self.template)
        for tensor in model.graph.initializer:
            if tensor.name in params:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(numpy_helper.from_array(np.asarray(params[tensor.name], dtype), tensor.name))
        return model


def dims(value: onnx.ValueInfoProto) -> list[int | str]:
    """The declared shape, with a name for each free axis."""
    return [d.dim_value if d.dim_value > 0 else d.dim_param or "batch" for d in value.type.tensor_type.shape.dim]


def from_onnx(model: onnx.ModelProto, discrete: bool = False, output: str | None = None) -> Policy:
    """The policy that computes one output of the model, by default the first."""
    graph = model.graph
    outputs = [value.name for value in graph.output]
    if output not in (None, *outputs):
        raise unknown_name("ONNX output", str(output), outputs)
    output = output or outputs[0]
    _hoist_constants(model)
    nodes = _needed(graph, output)
    unsupported = {n.op_type for n in nodes if n.op_type not in OPERATORS or n.domain not in ("", "ai.onnx")}
    if unsupported:
        raise InputError(f"unsupported ONNX operator: {', '.join(sorted(unsupported))}")
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    params = {name: arrays[name] for name in _trainable(nodes, arrays)}
    for tensor in graph.initializer:
        if tensor.name in params:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    apply = Graph(model.SerializeToString(deterministic=True), output)
    declared = graph.output[outputs.index(output)].type.tensor_type.elem_type
    is_index = np.issubdtype(onnx.helper.tensor_dtype_to_np_dtype(declared), np.integer)
    return Policy(apply, params, discrete and not is_index)


def _needed(graph: onnx.GraphProto, output: str) -> list[onnx.NodeProto]:
    wanted, nodes = {output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _hoist_constants(model: onnx.ModelProto) -> None:
    """Turn Constant nodes into initialisers, so that weights are in one place whoever exported them."""
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        value = onnx.helper.get_attribute_value(node.attribute[0])
        is_float = "float" in node.attribute[0].name
        is_tensor = isinstance(value, onnx.TensorProto)
        array = numpy_helper.to_array(value) if is_tensor else np.array(value, np.float32 if is_float else np.int64)
        model.graph.initializer.append(numpy_helper.from_array(array, node.output[0]))
        model.graph.node.remove(node)
        model.ir_version = max(model.ir_version, 4)  # earlier versions list every initialiser as an input


def _trainable(nodes: list[onnx.NodeProto], arrays: dict[str, np.ndarray]) -> list[str]:
    """The weights and biases of the layers. Normalisers, limits and output scales are not among them."""
    source = {name: name for name, array in arrays.items() if np.issubdtype(array.dtype, np.floating)}
    names: list[str] = []
    unbiased: set[str] = set()
    scalings: list[str] = []
    for node in nodes:
        stored = [source[name] for name in node.input if name in source]
        if node.op_type in _VIEWS and node.input[0] in source:
            source[node.output[0]] = source[node.input[0]]
        elif node.op_type in _LAYERS and stored:
            if node.op_type != "LayerNormalization" and _only_rescales(arrays[stored[0]]):
                scalings += stored
                continue
            names += stored
            unbiased.update(node.output if len(stored) == 1 else ())
        elif node.op_type in (*_VIEWS, "Add") and unbiased.intersection(node.input):
            names += stored
            unbiased.update(node.output if node.op_type in _VIEWS else ())
    return list(dict.fromkeys(names or scalings))


def _only_rescales(matrix: np.ndarray) -> bool:
    """Whether a matrix only picks and scales inputs, which is how some exporters write a normaliser."""
    used = matrix != 0
    return matrix.ndim == 2 and min(matrix.shape) > 1 and used.any() and max(*used.sum(0), *used.sum(1)) == 1
