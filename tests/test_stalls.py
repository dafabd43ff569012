"""A repair that cannot finish stops early and says what binds. One that only looks stuck finishes."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from tests import toys
from tests.toys import QUICK

GRID = np.meshgrid(np.linspace(0, 0.5, 99), np.linspace(0, 1.5, 99))


def refine(problem, policy, **settings):
    return dpr.refine(0, problem, policy, QUICK, rounds=64, samples=2000, **settings)


def squashed(params, obs):
    return 4 * jnp.tanh(toys.linear(params, obs))


def peak(policy, x, v):
    farthest = x
    for _ in range(20):
        x, v = (
            x + 0.1 * v,
            v + 0.4 * np.tanh(np.tensordot(policy.params["gain"][0], [x, v], 1) + policy.params["bias"][0]),
        )
        farthest = np.maximum(farthest, x)
    return farthest


@pytest.mark.slow
def test_a_policy_that_barely_acts_is_repaired():
    problem, policy = toys.cart()
    result = refine(problem, policy.with_params(policy.params | {"gain": 1e-3 * policy.params["gain"]}))
    assert result.status == "repaired" and toys.cart_peak(result.policy, *GRID).max() <= 1


@pytest.mark.slow
def test_a_policy_that_is_saturated_everywhere_is_repaired():
    policy = dpr.Policy(squashed, {"gain": np.array([[-0.1, -0.1]]), "bias": np.array([30.0])})
    result = refine(toys.cart()[0], policy)
    assert result.status == "repaired" and peak(result.policy, *GRID).max() <= 1 < peak(policy, *GRID).min()


@pytest.mark.slow
def test_starts_that_the_hardest_braking_cannot_save_are_reported_and_the_rest_are_fixed():
    policy = dpr.Policy(squashed, {"gain": np.array([[-0.25, -0.25]]), "bias": np.zeros(1)})
    result = refine(toys.cart(limit=0.6)[0], policy, return_tolerance=np.inf)
    is_lost = peak(policy.with_params(policy.params | {"bias": np.array([-99.0])}), *GRID) > 0.6
    lost = result.beyond_saving
    assert lost.is_at_limits and "at their limits" in repr(result) and len(result.history["round"]) < 64
    assert lost.share == pytest.approx(is_lost.mean(), rel=0.25) and not lost.conflict
    assert lost.region["x"][0] > GRID[0][is_lost].min() - 0.02 and lost.region["v"][0] > GRID[1][is_lost].min() - 0.02
    assert (peak(result.policy, *GRID) > 0.6).mean() < 1.1 * is_lost.mean()


@pytest.mark.slow
def test_clauses_in_conflict_are_named():
    problem, policy = toys.cart()
    result = refine(problem.replace(spec="(always (x <= 1)) and eventually (x >= 1.2)"), policy)
    assert result.beyond_saving.conflict == ("always (x <= 1)", "eventually (x >= 1.2)")
    assert "in conflict" in repr(result) and len(result.history["round"]) < 64


@pytest.mark.slow
def test_a_floor_on_return_that_binds_is_named_with_a_setting_that_lifts_it():
    costly = toys.cart(reward_unit=-1.0)  # the cart is now paid for going far
    result = refine(*costly, return_tolerance=0.02)
    assert not result.status.is_clean and result.beyond_saving is None
    suggested = float(re.search(r"set return_tolerance=([\d.]+) ", repr(result))[1])
    assert refine(*costly, return_tolerance=suggested).status == "repaired"
