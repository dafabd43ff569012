"""The rules that keep a verdict true, and the rest of the rollout."""

import dataclasses
import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from dpr.evaluate import batch
from dpr.rollout import rollout
from dpr.verification.sampling import failure_bound
from tests import toys


def scripted(spec, **signals):
    """A problem whose one run has these signals, and whether it holds."""
    tables = {name: jnp.array(values, float) for name, values in signals.items()}
    horizon = len(next(iter(signals.values()))) - 1
    system = dpr.System(
        lambda env, key: 0, lambda t, a, env: t + 1, lambda t: {n: x[t] for n, x in tables.items()}, 1, horizon
    )
    return dpr.Problem(system, dpr.Box(unused=(0, 0)), spec)


def holds(spec, **signals):
    return not dpr.falsify(0, scripted(spec, **signals), None, 1).found


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
@pytest.mark.parametrize(
    "spec", ["always (x > -1)", "eventually (x > -1)", "always[0,5] (x > -1)", "always (sqrt(t - 1) > -1)"]
)
def test_a_run_that_is_not_finite_is_never_safe_in_a_large_batch(spec, bad):
    system = dpr.System(
        lambda env, key: (0, 0.0),
        lambda s, a, env: (s[0] + 1, jnp.where(s[0] == 500, bad if "x" in spec else 0, 0.0)),
        lambda s: {"x": s[1], "t": s[0]},
        1.0,
        999,
    )
    problem = dpr.Problem(system, dpr.Box(a=(0, 1)), spec)
    scores = batch.outcomes(problem, None, jnp.zeros((256, 1)), jax.random.split(jax.random.key(0), 256)).score
    assert (scores == -jnp.inf).all()


def test_nan_that_depends_on_the_conditions_is_kept_in_a_large_batch():
    system = dpr.System(lambda env, key: env["a"], lambda x, a, env: x - 0.001, lambda x: {"x": x}, 1.0, 999)
    problem = dpr.Problem(system, dpr.Box(a=(0.2, 0.8)), "always (sqrt(x) > -1)")
    points, keys = jnp.linspace(0, 1, 256)[:, None], jax.random.split(jax.random.key(0), 256)
    assert (batch.outcomes(problem, None, points, keys).score == -jnp.inf).all()


@pytest.mark.parametrize("broken", ["logits", "observation", "state"])
def test_nan_that_leaves_the_signals_finite_is_caught(broken):
    def value(part):
        return jnp.nan if part == broken else 1.0

    system = dpr.System(
        lambda env, key: (0.0, 0.0),
        lambda s, action, env: (s[0] + action, value("state")),
        lambda s: {"x": s[0]},
        1.0,
        3,
        observe=lambda s: jnp.full(2, value("observation")),
    )
    policy = dpr.Policy(lambda w, obs: w * jnp.nan_to_num(obs), jnp.full(2, value("logits")), discrete=True)
    assert dpr.robustness(dpr.Problem(system, dpr.Box(a=(0, 0)), "always (x > -1)"), policy, {}) == -jnp.inf


@pytest.mark.parametrize(
    ("test", "is_safe"), [("p > -1", False), ("p >= -1", True), ("not p <= -1", False), ("not p < -1", True)]
)
def test_ties_follow_the_boolean_meaning(test, is_safe):
    assert dpr.robustness(scripted(f"always ({test})", p=[0, -1, 0]), None, {}) == 0
    assert holds(f"always ({test})", p=[0, -1, 0]) == is_safe


def test_after_done_everything_freezes():
    system = dpr.System(
        lambda env, key: 0.0,
        lambda x, action, env: x + action,
        lambda x: {"x": x},
        1.0,
        5,
        reward=lambda x, action, following: 10.0,
        done=lambda x: x >= 3,
    )
    trace = dpr.simulate(dpr.Problem(system, dpr.Box(a=(0, 0)), "always (return < 99)"), dpr.Policy(jnp.add, 1.0), {})
    assert {name: values.tolist() for name, values in trace.signals.items()} == {
        "x": [0, 1, 3, 3, 3, 3],
        "action": [1, 2, 2, 2, 2, 2],
        "reward": [10, 10, 0, 0, 0, 0],
        "return": [0, 10, 20, 20, 20, 20],
    }


