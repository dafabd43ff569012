"""The loop as a composition: other parts, the count of rollouts, gradients, lockstep and accelerators."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dpr
from benchmarks.loop import counting
from dpr import loop, prng
from dpr.baselines import LAGRANGIAN, PAPER
from dpr.evidence.status import decide
from tests import toys
from tests.toys import QUICK

KEY = jax.random.key(0)
GRID = np.meshgrid(np.linspace(0, 0.5, 99), np.linspace(0, 1.5, 99))
MANUAL = {"__name__": __name__}
PAGE = re.findall(r"```python\n(.*?)```", (Path(__file__).parent.parent / "docs/parts.md").read_text(), re.DOTALL)[:3]
exec("\n".join(PAGE), MANUAL)


class Shrink(NamedTuple):
    factor: float = 0.9

    def step(self, key, state, evaluator, evidence):
        return state, evaluator, jax.tree.map(lambda w: self.factor * w, evidence.params)


@pytest.mark.slow
def test_the_manuals_parts_repair_under_jit_and_vmap():
    assert all(len(block.strip().splitlines()) <= 30 for block in PAGE)
    parts = MANUAL["NearTheWorst"](), MANUAL["Evolution"](sigma=0.2), MANUAL["BreaksNothing"]()
    algorithm, (problem, policy) = dpr.refinement(*parts, rounds=12, sample=128), toys.cart()
    states, history = jax.jit(jax.vmap(lambda key: algorithm.run(key, problem, policy)))(jax.random.split(KEY, 2))
    for row in range(2):
        best = policy.with_params(jax.tree.map(lambda x, row=row: x[row], states.best.params))
        assert dpr.Status.of(states.status[row]) == "repaired" and toys.cart_peak(best, *GRID).max() <= 1
        searches, repairs = history.is_accepted[row].sum() + 1, states.round[row] - 1
        trials = 64 * np.ceil((256 + np.minimum(32 * (1 + np.cumsum([0, *history.is_accepted[row]])), 128)) / 64)
        assert states.num_rollouts[row] == 256 + 2048 * searches + 16 * 256 * repairs + trials[:repairs].sum()
        assert states.accept[row] == repairs + 1 - searches


def test_a_sweep_crosses_parts_and_their_settings_and_sees_an_edited_part():
    class Scale:
        factor = 1.0

        def step(self, key, state, evaluator, evidence):
            return Shrink(self.factor).step(key, state, evaluator, evidence)

    table = dpr.sweep(*toys.cart(), 1, QUICK, repair=Shrink(), factor=[0.9, 1.4], rounds=[1, 4], samples=500)
    assert list(table["status"]) == ["not repaired"] * 3 + ["repaired"] and list(table["rounds"]) == [1, 4, 1, 4]
    part = Scale()
    table = pd.DataFrame(dpr.sweep(*toys.cart(), 1, QUICK, repair=[part, Shrink(1.4)], samples=500))
    assert table[["repair", "status"]].values.tolist() == [
        ["Scale()", "not repaired"],
        ["Shrink(factor=1.4)", "repaired"],
    ]
    Scale.factor = 1.4
    assert dpr.refine(0, *toys.cart(), QUICK, repair=part, samples=500).status == "repaired"


@pytest.mark.slow
def test_a_sweep_over_a_static_setting_has_the_rows_of_refine():
    table = dpr.sweep(*toys.cart(), 1, QUICK, learned_reward=[True, False], samples=500)
    for row, learned_reward in enumerate(table["learned_reward"].tolist()):
        alone = dpr.refine(0, *toys.cart(), QUICK, learned_reward=learned_reward, samples=500)
        np.testing.assert_array_equal(table.policies[row].params["gain"], alone.policy.params["gain"])
    assert (table.policies[0].params["gain"] != table.policies[1].params["gain"]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repair": Shrink}, "repair must be an object with a step method"),
        ({"accept": len}, "accept must be an object with a step method"),
        ({"repair": Shrink(), "anchor": 0.0}, "setting 'anchor'"),
        (
            {"repair": type("Forgetful", (), {"step": lambda *args: (None, 0)})()},
            "Forgetful.step must return its state",
        ),
    ],
)
def test_a_part_that_does_not_fit_is_named(settings, message):
    with pytest.raises(dpr.InputError, match=message):
        dpr.refine(0, *toys.cart(), QUICK, **settings)


def test_the_config_is_the_default_composition():
    assert dpr.config.compose(dpr.Config()).settings == dpr.refinement().settings
    assert set(vars(dpr.Config())) == set(dpr.refinement().settings) - {
        "repair",
        "accept",
        "method",
        "guided_steps",
        "demonstrations",
    }


@pytest.mark.parametrize(
    ("lowest", "is_changed", "is_violated_at_start", "status"),
    [
        (1e-38, False, False, "already safe"),
        (1.0, True, False, "repaired"),
        (-1e-38, True, False, "improved"),
        (-1.0, False, False, "not repaired"),
        (-np.inf, True, False, "simulator diverged"),
        (-1.0, True, True, "violated at time 0"),
    ],
)
def test_the_status_follows_from_three_facts(lowest, is_changed, is_violated_at_start, status):
    assert dpr.Status.of(decide(*map(np.array, (lowest, is_changed, is_violated_at_start)))) == status


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [QUICK, LAGRANGIAN.replace(screen=4096), PAPER.replace(rollouts=32)], ids=["dpr", "lagrangian", "paper"]
)
def test_every_rollout_of_a_call_is_counted(config):
    (problem, policy), calls = toys.cart(), []
    result = dpr.refine(0, counting(problem, calls), policy, config, samples=300, rounds=6, sample=128)
    jax.effects_barrier()
    assert result.num_rollouts == sum(calls) > result.history["num_rollouts"][-1]
    assert result.harm.box.after < result.harm.box.before / 4


@pytest.mark.slow
def test_seeds_in_lockstep_execute_little_more_than_the_slowest_needs():
    (problem, policy), calls = toys.cart(limit=0.8), []
    config, keys = dpr.Config(screen=2**15, sample=64, search="halton", step_size=0.02), jax.random.split(KEY, 16)
    states, history = jax.jit(jax.vmap(lambda key: loop.run(key, counting(problem, calls), policy, config)))(keys)
    jax.effects_barrier()
    assert len(np.unique(states.round)) > 2 and (states.status == dpr.Status.REPAIRED.code).all()
    assert states.num_rollouts.sum() <= sum(calls) <= 1.5 * 16 * states.num_rollouts.max()
    # Waiting for the others changes nothing.
    for row in (states.round.argmin(), states.round.argmax()):
        alone = dpr.refine(keys[row], problem, policy, config, samples=128).history
        np.testing.assert_array_equal(history.num_rollouts[row][history.is_run[row]], alone["num_rollouts"])
        assert history.is_run[row].tolist() == (np.arange(64) < len(alone["round"])).tolist()


@pytest.mark.slow
def test_the_gradient_in_every_traced_setting_matches_finite_differences():
    with jax.enable_x64(True):
        problem, policy = toys.cart(limit=0.85)
        config = QUICK.replace(rounds=4, updates=2, screen=256, entropy=0.1, max_step=0.01, budget=1e9)

        def score(config):
            state, history = loop.run(KEY, problem, policy, config)
            best = policy.with_params(state.best.params)
            return dpr.robustness(problem, best, {"x": 0.5, "v": 1.5}, temperature=0.05), history.is_accepted

        both = jax.jit(jax.value_and_grad(score, has_aux=True))
        (_, decisions), gradient = both(config)
        assert decisions.sum() > 1
        for name in (field.name for field in dataclasses.fields(config) if not field.metadata.get("static")):
            (up, same), (down, too) = (
                both(config.replace(**{name: getattr(config, name) + h}))[0] for h in (1e-7, -1e-7)
            )
            assert (decisions == same).all() and (decisions == too).all()
            assert float(getattr(gradient, name)) == pytest.approx(float(up - down) / 2e-7, rel=1e-3, abs=2e-8), name
            assert (getattr(gradient, name) == 0) == (name == "return_tolerance"), name


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_loop_lowers_for_an_accelerator_with_no_host_callback(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)  # for the sizes and the branches that it would get
    jax.clear_caches()
    problem, policy = dpr.tasks.load("cartpole")
    run = jax.jit(jax.vmap(lambda seed: loop.run(jax.random.key(seed), problem, policy)[0].best.params))
    text = jax.export.export(run, platforms=[platform])(np.arange(4)).mlir_module()
    jax.clear_caches()
    assert "stablehlo.while" in text and not re.search(r"@\w*callback|stablehlo\.(infeed|outfeed|send|recv)", text)


def test_dprs_keys_give_uniform_and_independent_draws():
    @jax.jit
    def draws(seeds):
        keys = jax.vmap(lambda seed: jax.random.split(prng.derive(jax.random.key(seed), 1), 8))(seeds)
        return jax.vmap(lambda key: jax.random.uniform(key, (4096,)))(keys.ravel())

    x = np.asarray(draws(np.arange(8)))
    assert stats.kstest(x.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(x) - np.eye(64)).max() < 4.5 / 64
    for first, second in ((x[:, 1:], x[:, :-1]), (x[1:], x[:-1])):
        assert stats.chisquare(np.histogram2d(first.ravel(), second.ravel(), 32)[0].ravel()).pvalue > 1e-3


def test_only_the_evaluator_runs_the_simulator():
    root = Path(inspect.getfile(dpr)).parent
    callers = {file for file in root.rglob("*.py") if re.search(r"\b(rollout|outcome)\(", file.read_text("utf-8"))}
    assert {file.relative_to(root).parts[0] for file in callers} == {"evaluate", "rollout.py"}


@pytest.mark.exhaustive
def test_a_sweep_on_an_accelerator_runs_in_lockstep_and_agrees_with_one_on_a_cpu(monkeypatch):
    def sweep():
        return dpr.sweep(*toys.cart(), 2, QUICK, limit=[1.0, 2.0], samples=512)

    alone = sweep()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # the CPU takes an accelerator's branches
    together = sweep()
    assert list(together["status"]) == list(alone["status"]) == ["repaired", "already safe"] * 2
    for name in ("rounds", "failure_rate_before", "failure_rate_after", "robustness_after", "drift"):
        np.testing.assert_allclose(together[name], alone[name], rtol=0.01, err_msg=name)
    assert (together["num_rollouts"] < alone["num_rollouts"]).all()
