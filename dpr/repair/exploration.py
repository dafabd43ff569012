"""The stochastic policy that explores, and the groups of runs that it makes.

Axis letters: G groups, each from one condition; S runs in a group; N decisions; C clauses.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr import batch
from dpr.policy.policy import Policy
from dpr.problem import System
from dpr.repair.scales import flatten, moments, root
from dpr.rollout import Trace, rollout

MAX_STEPS = 2**15  # decisions that an update learns from: more cost far more than the rollouts themselves


class Explored(NamedTuple):
    """Noisy runs. Every field starts with [G, S], and is zero where a run is not live or not finite."""

    trace: Trace
    noisy: jax.Array  # [G, S, N, ...] the raw outputs with their noise
    scale: jax.Array  # [G, S, ...] the noise's scale


class Steps(NamedTuple):
    """M of the live decisions of some runs. A weighted sum over them stands for the sum over all."""

    rows: jax.Array  # [M] into the flattened [G, S, N]
    weights: jax.Array  # [M]

    @classmethod
    def of(cls, key: jax.Array, is_wanted: jax.Array, limit: int = MAX_STEPS) -> "Steps":
        """All the wanted decisions if they are within the limit, and otherwise an evenly spaced sample."""
        wanted = is_wanted.ravel()
        if len(wanted) <= limit:
            return cls(jnp.arange(len(wanted)), wanted.astype(float))
        counts = jnp.cumsum(wanted, dtype=int)
        stride = jnp.maximum(counts[-1] / limit, 1)
        ranks = (stride * (jnp.arange(limit) + 0.999 * jax.random.uniform(key))).astype(int)
        rows = (
            jnp.zeros(len(wanted), int)
            .at[jnp.where(wanted, counts - 1, len(wanted))]
            .set(jnp.arange(len(wanted)), mode="drop")
        )
        return cls(rows.at[ranks].get(mode="clip"), stride * (ranks < counts[-1]))

    def take(self, tree: Any) -> Any:
        """[M, ...] from [G, S, N, ...]."""
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:])[self.rows], tree)

    def spread(self, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """[G, S, N] from [M], weighted."""
        return jnp.zeros(math.prod(shape)).at[self.rows].add(values * self.weights).reshape(shape)


def is_categorical(raw: Any, action: Any) -> bool:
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


def features(obs: Any, action: jax.Array, num_choices: int) -> jax.Array:
    """What the learned reward sees of one decision. `num_choices` is 0 for a continuous action."""
    return flatten((obs, jax.nn.one_hot(action, num_choices) if num_choices else action))


def distribution(raw: jax.Array, scale: jax.Array, categorical: bool) -> Any:
    """π at one state: Gaussian around the raw output, or the softmax of the logits at a temperature."""
    from tensorflow_probability.substrates.jax import distributions  # slow to import

    return distributions.Categorical(raw / scale) if categorical else distributions.Normal(raw, scale)


def log_prob(raw: jax.Array, scale: jax.Array, noisy: jax.Array, categorical: bool) -> jax.Array:
    """log π of one decision."""
    with jax.numpy_rank_promotion("allow"):  # TensorFlow Probability relies on it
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

    traces, noisy = batch.vmap(run, mesh)(envs, keys, noise)
    runs = Explored(traces, noisy, scale)
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), runs)


def _zero_unless(is_kept: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(is_kept, x, jnp.zeros_like(x)), tree)
