import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from dpr import InputError, stl
from dpr.verification.intervals import robustness_bounds
from tests import formulas

pytestmark = pytest.mark.filterwarnings("ignore:the trace is too short")
traces = st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=9).map(
    lambda rows: dict(zip("xy", np.array(rows, np.float32).T, strict=True))
)


@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=pytest.mark.exhaustive if part else pytest.mark.slow) for part in range(3)]
)
def test_conformance_cases(data, part):
    cases = json.loads(data("stl", "cases.json").read_text())
    assert len(cases) == 400
    for case in cases[part::3]:
        values = stl.evaluate(stl.parse(case["formula"]), case["signals"], dt=case["dt"])
        np.testing.assert_allclose(values, np.array(case["robustness"], float), 1e-5, 1e-4, err_msg=case["formula"])


@pytest.mark.parametrize(
    ("text", "signals", "expected"),
    [
        ("x - y + z > 0", {"x": [1], "y": [2], "z": [3]}, [2]),
        ("(x<0.5) U[0,1] (x>=0.5)", {"x": [0, 1]}, [0.5]),
        ("F((x>0) and next(abs(x)<=0.001))", {"x": [9, 0, 9]}, [9]),
        ("F((x>0) and s_next(abs(x)<=0.001))", {"x": [9, 0, 9]}, [0.001]),
        ("F[0,3](x)", {"x": [1, 2]}, [2]),
        ("p = x>=3\nr = F[0,1](y>=3)\nG(p -> r)", {"x": [5, 0, 0], "y": [0, 4, 0]}, [1]),
        ("x > (50+0)", {"x": [25, 75]}, [-25, 25]),
        ("(x>0) W (y>0)", {"x": [1, 2], "y": [-1, -1]}, [1]),
        ("0<x<3", {"x": [-3]}, [-3]),
        ("G[1,2] (x - (prev x) < 3)", {"x": [0, 1, 3]}, [1]),
        ("G[5,10] (x > 0)", {"x": [-1] * 4}, [np.inf]),
        ("G(x>0)", {"x": [1, np.nan, -2]}, [np.nan, np.nan, -2]),
        ("max(x[0], x[1], 2) > min(sin(0), cos(0))", {"x": [[1, 5]]}, [5]),
        ("G not crashed", {"crashed": [False, True, False]}, [-1, -1, 1]),
        ("rise(x > 0)", {"x": [1, -2, 3]}, [1, -2, 2]),
    ],
)
def test_known_values(text, signals, expected):
    before = json.dumps(signals)
    np.testing.assert_allclose(stl.evaluate(text, signals)[: len(expected)], expected, rtol=1e-6)
    assert json.dumps(signals) == before


@settings(max_examples=80)
@given(formulas.trees, traces)
def test_exact_and_boolean_values_match_the_definitions(tree, signals):
    samples, text = range(len(signals["x"])), formulas.text(tree)
    values, verdicts = jax.jit(lambda s: (stl.evaluate(text, s), stl.satisfied(text, s)))(signals)
    assert values.tolist() == [formulas.brute_force(tree, signals, t) for t in samples]
    assert verdicts.tolist() == [formulas.brute_force(tree, signals, t, boolean=True) > 0 for t in samples]


@pytest.mark.parametrize("text", ["G[1,6] (x > 0 -> F[0,2] y > 0)", "x > 0 U[2,12] y > 0", "not (x > 0 S[0,6] y < 0)"])
def test_exact_gradients_match_finite_differences(text):
    xy = np.float32(np.random.default_rng(0).permutation(60).reshape(2, 30) - 20.25)  # no two have the same size

    def value(xy):
        return jnp.nan_to_num(stl.evaluate(text, {"x": xy[0], "y": xy[1]}), posinf=0, neginf=0)

    nudged = jax.vmap(value)(xy + np.eye(60, dtype=np.float32).reshape(60, 2, 30) / 8)
    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_array_equal(jacobian(value)(xy).reshape(30, 60).T, 8 * (nudged - value(xy)[None]))


