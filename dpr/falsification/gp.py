"""An ARD Matérn-5/2 Gaussian process on a buffer of fixed capacity M. `mask` marks the rows in use."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

JITTER = 2e-5  # the least noise variance: enough for a float32 Cholesky factor with duplicate points


class Hyper(NamedTuple):
    """Logarithms of the kernel's settings, for inputs on the unit cube and standardised outputs."""

    length: jax.Array  # [D]
    amplitude: jax.Array
    noise: jax.Array  # variance, relative to the amplitude's square, on top of JITTER


class Posterior(NamedTuple):
    hyper: Hyper
    points: jax.Array  # [M, D]
    whiten: jax.Array  # [M, M] inverse Cholesky factor of the covariance, zero on unused rows
    weights: jax.Array  # [M] inverse covariance times the values
    log_likelihood: jax.Array


def prior(is_free: jax.Array) -> Hyper:
    """The centre of the log-normal prior. Lengths grow with the root of the dimension, as distances do."""
    length = jnp.log(0.25 * jnp.sqrt(jnp.maximum(is_free.sum(), 1.0)))
    return Hyper(jnp.full(is_free.shape, length, float), jnp.zeros(()), jnp.full((), -7.0, float))


def kernel(hyper: Hyper, a: jax.Array, b: jax.Array) -> jax.Array:
    """[A, B] The covariance between the points `a` [A, D] and `b` [B, D]."""
    a, b = ((x - 0.5) * jnp.exp(-hyper.length)[None] for x in (a, b))
    squared = jnp.square(a).sum(1)[:, None] + jnp.square(b).sum(1)[None] - 2 * jnp.matmul(a, b.T, precision="highest")
    return jnp.exp(2 * hyper.amplitude) * _matern(jnp.maximum(squared, 0))


@jax.custom_jvp
def _matern(squared_distance: jax.Array) -> jax.Array:
    r = jnp.sqrt(5 * squared_distance)
    return (1 + r + r**2 / 3) * jnp.exp(-r)


@_matern.defjvp
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The square root has no derivative at 0, but the kernel has."""
    r = jnp.sqrt(5 * primals[0])
    return _matern(*primals), -5 / 6 * (1 + r) * jnp.exp(-r) * tangents[0]


def noise_variance(hyper: Hyper) -> jax.Array:
    return jnp.exp(2 * hyper.amplitude) * (jnp.exp(hyper.noise) + JITTER)


def _covariance(hyper: Hyper, points: jax.Array, mask: jax.Array) -> jax.Array:
    full = kernel(hyper, points, points) * (mask[:, None] & mask[None])
    return full + jnp.diag(jnp.where(mask, noise_variance(hyper), 1))


def condition(hyper: Hyper, points: jax.Array, values: jax.Array, mask: jax.Array) -> Posterior:
    factor = jax.lax.linalg.cholesky(_covariance(hyper, points, mask), symmetrize_input=False)
    whiten = jax.scipy.linalg.solve_triangular(factor, jnp.diag(mask.astype(values.dtype)), lower=True)
    white = whiten @ jnp.where(mask, values, 0)
    log_likelihood = -0.5 * (white @ white + mask.sum() * math.log(2 * math.pi)) - jnp.log(jnp.diag(factor)).sum()
    return Posterior(hyper, points, whiten, white @ whiten, log_likelihood)


def likelihood_gradient(posterior: Posterior, mask: jax.Array) -> Hyper:
    """½ tr((ααᵀ - K⁻¹) ∂K), which reuses the posterior's factor instead of differentiating through it."""
    cotangent = 0.5 * (jnp.outer(posterior.weights, posterior.weights) - posterior.whiten.T @ posterior.whiten)
    return jax.vjp(lambda hyper: _covariance(hyper, posterior.points, mask), posterior.hyper)[1](cotangent)[0]


def predict(posterior: Posterior, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mean and standard deviation at each of `points` [B, D]."""
    cross = kernel(posterior.hyper, points, posterior.points)
    prior_variance = jnp.exp(2 * posterior.hyper.amplitude)
    variance = prior_variance - jnp.square(cross @ posterior.whiten.T).sum(1)
    return cross @ posterior.weights, jnp.sqrt(jnp.maximum(variance, 1e-6 * prior_variance))


def predict_jointly(posterior: Posterior, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mean and covariance over `points`."""
    cross = kernel(posterior.hyper, points, posterior.points)
    white = cross @ posterior.whiten.T
    return cross @ posterior.weights, kernel(posterior.hyper, points, points) - white @ white.T


def standardise(scores: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Values that a GP can fit, and where a score of 0 lies among them.

    Infinite and NaN scores move to the ends of the finite range. Scores above the mean are compressed,
    because how safe a safe run is says little about where the failures are.
    """
    is_usable = mask & jnp.isfinite(scores)
    size = jnp.max(jnp.abs(scores), where=is_usable, initial=0)
    scores = jnp.append(scores / jnp.where(size > 0, size, 1), 0)
    is_usable, mask = jnp.append(is_usable, False), jnp.append(mask, False)
    low, high = jnp.min(scores, where=is_usable, initial=1), jnp.max(scores, where=is_usable, initial=-1)
    scores = jnp.nan_to_num(scores, nan=low, neginf=low, posinf=high)
    centre = scores.mean(where=mask)
    gap, depth = scores - centre, jnp.maximum(centre - low, 1e-7)
    values = jnp.where(gap > 0, depth * jnp.log1p(jnp.abs(gap) / depth), gap)
    values = (values - values.mean(where=mask)) / jnp.maximum(values.std(where=mask), 1e-7)
    return jnp.where(mask, values, 0)[:-1], values[-1]
