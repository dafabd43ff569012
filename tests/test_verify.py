import dataclasses

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import dpr
from benchmarks import arch, problems
from dpr.verification.cells import Cells, partition
from dpr.workflows import prove
from tests import toys

pytestmark = pytest.mark.filterwarnings("ignore:no effect")


def prover_alone(problem, policy=None, timeout=60, **options):
    """The verdict with no search, and with the one sample that cannot be turned off."""
    return dpr.verify(0, problem, policy, timeout, search=False, samples=1, **options)


def briefly(problem, policy=None):
    prove.bounder(problem, policy)  # compiled first, so that the time goes to cells
    return prover_alone(problem, policy, timeout=1)


def test_a_proof_has_a_tight_lower_bound_and_leaves_the_precision_alone():
    problem, policy = toys.cart(limit=1.3)
    verdict = dpr.verify(0, problem, policy)
    assert verdict.status == "proved" and verdict.proved_volume == 1 and verdict.counterexample is None
    assert verdict.lower_bound == pytest.approx(1.3 - toys.cart_peak(policy, 0.5, 1.5), abs=1e-5)
    assert "as it executes" in verdict.claim and not jax.config.jax_enable_x64


def test_a_violation_replays_and_the_bound_covers_the_true_rate():
    problem, policy = toys.cart()
    verdict = dpr.verify(0, problem, policy)
    assert verdict.status == "falsified" and dpr.robustness(problem, policy, verdict.counterexample.env) < 0
    rate = (toys.cart_peak(policy, *np.meshgrid(np.linspace(0, 0.5, 999), np.linspace(0, 1.5, 999))) > 1).mean()
    assert rate < verdict.failure_bound < 1.2 * rate


IN_CI = ("acc", "tora_remain", "nav_standard")  # of the ARCH instances: two that need one cell, and one that needs many
NEVER_PROVED = {
    "a billionth": (lambda a: jnp.where((jnp.abs(a - 0.3137) < 5e-4).all(), -1.0, 1.0), "always (y >= 0)"),
    "NaN": (lambda a: 1 + jnp.sqrt(jnp.abs(a[0] - 0.3137) - 1e-7), "always (y >= 0)"),
    "hidden NaN": (lambda a: jnp.maximum(jnp.log(jnp.abs(a[0] - 0.3137) - 1e-7), 1), "always (y >= 0)"),
    "overflow": (lambda a: jnp.exp(88.8 * a[0]) / (1 + jnp.exp(88.8 * a[0])), "always (y >= -9)"),
    "passing overflow": (lambda a: jnp.tanh(a[0] * 1e20 * 3.41e18 - a[0] * 1e20 * 3.41e18), "always (y >= -9)"),
    "underflow": (lambda a: jnp.exp(-110 * a[0]) / jnp.exp(-110 * a[0]), "always (y >= -9)"),
    "tie": (lambda a: jnp.maximum(a[0] - 1e-9, 0), "always (y > 0)"),
    "negated tie": (lambda a: jnp.maximum(a[0] - 1e-9, 0), "always not (y <= 0)"),
}


@pytest.mark.parametrize("name", NEVER_PROVED)
def test_what_must_never_be_proved(name):
    verdict = briefly(toys.static(*NEVER_PROVED[name], a=([0, 0, 0], 1)))
    assert verdict.status == "unknown" and len(verdict.proof.undecided.low)


@pytest.mark.slow
def test_the_prover_leads_the_search_to_a_billionth_of_the_box():
    verdict = dpr.verify(0, toys.static(*NEVER_PROVED["a billionth"], a=([0, 0, 0], 1)))
    assert verdict.status == "falsified" and verdict.num_failures == 0
    np.testing.assert_allclose(verdict.counterexample.env["a"], 0.3137, atol=6e-4)


