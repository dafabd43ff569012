"""The policy step of Eq. 3, shared by repair, training and the baselines."""

import functools

import jax
import jax.numpy as jnp
import optax

from dpr.evidence.reference import Anchor
from dpr.evidence.scales import is_categorical, root
from dpr.policy.policy import Policy
from dpr.repair import natural
from dpr.repair.exploration import Explored, Steps, log_prob
from dpr.types import Observation, Params, Scalar

STATES = 512  # on which a step's size is measured
MOMENTUM = optax.trace(0.5)


def centred(values: jax.Array) -> jax.Array:
    """[G, S, ...] less each group's mean, over each group's spread. A group of equal values gives 0."""
    values = values - values[:, :1]  # so that equal values cancel exactly
    values -= values.mean(1, keepdims=True)
    return values / root(jnp.square(values).mean(range(1, values.ndim), keepdims=True))


def to_go(rewards: jax.Array, discount: Scalar = 1.0) -> jax.Array:
    """Discounted sums from each decision to the end, along the last axis."""
    steps = jnp.moveaxis(rewards, -1, 0)
    sums = jax.lax.scan(lambda later, now: (now + discount * later,) * 2, jnp.zeros_like(steps[0]), steps, reverse=True)
    return jnp.moveaxis(sums[1], 0, -1)


def score_gradient(policy: Policy, runs: Explored, steps: Steps, advantages: jax.Array) -> Params:
    """The gradient of E[advantage] in the weights."""
    decisions, shape = runs.trace.decisions, runs.trace.is_live.shape
    categorical = is_categorical(decisions.raw, decisions.action)
    scales = runs.scale.reshape(-1, *runs.scale.shape[2:])[steps.rows // shape[2]]

    def term(params: Params, obs: Observation, noisy: jax.Array, advantage: jax.Array, scale: jax.Array) -> jax.Array:
        return advantage * log_prob(policy.with_params(params).split(obs)[0], scale, noisy, categorical)

    def objective(params: Params) -> jax.Array:
        obs, noisy, taken = steps.take((decisions.obs, runs.noisy, advantages))
        terms = jax.vmap(functools.partial(term, params))(obs, noisy, taken, scales)
        return (terms * steps.weights).sum() / jnp.maximum(steps.weights.sum(), 1)

    return jax.grad(objective)(policy.params)


def visited(key: jax.Array, runs: Explored, steps: Steps) -> Observation:
    """`STATES` of the observations at those steps."""
    rows = jax.random.choice(key, steps.rows, (STATES,), p=steps.weights + 1e-12)
    return Steps(rows, jnp.ones(STATES)).take(runs.trace.decisions.obs)


def step(
    key: jax.Array,
    policy: Policy,
    gradient: Params,
    observations: Observation,
    unit: jax.Array,
    size: Scalar,
    anchor: Anchor | None = None,
    pull: Scalar = 0.0,
    damping: float = 1.0,
) -> Params:
    """New weights, which move the raw outputs at `observations` by `size` units RMS along the natural gradient.

    With an anchor, the step avoids changing the outputs there, and takes back the share `pull` of their drift.
    """
    count = len(jax.tree.leaves(observations)[0])
    weights = jnp.ones(count)
    if anchor is not None:
        observations = jax.tree.map(lambda *parts: jnp.concatenate(parts), observations, anchor.obs)
        weights = jnp.concatenate([weights, anchor.weight * (pull > 0)])

    def output(params: Params, obs: Observation) -> jax.Array:
        return policy.with_params(params).split(obs)[0] / unit

    def outputs(params: Params) -> jax.Array:
        values = jax.vmap(output, (None, 0))(params, observations).reshape(len(weights), -1)
        return values * weights[:, None] / (count * values.shape[1]) ** 0.5

    now, change = jax.linearize(outputs, policy.params)
    diagonal = natural.curvature(key, output, policy.params, observations)
    gradient = optax.tree.scale(1 / root(optax.tree.vdot(gradient, optax.tree.div(gradient, diagonal))), gradient)
    if anchor is None:
        direction, back = natural.solve(change, diagonal, gradient, damping), optax.tree.zeros_like(gradient)
    else:
        before = (anchor.raw / unit[None]).reshape(len(anchor.raw), -1) * anchor.weight[:, None]
        drift = now.at[:count].set(0).at[count:].add(-before / (count * now.shape[1]) ** 0.5)
        both = jax.tree.map(lambda *xs: jnp.stack(xs), gradient, jax.linear_transpose(change, gradient)(drift)[0])
        both = jax.vmap(lambda g: natural.solve(change, diagonal, g, damping))(both)
        direction, back = (jax.tree.map(lambda x, i=i: x[i], both) for i in range(2))
    length = size / root(jnp.square(change(direction)).sum())
    update = optax.tree.add_scale(optax.tree.scale(length, direction), -pull, back)
    # A network is not linear in its weights, so the step is shortened if it does more than was meant.
    actual = jnp.square(outputs(optax.apply_updates(policy.params, update)) - now).sum()
    update = optax.tree.scale(jnp.minimum(1.5 * root(jnp.square(change(update)).sum()) / root(actual), 1), update)
    is_finite = jnp.isfinite(optax.tree.norm(update, squared=True))
    return optax.tree.where(is_finite, optax.apply_updates(policy.params, update), policy.params)
