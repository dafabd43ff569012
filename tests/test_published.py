"""Repairs of third-party policies with default settings, checked without dpr."""

import functools
import itertools

import numpy as np
import onnxruntime
import pytest

import dpr
from benchmarks import problems, repair

pytestmark = pytest.mark.slow


@functools.cache
def repaired(name):
    return dpr.refine(0, *problems.load(name)).policy


def double_pendulum(session, x):
    def rates(x, u):
        s, c = np.sin(x[0] - x[1]), np.cos(x[0] - x[1])
        mass = np.array([[np.ones_like(c), c / 2], [c, np.ones_like(c)]]).transpose(2, 0, 1)
        force = np.array([4 * u[0] + 2 * np.sin(x[0]) - s * x[3] ** 2 / 2, 8 * u[1] + 2 * np.sin(x[1]) + s * x[2] ** 2])
        return np.concatenate([x[2:], np.linalg.solve(mass, force.T[..., None])[..., 0].T])

    fails, h = np.zeros(x.shape[1], bool), 0.002
    for step in range(200):
        if step % 10 == 0:
            u = session.run(None, {"sequential_1_input": np.float32(x.T)})[0].T
        slopes = [rates(x, u)]
        for reach in (h / 2, h / 2, h):
            slopes.append(rates(x + reach * slopes[-1], u))
        x = x + h / 6 * np.tensordot([1, 2, 2, 1], slopes, 1)
        fails |= (np.abs(x) > 1.5).any(0)
    return fails


def cartpole(session, start):
    state, (mass, length, force), fails = start[:4], start[4:], np.zeros(start.shape[1], bool)
    for _ in range(500):
        _, v, theta, omega = state
        push = force * (2 * session.run(None, {"obs": np.float32(state.T)})[0].argmax(1) - 1)
        k = (push + mass * length * omega**2 * np.sin(theta)) / (1 + mass)
        alpha = (9.8 * np.sin(theta) - k * np.cos(theta)) / (length * (4 / 3 - mass * np.cos(theta) ** 2 / (1 + mass)))
        state = state + 0.02 * ~fails * np.array(
            [v, k - mass * length * alpha * np.cos(theta) / (1 + mass), omega, alpha]
        )
        fails |= (np.abs(state[2]) > 0.2) | (np.abs(state[0]) > 2.4)
    return fails


@pytest.mark.parametrize(
    ("name", "plant", "rate", "count"),
    [
        ("dp_more", double_pendulum, 0.61, 10_000),  # the next test proves the rest
        pytest.param("dp_more", double_pendulum, 0.61, 100_000, marks=pytest.mark.exhaustive),
        pytest.param("a2c_cartpole", cartpole, 0.10, 100_000, marks=pytest.mark.exhaustive),
    ],
)
def test_the_exported_policy_never_fails_on_a_numpy_plant(data, tmp_path, name, plant, rate, count):
    problem, policy = problems.load(name)
    low, high = np.float64(problem.box.low), np.float64(problem.box.high)
    starts = np.concatenate(
        [
            np.random.default_rng(1).uniform(low, high, (count, len(low))),
            [*itertools.product(*zip(low, high, strict=True))],
        ]
    )

    def failures(policy, starts):
        dpr.save_policy(policy, tmp_path / "policy.onnx")
        return plant(onnxruntime.InferenceSession(tmp_path / "policy.onnx"), starts.T)

    assert failures(policy, starts[:10_000]).mean() == pytest.approx(rate, abs=0.015)
    assert failures(repaired(name), starts).sum() == 0


@pytest.mark.parametrize("name", ["single_pendulum_2023", "dp_more"])
def test_an_unsafe_arch_controller_is_repaired_and_proved(data, name):
    assert dpr.verify(0, *problems.load(name)).status == "falsified"
    assert dpr.verify(0, problems.load(name)[0], repaired(name)).status == "proved"


@pytest.mark.exhaustive
def test_a_repair_does_no_harm_on_a_box_that_it_was_not_shown(data):
    problem, policy = problems.load("neurips_pendulum")
    # The swing-up is chaotic, so rounding decides which path one seed's repair takes.
    results, unseen = [dpr.refine(seed, problem, policy) for seed in range(3)], problem.replace(box=problems.RESET_BOX)
    before, *after = (repair.judged("", unseen, p)[0] for p in (policy, *(result.policy for result in results)))
    assert all(result.harm.box.after == 0 for result in results) and np.mean(after) <= 1.1 * before


def test_the_lagrangian_baseline_repairs_an_easy_problem(data):
    rollouts, policy = repair.race("dp_more", dpr.baselines.LAGRANGIAN, 0)
    assert rollouts < repair.LIMIT and policy is not None
