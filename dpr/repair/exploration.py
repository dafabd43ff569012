"""The stochastic policy that explores, and the groups of runs that it makes.

Axis letters: G groups, each from one condition; S runs in a group; N decisions; C clauses.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.evaluate.batch import key_data
from dpr.evaluate.evaluator import Evaluator
from dpr.problem import Env
from dpr.rollout import Trace
from dpr.types import Array, Params, PyTree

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

    def take(self, tree: PyTree) -> PyTree:
        """[M, ...] from [G, S, N, ...]."""
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:])[self.rows], tree)

    def spread(self, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """[G, S, N] from [M], weighted."""
        return jnp.zeros(math.prod(shape)).at[self.rows].add(values * self.weights).reshape(shape)


def log_prob(raw: jax.Array, scale: jax.Array, noisy: jax.Array, categorical: bool) -> jax.Array:
    """log π of one decision. π is Gaussian around the raw output, or the softmax of the logits at a temperature."""
    if categorical:
        return jax.nn.log_softmax(raw / scale).sum(where=jax.nn.one_hot(noisy.argmax(-1), raw.shape[-1], dtype=bool))
    return -(jnp.square((noisy - raw) / scale) / 2 + jnp.log(math.sqrt(2 * math.pi) * scale)).sum()


def explore(
    key: jax.Array,
    evaluator: Evaluator,
    params: Params,
    envs: Env,
    keys: Array,
    scale: jax.Array,
    size: int,
    categorical: bool,
) -> tuple[Evaluator, Explored]:
    """`size` runs from each of the conditions `envs` [G], with the simulator's `keys` [G] and noise `scale` [G, ...].

    The runs of a group share the simulator's key, so that they differ by their actions alone.
    """
    envs, keys, scale = jax.tree.map(lambda x: jnp.repeat(x, size, axis=0), (envs, key_data(keys), scale))
    draw = jax.random.gumbel if categorical else jax.random.normal
    noise = scale[:, None] * draw(key, (len(scale), evaluator.problem.system.num_decisions, *scale.shape[1:]))
    evaluator, traces = evaluator.simulate(params, envs, keys, noise)
    is_live = traces.is_live & traces.is_finite[:, None]
    decisions, rewards, noise = jax.vmap(jax.vmap(zero_unless))(is_live, (traces.decisions, traces.rewards, noise))
    runs = Explored(
        traces._replace(decisions=decisions, rewards=rewards, is_live=is_live), decisions.raw + noise, scale
    )
    return evaluator, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), runs)


def zero_unless(is_kept: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(is_kept, x, jnp.zeros_like(x)), tree)
