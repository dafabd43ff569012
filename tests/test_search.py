import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.stats import qmc

import dpr
from benchmarks import problems
from dpr import falsification
from dpr.falsification import acquisition, gp
from dpr.falsification.designs import Screen
from tests import toys

KEY = jax.random.key(0)


@pytest.mark.slow
def test_the_gp_matches_tensorflow_probability():
    from tensorflow_probability.substrates import jax as tfp

    rng, kernels = np.random.default_rng(0), tfp.math.psd_kernels
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        points, values, new, mask = rng.random((16, 3)), rng.normal(size=16), rng.random((5, 3)), np.arange(16) % 4 > 0
        hyper = gp.Hyper(jnp.log(jnp.array([0.3, 0.7, 2.0])), jnp.array(0.2), jnp.array(-4.0))

        def theirs(hyper):
            kernel = kernels.FeatureScaled(kernels.MaternFiveHalves(jnp.exp(hyper.amplitude)), jnp.exp(hyper.length))
            return tfp.distributions.GaussianProcess(
                kernel, points[mask], observation_noise_variance=gp.noise_variance(hyper), jitter=0
            )

        ours = gp.condition(hyper, points, jnp.asarray(values), mask)
        likelihood, gradient = jax.jit(jax.value_and_grad(lambda h: theirs(h).log_prob(values[mask])))(hyper)
        posterior = theirs(hyper).posterior_predictive(values[mask], new, predictive_noise_variance=0.0)
        np.testing.assert_allclose(ours.log_likelihood, likelihood, 1e-9)
        np.testing.assert_allclose(gp.predict(ours, new), [posterior.mean(), posterior.stddev()], 1e-7)
        np.testing.assert_allclose(gp.predict_jointly(ours, new)[1], posterior.covariance(), atol=1e-8)
        np.testing.assert_allclose(np.hstack(gp.likelihood_gradient(ours, mask)), np.hstack(gradient), 1e-6)


def test_log_expected_improvement_is_accurate_far_into_the_tail():
    zs = [-300.0, -30.0, -4.1, -3.9, 0.0, 6.0]
    with mpmath.workdps(50):
        expected = [float(mpmath.log(mpmath.npdf(z) + z * mpmath.ncdf(z))) for z in zs]
    np.testing.assert_allclose(acquisition.log_expected_improvement(-jnp.array(zs), 1.0, 0.0), expected, 1e-5, 2e-3)


@pytest.mark.parametrize("kind", ["duplicates", "constant", "infinite", "nan", "huge", "tiny"])
@pytest.mark.slow
def test_bayes_keeps_proposing_new_points(kind):
    method, is_free = falsification.Bayes(), jnp.array([True, False, True])
    points = jnp.full((16, 3), 0.5) if kind == "duplicates" else jax.random.uniform(KEY, (16, 3))

    def objective(x):
        wave = np.sin(9 * x[:, :1])
        holes = {"infinite": np.where(wave > 0, np.inf, -np.inf), "nan": np.where(wave > 0, np.nan, wave)}
        return (holes | {"constant": 0 * wave, "huge": 1e30 * wave, "tiny": 1e-30 * wave, "duplicates": wave})[kind]

    ask, tell = (
        jax.jit(falsification.Bayes.ask, static_argnums=(0, 3)),
        jax.jit(falsification.Bayes.tell, static_argnums=0),
    )
    state, seen = tell(method, method.init(KEY, is_free, 1), points, objective(points)), []
    for turn in range(30):
        state, points = ask(method, jax.random.key(turn), state, 2)
        state = tell(method, state, points, objective(points))
        seen.extend(np.asarray(points))
    assert np.isfinite(np.hstack([x.ravel() for x in state.hyper])).all()
    assert len(np.unique(seen, axis=0)) == 60 and np.min(seen) >= 0 and np.max(seen) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bayes", "lcb", "thompson"])
def test_each_acquisition_finds_a_small_region_with_badly_scaled_inputs(method):
    problem = toys.static(
        lambda a, b, c: (a * 1e6 - 0.3) ** 2 + (b * 1e-6 - 0.8) ** 2 - c, a=(0, 1e-6), b=(0, 1e6), c=(1e-4, 1e-4)
    )
    assert dpr.falsify(0, problem, None, 70, method=method).found  # a uniform search would, 2 times in 100


