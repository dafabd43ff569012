"""Every host call judges the problem as it is now, and an unchanged one compiles nothing."""

import dataclasses
import random
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from dpr import stl
from dpr.evaluate.snapshot import freeze
from tests import toys

BOX = dpr.Box(x=(1, 2))
START = {"x": 1.0}


def plant(step, spec="always (x <= 10)", **more):
    return dpr.Problem(dpr.System(lambda env, key: env["x"], step, lambda x: {"x": x}, 1.0, 1, **more), BOX, spec)


def compilations(caplog):
    return [line for line in caplog.messages if "Compiling" in line]


def adding(read):
    """Ways to write `x + read()`. JAX has a cache for most of them."""

    def add(x):
        return x + read()

    def body(x, _):
        return add(x), None

    def called_back(x):
        push = read()
        return jax.pure_callback(lambda y: y + np.float32(push), x, x)

    custom = jax.custom_jvp(add)
    custom.defjvp(lambda xs, tangents: (custom(*xs), tangents[0]))
    return {
        "plain": add,
        "jit": jax.jit(add),
        "inlined jit": jax.jit(add, inline=True),
        "scan": lambda x: jax.lax.scan(body, x, length=1)[0],
        "while": lambda x: jax.lax.while_loop(lambda y: y < 1.5, add, x),
        "cond": lambda x: jax.lax.cond(x > 0, add, jnp.negative, x),
        "checkpoint": jax.checkpoint(add),
        "custom derivative": custom,
        "callback": called_back,
    }


@pytest.mark.parametrize("form", adding(None))
def test_a_changed_number_is_seen_however_it_is_wrapped(form):
    holder = types.SimpleNamespace(push=1.0)
    function = adding(lambda: holder.push)[form]
    problem = plant(lambda x, action, env: function(x))
    for holder.push in (1.0, 4.0, 1.0):
        assert dpr.robustness(problem, None, START) == 9 - holder.push


@pytest.mark.parametrize("form", ["plain", "jit", "scan"])
def test_an_array_that_is_written_to_is_seen_and_a_snapshot_keeps_its_own(form):
    table = np.zeros(5000, np.float32)  # long enough that its printed form leaves the middle out
    function = adding(lambda: jnp.sum(table))[form]
    problem = plant(lambda x, action, env: function(x))
    before = freeze(problem, None)
    table[2500] = 3
    assert dpr.robustness(problem, None, START) == 6
    assert dpr.robustness(*before, START) == 9


@pytest.mark.parametrize("part", ["init", "signals", "observe", "reward", "done", "policy", "predicate"])
def test_every_function_of_a_problem_is_traced_anew(part):
    knobs = dict.fromkeys(["init", "signals", "observe", "reward", "done", "policy", "predicate"], 0.0)
    system = dpr.System(
        init=lambda env, key: env["x"] + knobs["init"],
        step=lambda x, action, env: x + action,
        signals=lambda x: {"x": x + knobs["signals"]},
        dt=1.0,
        horizon=1,
        observe=lambda x: x + knobs["observe"],
        reward=lambda *_: 1 + knobs["reward"],
        done=lambda x: x < 1.5 * knobs["done"],
    )
    rule = stl.always(stl.predicate(lambda s: 10 - s["x"] - s["return"] - knobs["predicate"]))
    problem, policy = dpr.Problem(system, BOX, rule), dpr.Policy(lambda w, x: w * x + knobs["policy"], 1.0)
    assert dpr.robustness(problem, policy, START) == 7
    knobs[part] = 1.0
    assert dpr.robustness(problem, policy, START) == {"init": 5, "done": 9}.get(part, 6)


def test_a_monitor_calls_its_predicates_as_they_are_now():
    limit = [1.0]
    rule = stl.always(stl.predicate(lambda s: limit[0] - s["x"]))
    for limit[0] in (1.0, 5.0):
        assert stl.evaluate(rule, {"x": [0.0, 2.0]})[0] == limit[0] - 2


def test_a_verdict_follows_an_agent_and_an_unchanged_one_compiles_nothing(caplog, tmp_path, no_pictures):
    class Agent:
        weights = np.float32([1.0])

        def act(self, x):
            return jnp.sum(self.weights * x)

    def verdict():  # of a new problem, with new functions
        return dpr.verify(0, plant(lambda x, action, env: x + action), agent.act, samples=8)

    agent = Agent()
    first = verdict()
    with jax.log_compiles():
        assert verdict().status == first.status == "proved" and not compilations(caplog)
    agent.weights[0] = 9
    assert verdict().status == "falsified"
    assert dpr.load_run(dpr.save_run(first, tmp_path)).policy(jnp.float32(2)) == 2  # as it was proved


def test_a_jitted_policy_is_saved_as_it_is_now(tmp_path):
    gain = [1.0]
    policy = dpr.Policy(jax.jit(lambda w, x: gain[0] * w * x), 1.0)
    for gain[0] in (1.0, 3.0):
        dpr.save_policy(policy, tmp_path / "policy.onnx", jnp.ones(()))
        assert dpr.load_policy(tmp_path / "policy.onnx")(jnp.ones(())) == gain[0]


