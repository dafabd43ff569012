"""Puts a generated program in a closed loop, and compares the proof's lower bound with the robustness of runs."""

import random
import traceback
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import dpr
from benchmarks.differential.compare import Result
from benchmarks.differential.evaluator import ONE_THREAD, QUICKLY
from dpr.evaluate import compiler
from dpr.rollout import judge
from dpr.verification.cells import Cells
from dpr.workflows.prove import bounder

NUM_CELLS, NUM_POINTS = 64, 16
GRID = 2**16  # cells and points lie on this grid, so that every condition is exact in float32
RULES = [
    "always (s {cmp} {c})",
    "eventually (s {cmp} {c})",
    "always (abs(s - r) <= 2) and eventually[0.1,0.3] (r {cmp} {c})",
    "(s {cmp} {c}) until[0,0.3] (r >= 0.5)",
    "always ((s {cmp} {c}) -> eventually[0,0.2] (r * s <= 1))",
    "always[0,0.2] (eventually[0,0.1] (s + r {cmp} {c}))",
    "not eventually ((s {cmp} {c}) and (t >= 0.3))",
    "always (abs(action) <= 1.5) and always[0.3,0.3] (return {cmp} {c})",
]


class Loop(NamedTuple):
    problem: dpr.Problem
    policy: dpr.Policy | None
    specs: dict[str, dpr.stl.Formula]  # to check, by their text; they differ from the problem's only in constants
    description: str


def build(program):
    """A loop whose step calls the program on the state and the action."""
    rng, function, dtype = random.Random(program.seed), program.function(), program.dtype
    threshold, gain = rng.choice([-1, -0.5, 0, 0.25, 1, 2]), rng.choice([0.1, 0.25, 1.0])
    horizon, hold = rng.randint(3, 7), rng.choice([1, 1, 2, 3])
    ending, network = rng.choice(["never", "never", "state", "time"]), rng.choice(["float32", "float32", "bfloat16"])
    spec = rng.choice(RULES).format(cmp=rng.choice(["<", "<=", ">", ">="]), c=threshold)

    def step(state, action, env):
        result = function(state["x"], (action + env["push"]).astype(dtype) * jnp.ones_like(state["x"]))[-1]
        return {"x": state["x"] / 2 + gain * result.astype(dtype), "t": state["t"] + 0.1}

    def signals(state):
        values = state["x"].ravel().astype(float)
        return {"s": values[0], "r": values[-1] - values[0] / 2, "t": state["t"]}

    def apply(params, obs):
        first, second = (w.astype(network) for w in params)
        return (second @ jnp.tanh(first @ obs.astype(network))).astype(float)

    endings = {"state": lambda state: signals(state)["s"] >= threshold, "time": lambda state: state["t"] >= 0.3}
    system = dpr.System(
        init=lambda env, key: {"x": env["x"].astype(dtype), "t": jnp.zeros(())},
        step=step,
        signals=signals,
        dt=0.1,
        horizon=horizon,
        observe=lambda state: jnp.stack(list(signals(state).values())),
        reward=lambda state, action, following: signals(following)["s"] - action**2,
        done=endings.get(ending),
        hold=hold,
    )
    box = dpr.Box(x=(np.full(program.shape, -2.0), 2.0), push=(0.0, 1.0))
    weights = np.random.default_rng(program.seed).normal(size=(4, 4)) / 2
    problem, policy = dpr.Problem(system, box, spec), dpr.Policy(apply, (weights[:, :3], weights[:, 3]))
    return Loop(problem, policy, {spec: problem.spec}, f"{horizon=}, {hold=}, {gain=}, {ending=}, {network=}")


def sample(seed, dim):
    """Cells of the unit cube, from single points to all of it, and points [C, P, D] at their corners and inside."""
    rng = np.random.default_rng(seed)
    width = rng.choice([0, 0, 1, 16, 256, 1024, 8192, GRID], (NUM_CELLS, 1))
    spacing = rng.choice([1, GRID // 8], (NUM_CELLS, dim))  # round values meet the thresholds
    low = np.minimum(rng.integers(GRID, size=(NUM_CELLS, dim)) // spacing * spacing, GRID - width)
    share = np.clip(rng.uniform(-1, 2, (NUM_CELLS, NUM_POINTS, dim)), 0, 1)
    return Cells(low / GRID, (low + width) / GRID), (low[:, None] + np.round(share * width[:, None])) / GRID


def _scorer(problem, policy, points):
    """A function from a formula to the scores [C, P] of the runs, in which the sign of a tie says whether it holds."""
    envs = problem.box.unpack(problem.box.low + (problem.box.high - problem.box.low) * points)
    envs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]).astype(problem.box.low.dtype), envs)

    @jax.jit
    def scores(spec, envs):
        judged = problem.replace(spec=spec)
        return jax.lax.map(lambda env: judge(judged, dpr.simulate(problem, policy, env)).score, envs)

    return lambda spec: np.asarray(scores(spec, envs), float).reshape(NUM_CELLS, NUM_POINTS)


def _without_ties(scores):
    return np.where(np.abs(scores) <= np.finfo(np.float32).tiny, 0, scores)


def compare(program, build=build):
    """`build` makes the loop from the program."""
    with jax.enable_x64(program.is_x64):
        return _compare(program, *build(program))


def _compare(program, problem, policy, specs, description):
    options = compiler.options() | (QUICKLY if program.execution == "unoptimised" else ONE_THREAD)
    cells, points = sample(program.seed, problem.box.dim)
    scorer, is_finite = _scorer(problem, policy, points), []
    for text, spec in specs.items():
        problem = problem.replace(spec=spec)
        try:
            with mock.patch.object(compiler, "options", lambda is_brief=False: options):
                lower = bounder(problem, policy)(cells)[0]
        except NotImplementedError as error:
            return Result("refused", str(error))
        except Exception:
            return Result("crash", f"{text}; {description}\n{traceback.format_exc(-3)}")
        runs, claimed = scorer(spec), lower[:, None]
        if (is_wrong := ~(_without_ties(claimed) <= _without_ties(runs)) | (claimed > 0) & (runs < 0)).any():
            cell, point = np.argwhere(is_wrong)[0]
            where = f"from {cells.low[cell].tolist()} to {cells.high[cell].tolist()} at {points[cell, point].tolist()}"
            claim = f"the score is {runs[cell, point]}, below {lower[cell]}"
            return Result("unsound", f"{text}; {description}\n{where}\n{claim}")
        is_finite.append(lower > -np.inf)
    return Result("finite" if np.mean(is_finite) > 0.5 else "loose")
