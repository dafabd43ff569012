"""ONNX operators as JAX functions. Inputs are positional and attributes are keywords, in ONNX's spelling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from dpr.errors import InputError


def _gemm(a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, **flags: int) -> jax.Array:
    a = a.reshape(len(a), -1)  # old exporters feed image-shaped rows
    product = (a.T if flags.get("transA") else a) @ (b.T if flags.get("transB") else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + (c if beta == 1 else beta * c)


def _conv(x: Any, w: Any, b: Any = None, *, group: int = 1, auto_pad: bytes = b"NOTSET", **shape: Any) -> Any:
    rank = w.ndim - 2
    pads, dilations = shape.get("pads", [0] * 2 * rank), shape.get("dilations", [1] * rank)
    if auto_pad == b"SAME_LOWER":
        raise InputError("the ONNX operator Conv is not supported with auto_pad=SAME_LOWER")
    if x.shape[1:] == w.shape[1:] and not any(pads) and auto_pad != b"SAME_UPPER":  # a dense layer
        y = (x.reshape(len(x), -1) @ w.reshape(len(w), -1).T).reshape(len(x), -1, *[1] * rank)
    else:
        padding: Any = "SAME" if auto_pad == b"SAME_UPPER" else list(zip(pads[:rank], pads[rank:], strict=True))
        strides = shape.get("strides", [1] * rank)
        y = jax.lax.conv_general_dilated(x, w, strides, padding, None, dilations, feature_group_count=group)
    return y if b is None else y + b.reshape(-1, *[1] * rank)


def _clip(x: Any, min: Any = None, max: Any = None) -> jax.Array:
    return jnp.clip(x, min, max)


def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else int(n) for i, n in enumerate(shape)])


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Any, ...]:
    sizes = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs if split is None else split
    return tuple(jnp.split(x, np.cumsum(sizes)[:-1], axis))


def _axes(axes: Any) -> Any:
    return None if axes is None else tuple(int(axis) for axis in np.ravel(axes))


def _reduction(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        return x if noop_with_empty_axes and not _axes(axes) else function(x, _axes(axes) or None, keepdims=keepdims)

    return reduce


def _argmax(x: Any, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> jax.Array:
    index = jnp.argmax(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - index if select_last_index else index


def _layer_norm(x: Any, scale: Any, bias: Any = 0.0, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Any:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred / jnp.sqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon) * scale + bias


def _batch_norm(x: Any, *stats: Any, epsilon: float = 1e-5, **_: Any) -> jax.Array:
    scale, bias, mean, variance = (stat.reshape(-1, *[1] * (x.ndim - 2)) for stat in stats)
    return (x - mean) / jnp.sqrt(variance + epsilon) * scale + bias


def _divide(a: Any, b: Any) -> jax.Array:
    is_integer = jnp.issubdtype(a.dtype, jnp.integer)
    return jax.lax.div(*jnp.broadcast_arrays(a, b)) if is_integer else jnp.divide(a, b)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(a: Any, *rest: Any, broadcast: int = 0) -> Any:
        return functools.reduce(function, rest, a)

    return apply


def _constant_of_shape(shape: Any, value: Any = None) -> np.ndarray:
    return np.full(shape, np.float32(0) if value is None else onnx.numpy_helper.to_array(value).ravel()[0])


def _cast(x: Any, to: int, saturate: int = 1) -> Any:
    return x.astype(jax.dtypes.canonicalize_dtype(onnx.helper.tensor_dtype_to_np_dtype(to)))


UNARY: dict[str, Callable[..., Any]] = {
    "Abs": jnp.abs, "Neg": jnp.negative, "Exp": jnp.exp, "Log": jnp.log, "Sqrt": jnp.sqrt, "Sin": jnp.sin,
    "Cos": jnp.cos, "Tan": jnp.tan, "Atan": jnp.arctan, "Tanh": jnp.tanh, "Sign": jnp.sign, "Floor": jnp.floor,
    "Ceil": jnp.ceil, "Erf": jax.lax.erf, "Not": jnp.logical_not, "Reciprocal": jnp.reciprocal,
    "Sigmoid": jax.nn.sigmoid, "Relu": jax.nn.relu, "Softplus": jax.nn.softplus, "Softsign": jax.nn.soft_sign,
    "Mish": jax.nn.mish, "HardSwish": jax.nn.hard_swish, "IsNaN": jnp.isnan,
}  # fmt: skip
BINARY: dict[str, Callable[..., Any]] = {
    "Add": jnp.add, "Sum": jnp.add, "Sub": jnp.subtract, "Mul": jnp.multiply, "Div": _divide, "Pow": jnp.power,
    "Max": jnp.maximum, "Min": jnp.minimum, "Greater": jnp.greater, "GreaterOrEqual": jnp.greater_equal,
    "Less": jnp.less, "LessOrEqual": jnp.less_equal, "Equal": jnp.equal, "And": jnp.logical_and,
    "Or": jnp.logical_or,
}  # fmt: skip
OPERATORS: dict[str, Callable[..., Any]] = {
    **UNARY,
    **{name: _elementwise(function) for name, function in BINARY.items()},
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
    "Einsum": lambda *xs, equation: jnp.einsum(equation.decode(), *xs),
    "Conv": _conv,
    "Clip": _clip,
    "Where": jnp.where,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "PRelu": jax.nn.leaky_relu,
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "Softmax": lambda x, axis=-1: jax.nn.softmax(x, axis),
    "LogSoftmax": lambda x, axis=-1: jax.nn.log_softmax(x, axis),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "ArgMax": _argmax,
    "ReduceSum": _reduction(jnp.sum),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceMax": _reduction(jnp.max),
    "ReduceMin": _reduction(jnp.min),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end]),
    "ConstantOfShape": _constant_of_shape,
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, _axes(axes)),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _axes(axes)),
    "Transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, _axes(shape))),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "Slice": _slice,
    "Split": _split,
}
