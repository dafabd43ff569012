"""ONNX operators as JAX functions, with the meaning that they have in the newest opset.

Inputs are positional and attributes are keywords, in ONNX's spelling. An input that a node leaves out is None.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from dpr.types import Array, PyTree

type Operator = Callable[..., PyTree]  # from a node's inputs and attributes to an array, or a tuple of them
type Sizes = Sequence[int]  # one for each axis of a sliding window
type Integers = Sequence[int] | np.ndarray  # an attribute, or an input that is listed in `STATIC_INPUTS`

_LARGEST_UNROLLED_POWER = 64  # a whole exponent up to this becomes multiplications, which the prover bounds well


def dtype_of(element_type: int) -> np.dtype:
    """The type in which JAX holds an ONNX tensor. It has at most 32 bits unless `jax_enable_x64` is on."""
    return jax.dtypes.canonicalize_dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def _integers(values: Integers | None) -> tuple[int, ...]:
    return () if values is None else tuple(int(value) for value in np.ravel(values))


def _widened(x: Array) -> jax.Array:
    """Convert to at least float32, for a sum that would overflow in half precision."""
    return jnp.asarray(x, jnp.promote_types(x.dtype, np.float32))


# Layers


def _gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    y = jnp.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    return (y if c is None or beta == 0 else y + (c if beta == 1 else jnp.multiply(beta, c))).astype(a.dtype)


def _window(
    sizes: Sizes, kernel: Sizes, auto_pad: str = "NOTSET", pads: Sizes = (), strides: Sizes = (), dilations: Sizes = ()
) -> tuple[Sizes, list[tuple[int, int]], Sizes]:
    """The strides, the padding before and after each axis, and the dilations of a window, from a node's `layout`."""
    rank = len(sizes)
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        spans = [(k - 1) * dilation + 1 for k, dilation in zip(kernel, dilations, strict=True)]
        padding = jax.lax.padtype_to_pads(sizes, spans, strides, auto_pad.removesuffix("_UPPER"))
        return strides, list(padding), dilations
    return strides, list(zip(pads[:rank], pads[rank:], strict=True)), dilations


def _conv(
    x: jax.Array, w: jax.Array, b: Array | None = None, *, group: int = 1, kernel_shape: Sizes = (), **layout: PyTree
) -> jax.Array:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the kernel has the shape {w.shape[2:]}")
    strides, padding, dilations = _window(x.shape[2:], w.shape[2:], **layout)
    ones = [1] * len(strides)
    if x.shape[1:] == w.shape[1:] and not np.any(padding) and dilations == ones:  # a dense layer
        y = jnp.matmul(x.reshape(len(x), -1), w.reshape(len(w), -1).T).reshape(len(x), -1, *ones)
    else:
        y = jax.lax.conv_general_dilated(x, w, strides, padding, None, dilations, feature_group_count=group)
    return y if b is None else y + b.reshape(-1, *ones)


def _pool(x: Array, start: float, combine: Operator, kernel: Sizes, **layout: PyTree) -> jax.Array:
    strides, padding, dilations = _window(x.shape[2:], kernel, **layout)
    window = (1, 1, *kernel), (1, 1, *strides), [(0, 0), (0, 0), *padding]
    return jax.lax.reduce_window(x, np.array(start, x.dtype), combine, *window, window_dilation=(1, 1, *dilations))


def _max_pool(x: Array, *, kernel_shape: Sizes, **layout: PyTree) -> jax.Array:
    return _pool(x, _extremes(x.dtype)[0], jax.lax.max, kernel_shape, **layout)


def _average_pool(x: Array, *, kernel_shape: Sizes, count_include_pad: int = 0, **layout: PyTree) -> jax.Array:
    def total(values: Array) -> jax.Array:
        return _pool(values, 0, jax.lax.add, kernel_shape, **layout)

    return total(x) / (math.prod(kernel_shape) if count_include_pad else total(jnp.ones_like(x[:1, :1])))


def _normalisation(is_centred: bool) -> Operator:
    def normalise(
        x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
    ) -> jax.Array:
        axes = tuple(range(x.ndim)[axis:])
        wide = _widened(x)
        wide = wide - wide.mean(axes, keepdims=True) if is_centred else wide
        y = (wide / jnp.sqrt(jnp.square(wide).mean(axes, keepdims=True) + epsilon)).astype(x.dtype) * scale
        return y if bias is None else y + bias

    return normalise


