"""A reward r(observation, action, time), and its fit by maximum entropy: its sum R along a run explains which runs are
demonstrated."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr.errors import InputError
from dpr.evidence.scales import Moments, features, flatten
from dpr.policy.networks import MLP, first_params
from dpr.repair.potential import Potential
from dpr.types import Array, Observation, Params, Scalar

DEFAULT_MODEL = MLP((32, 1), nn.relu)
_OPTIMISER = optax.chain(optax.zero_nans(), optax.adam(0.02, b1=0.5, eps_root=1e-16))
_FIT_STEPS = 3  # on each batch of runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reward:
    """The learned reward r(observation, action, time), where time is the share of the horizon gone by."""

    params: Params
    inputs: Moments
    model: nn.Module = dataclasses.field(metadata={"static": True})
    num_choices: int = dataclasses.field(metadata={"static": True})  # 0 for a continuous action
    potential: Potential | None = None  # of the observation alone
    visited: Array | None = None  # [M, F + 1] flat observations, each with its time, from which that was learned

    def __call__(self, obs: Observation, action: jax.Array, time: Scalar) -> jax.Array:
        return self.of_standardised(self.inputs.standardise(features(obs, action, self.num_choices)), time)

    def danger(self, obs: Observation, time: Scalar = 0.0) -> jax.Array:
        """The discounted shortfall that a run is expected to end with: near 0 where it is safe, and nearer 1 or above
        where it is about to fail."""
        return jnp.maximum(-self.require_potential()(flatten(obs), time), 0)

    def require_potential(self) -> Potential:
        if self.potential is None:
            raise InputError("this reward was not learned from a potential, so it has no danger")
        return self.potential

    def of_standardised(self, seen: jax.Array, time: Scalar) -> jax.Array:
        return jnp.reshape(self.model.apply(self.params, jnp.append(jnp.clip(seen, -10, 10), 4 * time - 2)), ())  # type: ignore[arg-type]

    def with_params(self, params: Params) -> "Reward":
        return dataclasses.replace(self, params=params)


class Fit(NamedTuple):
    """A reward that is being learned."""

    reward: Reward
    optimiser: optax.OptState

    @property
    def has_learned(self) -> bool:
        """Whether there has ever been a gradient to follow. Until then the reward is its random initialisation."""
        return any(bool(moment.any()) for moment in jax.tree.leaves(optax.tree.get(self.optimiser, "nu")))


def init(key: jax.Array, inputs: Moments, num_choices: int, model: nn.Module | None = None) -> Fit:
    model = model or DEFAULT_MODEL
    params = first_params(key, model, len(inputs.mean) + 1)
    return Fit(Reward(params, inputs, model, num_choices), _OPTIMISER.init(params))


def loss(totals: jax.Array, weights: jax.Array) -> jax.Array:
    """[G] The negative log-likelihood of demonstrations under p(run) ∝ π(run) exp(R), for each condition.

    `totals` [G, S] are R of the runs from each condition, and `weights` [G, S] how far each counts as demonstrated. A
    row of those sums to 1. The runs estimate the partition function, so the gradient is the model's expectation of ∇R
    less the demonstrations'. The entropy is relative to the policy π that made the runs.
    """
    return jax.nn.logsumexp(totals, axis=1) - (weights * totals).sum(1)


def improve(fit: Fit, objective: Callable[[Reward], tuple[jax.Array, jax.Array]]) -> tuple[Fit, jax.Array]:
    """A few steps down a loss (Eq. 2). `objective` returns it with the rewards, the last of which are passed on."""

    def descend(fit: Fit, _: None) -> tuple[Fit, jax.Array]:
        reward = fit.reward
        gradient, rewards = jax.grad(lambda params: objective(reward.with_params(params)), has_aux=True)(reward.params)
        change, optimiser = _OPTIMISER.update(gradient, fit.optimiser)
        return Fit(reward.with_params(optax.apply_updates(reward.params, change)), optimiser), rewards

    fit, rewards = jax.lax.scan(descend, fit, length=_FIT_STEPS)
    return fit, rewards[-1]
