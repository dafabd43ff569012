"""The prover on whole problems: what it must prove, what it must never prove, and what it refuses by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from dpr.verification import interpreter
from dpr.verification.cells import Cells
from dpr.workflows import prove

pytestmark = pytest.mark.filterwarnings("ignore:no effect")


def climb(spec, done, step=lambda x: x + 0.3, signals=lambda x: {"x": x}, init=lambda x: x, horizon=8, **options):
    """By default x starts in [0, 0.5] and rises by 0.3 a step."""
    system = dpr.System(
        lambda env, key: init(env["x"]), lambda s, action, env: step(s), signals, 1.0, horizon, done=done, **options
    )
    return dpr.Problem(system, dpr.Box(x=(0, 0.5)), spec)


def is_proved(problem, policy=None, rounds=12):
    """Branch and bound with no clock. Each cell's bound is also checked against runs from it."""
    bound, cells = prove.bounder(problem, policy), Cells.whole(problem.box.dim)
    run = jax.jit(jax.vmap(lambda point: dpr.robustness(problem, policy, problem.box.env(point))))
    for _ in range(rounds):
        lower, blame = bound(cells)
        for low, high, least in zip(cells.low[:16], cells.high, lower, strict=False):
            assert not float(run(np.linspace(low, high, 64)).min()) < least - 1e-30
        cells = cells.take(lower <= 0).split(blame[lower <= 0], np.asarray(problem.box.is_free))[0]
        if not len(cells.low) or len(cells.low) > 64:
            break
    return not len(cells.low)


def slow(cases, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in cases]


FLAGGED = {
    "init": lambda x: (x, False),
    "step": lambda s: (s[0] + 0.3, s[1] | (s[0] + 0.3 >= 1)),
    "signals": lambda s: {"x": s[0]},
}
CAR = {
    "init": lambda x: jnp.stack([x - 0.6, 0.0]),
    "step": lambda s: jnp.stack([s[0] + s[1], s[1] + 0.06 - 0.01 * jnp.cos(3 * s[0])]),
    "signals": lambda s: {"p": s[0], "s": s},
    "horizon": 12,
}
PAIR = {
    "init": lambda x: jnp.stack([x, 0.5 - x]),
    "step": jnp.ones_like,
    "signals": lambda s: {"s": s},
    "horizon": 2,
}
GOALS = {
    "the goal": lambda: climb("eventually (x >= 1) and always (x <= 1.31)", lambda x: x >= 1),
    "in time": lambda: climb("eventually[0,4] (x >= 1)", lambda x: x >= 1),
    "strict": lambda: climb("eventually (x > 1)", lambda x: x > 1),
    "strict at zero": lambda: climb("eventually (x < 0)", lambda x: x < 0, lambda x: x - 0.3),
    "looser": lambda: climb("eventually (x * x >= 0.9)", lambda x: x >= 1),
    "until": lambda: climb("(x < 1) until (x >= 1)", lambda x: x >= 1),
    "or crashed": lambda: climb("(eventually (x >= 1)) and always (not (x < -1))", lambda x: (x >= 1) | (x < -1)),
    "a band": lambda: climb("eventually (abs(x - 1) <= 0.2)", lambda x: jnp.abs(x - 1) <= 0.2),
    "a distance": lambda: climb("eventually (d <= 0.1)", lambda x: 1 - x <= 0.1, signals=lambda x: {"d": 1 - x}),
    "a signal": lambda: climb("eventually arrived", lambda x: x >= 1, signals=lambda x: {"arrived": x >= 1}),
    "a flag": lambda: climb("eventually (x >= 1)", lambda s: s[1], **FLAGGED),
    "a flag that is a number": lambda: climb(
        "eventually (x >= 1)",
        lambda s: s[1] > 0.5,
        lambda s: jnp.stack([s[0] + 0.3, jnp.where(s[0] + 0.3 >= 1, 1.0, 0.0)]),
        lambda s: {"x": s[0]},
        lambda x: jnp.stack([x, 0.0]),
    ),
    "a goal that varies": lambda: climb(
        "eventually (x > g)",
        lambda s: s["x"] > s["g"],
        lambda s: s | {"x": s["x"] + 0.3},
        lambda s: s,
        lambda x: {"x": x, "g": 1.2 - x},
    ),
    "two parts of a vector": lambda: climb("eventually (s[1] <= s[0])", lambda s: s[0] >= s[1], **PAIR),
    "strict at zero in float16": lambda: climb(
        "eventually (x < 0)", lambda x: x < 0, lambda x: x - 0.3, init=lambda x: x.astype(jnp.float16)
    ),
    "strict at a constant that is zero": lambda: climb(
        dpr.stl.parse("eventually (x < ground)", ground=0.0), lambda x: x < 0, lambda x: x - 0.3
    ),
    "a car": lambda: climb("eventually (p >= 0.45)", lambda s: (s[0] >= 0.45) & (s[1] >= 0), **CAR),
    "a band in a vector": lambda: climb("eventually (abs(s[0] - 0.5) <= 0.3)", lambda s: abs(s[0] - 0.5) <= 0.3, **CAR),
    "all of a vector": lambda: climb("eventually (s[0] >= 0.1 and s[1] >= 0.1)", lambda s: (s >= 0.1).all(), **CAR),
    "held, and done at the start": lambda: climb("eventually (x >= 0.4)", lambda x: x >= 0.4, horizon=7, hold=3),
    "no reward after the end": lambda: climb(
        "always[5,8] (reward <= 0 and return <= 4)", lambda x: x >= 1, reward=lambda s, a, n: 1.0
    ),
}
SHORT = {
    "done comes first": lambda: climb("eventually (x >= 1)", lambda x: x >= 0.99999),
    "a tie": lambda: climb("eventually (x > 1)", lambda x: x >= 1, lambda x: x + 0.25),
    "too late": lambda: climb("eventually[0,3] (x >= 1)", lambda x: x >= 1),
    "a narrow trap": lambda: climb("eventually (x >= 1)", lambda x: (x >= 1) | (jnp.abs(x - 0.7137) < 1e-6)),
    "a stale flag": lambda: climb("eventually (x >= 1.3)", lambda s: s[1], **FLAGGED),
    "never done": lambda: climb("eventually (x >= 1)", lambda x: x >= 1, lambda x: x + 0.3 * (x > 1e-6)),
    "the last reward": lambda: climb(
        "always[4,4] (reward <= 0)", lambda x: x >= 1.19999, horizon=4, reward=lambda s, a, n: 1.0
    ),
    "NaN at the end": lambda: climb(
        "eventually (x >= 1)", lambda x: x >= 1, signals=lambda x: {"x": x, "y": jnp.sqrt(1.29999 - x)}
    ),
    # XLA may round the sum differently for the flag and for the state.
    "a flag from another evaluation": lambda: climb(
        "eventually (x >= 1)", lambda s: s[1], **FLAGGED | {"step": lambda s: (x := 1.1 * s[0] + 0.3, x >= 1)}
    ),
    "the opposite comparison": lambda: climb("eventually (s[1] >= s[0])", lambda s: s[0] >= s[1], **PAIR),
    "the other half of a split": lambda: climb(
        "eventually (y >= 0.25)",
        lambda s: jnp.split(s, 2)[0][0] >= 0.25,
        **PAIR | {"signals": lambda s: {"y": jnp.split(s, 2)[1][0]}},
    ),
    "a NaN that hides the end": lambda: climb(
        "always (x <= 1.05)", lambda x: jnp.maximum(x, jnp.sqrt(-1 - x)) >= 0.7, horizon=2
    ),
    "a subnormal float32, on a device that compares it": lambda: climb(
        "eventually (1e30 * x >= 1e-9)", lambda x: x > 0, jnp.ones_like, horizon=2
    ),
    "a subnormal float16": lambda: climb(
        "eventually (x >= 0.00005)", lambda x: x > 0, jnp.ones_like, init=lambda x: (x / 1000).astype(jnp.float16)
    ),
}