def test_an_action_is_held_and_repeated_at_the_last_sample():
    system = dpr.System(
        lambda env, key: 0.0, lambda x, a, env: x + a, lambda x: {"x": x}, 1.0, 5, reward=lambda *_: 1.0, hold=2
    )
    trace = rollout(system, dpr.Policy(jnp.add, 1.0), {}, jax.random.key(0))
    assert trace.signals["x"].tolist() == [0, 1, 2, 5, 8, 17]
    assert trace.signals["action"].tolist() == [1, 1, 3, 3, 9, 9]
    assert trace.rewards.tolist() == [2, 2, 1] and trace.total == 5


@pytest.mark.parametrize(
    ("spec", "p", "q", "expected"),
    [
        ("eventually always[1,2] p", [-1, -1, -1, -1], None, False),
        ("eventually always[0,2] p", [-1, -1, 1, 1], None, False),
        ("eventually always[0,2] p", [-1, 1, 1, 1], None, True),
        ("eventually next p", [-1, -1, -1, -1], None, False),
        ("eventually always eventually[0,1] p", [-1, -1, -1, -1], None, False),
        ("not always eventually[1,2] p", [1, 1, 1, 1], None, False),
        ("q until always[1,2] p", [-1, -1, -1, -1], [1, 1, 1, 1], False),
        ("always (p -> eventually[0,1] q)", [1, -1, -1, 1], [-1, 1, -1, -1], True),
        ("always (p -> eventually[0,1] q)", [1, -1, 1, -1], [-1, 1, -1, -1], False),
        ("always always[0,2] p", [1, 1, 1, -1], None, False),
        ("always (p until[0,2] q)", [1, 1, 1, 1], [1, 1, -1, -1], True),
        ("always (p until[0,2] q)", [1, 1, 1, -1], [1, 1, -1, -1], False),
        ("always (p -> eventually q)", [-1, -1, 1, -1], [1, 1, -1, -1], False),
    ],
)
def test_the_end_of_the_trace_satisfies_nothing(spec, p, q, expected):
    assert holds(re.sub(r"\b[pq]\b", r"(\g<0> > 0)", spec), p=p, q=q or p) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("always[0,2.1] (x < 1)", "past the horizon"),
        ("always[0,1] eventually[0,1.5] (x < 1)", "past the horizon"),
        ("always (xx < 1)", "did you mean 'x'"),
        ("return >= -300", r"always\[2,2\]"),
        ("always ((next x) - x < 1)", "future operator"),
    ],
)
def test_a_problem_refuses_a_rule_that_it_cannot_check(spec, message):
    with pytest.raises(dpr.InputError, match=message):
        toys.cart()[0].replace(spec=spec)


def test_a_rule_about_time_0_alone_is_pointed_out():
    with pytest.warns(UserWarning, match="time 0 only"):
        toys.cart()[0].replace(spec="x < 1")


@pytest.mark.parametrize(
    ("bounds", "message"), [((2, 1), "low above high"), ((0, np.inf), "finite"), (3.0, "pair"), ((0, 1, 2), "pair")]
)
def test_bad_bounds_are_named(bounds, message):
    with pytest.raises(dpr.InputError, match=f"'mass'.*{message}"):
        dpr.Box(mass=bounds)


def test_a_box_reaches_its_corners_and_never_leaves_them():
    box = dpr.Box(a=(0.1, 0.7), b=(-np.ones((2, 2)), 1e6), c=(0.3, 0.3))
    assert (box.values(jnp.zeros(6)) == box.low).all() and (box.values(jnp.ones(6)) == box.high).all()
    env = box.sample(jax.random.key(0), 1000)
    assert env["b"].shape == (1000, 2, 2) and (env["c"] == np.float32(0.3)).all()
    assert dpr.Box(mass=(0.1, 2.0)).widen(3.0).low > 0