def test_a_tie_that_holds_is_proved():
    verdict = prover_alone(toys.static(lambda a: jnp.clip(3 * a, -1, 1), "always (abs(y) <= 1)", a=(-1, 1)))
    assert verdict.status == "proved" and verdict.lower_bound == 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda key, a: 1e-9 * jax.random.normal(key), "random"), (lambda key, a: jax.lax.lgamma(a), "'lgamma'")],
)
def test_what_cannot_be_bounded_is_named(function, reason):
    system = dpr.System(
        lambda env, key: (0.0, key), lambda s, u, env: (function(s[1], env["a"]), s[1]), lambda s: {"y": s[0]}, 1, 2
    )
    verdict = dpr.verify(0, dpr.Problem(system, dpr.Box(a=(1, 2)), "always (y > -9)"), samples=1000, search=False)
    assert verdict.status == "unknown" and reason in verdict.reason
    assert verdict.failure_bound == pytest.approx(1 - 0.01**0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        "always[0,0.5] eventually[0,0.3] (x < 0.3 or action > 0)",
        "always (return > -3 and (x > 0 -> once[0,0.2] reward < -0.1))",
        "always[0.1,1] (abs(x - (prev x)) < 0.08)",
        "(x > -0.5) until (abs(x) < 0.1)",
    ],
)
def test_cell_bounds_hold_with_done_a_discrete_action_and_a_held_one(spec):
    def step(s, action, env):
        return jnp.stack(
            [s[0] + 0.1 * s[1], s[1] + 0.1 * (jnp.array([-1.0, 0, 1])[action] + env["wind"] * jnp.sin(s[0]))]
        )

    system = dpr.System(
        lambda env, key: env["s"],
        step,
        lambda s: {"x": s[0]},
        0.1,
        11,
        hold=2,
        reward=lambda s, a, n: -jnp.abs(n[0]),
        done=lambda s: s[0] > 0.9,
    )
    problem = dpr.Problem(system, dpr.Box(s=([-1, -1], 1), wind=(0, 0.5)), spec)
    policy = dpr.Policy(
        lambda w, s: w @ s + jnp.array([0, 0.2, 0]), np.array([[1, 1], [0, 0], [-1, -1.0]]), discrete=True
    )
    rng = np.random.default_rng(0)
    low, widths = rng.random((200, 3)) * 0.8, np.repeat([1e-6, 0.01, 0.05, 0.2], 50)[:, None]
    lower = prove.bounder(problem, policy)(Cells(low, low + widths))[0]
    points = low[:, None] + widths[:, None] * rng.random((200, 50, 3))
    least = jax.jit(jax.vmap(jax.vmap(lambda p: dpr.robustness(problem, policy, problem.box.env(p)))))(points).min(1)
    assert (lower <= least + 1e-5).all() and np.median((least - lower)[:50]) < 1e-4


def test_saved_cells_are_checked_again_and_not_trusted():
    problem = toys.static(lambda a: jnp.sin(9 * a[0]) * a[1] - a[0] * a[1] + 1.7, a=([0, 0], 1))
    cells = prover_alone(problem).proof.proved
    assert len(cells.low) > 1 and len(prover_alone(problem, cells=cells).proof.proved.low) == len(cells.low)
    worse = problem.replace(box=dpr.Box(a=([0, 0], 2)))
    assert prover_alone(worse, timeout=1, cells=cells.take(slice(1))).status == "unknown"
    for hints in (cells.take(slice(1, None)), Cells(*np.random.default_rng(0).random((2, 9, 2))), cells.take(slice(0))):
        assert partition(hints, np.ones(2, bool)).volume == 1


def test_what_holds_only_in_real_arithmetic_is_not_proved():
    problem = toys.static(lambda a: jnp.floor(a + 2.0**25) - 2.0**25, "always (y >= 0.5)", a=(1.1, 1.9))
    assert dpr.verify(0, problem).status == "falsified"
    assert briefly(problem).status == "unknown"


def test_nan_weights_are_falsified():
    problem, policy = toys.cart(limit=9.0)
    broken = policy.with_params(policy.params | {"bias": jnp.full(1, jnp.nan)})
    assert "not finite" in dpr.verify(0, problem, broken).reason
    assert briefly(problem, broken).proved_volume == 0


@pytest.mark.slow
def test_the_prover_works_in_float64_mode_too():
    with jax.enable_x64(True):
        problem, policy = toys.cart(limit=1.3)
        assert (
            prover_alone(problem.replace(system=dataclasses.replace(toys.CART, horizon=15)), policy).status == "proved"
        )


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow if n in IN_CI else pytest.mark.exhaustive) for n in arch.SAFE],
)
def test_the_safe_arch_instances_are_proved(data, name):
    problem, policy = arch.instance(name)
    verdict = dpr.verify(0, problem, policy, timeout=600)
    at_worst_start = dpr.robustness(problem, policy, {"x": arch.reference(name)["argmin"]})
    assert verdict.status == "proved" and 0 <= verdict.lower_bound <= at_worst_start + 1e-5


@pytest.mark.exhaustive
def test_the_swing_up_is_never_proved(data):
    verdict = prover_alone(*problems.load("ppo_pendulum"), timeout=60)
    assert verdict.status == "unknown" and 0.5 < verdict.proved_volume < 1


