import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dpr
from dpr import loop
from dpr.accept import Backtracking, backtracking
from dpr.config import compose
from dpr.evidence.evidence import _compare
from dpr.workflows.progress import Progress
from tests import toys
from tests.toys import QUICK

GRID = np.meshgrid(np.linspace(0, 0.5, 200), np.linspace(0, 1.5, 200))


def refine(seed=0, problem=None, **settings):
    return dpr.refine(seed, *(problem or toys.cart()), QUICK, samples=2000, **settings)


@pytest.fixture(scope="module")
def result():
    return refine()


def test_a_repair_holds_on_an_independent_simulator(result):
    assert result.status == "repaired" and not result.remaining and not result.unresolved
    assert toys.cart_peak(result.policy, *GRID).max() <= 1 < toys.cart_peak(result.original, *GRID).max()
    assert all(toys.cart_peak(result.original, e.env["x"], e.env["v"]) > 1 for e in result.counterexamples)
    assert len(result.counterexamples) > 4


def test_the_harm_section_matches_an_independent_simulator(result):
    harm, rate = result.harm, (toys.cart_peak(result.original, *GRID) > 1).mean()
    assert harm.box.fixed / 2000 == pytest.approx(rate, abs=4 * (rate / 2000) ** 0.5)
    assert (harm.box.still_failing, harm.box.newly_broken) == (0, 0) and harm.wider.before / 500 > rate
    assert harm.return_change.mean == pytest.approx(harm.return_after.mean - harm.return_before.mean, abs=1e-4)
    assert 0 < harm.drift < 1 and "newly broken" in repr(result)


def test_accepted_steps_improve_and_the_history_is_a_table(result):
    accepted = pd.DataFrame(result.history).query("is_accepted")
    assert len(accepted) and (accepted.shortfall_after < accepted.shortfall_before).all()


def test_new_keys_bounds_weights_and_rates_do_not_compile_again(result, caplog):
    problem, policy = toys.cart(limit=1.05, speed=1.6)
    policy = policy.with_params(jax.tree.map(lambda w: 0.9 * w, policy.params))
    with jax.log_compiles():
        again = dpr.refine(1, problem, policy, QUICK, samples=2000, entropy=0)
    assert again.status == "repaired" and not [line for line in caplog.messages if "Compiling" in line]


@pytest.mark.parametrize(
    "units",
    [{name: scale} for name in ("signal_unit", "action_unit", "reward_unit") for scale in (1e3, 1e-3)]
    + [{"bonus": 10.0}],
    ids=str,
)
def test_units_change_no_outcome(result, units):
    scaled = refine(problem=toys.cart(**units))
    assert (scaled.status, scaled.num_rollouts) == (result.status, result.num_rollouts)
    gain = scaled.policy.params["gain"] / units.get("action_unit", 1)
    np.testing.assert_allclose(gain, result.policy.params["gain"], rtol=0.02)


def test_a_safe_policy_comes_back_untouched():
    result = refine(problem=toys.cart(limit=2.0))
    assert result.status == "already safe" and result.policy is result.original and result.harm.drift == 0


def test_a_start_that_is_already_a_violation_is_told_apart():
    result = refine(problem=toys.cart(limit=0.4))
    assert result.status == "violated at time 0" and result.policy is result.original


def test_a_diverging_simulator_is_told_apart():
    result = refine(problem=toys.cart(action_unit=0.0))
    assert result.status == "simulator diverged" and result.harm.box.after == 2000
    assert np.isfinite(result.policy.params["gain"]).all()


@pytest.mark.parametrize("settings", [{}, {"step_size": 50.0}, {"step_size": 0.0}], ids=str)
def test_an_impossible_rule_says_what_still_fails_and_does_no_harm(settings):
    result = refine(problem=toys.cart(limit=0.55), **settings)  # the first step cannot be steered
    assert result.status in (("not repaired",) if settings.get("step_size") == 0 else ("improved", "not repaired"))
    assert result.harm.box.after <= result.harm.box.before and np.isfinite(result.policy.params["gain"]).all()
    assert "failures have moved" not in repr(result)
    (part,) = result.unresolved
    assert part.clause == "always (x <= limit)" and part.region["v"][1] > 1.4
    assert all(dpr.robustness(result.problem, result.policy, e.env) < 0 for e in result.remaining) and result.remaining