@pytest.mark.slow
@settings(max_examples=25)
@given(formulas.trees, traces)
def test_smooth_values_keep_their_bounds_and_have_finite_gradients(tree, signals):
    formula, length = stl.parse(formulas.text(tree)), len(signals["x"])
    exact = np.array([formulas.brute_force(tree, signals, t) for t in range(length)])
    error = stl.smoothing_error(formula, length)

    @jax.jit
    def smooth(temperature):
        lower, pull = jax.vjp(lambda s: stl.evaluate(formula, s, temperature=temperature), signals)
        return lower, stl.evaluate(formula, signals, temperature=temperature, mode="logsumexp"), pull(jnp.ones(length))

    for temperature in (1.0, 0.01):
        lower, plain, gradient = smooth(temperature)
        assert (lower <= exact + 1e-5).all() and np.isfinite(jax.tree.leaves(gradient)).all()
        np.testing.assert_allclose([lower, plain], [exact, exact], atol=temperature * error + 1e-5)


@settings(max_examples=25)
@given(formulas.trees, traces)
def test_interval_values_hold_every_trace_between_the_bounds(tree, low):
    rng = np.random.default_rng(0)
    high = {name: x + rng.integers(0, 3, len(x)).astype(np.float32) for name, x in low.items()}
    lower, upper = robustness_bounds(formulas.text(tree), low, high)
    for _ in range(10):
        signals = {name: x + rng.integers(0, 3, len(x)) / 2 * (high[name] - x) for name, x in low.items()}
        values = [formulas.brute_force(tree, signals, t) for t in range(len(lower))]
        assert (lower <= values).all() and (values <= upper).all()


def test_interval_values_are_tight():
    lower, upper = robustness_bounds("G(x>0)", {"x": [1.0, -1.0]}, {"x": [2.0, 3.0]})
    np.testing.assert_allclose([lower[0], upper[0]], [-1, 2])


@pytest.mark.parametrize("text", ["G[0,999] x > 0", "F[0,999] x > 0", "x > 0 U x > 1"])
def test_nan_survives_a_large_batch(text):
    xs = jnp.ones((256, 1000)).at[:, 500].set(jnp.nan)
    assert np.isnan(jax.jit(jax.vmap(lambda x: stl.evaluate(text, {"x": x})[0]))(xs)).all()


@pytest.mark.parametrize(
    "text",
    [
        "always[0,T] (x < c and t < T)",
        "const float T = 2; (x < c) unless[T,5] (t > T)",
        "limit = T; always (once[0 ms,limit ms] (x < c * T))",
        "eventually[0,T] (x < c)",
    ],
)
def test_a_constant_that_bounds_a_window_cannot_be_bound(text):
    rule = stl.parse(text, T=2.0, c=1.0)
    for formula in (rule, rule & (stl.signal("x") > 0), stl.conjuncts(rule)[-1], jax.tree.map(jnp.asarray, rule)):
        with pytest.raises(InputError, match="'T' is the bound of a window"):
            formula.bind(T=3.0)
    assert jax.tree.leaves(rule.bind(c=7.0)) == jax.tree.leaves(stl.parse(text, T=2.0, c=7.0))