@pytest.mark.slow
def test_training_follows_the_simulator():
    target = [1.0]
    system = plant(lambda x, action, env: action, reward=lambda x, action, y: -((y - target[0]) ** 2)).system
    for target[0] in (1.0, -1.0):
        policy, _ = dpr.train(0, system, BOX, dpr.Policy(lambda w, x: w + 0 * x, 0.0), 60)
        assert policy.params == pytest.approx(target[0], abs=0.1)


def test_a_signal_that_stops_being_a_truth_value_is_refused():
    kind = [bool]
    system = dpr.System(lambda env, key: env["x"], lambda x, a, env: x, lambda x: {"ok": (x < 0).astype(kind[0])}, 1, 1)
    problem, kind[0] = dpr.Problem(system, BOX, "always ok"), float
    with pytest.raises(dpr.InputError, match="not a truth value"):
        dpr.verify(0, problem)


def test_conditions_arrive_in_the_order_of_the_box():
    system = dpr.System(lambda env, key: jnp.stack(list(env.values())), lambda s, a, e: s, lambda s: {"s": s}, 1, 1)
    problem = dpr.Problem(system, dpr.Box(z=(1, 1), a=(2, 2)), "always (s[0] < 9)")
    assert dpr.simulate(problem, None, {}).signals["s"][0].tolist() == [1, 2]


def test_a_simulator_may_close_over_a_traced_value():
    def robustness(push):
        return dpr.robustness(plant(lambda x, action, env: x + push**2), None, START)

    assert jax.grad(robustness)(2.0) == -4 and jax.jit(jax.grad(robustness))(1.0) == -2
    assert jax.vmap(robustness)(jnp.array([1.0, 3.0])).tolist() == [8, 0]


def test_custom_derivatives_survive_and_are_told_apart():
    first, second = jax.custom_jvp(lambda x: x + 1), jax.custom_jvp(lambda x: x + 1)
    first.defjvp(lambda xs, tangents: (xs[0] + 1, 3 * tangents[0]))
    second.defjvp(lambda xs, tangents: (xs[0] + 1, 5 * tangents[0]))
    for function, slope in ((first, -3), (second, -5)):
        problem = plant(lambda x, action, env, function=function: function(x))
        assert jax.grad(lambda x, problem=problem: dpr.robustness(problem, None, {"x": x}))(1.0) == slope


GENERATOR, OLDER, PYTHONS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
COUNTER = iter(range(10**6))
IMPURE = {
    "NumPy's random": [np.random.normal, GENERATOR.normal, OLDER.normal, lambda: 1.0 * (GENERATOR.random() < 1e-9)],
    "Python's random": [random.random, PYTHONS.random, lambda: 1.0 * (random.random() < 1e-9)],
    "differs from call to call": [lambda: next(COUNTER), lambda: np.random.default_rng().normal()],
}


@pytest.mark.parametrize(("message", "draw"), [(message, draw) for message, draws in IMPURE.items() for draw in draws])
def test_hidden_randomness_and_state_are_refused(message, draw):
    quiet = plant(lambda x, action, env: x + 0.0)
    assert dpr.robustness(quiet, None, START) == 9  # the same program as the rare draws give
    noisy = plant(jax.jit(lambda x, action, env: x + draw()))
    with pytest.raises(dpr.InputError, match=f"^step .*{message}.*jax.random.split"):
        dpr.verify(0, noisy)
    with pytest.raises(dpr.InputError, match=f"^the policy .*{message}"):
        dpr.simulate(quiet, lambda x: x + draw(), START)


def test_a_seeded_table_and_another_threads_draws_are_not_hidden_randomness():
    def draw_until_told():
        while not stop.wait(0.001):
            np.random.normal()

    problem, stop = plant(lambda x, action, env: x + np.random.default_rng(7).random()), threading.Event()
    (thread := threading.Thread(target=draw_until_told)).start()
    try:
        assert dpr.robustness(problem, None, START) == pytest.approx(9 - np.random.default_rng(7).random())
    finally:
        stop.set()
        thread.join()


def test_results_hand_back_the_users_own_objects():
    problem, policy = plant(lambda x, action, env: x + action), dpr.Policy(jnp.multiply, 1.0)
    found = dpr.falsify(0, problem, policy, 2, method="corners")
    assert found.problem is problem and found.policy(jnp.ones(3)).shape == (3,)
    assert dataclasses.replace(found.problem.system, horizon=2).step is problem.system.step


def test_a_debug_callback_goes_to_the_function_that_the_simulator_has_now():
    for notes in ([], []):
        problem = toys.static(lambda a, notes=notes: (jax.debug.callback(notes.append, a), a)[1], a=(0, 1))
        dpr.robustness(problem, None, {"a": 0.5})
        jax.effects_barrier()
        assert notes == [0.5]
