import gymnasium
import jax
import numpy as np
import pytest

import dpr
from dpr.tasks.catalogue import RECIPES
from dpr.workflows import runs


@pytest.mark.parametrize(
    ("task", "name", "state"),
    [
        ("pendulum", "Pendulum-v1", ["theta", "omega"]),
        ("cartpole", "CartPole-v1", ["x", "v", "theta", "omega"]),
        ("mountain_car", "MountainCarContinuous-v0", ["p", "v"]),
    ],
)
def test_the_classic_tasks_match_gymnasium_step_for_step(task, name, state):
    (problem, policy), theirs = dpr.tasks.load(task), gymnasium.make(name)
    system, act, ends = problem.system, jax.jit(policy), 0
    assert system.horizon == theirs.spec.max_episode_steps

    @jax.jit
    def ours(before, action):
        after = system.step(before, action, {})
        obs = system.observe(after)
        return obs, system.reward(before, action, after), system.done(after) if system.done else False

    theirs.action_space.seed(0)
    for seed in range(4):
        obs = theirs.reset(seed=seed)[0]
        for step in range(200):
            before = dict(zip(state, np.float32(theirs.unwrapped.state), strict=True))
            pumping = np.sign(obs[1:], dtype="f4") if task == "mountain_car" else theirs.action_space.sample()
            action = np.asarray(act(obs)) if (seed + step // 100) % 2 else pumping
            obs, reward, is_done, *_ = theirs.step(action)
            for actual, expected in zip(ours(before, action), (obs, reward, is_done), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
            if is_done:
                ends += 1
                break
    assert ends or task == "pendulum"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["cruise", "pendulum", "cartpole", "mountain_car"])
def test_a_shipped_policy_fails_because_the_box_is_wider_than_it_saw(task):
    problem, policy = dpr.tasks.load(task)
    nominal, wide = (
        (runs.Runner(dpr.Evaluator.of(p, policy)).sample(np.random.default_rng(0), policy, 4096).score < 0).mean()
        for p in (problem.replace(box=dpr.Box(**RECIPES[task].nominal)), problem)
    )
    assert nominal < 0.001 and wide > 0.005
