"""From what each segment of a noisy run earned to a gradient in the policy's weights, by the score function.

Axis letters: B runs, newest first, in groups of S from one condition; K segments in a run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.evidence.scales import root
from dpr.policy.policy import Policy
from dpr.repair.segments import Segments, grouped
from dpr.types import Observation, Params

_AGING = 0.8  # a factor on a run's weight for each update since it was made


class Gradient(NamedTuple):
    """Of the objective of an update."""

    weights: Params
    slopes: jax.Array  # independent terms that sum to its slope along the recent steps
    log_noise: jax.Array  # its slope in the logarithm of the noise's scale


def centred(values: jax.Array, mask: jax.Array, size: int) -> jax.Array:
    """[B, K] How much more each marked segment earned than those of its group of `size`, scaled to an RMS of 1."""
    values, mask = grouped(jnp.broadcast_arrays(values, mask), size)
    values = values - values[:, :1]  # so that equal values cancel exactly
    values = mask * (values - values.sum(1, keepdims=True, where=mask) / jnp.maximum(mask.sum(1, keepdims=True), 1))
    return (values / root(jnp.square(values).mean())).reshape(-1, values.shape[2])


def score_gradient(
    policy: Policy, trailing: Params, unit: jax.Array, runs: Segments, advantages: jax.Array, shape: tuple[int, int]
) -> Gradient:
    """The gradient of E[advantage], where the newest runs have this `shape` [G, S].

    Only they judge the way from the `trailing` weights to the policy's, since the others chose it.
    """

    def outputs(params: Params, obs: Observation) -> jax.Array:
        return jax.vmap(jax.vmap(lambda obs: policy.with_params(params).split(obs)[0] / unit))(obs)

    count = shape[0] * shape[1]
    raw, pull = jax.vjp(lambda params: outputs(params, runs.obs), policy.params)
    wishes = jax.vmap(jax.vmap(jnp.multiply))(advantages, runs.draws)
    moved = raw[:count] - outputs(trailing, jax.tree.map(lambda x: x[:count], runs.obs))
    slopes = (moved * wishes[:count]).reshape(*shape, advantages.shape[1], -1).sum((1, 3))
    aged = jax.vmap(jnp.multiply)(_AGING ** (jnp.arange(len(wishes)) // count), wishes)
    return Gradient(pull(aged.astype(raw.dtype))[0], slopes, (wishes * runs.draws)[:count].mean())
