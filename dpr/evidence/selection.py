"""Choosing a varied set of low-scoring points."""

import jax
import jax.numpy as jnp

from dpr.types import Array


def diverse(points: Array, scores: jax.Array, count: int) -> jax.Array:
    """Indices of `count` points: the worst, then each time the violation farthest from all those chosen.

    When no distinct violation is left, the lowest remaining scores follow.
    """

    def pick(distance: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        is_distinct = (scores < 0) & (distance > 1e-3) & jnp.isfinite(distance)
        lowest = jnp.argmin(jnp.where(distance > 0, scores, jnp.inf))
        index = jnp.where(is_distinct.any(), jnp.argmax(jnp.where(is_distinct, distance, 0)), lowest)
        return jnp.minimum(distance, jnp.abs(points - points[index][None]).max(1)), index

    return jax.lax.scan(pick, jnp.full(len(points), jnp.inf, float), length=count)[1]