def _batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float = 1e-5
) -> jax.Array:
    scale, bias, mean, variance = (stat.reshape(-1, *[1] * (x.ndim - 2)) for stat in (scale, bias, mean, variance))
    return (jnp.subtract(x, mean) / jnp.sqrt(jnp.add(variance, epsilon)) * scale + bias).astype(x.dtype)


# Arithmetic


def _divide(a: Array, b: Array) -> jax.Array:
    is_integer = jnp.issubdtype(a.dtype, jnp.integer)
    return jax.lax.div(*jnp.broadcast_arrays(a, b)) if is_integer else jnp.divide(a, b)


def _power(x: Array, y: Array) -> jax.Array:
    """The result has the type of the base, and is truncated if that is an integer."""
    is_known = isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim
    if is_known and 0 <= y.item() <= _LARGEST_UNROLLED_POWER and y.item() % 1 == 0:
        return jax.lax.integer_pow(x, int(y.item()))
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.issubdtype(y.dtype, jnp.integer):
        return jnp.where(jnp.less(y, 0) & (jnp.abs(x) != 1), 0, jnp.power(x, jnp.abs(y))).astype(x.dtype)
    return jnp.power(x, y).astype(x.dtype)


def _variadic(function: Operator) -> Operator:
    return lambda *xs: functools.reduce(function, xs)


def _extremes(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == bool else (-np.inf, np.inf)


def _reduction(function: Operator) -> Operator:
    def reduce(x: Array, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        axes = _integers(axes) or (() if noop_with_empty_axes else None)
        return function(x, axis=axes, keepdims=bool(keepdims)).astype(x.dtype)

    return reduce


def _extremum(function: Operator, side: int) -> Operator:
    """The maximum of nothing is the least value of the type, and the minimum the greatest."""
    return _reduction(lambda x, **over: function(x, **over, initial=None if x.size else _extremes(x.dtype)[side]))


def _index_of(function: Operator) -> Operator:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> jax.Array:
        index = function(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - index if select_last_index else index

    return find


def _dropout(x: Array, ratio: Array | None = None, training_mode: Array | None = None) -> Array:
    if training_mode is not None and training_mode.any():
        raise ValueError("in training mode it is random; export the policy in evaluation mode")
    return x


# Shapes and indices


def _reshape(x: Array, shape: Integers, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(_integers(shape))])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _slice(
    x: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -x.shape[axis])  # ONNX clamps it; with a negative step Python would not
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Array, split: Integers | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Array, ...]:
    sizes, length = _integers(split), x.shape[axis]
    if sizes and (sum(sizes) != length or len(sizes) != num_outputs):
        raise ValueError(f"an axis of length {length} does not split into {num_outputs} parts of sizes {sizes}")
    edges = np.cumsum(sizes or [math.ceil(length / num_outputs)] * num_outputs)[:-1]
    return tuple(jnp.split(x, np.minimum(edges, length), axis))


def _pad(
    x: Array, pads: Integers, value: Array | None = None, axes: Integers | None = None, *, mode: str = "constant"
) -> Array:
    widths = np.zeros((x.ndim, 2), int)
    widths[list(range(x.ndim) if axes is None else axes)] = np.reshape(pads, (2, -1)).T
    if mode == "constant":
        fill = jnp.asarray(0 if value is None else value, x.dtype).reshape(())
        return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths.tolist()])
    cropped = np.maximum(-widths, 0)  # a negative width removes entries
    x = x[tuple(slice(before, n - after) for n, (before, after) in zip(x.shape, cropped, strict=True))]
    return jnp.pad(x, np.maximum(widths, 0), mode)


def _in_range(indices: Array, length: int) -> Array:
    """A stored index that is out of range is an error. One computed from the observation gives NaN."""
    if isinstance(indices, np.ndarray) and ((indices < -length) | (indices >= length)).any():
        raise ValueError(f"an index is outside an axis of length {length}")
    return indices


def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> jax.Array:
    part = x[tuple(slice(None if i == axis % x.ndim else n) for i, n in enumerate(indices.shape))]
    return jnp.take_along_axis(part, _in_range(indices, x.shape[axis]), axis)


def _one_hot(indices: Array, depth: Integers, values: Array, *, axis: int = -1) -> jax.Array:
    (count,), indices = _integers(depth), jnp.asarray(indices).astype(int)
    is_hot = jnp.where(indices < 0, indices + count, indices)[..., None] == np.arange(count)
    return jnp.moveaxis(jnp.where(is_hot, values[1], values[0]), -1, axis)


def _range(start: Array, limit: Array, delta: Array) -> np.ndarray:
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


