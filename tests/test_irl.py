"""The IRL step on a problem small enough to enumerate: three decisions between left and right."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import dpr
from dpr.evidence.scales import Moments
from dpr.repair import irl, natural
from dpr.repair.exploration import Steps, explore

WALK = dpr.System(lambda env, key: 0.0, lambda x, a, env: x + 2 * a - 1, lambda x: {"x": x}, 1.0, 3)
POLICY = dpr.Policy(lambda w, x: w[0] * x + w[1], jnp.array([[0.3, -0.2], [0.0, 0.5]]), discrete=True)
ACTIONS = np.array(list(itertools.product([0, 1], repeat=3)))
PLACES = np.cumsum(2 * ACTIONS - 1, 1) - (2.0 * ACTIONS - 1)
FEATURES = np.stack([PLACES.sum(1), ACTIONS.sum(1), (PLACES * ACTIONS).sum(1)], 1) / 3**0.5
PI = np.take_along_axis(softmax(PLACES[..., None] * [0.3, -0.2] + [0, 0.5], 2), ACTIONS[..., None], 2).prod((1, 2))


class Linear(nn.Module):
    @nn.compact
    def __call__(self, seen):
        return self.param("w", nn.initializers.zeros, 3) @ jnp.stack([seen[0], seen[2], seen[0] * seen[2]])


REWARD = irl.Reward.create(jax.random.key(0), Moments(jnp.zeros(3), jnp.ones(3)), 2, Linear())


def sampled_gradient(key, weights, groups, size, shown=None):
    explore_key, step_key = jax.random.split(key)
    evaluator = dpr.Evaluator.of(dpr.Problem(WALK, dpr.Box(unused=(0, 0)), "always (x <= 9)"), POLICY)
    keys, scale = jax.random.split(key, groups), jnp.ones((groups, 2))
    runs = explore(explore_key, evaluator, POLICY.params, {"unused": jnp.zeros(groups)}, keys, scale, size, True)[1]
    steps, advantages = Steps.of(step_key, runs.trace.is_live, 10**6), runs.trace.signals["x"][..., -1] / 2

    def loss(w):
        return irl.sampled_loss(
            dataclasses.replace(REWARD, params={"params": {"w": w}}), runs, steps, advantages, shown
        )[0]

    return jax.grad(loss)(weights)


def demonstrations(rows):
    return dpr.Demonstrations({}, jnp.asarray(PLACES[rows]), jnp.asarray(ACTIONS[rows]), jnp.ones((len(rows), 3), bool))


@pytest.mark.slow
def test_the_gradient_converges_to_the_difference_of_feature_expectations():
    weights = np.array([0.4, -0.7, 0.2])
    own = (softmax(FEATURES @ weights + np.log(PI)) - softmax(ACTIONS.sum(1) + np.log(PI))) @ FEATURES
    given = softmax(FEATURES @ weights) @ FEATURES - FEATURES[[1, 6]].mean(0)
    for exact, shown in ((own, None), (given, demonstrations([1, 6]))):
        gradient = jax.jit(sampled_gradient, static_argnums=(2, 3))
        errors = [np.abs(gradient(jax.random.key(1), weights, 2, size, shown) - exact).max() for size in (16, 65536)]
        assert errors[1] < 0.02 < errors[0] and np.abs(exact).max() > 0.15


@pytest.mark.slow
def test_a_known_reward_is_recovered_from_demonstrations():
    truth = np.array([-0.8, 1.0, 0.6])
    shown = demonstrations(np.repeat(range(8), np.round(400 * softmax(FEATURES @ truth)).astype(int)))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.2, 150))

    def step(carry, key):
        update, state = optimiser.update(sampled_gradient(key, carry[0], len(shown.actions), 128, shown), carry[1])
        return (carry[0] + update, state), None

    (learned, _), _ = jax.lax.scan(
        step, (jnp.zeros(3), optimiser.init(jnp.zeros(3))), jax.random.split(jax.random.key(0), 150)
    )
    np.testing.assert_allclose(learned, truth, atol=0.1)


def test_a_sample_of_steps_stands_for_all_the_live_ones():
    is_live = jnp.arange(100)[None, None] < jnp.array([[10, 100, 0], [55, 70, 3]])[..., None]
    for limit, tolerance in ((300, 0), (64, 4)):
        steps = Steps.of(jax.random.key(0), is_live, limit)
        counts = steps.spread(jnp.ones(limit), is_live.shape)
        assert (counts[~is_live] == 0).all()
        np.testing.assert_allclose(counts.sum(2), is_live.sum(2), atol=tolerance)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1.0])
def test_the_natural_gradient_and_its_derivative_hold_at_any_scale(size):
    def solution(gain):
        return natural.solve(lambda step: gain * step, jnp.ones(2), size * jnp.array([1.0, 2.0])).sum()

    value, slope = jax.jit(jax.value_and_grad(solution))(3.0)  # of 3 size / (gain² + 1)
    np.testing.assert_allclose([value, slope], [0.3 * size, -0.18 * size], rtol=1e-4)