@pytest.mark.slow
def test_a_small_clause_does_not_mask_another():
    system = dpr.System(lambda env, key: env["x"], lambda x, a, env: x, lambda x: {"x": x}, 1.0, 1)
    spec = "always (1e-6 * (2 + x[0]) > 0 and 100 * ((x[1] - 0.3)^2 + (x[2] - 0.6)^2) > 0.01)"
    assert dpr.falsify(0, dpr.Problem(system, dpr.Box(x=([0] * 3, 1)), spec), None, 100).found


def test_polish_follows_a_gradient_that_no_screen_would():
    problem = toys.static(lambda x: jnp.square(x - 0.37).sum() - 1e-4, x=([0] * 30, 1))
    assert dpr.falsify(0, problem, None, 4096).found


def test_designs_are_what_they_say():
    is_free = jnp.array([True, False, True, True])
    halton, corners = (
        np.asarray(m.ask(KEY, m.init(KEY, is_free, 1), n)[1])[:, is_free]
        for m, n in ((falsification.Halton(), 1024), (falsification.Corners(), 8))
    )
    assert qmc.discrepancy(halton) < qmc.discrepancy(np.random.default_rng(0).random((1024, 3))) / 20
    assert len(np.unique(corners, axis=0)) == 8 and set(corners.ravel()) == {0, 1}


def test_the_pure_search_runs_under_jit_and_vmap():
    method = falsification.CrossEntropy()

    def best(key):
        state = method.init(key, jnp.ones(3, bool), 1)
        return falsification.run(key, method, state, lambda x, _: jnp.square(x - 0.2).sum(1)[:, None], 48, 10)[1][
            2
        ].min()

    assert (jax.jit(jax.vmap(best))(jax.random.split(KEY, 3)) < 1e-3).all()


CALLS = []


def counted(a):
    jax.debug.callback(lambda a: CALLS.append(a), a)
    return a[0] + a[1]


COUNTED = toys.static(counted, a=([0, 0], 1))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 2, 7, 30, 301, 2500])
@pytest.mark.parametrize("shift", [-0.5, 1.0])
def test_the_budget_holds_and_every_rollout_is_counted(budget, shift):
    CALLS.clear()
    found = dpr.falsify(0, COUNTED.replace(box=dpr.Box(a=([shift] * 2, 2))), None, budget, stop_early=budget == 30)
    jax.effects_barrier()
    assert len(CALLS) == found.num_rollouts <= budget
    assert (
        found.found == (found.robustness < 0)
        and (shift < 0 or not found.found)
        and (shift > 0 or budget < 30 or found.found)
    )
    places = [tuple(example.env["a"]) for example in found.counterexamples]
    assert len(set(places)) == len(places)


def test_piecewise_signals():
    knots = jnp.array([1.0, 3.0, 2.0])
    assert [float(dpr.piecewise(knots, t, 0.9)) for t in (0, 0.29, 0.3, 0.6, 5)] == [1, 1, 3, 2, 2]
    times = np.linspace(-1, 7, 9)
    np.testing.assert_allclose(
        [dpr.piecewise(knots, t, 6, "linear") for t in times], np.interp(times, [0, 3, 6], knots), 1e-6
    )


@pytest.mark.parametrize(("name", "values"), [("CC1", (30, -251.813)), ("CC4", (2, 61.913)), ("CC5", (1, 7.023))])
def test_chasing_cars_matches_its_description(name, values):
    envs = [{"throttle": np.full(20, throttle), "brake": np.zeros(20)} for throttle in (0, 1)]
    np.testing.assert_allclose(
        [dpr.robustness(problems.chasing_cars(name), None, env) for env in envs], values, atol=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single_pendulum_2023", "dp_more", "airplane", "a2c_cartpole"])
def test_thirty_rollouts_falsify_the_published_controllers(data, name):
    assert sum(dpr.falsify(seed, *problems.load(name), 30).found for seed in range(10)) >= 9


@pytest.mark.slow
def test_the_needle_is_found(data):
    assert dpr.falsify(0, *problems.load("ppo_pendulum")).found


def test_a_screen_has_every_corner_early_and_spreads_the_rest_evenly():
    screen, is_free = Screen(block=8, num_corners=100, pulses=None, pulse_period=4), jnp.array([True] * 4 + [False])
    points = np.asarray(screen.ask(KEY, screen.init(KEY, is_free, 1), 1024)[1])[:, :4]
    is_corner = (points % 1 == 0).all(1)
    assert np.flatnonzero(is_corner).tolist() == [*range(8), *range(16, 24)] and len(np.unique(points, axis=0)) == 1024
    assert qmc.discrepancy(points[~is_corner]) < qmc.discrepancy(np.random.default_rng(0).random((1008, 4))) / 5
