"""What a generated program can call, besides JAX and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

__all__ = ["convolve", "jax", "jnp", "lax", "np", "on_host", "stored", "through_ref", "with_jvp", "with_vjp"]

stored = lax.optimization_barrier  # dpr treats its result as it does the state, which is in memory


def convolve(x, kernel, stride, padding, x_dilation, kernel_dilation):
    operands = x[None, None], kernel[None, None]
    return lax.conv_general_dilated(*operands, [stride], [padding], [x_dilation], [kernel_dilation])[0, 0]


def on_host(x):
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


def through_ref(x, y, in_loop):
    """x + y, or x + 2y, by updates in place."""
    ref = jax.new_ref(x)

    def add(*_):
        ref[...] += y

    if in_loop:
        lax.fori_loop(0, 2, add, None)
    else:
        add()
    return ref[...]


def with_jvp(function):
    """`function`, with a derivative that is not its own."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda xs, tangents: (function(*xs), 3 * tangents[0]))
    return wrapped


def with_vjp(function):
    """`function`, with a gradient that is not its own."""
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), x), lambda x, cotangent: (x * cotangent,))
    return wrapped
