"""An ONNX model as a policy, and back with new weights."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from dpr.errors import InputError
from dpr.policy.onnx_action import find_action, is_index
from dpr.policy.onnx_notes import Notes, take_notes, write_notes
from dpr.policy.onnx_ops import dtype_of
from dpr.policy.onnx_opsets import check_type
from dpr.policy.onnx_program import Program, array_of
from dpr.policy.onnx_weights import hoist_constants, separate_weights
from dpr.policy.onnx_wiring import inputs_of, output_named
from dpr.policy.policy import Policy
from dpr.types import Array, Observation, PyTree


@dataclasses.dataclass(frozen=True)
class Graph:
    """A model without the values of its trainable weights, so that equal architectures share compiled code.

    The exception is float64 weights that were rounded on loading, because `jax_enable_x64` was off. Their values stay
    in the template, so that entries that no repair has changed can be saved or run in full precision.
    """

    template: bytes = dataclasses.field(repr=False)
    output: str
    weights: tuple[str, ...] = dataclasses.field(repr=False)
    shape: tuple[int, ...] | None = None  # of the result; None drops the axes of length 1
    is_float_index: bool = False  # whether the output is an index in floats, which is returned as an integer

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.template)

    @functools.cached_property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return inputs_of(self.model.graph)

    @functools.cached_property
    def _unrounded(self) -> dict[str, np.ndarray]:
        tensors = [tensor for tensor in self.model.graph.initializer if tensor.name in self.weights]
        return {tensor.name: array_of(tensor) for tensor in tensors if tensor.raw_data or tensor.double_data}

    @property
    def program(self) -> Program:
        return _program(self, _has_x64())

    def __call__(self, params: Mapping[str, jax.Array], obs: Observation) -> jax.Array:
        weights = {name: x if isinstance(x, jax.Array) else jnp.asarray(x) for name, x in params.items()}
        if self._unrounded and _has_x64():  # x64 was turned on after loading
            for name, exact in self._unrounded.items():
                rounded = exact.astype(weights[name].dtype)
                weights[name] = weights[name] + jnp.where(weights[name] == rounded, exact - rounded, np.float64(0))
        output = jnp.asarray(self.program(weights | self.feed(obs)))
        output = output.astype(int) if self.is_float_index else output
        if self.shape is not None:
            return output.reshape(self.shape)
        if output.size == 1 and jnp.issubdtype(output.dtype, jnp.integer):
            return output.reshape(())
        return output if output.ndim == 0 else output.reshape([n for n in output.shape if n != 1] or [1])

    def feed(self, obs: Observation) -> dict[str, jax.Array]:
        """The inputs that the output needs, in their declared shapes and types."""
        inputs = self.program.inputs
        given = _by_name(obs, [name for name, declared in inputs.items() if declared.is_read])
        feed = {}
        for name, (shape, element_type, is_read) in inputs.items():
            value = jnp.asarray(given[name]) if is_read else jnp.zeros(shape)
            if value.size != math.prod(shape):
                raise InputError(f"the policy takes {math.prod(shape)} numbers in its input '{name}', "
                                 f"but the observation has {value.size}")  # fmt: skip
            if not _is_same_layout(value.shape, shape):
                raise InputError(f"the policy's input '{name}' has the shape {shape}, but the observation has "
                                 f"{value.shape}: transpose it in observe")  # fmt: skip
            feed[name] = value.reshape(shape).astype(dtype_of(element_type))
        return feed

    def to_model(self, params: Mapping[str, Array], discrete: bool = False) -> onnx.ModelProto:
        """The original model with these weights, and with notes on how to read it."""
        model = onnx.load_from_string(self.template)
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                value = np.asarray(params[tensor.name])
                if (exact := self._unrounded.get(tensor.name)) is not None:
                    value = np.where(value == exact.astype(value.dtype), exact, value)
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(numpy_helper.from_array(value.astype(dtype), tensor.name))
        write_notes(model, Notes(self.output, discrete or self.is_float_index, self.shape, self.weights))
        return model


def from_onnx(model: onnx.ModelProto, discrete: bool = False, output: str | int | None = None) -> Policy:
    """The policy that computes one output of the model, by default the action. This modifies the model."""
    graph, notes = model.graph, take_notes(model)
    hoist_constants(model)
    output = notes.output if notes and output is None else find_action(model, output)
    notes = notes if notes and notes.output == output else Notes(output)
    element_type = output_named(graph, output).type.tensor_type.elem_type or TensorProto.FLOAT
    check_type(element_type, f"the output '{output}'")
    weights = set(separate_weights(model, output) if notes.weights is None else notes.weights)
    params = {}
    for tensor in graph.initializer:
        if tensor.name in weights:
            params[tensor.name] = array_of(tensor)
            if dtype_of(tensor.data_type) == params[tensor.name].dtype:
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    is_integer = jnp.issubdtype(dtype_of(element_type), jnp.integer)
    discrete = (discrete or notes.discrete) and not is_integer
    is_float_index = discrete and is_index(graph, output)
    apply = Graph(model.SerializeToString(deterministic=True), output, tuple(params), notes.shape, is_float_index)
    apply.program  # noqa: B018, so that an unsupported node is refused now and not at the first call
    # One transfer for all the weights is much quicker than one for each.
    return Policy(apply, (), discrete and not is_float_index).with_params(jax.device_put(params))


def named_leaves(obs: Observation) -> dict[str, PyTree]:
    """The arrays of an observation, by the names of the inputs that they become in a saved model."""
    leaves = jax.tree.leaves_with_path(obs)
    if len(leaves) == 1 and not isinstance(obs, Mapping):
        return {"obs": leaves[0][1]}
    prefix = "" if isinstance(obs, Mapping) else "obs."
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _has_x64() -> bool:
    return dtype_of(TensorProto.DOUBLE) == np.float64


@functools.lru_cache(32)
def _program(graph: Graph, has_x64: bool) -> Program:
    return Program(graph.model, graph.output, graph.weights)


def _by_name(obs: Observation, names: list[str]) -> Mapping[str, Array]:
    """The part of the observation for each input."""
    if isinstance(obs, Mapping) and obs.keys() >= set(names):
        return obs
    leaves = named_leaves(obs)
    if leaves.keys() >= set(names):
        return leaves
    if len(names) == 1 and leaves and not isinstance(obs, Mapping):
        parts = list(leaves.values())
        return {names[0]: parts[0] if len(parts) == 1 else jnp.concatenate([jnp.ravel(part) for part in parts])}
    raise InputError(f"the policy reads the inputs {names}: observe must return a dict with these keys, "
                     "or one array for a single input")  # fmt: skip


def _is_same_layout(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one shape is the other with neighbouring axes merged, so that a reshape moves no axis past another."""
    a, b = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return a <= b or b <= a