def _constant_of_shape(shape: Integers, *, value: Array | None = None) -> np.ndarray:
    return np.full(_integers(shape), np.float32(0) if value is None else value.ravel()[0])


UNARY: dict[str, Operator] = {
    "Abs": jnp.abs, "Neg": jnp.negative, "Exp": jnp.exp, "Log": jnp.log, "Sqrt": jnp.sqrt, "Sin": jnp.sin,
    "Cos": jnp.cos, "Tan": jnp.tan, "Atan": jnp.arctan, "Tanh": jnp.tanh, "Sign": jnp.sign, "Floor": jnp.floor,
    "Ceil": jnp.ceil, "Round": jnp.round, "Erf": jax.lax.erf, "Not": jnp.logical_not, "Reciprocal": jnp.reciprocal,
    "Sigmoid": jax.nn.sigmoid, "Relu": jax.nn.relu, "Softplus": jax.nn.softplus, "Softsign": jax.nn.soft_sign,
    "Mish": jax.nn.mish, "HardSwish": jax.nn.hard_swish, "IsNaN": jnp.isnan,
}  # fmt: skip
BINARY: dict[str, Operator] = {
    "Add": jnp.add, "Sub": jnp.subtract, "Mul": jnp.multiply, "Div": _divide, "Pow": _power, "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal, "Less": jnp.less, "LessOrEqual": jnp.less_equal, "Equal": jnp.equal,
    "And": jnp.logical_and, "Or": jnp.logical_or, "Xor": jnp.logical_xor,
}  # fmt: skip
OPERATORS: dict[str, Operator] = {
    **UNARY,
    **BINARY,
    "Sum": _variadic(jnp.add),
    "Max": _variadic(jnp.maximum),
    "Min": _variadic(jnp.minimum),
    "Mean": lambda *xs: functools.reduce(jnp.add, xs) / len(xs),
    "Mod": lambda a, b, *, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
    "Einsum": lambda *xs, equation: jnp.einsum(equation, *xs),
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Where": jnp.where,
    "LeakyRelu": lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "PRelu": jax.nn.leaky_relu,
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: jax.nn.celu(x, alpha),
    "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * jax.nn.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Swish": lambda x, *, alpha=1.0: x * jax.nn.sigmoid(jnp.multiply(alpha, x)),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: jnp.clip(jnp.multiply(alpha, x) + beta, 0, 1),
    "Softmax": lambda x, *, axis=-1: jax.nn.softmax(x, axis),
    "LogSoftmax": lambda x, *, axis=-1: jax.nn.log_softmax(x, axis),
    "LayerNormalization": _normalisation(is_centred=True),
    "RMSNormalization": _normalisation(is_centred=False),
    "BatchNormalization": _batch_norm,
    "ArgMax": _index_of(jnp.argmax),
    "ArgMin": _index_of(jnp.argmin),
    "ReduceSum": _reduction(jnp.sum),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceMax": _extremum(jnp.max, 0),
    "ReduceMin": _extremum(jnp.min, 1),
    "ReduceL1": _reduction(lambda x, **over: jnp.abs(x).sum(**over)),
    "ReduceL2": _reduction(lambda x, **over: jnp.sqrt(jnp.square(_widened(x)).sum(**over))),
    "ReduceSumSquare": _reduction(lambda x, **over: jnp.square(x).sum(**over)),
    "ReduceLogSumExp": _reduction(lambda x, **over: jax.nn.logsumexp(_widened(x), **over)),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Cast": lambda x, *, to: x.astype(dtype_of(to)),
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
    "Reshape": _reshape,
    "Flatten": flatten,
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, _integers(axes) or None),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _integers(axes)),
    "Transpose": lambda x, *, perm=None: jnp.transpose(x, perm),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, _integers(shape))),
    "Tile": lambda x, repeats: jnp.tile(x, _integers(repeats)),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "Gather": lambda x, indices, *, axis=0: jnp.take(x, _in_range(indices, x.shape[axis]), axis),
    "GatherElements": _gather_elements,
    "OneHot": _one_hot,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
}
# The inputs that set a shape or a mode, and so must be known before the observation is.
STATIC_INPUTS: dict[str, tuple[int, ...]] = {
    **{name: (1,) for name in OPERATORS if name.startswith("Reduce")},
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "OneHot"], (1,)),
    "Slice": (1, 2, 3, 4), "Pad": (1, 3), "Range": (0, 1, 2), "ConstantOfShape": (0,), "Dropout": (2,),
}  # fmt: skip
