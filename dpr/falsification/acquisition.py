"""Acquisition functions for a minimisation, and their optimiser. Higher is more promising."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from dpr.falsification import gp
from dpr.types import PyTree

type Acquisition = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def log_expected_improvement(mean: jax.Array, spread: jax.Array, best: jax.Array) -> jax.Array:
    """log E[max(best - f, 0)], with a slope even where the improvement itself underflows."""
    z = (best - mean) / spread
    near, far = jnp.maximum(z, -4), jnp.square(jnp.minimum(z, -4))
    direct = jnp.exp(-0.5 * near**2) / math.sqrt(2 * math.pi) + near * 0.5 * jax.lax.erfc(-near / math.sqrt(2))
    # The tail is φ(z) / (z² + 3 - ...), by the continued fraction of Mills' ratio.
    tail = -0.5 * far - 0.5 * math.log(2 * math.pi) - jnp.log(far + 3 - 6 / (far + 7 - 20 / (far + 11)))
    return jnp.log(spread) + jnp.where(z > -4, jnp.log(direct), tail)


def lower_confidence_bound(mean: jax.Array, spread: jax.Array, best: jax.Array) -> jax.Array:
    return 2 * spread - mean


def climb(value: Callable[[jax.Array], jax.Array], starts: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Projected Adam from every start at once, with a step that shrinks to a fine one."""
    steps = 16
    optimiser = optax.adam(optax.exponential_decay(0.06, steps, 0.03), b1=0.5, b2=0.8)

    def step(_: int, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        points, state = carry
        update, state = optimiser.update(jnp.nan_to_num(-jax.grad(lambda x: value(x).sum())(points)), state)
        return jnp.clip(points + update * (high - low), low, high), state

    return jax.lax.fori_loop(0, steps, step, (starts, optimiser.init(starts)))[0]


def choose(
    key: jax.Array,
    acquisition: Acquisition | None,
    posterior: gp.Posterior,
    pool: jax.Array,
    is_new: jax.Array,
    best: jax.Array,
    count: int,
) -> jax.Array:
    """`count` different points of the pool. With no acquisition function, each minimises one posterior draw.

    Each choice is taken as observed at its mean, which leaves little to gain near it and spreads the batch.
    """
    mean, covariance = gp.predict_jointly(posterior, pool)
    noise = gp.noise_variance(posterior.hyper)
    draws = jnp.zeros((count, len(pool)))
    if acquisition is None:
        from tensorflow_probability.substrates.jax import distributions  # slow to import

        factor = jnp.linalg.cholesky(covariance + 10 * noise * jnp.eye(len(pool)))
        with jax.numpy_rank_promotion("allow"):  # TensorFlow Probability relies on it
            draws = distributions.MultivariateNormalTriL(scale_tril=factor).sample(count, seed=key)

    def pick(carry: PyTree, draw: jax.Array) -> tuple[PyTree, jax.Array]:
        covariance, is_new, best = carry
        spread = jnp.sqrt(jnp.maximum(jnp.diag(covariance), 0.05 * noise))
        value = -(mean + draw) if acquisition is None else acquisition(mean, spread, best)
        index = jnp.argmax(jnp.where(is_new, jnp.nan_to_num(value, nan=-1e30, neginf=-1e30), -jnp.inf))
        covariance -= jnp.outer(covariance[index], covariance[index]) / (spread[index] ** 2 + noise)
        is_new &= jnp.abs(pool - pool[index][None]).max(1) > 1e-4
        return (covariance, is_new, jnp.minimum(best, mean[index])), pool[index]

    return jax.lax.scan(pick, (covariance, is_new, best), draws)[1]