@pytest.mark.parametrize("name", slow(GOALS, ["the goal"]))
def test_a_goal_that_ends_the_run_is_proved(name):
    assert is_proved(GOALS[name]())


@pytest.mark.parametrize("name", slow(SHORT, ["a narrow trap", "the opposite comparison"]))
def test_a_run_that_may_end_short_of_its_goal_is_not_proved(name):
    assert not is_proved(SHORT[name]())


@pytest.mark.slow
def test_a_float64_above_zero_may_be_as_small_as_the_type_allows():
    with jax.enable_x64(True):
        options = {"step": jnp.ones_like, "init": lambda x: x * 1e-100 * 1e-100, "horizon": 2}
        assert not is_proved(climb("eventually (x >= 1e-160)", lambda x: x > 0, **options))
        assert is_proved(GOALS["strict at zero"]())


def test_done_sees_the_state_that_is_kept():
    """Each run's goal is where it is after two steps. Computed anew with a fused multiply-add, it could be less."""

    def step(s, action, env):
        return jnp.stack([s[0] + s[1] * s[2], s[1] * s[2], s[2], s[3]])

    def run(done, start):
        system = dpr.System(lambda env, key: env["s"], step, lambda s: {"x": s[0]}, 1.0, 3, done=done)
        return dpr.rollout.rollout(system, None, {"s": start}, jax.random.key(0)).signals["x"]

    starts = np.random.default_rng(0).uniform(0.5, 1.5, (2000, 4)).astype(np.float32)

    def has_arrived(s):
        return (s[0] >= s[3]) & (s[1] > 0)

    batch = jax.jit(jax.vmap(lambda start: run(has_arrived, start)))
    starts[:, 3] = 99
    starts[:, 3] = batch(starts)[:, 2]
    assert (batch(starts)[:, 3] == starts[:, 3]).all()


@pytest.mark.slow
def test_a_timer_covers_both_of_the_steps_at_which_it_may_run_out():
    def timed(limit):
        def step(s):
            return jnp.stack([s[0] + jnp.where(s[1] < 3.0, 1.0, 0.0), s[1] + 0.1])

        return climb(f"always (x <= {limit})", None, step, lambda s: {"x": s[0]}, lambda x: jnp.stack([x, 0]), 40)

    assert is_proved(timed(31.6)) and not is_proved(timed(31.4))


@pytest.mark.slow
def test_a_counter_of_whole_numbers_is_exact():
    def step(s):
        return s[0] + jnp.where((s[1] < 30) & (s[1] % 2 == 0), 1.0, 0.0), s[1] + 1

    assert is_proved(climb("always (x <= 15)", None, step, lambda s: {"x": s[0]}, lambda x: (0.0, 0.0), 40))


@pytest.mark.slow
def test_a_plant_with_a_lookup_table_is_proved():
    def step(x):
        return x + 0.2 * jnp.interp(x, jnp.linspace(0, 1.2, 7), jnp.array([1, 0.8, 0.9, 0.4, 0.3, 0, -0.4]))

    assert is_proved(climb("always[30,30] (abs(x - 1) < 0.001)", None, step, horizon=30))


def test_a_fault_of_the_prover_is_a_reason_and_no_crash(monkeypatch):
    monkeypatch.setattr(interpreter.Interpreter, "_equation", lambda *args: [][0])
    with pytest.raises(NotImplementedError, match="the prover failed with IndexError"):
        prove.bounder(climb("always (x <= 77)", None), None)
