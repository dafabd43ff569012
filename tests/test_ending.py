"""A repair may not meet a rule by driving runs into `done`, unless the rule asks for that end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from dpr import ending
from tests.toys import QUICK


def climber(spec, done):
    """x rises by the policy's one weight at each step, and heat by 1."""
    system = dpr.System(
        init=lambda env, key: jnp.zeros(2),
        step=lambda s, rate, env: s + jnp.stack([rate, 1.0]),
        signals=lambda s: {"x": s[0], "heat": s[1]},
        dt=1.0,
        horizon=20,
        reward=lambda *_: -1.0,
        done=lambda s: done(*s),
    )
    return dpr.Problem(system, dpr.Box(unused=(0, 0)), spec)


def at_ten(x, heat):
    return x >= 10


@pytest.mark.parametrize(
    ("spec", "done", "before", "after", "is_cut"),
    [
        ("always (heat <= 15)", at_ten, 0.0, 1.0, True),
        ("always[5,end] (heat <= 15)", at_ten, 0.0, 1.0, True),
        ("always[12,end] (reward >= 0)", at_ten, 0.0, 1.0, True),
        ("always[20,20] (return >= -15)", at_ten, 0.0, 1.0, True),
        ("always (heat <= 15) and eventually (heat >= 2)", at_ten, 0.0, 1.0, True),  # a goal, but not this end
        ("always (heat <= 15)", lambda x, heat: (x >= 10) | (heat > 15), 0.0, 0.7, True),  # just before it fails
        ("always (heat <= 15) and eventually (x >= 10)", at_ten, 0.0, 1.0, False),
        ("always (heat <= 15) and eventually (x >= 7)", at_ten, 0.0, 1.0, False),  # done lies inside the goal
        ("always[20,20] (x >= 10)", at_ten, 0.0, 1.0, False),
        ("not always (x < 10)", at_ten, 0.0, 1.0, False),
        ("always (action >= 0.9)", at_ten, 0.0, 1.0, True),
        ("always (heat >= 0)", at_ten, 1.0, 1.2, False),  # it used to end by itself, and about then
        ("always (heat >= 0)", at_ten, 1.0, 4.0, True),
    ],
)
def test_which_runs_are_cut_short(spec, done, before, after, is_cut):
    problem = climber(spec, done)

    @jax.jit
    def shortness(rates):
        def run(rate):
            trace = dpr.simulate(problem, dpr.Policy(lambda w, obs: w, rate), {})
            return dpr.rollout.judge(problem, trace).scores, ending.of(problem, trace)

        old, new = (jax.vmap(run)(rate[None]) for rate in rates)
        return new[0].min(), ending.shortness(*new, ending.baseline(problem, ending.norm(problem, old[1]), *old))[0]

    score, short = shortness(jnp.array([before, after]))
    assert score > 0 and (short > 0) == is_cut


def test_the_length_of_a_run_counts_steps_when_actions_are_held():
    system = dpr.System(
        lambda env, key: 0, lambda t, a, env: t + 1, lambda t: {"t": t}, 1, 11, done=lambda t: t >= 5, hold=3
    )
    assert dpr.simulate(dpr.Problem(system, dpr.Box(a=(0, 0)), "always (t < 9)"), None, {}).length == 5


def furnace(spec):
    """Power warms it in proportion to the load. Below 0.8 the flame goes out, which ends the episode."""
    system = dpr.System(
        init=lambda env, key: jnp.array([1.0, 0.0]),
        step=lambda s, u, env: jnp.stack([s[0] + 0.4 * (u[0] - s[0]), s[1] + 0.2 * env["load"] * s[0]]),
        signals=lambda s: {"power": s[0], "heat": s[1]},
        dt=0.2,
        horizon=30,
        observe=lambda s: jnp.stack([s[0] - 1, 1.0]),
        reward=lambda s, u, following: -((following[0] - 1) ** 2) - 0.1 * u[0] ** 2,
        done=lambda s: s[0] < 0.8,
    )
    return dpr.Problem(system, dpr.Box(load=(0.8, 1.2)), spec), dpr.Policy(jnp.matmul, np.array([[-1.0, 1.0]]))


def lengths(problem, policy):
    """In NumPy."""
    (gain, bias), power = np.asarray(policy.params)[0], 1.0
    for length in range(30):
        if power < 0.8:
            return length
        power += 0.4 * (gain * (power - 1) + bias - power)
    return 30


@pytest.mark.slow
def test_a_repair_does_not_put_the_flame_out():
    problem, policy = furnace("always (heat <= 5)")  # at full load, no power that keeps the flame meets this
    result = dpr.refine(0, problem, policy, QUICK, samples=500)
    assert result.status in ("improved", "not repaired") and lengths(problem, result.policy) == 30
    assert result.harm.episodes.length_after.mean == 30 and "mean episode length" in repr(result)


@pytest.mark.slow
def test_a_repair_may_end_runs_when_the_rule_asks_for_it():
    problem, policy = furnace("always (heat <= 5) and eventually (power < 0.8)")
    result = dpr.refine(0, problem, policy, QUICK, samples=500, return_tolerance=10.0)
    assert result.status == "repaired" and result.harm.episodes.early_after == 500
    assert result.harm.episodes.length_after.mean == lengths(problem, result.policy) < 30
