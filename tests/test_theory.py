import math
import types

import jax
import numpy as np
import pytest
from scipy.stats import binom

import dpr
from dpr import theory


def held_out(returns, robustness=None, weights=None):
    returns = np.array(returns, float)
    robustness = np.ones_like(returns) if robustness is None else np.array(robustness, float)
    return theory.Sample(
        np.arange(len(returns))[:, None] if weights is None else np.array(weights), robustness, robustness > 0, returns
    )


def test_regret_is_against_the_best_safe_iterate():
    history = {
        name: np.array([3.0, 2, 1])
        for name in ("shortfall_before", "shortfall_after", "robustness", "robustness_after")
    }
    result = types.SimpleNamespace(history=history | {"is_accepted": np.array([True, False, True])})
    figures = theory.convergence(result, held_out([[9, 9], [4, 6], [3, 3]], [[1, -1], [1, 1], [1, 1]]))
    assert figures["regret"].value.tolist() == [-4, 0, 2] and figures["shortfall_before"].value.tolist() == [3, 1]


def test_the_robustness_bound_is_tight_for_a_linear_robustness():
    weights = np.array([[4.0], [3.5], [3.0]])
    figures = theory.robustness_bound(held_out(np.zeros((3, 2)), 2 * weights + [0, 1], weights), max_step=0.25)
    assert (figures["lipschitz"].value, figures["lipschitz"].kind, figures["step_cap"].value) == (2, "estimate", 1)
    assert figures["floor"].value == figures["lowest_last"].value == 6


def test_the_rademacher_average_of_two_constants():
    exact = (binom.pmf(np.arange(51), 50, 0.5) * np.maximum(2 * np.arange(51) - 50, 0)).sum() / 50
    assert theory.rademacher(np.array([[0.0] * 50, [1.0] * 50]), 20_000) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_the_summed_bound_exceeds_the_stated_one_from_three_iterates(count):
    sample = held_out(np.random.default_rng(0).random((count, 400)))
    figures = theory.generalisation(sample, return_range=(0, 1))
    assert (figures["summed"].value > figures["stated"].value) == (count >= 3)
    assert figures["gap"].value < figures["summed"].value and figures["summed"].kind == "bound"
    assert theory.generalisation(sample)["summed"].kind == "estimate"


def test_the_rate_of_a_geometric_series():
    figures = theory.rate(held_out([[1 - 0.6**k] for k in range(6)]))
    assert (figures["ratio"].value, figures["fit"].value) == pytest.approx((0.6, 1))
    assert math.isnan(theory.rate(held_out([[0], [1]]))["ratio"].value)


def test_theorem_5_fails_for_one_step_error():
    def doubling(bias):
        return dpr.System(
            lambda env, key: env["x"],
            lambda x, u, env: 2 * x + bias,
            lambda x: {"x": x},
            1.0,
            10,
            reward=lambda x, u, y: y,
        )

    problem = dpr.Problem(doubling(0.0), dpr.Box(x=(0, 1e-3)), "always (x < 9)")
    figures = theory.model_mismatch(jax.random.key(0), problem, doubling(0.01), None)
    expected = {"one_step_error": 0.01, "return_gap": 0.01 * (2**11 - 12), "robustness_gap": 0.01 * 1023}
    assert {name: figure.value for name, figure in figures.items()} == pytest.approx(expected, rel=1e-3)
