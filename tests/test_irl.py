"""The IRL step on a problem small enough to enumerate: three decisions between left and right."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import dpr
from dpr.baselines import likelihood
from dpr.evidence.scales import Moments
from dpr.repair import demonstrations, irl, natural
from dpr.repair.exploration import Steps, explore
from dpr.repair.segments import Segments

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


FIT = irl.init(jax.random.key(0), Moments(jnp.zeros(3), jnp.ones(3)), 2, Linear())


def reward(weights):
    return FIT.reward.with_params({"params": {"w": weights}})


@functools.partial(jax.jit, static_argnums=1)
def runs_of_the_policy(key, size):
    evaluator = dpr.Evaluator.of(dpr.Problem(WALK, dpr.Box(unused=(0, 0)), "always (x <= 9)"), POLICY)
    keys, scale = jax.random.split(key, 2), jnp.ones((2, 2))
    return explore(key, evaluator, POLICY.params, {"unused": jnp.zeros(2)}, keys, scale, size, True)[1]


@pytest.mark.slow
def test_the_gradient_converges_to_the_difference_of_feature_expectations():
    weights, key = np.float32([0.4, -0.7, 0.2]), jax.random.key(1)
    exact = (softmax(FEATURES @ weights + np.log(PI)) - softmax(ACTIONS.sum(1) + np.log(PI))) @ FEATURES

    @jax.jit
    @jax.grad
    def gradient(weights, runs):
        steps = Steps.of(key, runs.trace.is_live, 10**6)
        return likelihood(runs, steps, runs.trace.signals["x"][..., -1] / 2, reward(weights))[0]

    errors = [np.abs(gradient(weights, runs_of_the_policy(key, size)) - exact).max() for size in (16, 65536)]
    assert errors[1] < 0.02 < errors[0] and np.abs(exact).max() > 0.15


@pytest.mark.slow
def test_a_known_reward_is_recovered_from_demonstrations():
    truth, rng = np.array([-0.8, 1.0, 0.6]), np.random.default_rng(0)
    shown = np.repeat(range(8), np.round(400 * softmax(FEATURES @ truth + np.log(PI))).astype(int))
    shown = dpr.Demonstrations({}, jnp.asarray(PLACES[shown]), jnp.asarray(ACTIONS[shown]))
    rows = rng.choice(8, (len(shown.actions), 64), p=PI)
    runs = Segments(*[None] * len(Segments._fields))._replace(
        obs=PLACES[rows],
        action=ACTIONS[rows],
        is_live=np.ones((*rows.shape, 3), bool),
        times=np.arange(4)[None, None] / 3,
    )
    fit = jax.lax.scan(lambda fit, _: (demonstrations.explain(fit, shown, runs)[0], None), FIT, length=100)[0]
    np.testing.assert_allclose(fit.reward.params["params"]["w"], truth, atol=0.15)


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