def test_a_noisy_counterexample_replays_alone():
    def step(state, action, env):
        key, draw = jax.random.split(state[1])
        return state[0] + env["gust"] * jax.random.normal(draw), key

    system = dpr.System(lambda env, key: (0.0, key), step, lambda s: {"x": s[0]}, 1.0, 10, done=lambda s: s[0] < -3)
    problem = dpr.Problem(system, dpr.Box(gust=(0.1, 0.5)), "always (x < 3)")
    found = dpr.falsify(0, problem, None, 8192, stop_early=False, method="uniform")
    assert len(found.counterexamples) > 4
    for example in found.counterexamples:
        assert dpr.robustness(problem, None, example.env, key=example.key) == pytest.approx(example.robustness)
        assert example.robustness < 0
    assert dpr.robustness(problem, None, found.env, key=jax.random.key(1)) != found.robustness


def test_robustness_and_its_gradients_match_numpy():
    problem, policy = toys.cart()
    value, slopes = jax.jit(jax.value_and_grad(lambda env: dpr.robustness(problem, policy, env)))({"x": 0.4, "v": 1.4})
    assert value == pytest.approx(1 - toys.cart_peak(policy, 0.4, 1.4), abs=1e-6)
    assert slopes["v"] == pytest.approx(
        (toys.cart_peak(policy, 0.4, 1.399) - toys.cart_peak(policy, 0.4, 1.401)) / 0.002, abs=1e-4
    )


def test_matrix_products_ask_for_full_precision():
    problem, policy = toys.cart()
    system = dataclasses.replace(problem.system, step=lambda s, a, env: s | {"x": jnp.ones(1) @ a})
    lowered = (
        jax.jit(lambda: rollout(system, policy, problem.box.env(jnp.zeros(6)), jax.random.key(0))).lower().as_text()
    )
    products = [line for line in lowered.splitlines() if "dot_general" in line]
    assert len(products) >= 2 and all("HIGHEST" in line for line in products)


def test_chunks_give_the_same_results():
    (problem, policy), key = toys.cart(), jax.random.key(0)
    points, keys = jax.random.uniform(key, (100, 6)), jax.random.split(key, 100)
    whole, pieces = (batch.outcomes(problem, policy, points, keys, chunk).scores for chunk in (128, 16))
    np.testing.assert_allclose(whole, pieces, atol=1e-6)


def test_the_sampling_bound_is_clopper_pearson():
    from scipy import stats

    assert failure_bound(0, 10**6, 0.95) == pytest.approx(1 - 0.05**1e-6, rel=1e-9)
    assert stats.binom.cdf(7, 1000, failure_bound(7, 1000)) == pytest.approx(0.01)
    assert failure_bound(5, 5) == 1


def test_a_condition_with_no_effect_is_named():
    problem = toys.static(lambda a, mass: 2 + a[0] + 0 * mass, a=([0, 0], 1), mass=(1, 2))
    with pytest.warns(UserWarning, match=r"a\[1\], mass"):
        assert dpr.falsify(0, problem, None, 200, method="uniform").inert == ("a[1]", "mass")


@pytest.mark.parametrize("call", [functools.partial(dpr.falsify, budget=200, method="uniform"), dpr.verify])
def test_a_warning_points_to_the_users_own_line(call):
    with pytest.warns(UserWarning, match="no effect") as caught:
        call(0, toys.static(lambda a, mass: 2 + a + 0 * mass, a=(0, 1), mass=(1, 2)), None)
    assert [warning.filename for warning in caught] == [__file__]


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    code = """import sys, dpr, dpr.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for name in dpr.__all__: getattr(dpr, name)
assert before.items() <= dict(jax.config.values).items() and "brax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