def test_thresholds_and_functions_can_be_traced():
    signals = {"x": jnp.array([0.3, 1.2, -0.4])}

    def value(limit):
        formula = stl.parse("const float c = 0\nG (x < c)").bind(c=limit) & stl.predicate(lambda s: limit - s["x"] ** 2)
        return stl.evaluate(formula, signals, temperature=0.5)[0]

    check_grads(value, (1.5,), 1, eps=1e-2)
    sweep = jax.vmap(lambda c: stl.evaluate(stl.parse("G (x < c)", c=c), signals)[0])(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(sweep, [-0.2, 0.8], atol=1e-6)


def test_bad_traces_are_refused_or_warned_about():
    with pytest.warns(UserWarning, match="too short"):
        stl.evaluate("G[5,10] x", {"x": [1.0] * 4})
    assert stl.evaluate("F[0.3,0.3] x", {"x": [0, 1, 2, 3]}, dt=0.10000000000000002)[0] == 3
    for text, signals, message in [
        ("G[0,0.5] x", {"x": [1, 2]}, "multiple of dt"),
        ("x > y", {"x": [1, 2], "y": [1]}, "same, positive number"),
        ("x[2] > 0", {"x": [[1, 2]]}, "out of range"),
        ("x > 0", {"x": [[1, 2]]}, r"x\[0\]"),
    ]:
        with pytest.raises(InputError, match=message):
            stl.evaluate(text, signals)


def test_a_violation_is_explained():
    signals = {"x": [0, 0, 3, 5, 0, 4], "y": [1, 1, 0, 1, 1, 1]}
    worst, miss, tie = stl.explain("(G (x < 2 and y > 0 and y < 9)) and F[0,1] x > 4", signals, dt=0.5)
    assert worst == stl.Violation("always (x < 2)", -3, 1.5, (1.0, 1.5))
    assert (miss.robustness, miss.time) == (-1, 1.0)
    assert "on a tie at t = 1 s" in str(tie)


@pytest.mark.parametrize(
    ("text", "time", "interval", "is_waiting"),
    [
        ("(t >= 0) -> G (x > 0)", 4, (3, 5), False),
        ("(t < 0) or G (x > 0)", 4, (3, 5), False),
        ("not (t >= 0 and F (x <= 0))", 4, (3, 5), False),
        ("(t >= 0) iff G (x > 0)", 4, (3, 5), False),
        ("(t < 0) xor G (x > 0)", 4, (3, 5), False),
        ("(G[0,3] x > 0) or G[5,7] x > 0", 5, (5, 5), False),
        ("t >= 0 -> (G[0,3] x > 0 and G[5,7] x > 0)", 5, (5, 5), False),
        ("G (t == 1 -> G[1,2] x > 0)", 3, (3, 3), False),
        ("G (t == 2 -> next x > 0)", 3, (3, 3), False),
        ("G (t > 3.5 -> x > 0)", 4, (4, 5), False),
        ("G[7,7] historically x > 0", 4, (3, 5), False),
        ("G (t == 5 -> once[0,2] x > 0)", 5, (5, 5), False),
        ("G (t == 3 -> F[1,2] x > 0)", 5, (4, 5), False),
        ("(x > 0) U (t > 6)", 3, (3, 5), False),
        ("(x > 0) W (t > 6)", 3, (3, 5), False),
        ("not ((t < 9) U (x < 0))", 3, (3, 5), False),
        ("F[0,inf] (t > 9)", 7, (0, 7), True),
        ("not G (t < 9)", 7, (0, 7), True),
        ("(t < 9) U (x > 5)", 6, (0, 7), True),
        ("G (t == 3 -> F x > 5)", 6, (3, 7), True),
    ],
)
def test_a_violation_has_the_time_of_the_part_that_fails(text, time, interval, is_waiting):
    signals = {"t": np.arange(8.0), "x": [1.0, 1.0, 1.0, -0.1, -0.3, -0.2, 2.0, 1.0]}
    if "==" in text:  # a trigger that holds by a margin, so that robustness is the consequent's
        text = re.sub(r"t == (\d)", r"abs(t - \1) < 0.5", text)
    (violation,) = stl.explain(text, signals, is_closed=True)
    assert (violation.time, violation.interval) == (time, interval)
    assert ("within the horizon of 7 s" in str(violation)) == is_waiting


def test_a_window_of_any_length_is_cut_to_the_trace():
    signals = {"x": [3.0, 1.0, 2.0]}
    for text, expected in [("G[0,1e300] x", [1, 1, 2]), ("O[0,1e308] x", [3, 3, 3]), ("x U[1e308,1e308] x", -np.inf)]:
        np.testing.assert_array_equal(stl.evaluate(text, signals, dt=0.1), expected)
    assert stl.explain("G F G[0,1e300] x", signals, is_closed=True) == []  # never due


@pytest.mark.parametrize("temperature", [0, -0.1, np.float32(-1), np.nan, np.inf])
def test_a_temperature_that_is_not_positive_is_refused(temperature):
    with pytest.raises(InputError, match="temperature must be positive"):
        stl.evaluate("always (x > 0)", {"x": [1.0, -0.01]}, temperature=temperature)
