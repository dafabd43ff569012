"""Flax networks."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpr.types import Params


class MLP(nn.Module):
    """Dense layers of the given sizes. With a `limit`, the output is squashed into [-limit, limit]."""

    sizes: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array] = nn.tanh
    limit: float | None = None
    output_scale: float = 0.01  # the initial variance of the last layer's weights, relative to the other layers'

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            x = self.activation(nn.Dense(size)(x))
        initial = nn.initializers.variance_scaling(self.output_scale, "fan_in", "uniform")
        x = nn.Dense(self.sizes[-1], kernel_init=initial)(x)
        return x if self.limit is None else self.limit * nn.tanh(x)


def first_params(key: jax.Array, model: nn.Module, num_inputs: int) -> Params:
    """A model's initial weights in JAX's present precision. Flax makes them float32, even in 64-bit mode."""
    return jax.tree.map(lambda x: x.astype(float), model.init(key, jnp.zeros(num_inputs)))
