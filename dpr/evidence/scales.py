"""The problem's own units, measured on runs of the original policy, so that users tune nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.types import Action, Array, Observation, PyTree


class Moments(NamedTuple):
    """The mean and the standard deviation of each entry of a vector."""

    mean: jax.Array
    spread: jax.Array

    def standardise(self, x: jax.Array) -> jax.Array:
        return (x - jnp.broadcast_to(self.mean, x.shape)) / jnp.broadcast_to(self.spread, x.shape)


class Scales(NamedTuple):
    """F features and C clauses."""

    features: Moments  # [F] of the observation and the action
    raw: jax.Array  # the spread of each raw output of the policy
    score: jax.Array  # [C] the typical robustness of a run that satisfies each clause
    total: jax.Array  # the spread of returns


def root(x: jax.Array) -> jax.Array:
    """A square root to divide by: 1 where `x` is 0, and with a finite gradient there."""
    return jnp.sqrt(jnp.where(x > 0, x, 1))


def moments(xs: jax.Array, mask: jax.Array) -> Moments:
    """Over the rows that `mask` marks. A value that hardly varies takes its scale from its size."""
    mask = jnp.expand_dims(mask, range(1, xs.ndim))
    mean = jnp.nan_to_num(xs.mean(0, where=mask))
    return Moments(mean, root(jnp.nan_to_num(xs.var(0, where=mask)) + 0.01 * mean**2))


def score_units(scores: jax.Array) -> jax.Array:
    """[C] from scores [B, C]: the median of the positive ones or, if those are few, the mean size of all."""
    is_usable = jnp.isfinite(scores) & (jnp.abs(scores) > jnp.finfo(scores.dtype).tiny)
    is_positive = is_usable & (scores > 0)
    median = jnp.take_along_axis(jnp.sort(jnp.where(is_positive, scores, jnp.inf), 0), is_positive.sum(0)[None] // 2, 0)
    size = jnp.nan_to_num(jnp.abs(scores).mean(0, where=is_usable), nan=1)
    return jnp.where(is_positive.mean(0) > 0.02, median[0], size)


def shortfall(
    scores: Array, targets: Array, units: jax.Array, depths: jax.Array | None = None, jump: float = 1.0
) -> jax.Array:
    """How bad one run is: 0 if every clause [C] reaches its target, and above `jump` if one with a target fails.

    It grows with the logarithm of the gap, so that a wild run does not outweigh all others. `depths` are
    smooth scores by which to measure the gaps: they also tell a long violation from a brief one.
    """
    is_short = scores < targets
    gaps = jnp.where(is_short, targets, 0) - jnp.where(is_short, scores if depths is None else depths, 0)
    return jnp.log1p(jnp.clip(jnp.minimum(gaps, 1e4 * units) / units, 0)).sum() + jump * (is_short & (scores < 0)).any()


def flatten(tree: PyTree) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


def is_categorical(raw: jax.Array, action: Action) -> bool:
    """Whether the raw outputs are logits. Both arguments have the same leading axes."""
    return not jnp.issubdtype(action.dtype, jnp.inexact) and raw.size > action.size


def logit_scale(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """The unit of the temperature, shaped as one decision's logits, from those [M, ...] that `mask` [M] marks.

    Each of several branches has its own, which includes the lead of its usual choice. Otherwise a branch that
    is sure of itself would never try another choice, while the rest do all the exploring.
    """
    mean, spread = moments(logits - logits.mean(-1, keepdims=True), mask)
    if spread.size == spread.shape[-1]:
        return jnp.full_like(spread, spread.mean())
    return jnp.broadcast_to(root((mean**2 + spread**2).mean(-1, keepdims=True)), spread.shape)


def features(obs: Observation, action: jax.Array, num_choices: int) -> jax.Array:
    """What the learned reward sees of one decision. `num_choices` is 0 for a continuous action."""
    return flatten((obs, jax.nn.one_hot(action, num_choices) if num_choices else action))
