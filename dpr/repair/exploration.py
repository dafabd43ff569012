"""The stochastic policy that explores, and the groups of runs that it makes.

Axis letters: G groups, each from one condition; S runs in a group; N decisions; C clauses.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr import batch
from dpr.policy.policy import Policy
from dpr.problem import System
from dpr.repair.scales import flatten
from dpr.rollout import Trace, rollout


class Explored(NamedTuple):
    """Noisy runs. Every field starts with [G, S], and is zero where a run is not live or not finite."""

    trace: Trace
    noisy: jax.Array  # [G, S, N, ...] the raw outputs with their noise
    scale: jax.Array  # [G, S, ...] the noise's scale


def is_categorical(raw: Any, action: Any) -> bool:
    """Whether the raw outputs are logits. Both arguments have the same leading axes."""
    return not jnp.issubdtype(action.dtype, jnp.inexact) and raw.size > action.size


def features(obs: Any, action: jax.Array, num_choices: int) -> jax.Array:
    """What the learned reward sees of one decision. `num_choices` is 0 for a continuous action."""
    return flatten((obs, jax.nn.one_hot(action, num_choices) if num_choices else action))


def distribution(raw: jax.Array, scale: jax.Array, categorical: bool) -> Any:
    """π at one state: Gaussian around the raw output, or the softmax of the logits at a temperature."""
    from tensorflow_probability.substrates.jax import distributions  # slow to import

    return distributions.Categorical(raw / scale) if categorical else distributions.Normal(raw, scale)


def log_prob(raw: jax.Array, scale: jax.Array, noisy: jax.Array, categorical: bool) -> jax.Array:
    """log π of one decision."""
    return distribution(raw, scale, categorical).log_prob(noisy.argmax(-1) if categorical else noisy).sum()


def explore(
    key: jax.Array,
    system: System,
    policy: Policy,
    envs: Any,
    keys: jax.Array,
    scale: jax.Array,
    size: int,
    categorical: bool,
    mesh: Any = None,
) -> Explored:
    """`size` runs from each of the conditions `envs` [G], with the simulator's `keys` [G] and noise `scale` [G, ...].

    The runs of a group share the simulator's key, so that they differ by their actions alone.
    """
    envs, keys, scale = jax.tree.map(lambda x: x[jnp.arange(len(x) * size) // size], (envs, keys, scale))
    draw = jax.random.gumbel if categorical else jax.random.normal
    noise = scale[:, None] * draw(key, (len(scale), system.num_decisions, *scale.shape[1:]))

    def run(env: Any, key: jax.Array, noise: jax.Array) -> tuple[Trace, jax.Array]:
        trace = rollout(system, policy, env, key, noise)
        is_live = trace.is_live & trace.is_finite
        decisions, rewards, noise = jax.vmap(_zero_unless)(is_live, (trace.decisions, trace.rewards, noise))
        return trace._replace(decisions=decisions, rewards=rewards, is_live=is_live), decisions.raw + noise

    runs = Explored(*batch.vmap(run, mesh)(envs, keys, noise), scale)
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), runs)


def _zero_unless(is_kept: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(is_kept, x, jnp.zeros_like(x)), tree)
