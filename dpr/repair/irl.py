"""Maximum-entropy inverse RL: a reward r(observation, action, time) whose sum R along a run explains
which runs are demonstrated."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr.policy.networks import MLP
from dpr.repair.exploration import features
from dpr.repair.scales import Moments

DEFAULT_MODEL = MLP((32, 1), nn.relu)
OPTIMISER = optax.chain(optax.zero_nans(), optax.adam(0.02, b1=0.5, eps_root=1e-16))


class Paths(NamedTuple):
    """Runs as the reward sees them: G groups of S runs of N decisions."""

    observations: Any  # [G, S, N, ...]
    actions: jax.Array  # [G, S, N, ...]
    is_live: jax.Array  # [G, S, N]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reward:
    """The learned reward. Call it on one observation, one action and the share of the horizon gone by."""

    params: Any
    inputs: Moments
    model: Any = dataclasses.field(metadata={"static": True})
    num_choices: int = dataclasses.field(metadata={"static": True})  # 0 for a continuous action

    @classmethod
    def create(cls, key: jax.Array, inputs: Moments, num_choices: int, model: Any = None) -> "Reward":
        model = model or DEFAULT_MODEL
        return cls(model.init(key, jnp.zeros(len(inputs.mean) + 1)), inputs, model, num_choices)

    def __call__(self, obs: Any, action: jax.Array, time: Any) -> jax.Array:
        seen = jnp.clip(self.inputs.standardise(features(obs, action, self.num_choices)), -10, 10)
        return self.model.apply(self.params, jnp.append(seen, 4 * time - 2)).reshape(())

    def along(self, paths: Paths) -> jax.Array:
        """[G, S, N] terms that sum to R. Dividing by √N gives R a similar range at any horizon."""
        count = paths.is_live.shape[-1]
        run = jax.vmap(jax.vmap(lambda obs, actions: jax.vmap(self)(obs, actions, jnp.arange(count) / count)))
        return run(paths.observations, paths.actions) * paths.is_live / count**0.5


def loss(demonstrated: jax.Array, weights: jax.Array, sampled: jax.Array, log_proposal: Any = 0.0) -> jax.Array:
    """The negative log-likelihood of demonstrations under p(run) ∝ exp(R), for each condition [G].

    `demonstrated` [G, K] and `sampled` [G, S] are values of R, and each row of `weights` [G, K] sums to 1.
    The partition function is estimated from the sampled runs, so the gradient is the model's expectation
    of ∇R less the demonstrations'. With `log_proposal` = log π of each sampled run this is plain maximum
    entropy. With 0 it is maximum entropy relative to the current policy, p ∝ π exp(R).
    """
    return jax.nn.logsumexp(sampled - log_proposal, axis=1) - (weights * demonstrated).sum(1)
