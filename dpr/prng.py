"""Random keys for dpr's own draws, which are quick to compile.

On a CPU, each draw from JAX's default generator compiles to a loop of several kernels, and a repair has dozens of
draws. These keys hash a counter in one short expression instead. `jax.random` takes them like any other. A simulator
always gets a key of JAX's own kind, and reported failure rates come from NumPy's generator.
"""

import math

import jax
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from dpr.types import Array

# The shifts and multipliers of a low-bias 32-bit integer hash from the hash-prospector project.
_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
_LAST_SHIFT = 15


def derive(key: jax.Array, number: int | Array = 0) -> jax.Array:
    """A key of this kind from a key of any kind or from its raw data, like `jax.random.fold_in`."""
    words = jax.random.key_data(key)[-2:]
    return jax.random.wrap_key_data(_fold_in(words, number), impl=_IMPLEMENTATION)


def _scramble(x: jax.Array) -> jax.Array:
    for shift, multiplier in _ROUNDS:
        x = lax.mul(lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(shift))), np.uint32(multiplier))
    return lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(_LAST_SHIFT)))


def _hash(key: jax.Array, counters: jax.Array) -> jax.Array:
    first, second = (lax.index_in_dim(key, index, keepdims=False) for index in range(2))
    return _scramble(lax.bitwise_xor(_scramble(lax.add(counters, first)), second))


def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    if width == 64:
        return lax.bitcast_convert_type(_random_bits(key, 32, (*shape, 2)), np.uint64)
    return _hash(key, lax.iota(np.uint32, math.prod(shape))).reshape(shape).astype(f"uint{width}")


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _random_bits(key, 32, (*shape, 2))


def _fold_in(key: jax.Array, number: int | Array) -> jax.Array:
    """The key that `_split` gives at this position."""
    return _hash(key, lax.iota(np.uint32, 2) + 2 * lax.convert_element_type(number, np.uint32))


def _seed(seed: jax.Array) -> jax.Array:
    return _fold_in(lax.full((2,), 0, np.uint32), seed)


_IMPLEMENTATION = define_prng_impl(
    key_shape=(2,), seed=_seed, split=_split, random_bits=_random_bits, fold_in=_fold_in, name="dpr", tag="dpr"
)
