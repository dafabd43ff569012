"""The evaluator that comes with the onnx package, corrected where it departs from the specification."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from dpr.policy.onnx_opsets import opset_of
from dpr.policy.onnx_wiring import needed


def evaluator(model: onnx.ModelProto, output: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    """One output as a function of the inputs. A stored tensor is replaced by an input of its name."""
    nodes, opset = needed(model.graph.node, output), opset_of(model)
    used = {output}.union(*(node.input for node in nodes))
    stored = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = helper.make_graph(nodes, "policy", model.graph.input, [onnx.ValueInfoProto(name=output)], stored)
    for node in graph.node:
        node.domain = ""
    corrected = [_operator(name, function) for name, function in _corrections(opset).items()]

    def run(feed: dict[str, np.ndarray]) -> np.ndarray:
        return cast(list[np.ndarray], session().run(None, feed))[0]

    @functools.cache
    def session() -> ReferenceEvaluator:
        return ReferenceEvaluator(graph, opsets={"": opset}, new_ops=corrected)

    return run


def _operator(name: str, function: Callable[..., np.ndarray]) -> type[OpRun]:
    """An operator whose function gets only the attributes that the node itself has."""

    def run(self: OpRun, x: np.ndarray, *args: np.ndarray, **_: object) -> tuple[np.ndarray]:
        attributes = {a.name: helper.get_attribute_value(a) for a in self.onnx_node.attribute}
        return (np.asarray(function(x, *args, **attributes), x.dtype),)

    return type(name, (OpRun,), {"op_domain": "", "_run": run})


def _corrections(opset: int) -> dict[str, Callable[..., np.ndarray]]:
    def over_axes(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        def apply(x: np.ndarray, axis: int = 1 if opset < 13 else -1) -> np.ndarray:
            return function(x.astype(float), tuple(range(x.ndim)[axis:]) if opset < 13 else axis)

        return apply

    return {
        # The package gives these two their newest meaning in every opset.
        "Softmax": over_axes(lambda x, axes: np.exp(_log_softmax(x, axes))),
        "LogSoftmax": over_axes(_log_softmax),
        "BatchNormalization": _batch_norm,  # it runs in training mode before opset 14
        "Erf": np.vectorize(math.erf, [float]),  # it rounds to float32
        "Softplus": lambda x: np.logaddexp(x.astype(float), 0),  # it overflows
        "MaxPool": _max_pool,  # it misplaces padding
        "Slice": _slice,  # it clamps as Python does
    }


def _log_softmax(x: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _batch_norm(x: np.ndarray, *stats: np.ndarray, epsilon: float = 1e-5, **_: object) -> np.ndarray:
    scale, bias, mean, variance = stats
    return np.moveaxis((np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * scale + bias, -1, 1)


def _max_pool(x: np.ndarray, kernel_shape: list[int], auto_pad: bytes = b"NOTSET", **layout: list[int]) -> np.ndarray:
    """Max pooling, along one axis at a time."""
    rank = len(kernel_shape)
    for i, size in enumerate(kernel_shape):
        stride, dilation = (layout.get(name, [1] * rank)[i] for name in ("strides", "dilations"))
        (before, after), length = layout.get("pads", [0] * 2 * rank)[i::rank], x.shape[i + 2]
        span = (size - 1) * dilation + 1
        if auto_pad.startswith(b"SAME"):
            total = max((length - 1) // stride * stride + span - length, 0)
            before = (total + (auto_pad == b"SAME_LOWER")) // 2
            after = total - before
        starts = np.arange(-before, length + after - span + 1, stride)
        windows = [[at for at in range(start, start + span, dilation) if 0 <= at < length] for start in starts]
        x = np.stack([x.take(window, i + 2).max(i + 2) for window in windows], i + 2)
    return x


def _slice(
    x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None, steps: np.ndarray | None = None
) -> np.ndarray:
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        length, step = x.shape[axis], 1 if steps is None else int(steps[i])
        start, end = (int(at) + length * bool(at < 0) for at in (starts[i], ends[i]))
        last = length if step > 0 else length - 1
        x = x.take(np.arange(min(max(start, 0), last), min(max(end, last - length), last), step), axis)
    return x