@pytest.mark.slow
def test_a_result_whose_failures_only_move_says_so():
    class Overshoot:
        def step(self, key, state, evaluator, evidence):
            return state, evaluator, jnp.float32(-0.3)

    system = dpr.System(lambda env, key: env["x"], lambda x, shift, env: x + shift, lambda x: {"x": x}, 1.0, 1)
    problem = dpr.Problem(system, dpr.Box(x=(0, 1)), "always[1,1] (-0.2 <= x <= 0.7)")
    policy = dpr.Policy(lambda shift, x: shift, 0.0)  # it fails above 0.7, and the candidate below 0.1
    result = dpr.refine(0, problem, policy, QUICK, repair=Overshoot(), rounds=2, samples=2000)
    assert result.status == "improved" and result.harm.box.still_failing == 0
    assert "failures have moved" in repr(result) and "raise rounds" in repr(result)


def test_the_repair_is_proved(result):
    verdict = refine(prove=True).verdict
    assert verdict.status == "proved" and verdict.lower_bound > 0


@pytest.mark.slow
def test_a_failure_that_the_search_missed_reopens_the_repair():
    problem, policy = toys.cart()
    spike = dataclasses.replace(
        toys.CART,
        init=lambda env, key: (
            toys.CART.init(env, key) | {"v": env["v"] + 1.2 * (abs(env["x"] - 0.4137) + abs(env["v"] - 0.3) < 1e-4)}
        ),
    )
    problem = problem.replace(system=spike, box=toys.cart(speed=0.5)[0].box)
    result = dpr.refine(0, problem, policy, QUICK, prove=True, samples=2000, return_tolerance=1.0, timeout=120)
    assert result.history["robustness"][0] > 0 and result.status == "repaired" and result.verdict.status == "proved"
    assert toys.cart_peak(result.policy, 0.4137, 1.5) < 1


@pytest.mark.slow
def test_the_pure_loop_runs_under_jit_and_vmap_and_stops_changing():
    problem, policy = toys.cart()
    run = jax.jit(jax.vmap(lambda key: loop.run(key, problem, policy, QUICK)))
    assert "callback" not in str(run.trace(keys := jax.random.split(jax.random.key(0), 2)).jaxpr)
    states, history = run(keys)
    assert [dpr.Status.of(code) for code in states.status] == ["repaired"] * 2
    assert not history.is_run[:, -2:].any() and (history.params["gain"][:, -2] == states.best.params["gain"]).all()
    assert (states.best.params["gain"][0] != states.best.params["gain"][1]).any()


def test_each_row_of_a_sweep_is_the_run_made_alone():
    table = dpr.sweep(*toys.cart(), [3, 4], QUICK, entropy=[0.0, 0.1], limit=[1.0, 2.0], anchor=0.01, samples=2000)
    frame = pd.DataFrame(table)
    assert len(frame) == 8 and set(frame.query("limit == 2").status) == {"already safe"}
    for index, row in frame.query("limit == 1").iterrows():
        alone = refine(int(row.seed), entropy=row.entropy, anchor=0.01)
        assert (row.status, row.num_rollouts, row.failure_rate_after) == (alone.status, alone.num_rollouts, 0)
        np.testing.assert_array_equal(table.policies[index].params["gain"], alone.policy.params["gain"])


@pytest.mark.slow
def test_a_row_of_a_sweep_is_not_clean_when_fresh_samples_fail():
    problem, policy = toys.cart(limit=1.15)  # only a sliver fails, beside the corner that is moved away here
    fast = dataclasses.replace(toys.CART, init=lambda env, key: toys.CART.init(env | {"v": env["v"] * 7 % 1.5}, key))
    problem, blind = problem.replace(system=fast), QUICK.replace(screen=1, sample=16, chunk=32, rounds=1)
    table = dpr.sweep(problem, policy, 6, blind, samples=20_000)
    alone = [dpr.refine(seed, problem, policy, blind, samples=20_000) for seed in range(6)]
    assert list(table["status"]) == [result.status for result in alone] == ["not repaired"] * 6
    assert any(result.history["robustness"][0] > 0 for result in alone)  # the loop itself saw nothing


def test_a_reward_that_was_not_learned_is_neither_returned_nor_drawn(result):
    safe = refine(problem=toys.cart(limit=2.0))
    for use in (lambda: safe.reward, lambda: dpr.plot.reward(safe)):
        with pytest.raises(dpr.InputError, match="no reward was learned"):
            use()
    assert np.isfinite(result.reward(jnp.ones(2), jnp.ones(1), 0.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"learned_reward": False, "search": "cross_entropy"}, {"gradient": "simulator"}], ids=str
)
def test_parts_can_be_swapped(settings):
    result = refine(**settings)
    assert toys.cart_peak(result.policy, *GRID).max() <= 1
    with pytest.raises(dpr.InputError, match="no reward was learned"):
        result.reward(jnp.ones(2), jnp.ones(1), 0.0)