def test_a_large_fused_matrix_product_is_computed_correctly():
    """jax 0.10.2 gets this wrong on a CPU."""
    rng = np.random.default_rng(0)
    table, centres = np.float32(rng.random((2304, 5))), np.float32(rng.random((128, 5)))

    def distance(scale, xp=jnp):
        rows, others = table * scale[None], centres * scale[None]
        squares = xp.square(rows).sum(1)[:, None] + xp.square(others).sum(1)[None] - 2 * rows @ others.T
        return (xp.exp(-xp.maximum(squares, 0)) @ centres[:, 0])[2000]

    problem, scale = toys.static(distance, "always (y <= 0)", scale=([1] * 5, 2)), np.float32([1, 2, 1.5, 1, 2])
    for run in (dpr.robustness, jax.jit(dpr.robustness)):
        assert run(problem, None, {"scale": scale}) == pytest.approx(-distance(scale, np), rel=1e-4)
    found = dpr.falsify(0, problem, None, 1, method="corners")
    assert found.runs.score[0] == pytest.approx(-distance(found.env["scale"], np), rel=1e-4)


@pytest.mark.parametrize("package", [jax, jaxlib])
@pytest.mark.parametrize("version", ["0.10.2", "0.11.0"])
def test_a_release_of_jax_that_miscompiles_stops_dpr(package, version, monkeypatch):
    (problem, policy), robustness = toys.cart(), dpr.robustness
    monkeypatch.setattr(package, "__version__", version)
    for use in (lambda: dpr.verify, lambda: robustness(problem, policy, {"x": 0, "v": 0})):
        with pytest.raises(RuntimeError, match=f"{package.__name__} {version} miscompiles.*pip install"):
            use()


def test_nothing_is_proved_on_a_device_whose_rounding_is_not_covered(monkeypatch):
    problem = toys.static(lambda a: a + 1, a=(0, 1))
    assert dpr.verify(0, problem, None, samples=16, search=False).status == "proved"
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    verdict = dpr.verify(0, problem, None, samples=16, search=False)
    assert verdict.status == "unknown" and "JAX_PLATFORMS=cpu" in verdict.reason


@pytest.mark.slow
def test_a_failing_run_that_does_not_replay_is_reported():
    def fickle(a):  # it fails in a batch only
        return jax.pure_callback(lambda a: a + 1 - 3 * a.ndim, a, a, vmap_method="expand_dims")

    problem = toys.static(fickle, a=(0, 1))
    found, verdict = dpr.falsify(0, problem, None, 8, method="uniform"), dpr.verify(0, problem, samples=8, timeout=1)
    assert not found.found and found.unconfirmed[0].robustness < 0 and "not when replayed alone" in repr(found)
    assert verdict.status == "unknown" and verdict.unconfirmed and "not when replayed alone" in verdict.reason


def test_a_finite_horizon_never_proves_a_rule_for_all_time():
    system = dpr.System(lambda env, key: env["x"], lambda x, a, env: x + 0.1, lambda x: {"x": x}, 0.1, 5)

    def verdict(spec):
        return prover_alone(dpr.Problem(system, dpr.Box(x=(0, 0.4)), spec))

    for spec in ("always[0.1,{}] (x <= 1)", "not eventually[0.1,{}] (x > 1)"):
        assert verdict(spec.format("end")).status == "proved"
        endless = verdict(spec.format("inf"))
        assert (endless.status, endless.proved_volume, endless.lower_bound) == ("unknown", 0, -np.inf)
        assert "all time" in endless.reason and "100% of the box is safe for the first 0.5 s" in endless.reason
    assert dpr.verify(0, dpr.Problem(system, dpr.Box(x=(0, 0.6)), "always[0,inf] (x <= 1)")).status == "falsified"


def test_a_policy_that_is_a_lookup_table_is_proved_in_one_cell():
    system = dpr.System(lambda env, key: env["x"], lambda x, u, env: x + u, lambda x: {"x": x}, 1.0, 3)
    policy = dpr.Policy(lambda w, x: jnp.interp(x, jnp.array([-1, -0.3, 0.4, 1]), w), np.array([0.5, 0.2, -0.2, -0.5]))
    verdict = prover_alone(dpr.Problem(system, dpr.Box(x=(-1, 1)), "always[3,3] (abs(x) <= 0.5)"), policy)
    assert verdict.status == "proved" and len(verdict.proof.proved.low) == 1
