"""Maximum-entropy inverse RL: a reward r(observation, action, time) whose sum R along a run explains
which runs are demonstrated."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr.policy.networks import MLP
from dpr.repair.exploration import Steps, features
from dpr.repair.scales import Moments

DEFAULT_MODEL = MLP((32, 1), nn.relu)
OPTIMISER = optax.chain(optax.zero_nans(), optax.adam(0.02, b1=0.5, eps_root=1e-16))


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
        return self.of_standardised(self.inputs.standardise(features(obs, action, self.num_choices)), time)

    def of_standardised(self, seen: jax.Array, time: Any) -> jax.Array:
        return self.model.apply(self.params, jnp.append(jnp.clip(seen, -10, 10), 4 * time - 2)).reshape(())

    def along(self, observations: Any, actions: jax.Array, steps: Steps, shape: tuple[int, ...]) -> jax.Array:
        """[G, S, N] terms that sum to R along each run. Dividing by √N gives R a similar range at any horizon."""
        values = jax.vmap(self)(steps.take(observations), steps.take(actions), steps.rows % shape[2] / shape[2])
        return steps.spread(values, shape) / shape[2] ** 0.5


def loss(demonstrated: jax.Array, weights: jax.Array, sampled: jax.Array, log_proposal: Any = 0.0) -> jax.Array:
    """The negative log-likelihood of demonstrations under p(run) ∝ exp(R), for each condition [G].

    `demonstrated` [G, K] and `sampled` [G, S] are values of R, and each row of `weights` [G, K] sums to 1.
    The partition function is estimated from the sampled runs, so the gradient is the model's expectation
    of ∇R less the demonstrations'. With `log_proposal` = log π of each sampled run this is plain maximum
    entropy. With 0 it is maximum entropy relative to the current policy, p ∝ π exp(R).
    """
    return jax.nn.logsumexp(sampled - log_proposal, axis=1) - (weights * demonstrated).sum(1)
