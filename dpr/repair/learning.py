"""Plain policy-gradient learning, for training and for the baselines. It has no anchor and a fixed level of noise."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr import prng
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.scales import is_categorical
from dpr.repair import policy_step
from dpr.repair.exploration import Explored, Steps, explore
from dpr.rollout import first_decision
from dpr.types import Array, Params, PyTree, Scalar


class LearnerState(NamedTuple):
    params: Params
    momentum: optax.OptState


def init(params: Params) -> LearnerState:
    return LearnerState(params, policy_step.MOMENTUM.init(params))


def step(
    key: jax.Array,
    evaluator: Evaluator,
    state: LearnerState,
    advantage: Callable[[Explored], tuple[jax.Array, PyTree]],
    unit: Scalar,
    noise: Scalar,
    size: Scalar,
    shape: tuple[int, int],
    start: tuple[Array, Array] | None = None,
) -> tuple[Evaluator, LearnerState, PyTree]:
    """One update on `shape` = (G uniform conditions, S noisy runs from each).

    `noise` and `size` are in `unit`s of the raw output. `advantage` maps the runs to their advantages [G, S, N] and to
    anything else, which is passed on. With a `start`, a point and a simulator's key, every run is from there.
    """
    box_key, run_key, noise_key, pick_key, state_key, step_key = jax.random.split(key, 6)
    policy, first = evaluator.policy.with_params(state.params), first_decision(evaluator.problem, evaluator.policy)
    unit = jnp.broadcast_to(unit, first.raw.shape)
    scale = jnp.broadcast_to(noise * unit, (shape[0], *unit.shape))
    categorical = is_categorical(first.raw, first.action)
    envs, keys = evaluator.problem.box.sample(box_key, shape[0]), jax.random.split(run_key, shape[0])
    if start is not None:
        points, keys = (jnp.tile(x, (shape[0], 1)) for x in start)
        envs = jax.vmap(evaluator.problem.box.env)(points)
    evaluator, runs = explore(noise_key, evaluator, state.params, envs, keys, scale, shape[1], categorical)
    steps = Steps.of(pick_key, runs.trace.is_live)
    advantages, info = advantage(runs)
    gradient = policy_step.score_gradient(policy, runs, steps, advantages)
    gradient, momentum = policy_step.MOMENTUM.update(gradient, state.momentum)
    params = policy_step.step(step_key, policy, gradient, policy_step.visited(state_key, runs, steps), unit, size)
    return evaluator, LearnerState(params, momentum), info


def repeated(
    key: jax.Array,
    evaluator: Evaluator,
    update: Callable[[jax.Array, Evaluator, PyTree], tuple[Evaluator, PyTree]],
    state: PyTree,
    count: int,
) -> tuple[Evaluator, PyTree]:
    """`count` updates, each with its own key. A gradient through them keeps the runs of one at a time in memory."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(evaluator: Evaluator, state: PyTree, index: jax.Array) -> tuple[Evaluator, PyTree, None]:
        evaluator, new = update(prng.derive(key, index), evaluator, state)
        # An update whose runs were refused has learned nothing.
        return evaluator, new if evaluator.limit is None else optax.tree.where(evaluator.has_refused, state, new), None

    return evaluator.scan(one, state, count)[:2]