@pytest.mark.slow
def test_demonstrations_shape_the_learned_reward():
    problem, policy = toys.cart()
    expert = policy.with_params({"gain": jnp.array([[-1.0, -3.0]]), "bias": jnp.zeros(1)})
    envs = problem.box.sample(jax.random.key(0), 16)
    shown = jax.vmap(lambda env: dpr.simulate(problem, expert, env).decisions)(envs)
    result = refine(demonstrations=dpr.Demonstrations(envs, shown.obs, shown.action))
    own = jax.vmap(lambda env: dpr.simulate(problem, policy, env).decisions)(envs)
    along = jax.vmap(jax.vmap(result.reward), (0, 0, None))
    rewards = [along(runs.obs, runs.action, jnp.arange(20) / 20).mean() for runs in (shown, own)]
    assert result.status == "repaired" and rewards[0] > rewards[1]
    with pytest.raises(dpr.InputError, match=r"shape \(16, 20, 1\)"):
        refine(demonstrations=dpr.Demonstrations(envs, shown.obs, shown.action[:, 1:]))


def test_acceptance_counts_ties_the_return_floor_and_the_step_cap():
    problem, policy = toys.cart()
    evidence, tiny = loop.init(jax.random.key(0), problem, policy, QUICK).evidence, np.finfo(np.float32).tiny
    runs = dpr.Evaluator.of(problem, policy, QUICK.chunk).run(policy.params, *evidence.cases[:2])[1]

    def is_accepted(old, new, loss=0.0):
        before, after = (np.float32([[first]] + [[1]] * (len(runs.scores) - 1)) for first in (old, new))
        total = runs.total - np.float32(loss) * evidence.reference.scales.total
        trial = _compare(evidence._replace(scores=before), runs._replace(scores=after, total=total))
        search = backtracking._Search(np.int32(0), np.True_, trial)
        return (
            Backtracking()._judge(backtracking.BacktrackingState(1.0, 0.0, 0), evidence, search, trial).kept.is_accepted
        )

    assert is_accepted(-tiny, tiny) and not is_accepted(tiny, -tiny) and not is_accepted(-1, -np.inf)
    assert is_accepted(-1, 1, loss=0.3) and not is_accepted(-1, 1, loss=0.34)
    for halvings, length in ((0, 2.5), (2, 0.625)):
        step = backtracking.shortened(np.float32([30, 4]), np.float32([3, 4]), 0.5, halvings) - [3, 4]
        np.testing.assert_allclose(step, [length, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"entropi": 1}, "did you mean 'entropy'"),
        ({"noise": 0}, "noise must"),
        ({"rounds": 0}, "rounds must"),
        ({"search": "bays"}, "'bayes'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(dpr.InputError, match=message):
        refine(**settings)


def test_train_finds_the_best_gain():
    system = dpr.System(
        lambda env, key: env["x"], lambda x, u, env: x + u, lambda x: {}, 1.0, 1, reward=lambda x, u, y: -(y**2) - u**2
    )
    policy, returns = dpr.train(0, system, dpr.Box(x=(-1, 1)), dpr.Policy(jnp.multiply, 0.0), 100)
    assert policy.params == pytest.approx(-0.5, abs=0.03) and returns[-1] > returns[0]


def test_a_clean_result_stays_clean_when_a_wider_margin_cannot_be_had():
    evaluator = dpr.Evaluator.of(*toys.cart(limit=1.3), QUICK.chunk)
    run = Progress(jax.random.key(0), evaluator, compose(QUICK).replace(margin=5.0, step_size=0.0).checked())
    state = run.finish(False)
    assert run.reopen(
        evaluator.run(state.best.params, state.evidence.cases.points[:4], state.evidence.cases.keys[:4])[1]
    )
    assert run.state.is_running and dpr.Status.of(run.finish(False).status) == "already safe" and run.state.round == 5


@pytest.mark.slow
def test_the_learned_danger_is_where_the_wall_is_and_is_saved(result, tmp_path, no_pictures):
    reward = dpr.load_run(dpr.save_run(result, tmp_path / "run")).reward
    fast, slow, brake = jnp.array([0.6, 1.3]), jnp.array([0.2, 0.3]), jnp.array([-3.0])
    assert reward.danger(fast) == result.reward.danger(fast) > reward.danger(slow) + 0.3
    assert reward(fast, brake, 0.1) == result.reward(fast, brake, 0.1) > reward(fast, 0 * brake, 0.1)
    (dots,) = dpr.plot.danger(result, 0, 1).collections
    reach = dots.get_offsets() @ [1, 0.5]  # about how far the cart will go
    assert np.corrcoef(reach, dots.get_array())[0, 1] > 0.5
