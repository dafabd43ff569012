"""Maximum-entropy inverse RL: a reward r(observation, action, time) whose sum R along a run explains
which runs are demonstrated."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr.evidence.scales import Moments, features, root
from dpr.policy.networks import MLP
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.exploration import Explored, Steps, log_prob
from dpr.repair.policy_step import to_go
from dpr.types import Observation, Params, Scalar

DEFAULT_MODEL = MLP((32, 1), nn.relu)
OPTIMISER = optax.chain(optax.zero_nans(), optax.adam(0.02, b1=0.5, eps_root=1e-16))
_FIT_STEPS = 3  # on each batch of runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reward:
    """The learned reward r(observation, action, time), where time is the share of the horizon gone by."""

    params: Params
    inputs: Moments
    model: nn.Module = dataclasses.field(metadata={"static": True})
    num_choices: int = dataclasses.field(metadata={"static": True})  # 0 for a continuous action

    @classmethod
    def create(cls, key: jax.Array, inputs: Moments, num_choices: int, model: nn.Module | None = None) -> "Reward":
        model = model or DEFAULT_MODEL
        params = model.init(key, jnp.zeros(len(inputs.mean) + 1))  # Flax makes them float32, even in 64-bit mode
        return cls(jax.tree.map(lambda x: x.astype(float), params), inputs, model, num_choices)

    def __call__(self, obs: Observation, action: jax.Array, time: Scalar) -> jax.Array:
        return self.of_standardised(self.inputs.standardise(features(obs, action, self.num_choices)), time)

    def of_standardised(self, seen: jax.Array, time: Scalar) -> jax.Array:
        return jnp.reshape(self.model.apply(self.params, jnp.append(jnp.clip(seen, -10, 10), 4 * time - 2)), ())  # type: ignore[arg-type]

    def along(self, observations: Observation, actions: jax.Array, steps: Steps, shape: tuple[int, ...]) -> jax.Array:
        """[G, S, N] terms that sum to R along each run. Dividing by √N gives R a similar range at any horizon."""
        values = jax.vmap(self)(steps.take(observations), steps.take(actions), steps.rows % shape[2] / shape[2])
        return steps.spread(values, shape) / shape[2] ** 0.5


def loss(demonstrated: jax.Array, weights: jax.Array, sampled: jax.Array, log_proposal: Scalar = 0.0) -> jax.Array:
    """The negative log-likelihood of demonstrations under p(run) ∝ exp(R), for each condition [G].

    `demonstrated` [G, K] and `sampled` [G, S] are values of R, and each row of `weights` [G, K] sums to 1.
    The partition function is estimated from the sampled runs, so the gradient is the model's expectation
    of ∇R less the demonstrations'. With `log_proposal` = log π of each sampled run this is plain maximum
    entropy. With 0 it is maximum entropy relative to the current policy, p ∝ π exp(R).
    """
    return jax.nn.logsumexp(sampled - log_proposal, axis=1) - (weights * demonstrated).sum(1)


def sampled_loss(
    reward: Reward, runs: Explored, steps: Steps, advantages: jax.Array, shown: Demonstrations | None = None
) -> tuple[jax.Array, jax.Array]:
    """The max-ent IRL loss, and the reward [G, S, N] along the runs.

    In each group the demonstrations are its own runs, weighted by the softmax of their `advantages` [G, S]. In the
    last groups they are the user's, if `shown` has any: one for each group, from that group's conditions.
    """
    decisions, is_live = runs.trace.decisions, runs.trace.is_live
    rewards = reward.along(decisions.obs, decisions.action, steps, is_live.shape)
    totals = rewards.sum(2)
    log_noise = jnp.log(runs.scale).reshape(len(totals), -1).mean(1, keepdims=True)
    scaled = totals * jnp.exp(log_noise.mean() - log_noise)  # R, unlike them, grows with the noise
    losses = loss(scaled, jax.nn.softmax(advantages, axis=1), scaled) * (advantages != 0).any(1)
    if shown is not None:
        last = slice(-len(shown.actions), None)
        observations, actions, is_shown = jax.tree.map(lambda x: x[:, None], shown[1:])
        given = reward.along(observations, actions, Steps(jnp.arange(is_shown.size), is_shown.ravel()), is_shown.shape)
        run = jax.vmap(lambda raw, scale, noisy: log_prob(raw, scale, noisy, reward.num_choices > 0), (0, None, 0))
        log_pi = jax.vmap(jax.vmap(run))(decisions.raw[last], runs.scale[last], runs.noisy[last])
        log_pi = log_pi.sum(2, where=is_live[last])
        # The demonstration counts as one more sample of average weight, so that the loss has a floor.
        log_pi = jnp.concatenate([log_pi, -jax.nn.logmeanexp(-log_pi, axis=1, keepdims=True)], 1)
        sampled = jnp.concatenate([totals[last], given.sum(2)], 1)
        losses = losses.at[last].set(loss(given.sum(2), jnp.ones(given.shape[:2]), sampled, log_pi))
    return losses.mean(), rewards


def fit(
    reward: Reward,
    optimiser: optax.OptState,
    runs: Explored,
    steps: Steps,
    advantages: jax.Array,
    shown: Demonstrations | None = None,
) -> tuple[Reward, optax.OptState, jax.Array]:
    """A few steps down `sampled_loss` (Eq. 2). Also returns the optimiser's state and the rewards."""

    def objective(params: Params) -> tuple[jax.Array, jax.Array]:
        return sampled_loss(dataclasses.replace(reward, params=params), runs, steps, advantages, shown)

    def descend(carry: tuple[Params, optax.OptState], _: None) -> tuple[tuple[Params, optax.OptState], jax.Array]:
        gradient, rewards = jax.grad(objective, has_aux=True)(carry[0])
        change, optimiser = OPTIMISER.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], change), optimiser), rewards

    (params, optimiser), rewards = jax.lax.scan(descend, (reward.params, optimiser), length=_FIT_STEPS)
    return dataclasses.replace(reward, params=params), optimiser, rewards[-1]


def has_learned(optimiser: optax.OptState) -> bool:
    """Whether `fit` has ever had a gradient to follow. Until then the reward is its random initialisation."""
    return any(bool(moment.any()) for moment in jax.tree.leaves(optax.tree.get(optimiser, "nu")))


def credit(rewards: jax.Array, advantages: jax.Array) -> jax.Array:
    """[G, S, N] What to add to a run's advantage so that each decision answers for what soon follows it.

    The part of the advantage that the learned reward explains is replaced by the reward's discounted sum from each
    decision on. A reward that explains nothing therefore changes nothing.
    """
    rewards -= rewards.mean(1, keepdims=True)
    rewards /= root(jnp.square(rewards.sum(2)).mean(1))[:, None, None]
    totals, is_informative = rewards.sum(2), (advantages != 0).any(1)
    fit = jnp.clip((totals * advantages).mean(1).sum() / jnp.maximum(is_informative.sum(), 1), 0, 1)
    return fit * is_informative[:, None, None] * (to_go(rewards, 1 - 1 / rewards.shape[2]) - totals[..., None])
