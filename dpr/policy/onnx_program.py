"""The nodes behind one ONNX output, read once and then run as JAX operations."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
import onnx
from onnx import numpy_helper

from dpr import guards
from dpr.errors import InputError, as_input_error
from dpr.policy.onnx_ops import STATIC_INPUTS, Operator
from dpr.policy.onnx_opsets import check_operators, check_type, opset_of, read_node
from dpr.policy.onnx_wiring import LAYERS, dims, downstream, inputs_of, needed, upstream
from dpr.types import Array, PyTree


class Input(NamedTuple):
    shape: tuple[int, ...]
    element_type: int
    is_read: bool  # otherwise only its shape matters


class _Step(NamedTuple):
    op: str
    function: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_constant: bool  # whether it depends on neither the observation nor the trainable weights


class Program:
    """One output of a model, as a function. Making it refuses, by name, all that is unsupported whatever the input.

    The constants are held in JAX's current precision, so a program serves one setting of `jax_enable_x64`.
    """

    def __init__(self, model: onnx.ModelProto, output: str, weights: Iterable[str]) -> None:
        nodes, opset, weights = needed(model.graph.node, output), opset_of(model), set(weights)
        check_operators(nodes)
        used, read = {output}.union(*(node.input for node in nodes)) - {""}, upstream(nodes, output)
        self.output = output
        self.inputs = {
            value.name: Input(tuple(dims(value)), value.type.tensor_type.elem_type, value.name in read)
            for value in inputs_of(model.graph)
            if value.name in used
        }
        for name, declared in self.inputs.items():
            check_type(declared.element_type, f"the input '{name}'")
        self._constants = {
            tensor.name: _as_constant(array_of(tensor))
            for tensor in model.graph.initializer
            if tensor.name in used and tensor.name not in weights
        }
        varying, defined = downstream(nodes, {*self.inputs, *weights}), {"", *self.inputs, *weights, *self._constants}
        self._steps, self._observed = [], downstream(nodes, set(self.inputs))
        for node in nodes:
            op, inputs, outputs = node.op_type, tuple(node.input), tuple(node.output)
            if any(name in varying for i, name in enumerate(inputs) if i in STATIC_INPUTS.get(op, ())):
                raise InputError(f"the ONNX operator {op} is supported only with a constant shape, axes and mode")
            if op != "Split" and used.intersection(outputs[1:]):
                raise InputError(f"only the first output of the ONNX operator {op} is supported")
            if missing := set(inputs) - defined:
                raise InputError(f"the ONNX operator {op} reads '{min(missing)}', which nothing before it defines")
            step = _Step(op, read_node(node, opset), inputs, outputs, varying.isdisjoint(outputs))
            if op == "Dropout" and self._constants.keys() >= set(inputs[2:]):  # refuses training mode at once
                _apply(step, [None, None, *(self._constants[name] for name in inputs[2:])])
            self._steps.append(step)
            defined.update(outputs)
        if output not in defined:
            raise InputError(f"nothing in the ONNX graph defines its output '{output}'")

    def __call__(self, given: Mapping[str, jax.Array]) -> Array:
        """The output, from the trainable weights and from the inputs in their declared shapes."""
        values: dict[str, PyTree] = {"": None, **self._constants, **given}
        with jax.numpy_rank_promotion("allow"):
            for step in self._steps:
                args = [values[name] for name in step.inputs]
                if not step.is_constant:
                    if step.op in LAYERS:
                        pairs = zip(step.inputs, args, strict=True)
                        args = [x if name in self._observed else guards.hidden(x) for name, x in pairs]
                    values.update(_apply(step, args))
                elif step.outputs[0] not in values:  # shapes never change, so only the first call computes it
                    with jax.ensure_compile_time_eval():
                        results = {name: _as_constant(value) for name, value in _apply(step, args).items()}
                    self._constants.update(results)
                    values.update(results)
        return values[self.output]


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    check_type(tensor.data_type, f"the tensor '{tensor.name}'")
    with as_input_error(f"the ONNX tensor '{tensor.name}' is damaged", ValueError):
        return numpy_helper.to_array(tensor)


def _as_constant(value: Array) -> np.ndarray:
    """Convert to JAX's precision. Integers saturate, because exporters write "to the end" as the largest int64."""
    array = np.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if np.issubdtype(dtype, np.integer):
        array = np.clip(array, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype)


def _apply(step: _Step, args: list[Array | None]) -> dict[str, Array]:
    kinds = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, NotImplementedError)
    with as_input_error(f"the ONNX operator {step.op} cannot compute '{step.outputs[0]}'", *kinds):
        result = step.function(*args)
    results = result if isinstance(result, tuple) else (result,)
    return {name: value for name, value in zip(step.outputs, results, strict=False) if name}
