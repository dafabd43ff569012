"""Runs that explore with noise which is held over segments of time, and what a repair keeps of them.

Noise that is drawn anew at each step averages out before the plant responds. Held noise moves the run, and the change
over a segment shows what it did.

Axis letters: G groups, each from one condition; B runs; K segments in a run; N decisions; F features.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr import ending
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.cases import Cases
from dpr.evidence.reference import Reference
from dpr.evidence.scales import flatten, shortfall
from dpr.problem import Env, Problem
from dpr.repair.exploration import zero_unless
from dpr.rollout import Trace, ceiling_after, first_decision, judge
from dpr.types import Action, Observation, Params, PyTree, Scalar

NUM_SEGMENTS = 32  # or one for each decision, if those are fewer
_DENSE = 0.75  # this share of the segments lies within the usual length of a run, since many runs end early
_NOISE_RANGE = 2.5  # groups explore with up to this many times more, or less, than the typical noise
_JUMP = 0.4  # in the cost, where a run starts to fail; a higher cliff is harder to fit
_DEPTH = 1.0  # in typical robustness: what a run does after a violation this deep teaches nothing
_CUT_SHORT = 3.0  # the least cost of a run that is cut short, which is more than that of most failures


class Segments(NamedTuple):
    """B runs, each seen at the start of its K segments. The first run of each group has no noise."""

    obs: Observation  # [B, K, ...]
    action: Action  # [B, K, ...]
    features: jax.Array  # [B, K, F] the observation and the signals that the rule names
    times: jax.Array  # [B, K + 1] the share of the horizon gone by
    draws: jax.Array  # [B, K, ...] the noise, over its scale
    is_live: jax.Array  # [B, K] whether the segment starts before `done`
    is_open: jax.Array  # [B, K] whether it also starts before the run is sure to fall short
    rewards: jax.Array  # [B, K] the task's
    cost: jax.Array  # [B] the shortfall: 0 if every clause has its margin
    is_failing: jax.Array  # [B]
    length: jax.Array  # [B] the number of live decisions


class Noise(NamedTuple):
    """How to explore."""

    scale: jax.Array  # shaped as one raw output
    group_size: int  # noisy runs from each condition
    usual_length: Scalar  # of a run, in decisions


def shapes(evaluator: Evaluator) -> Segments:
    """The shapes and types of one run's segments, with no leading axis."""
    problem, policy = evaluator.problem, evaluator.policy
    first, count = first_decision(problem, policy), min(NUM_SEGMENTS, problem.system.num_decisions)

    def features() -> jax.Array:
        signals = problem.system.signals(problem.system.init(problem.box.unpack(problem.box.low), jax.random.key(0)))
        return _features(problem, optax.tree.zeros_like(first.obs), {"return": 0.0, **signals})

    flag, number = jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), jnp.result_type(float))
    draws = jax.ShapeDtypeStruct(first.raw.shape, number.dtype)
    obs, action, seen, draws, flags, numbers = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype),
        (first.obs, first.action, jax.eval_shape(features), draws, flag, number),
    )
    times = jax.ShapeDtypeStruct((count + 1,), number.dtype)
    return Segments._make((obs, action, seen, times, draws, flags, flags, numbers, number, flag, number))


def blank(like: Segments, count: int) -> Segments:
    """Runs with these `shapes`, and with no live segment."""
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)


def grouped(tree: PyTree, size: int) -> PyTree:
    """[G, S, ...] from [B, ...], for groups of S = `size` runs."""
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), tree)


def boundaries(key: jax.Array, num_decisions: int, usual_length: Scalar) -> jax.Array:
    """[K + 1] The decision at which each segment starts, and then N. They shift at random from one call to the next."""
    count = min(NUM_SEGMENTS, num_decisions)
    index = jnp.arange(count + 1)
    place = (index + (jax.random.uniform(key) - 0.5) * (index % count > 0)) / count
    knee = jnp.minimum(usual_length, _DENSE * num_decisions)
    starts = jnp.where(
        place < _DENSE, knee * place / _DENSE, knee + (num_decisions - knee) * (place - _DENSE) / (1 - _DENSE)
    )
    return jnp.clip(jnp.round(starts).astype(int), index, num_decisions - count + index)


def explore(
    key: jax.Array,
    evaluator: Evaluator,
    params: Params,
    reference: Reference,
    cases: Cases,
    envs: Env,
    noise: Noise,
    temperature: Scalar,
) -> tuple[Evaluator, Segments]:
    """From each of G cases, in its conditions `envs`, one plain run and a group of noisy ones.

    The runs of a group share the simulator's key, and come in pairs with opposite noise.
    """
    draw_key, level_key, time_key = jax.random.split(key, 3)
    problem, groups, (scale, size, usual_length) = evaluator.problem, len(cases.points), noise
    starts = boundaries(time_key, problem.system.num_decisions, usual_length)
    draws = jax.random.normal(draw_key, (groups, (size + 1) // 2, len(starts) - 1, *scale.shape))
    draws = jnp.concatenate([0 * draws[:, :1], draws, -draws], 1)[:, : size + 1].reshape(-1, *draws.shape[2:])
    levels = _NOISE_RANGE ** jax.random.uniform(level_key, (groups,), minval=-1)
    cases, envs, levels = jax.tree.map(lambda x: jnp.repeat(x, size + 1, axis=0), (cases, envs, levels))
    segment = (jnp.arange(problem.system.num_decisions)[:, None] >= starts[None, 1:]).sum(1)
    offsets = jax.vmap(lambda draws, level: draws[segment] * (level * scale)[None])(draws, levels)
    evaluator, traces = evaluator.simulate(params, envs, cases.keys, offsets)

    def summarise(trace: Trace, draws: jax.Array, targets: jax.Array, due: ending.Baseline | None) -> Segments:
        units = reference.scales.score
        exact, smooth = (judge(problem, trace, t).scores for t in (None, temperature * units))
        cost, end = shortfall(exact, targets, units, smooth, _JUMP), ending.of(problem, trace)
        if end is not None and due is not None:
            shortness = ending.shortness(exact, end, due)
            cost = jnp.where(shortness > 0, _CUT_SHORT + shortness, cost)
        return _summarise(problem, trace, starts, draws, exact, targets, units, cost)

    return evaluator, jax.vmap(summarise)(traces, draws, cases.targets(reference.margins), cases.due)


def _summarise(
    problem: Problem,
    trace: Trace,
    starts: jax.Array,
    draws: jax.Array,
    scores: jax.Array,
    targets: jax.Array,
    units: jax.Array,
    cost: jax.Array,
) -> Segments:
    decisions, samples = starts[:-1], starts[:-1] * problem.system.hold
    ceilings = jax.vmap(lambda sample: ceiling_after(problem, trace, sample))(samples)
    has_failed = (ceilings < jnp.where(targets > -jnp.inf, -_DEPTH * units, -jnp.inf)[None]).any(1)
    is_settled = (scores < targets).any() & ((ceilings <= scores[None]) | (scores >= targets)[None]).all(1)
    obs, action = jax.tree.map(lambda x: x[decisions], (trace.decisions.obs, trace.decisions.action))
    signals = jax.tree.map(lambda x: x[samples], trace.signals)
    features = jax.vmap(functools.partial(_features, problem))(obs, signals)
    is_live = trace.is_live[decisions] & (jnp.abs(features) < 1e15).all(1)  # so that even its square is finite
    rewards = jnp.diff(jnp.concatenate([jnp.zeros(1), jnp.cumsum(trace.rewards)])[starts])
    obs, action, features, rewards = jax.vmap(zero_unless)(is_live, (obs, action, features, rewards))
    return Segments(
        obs=obs,
        action=action,
        features=features,
        times=starts / problem.system.num_decisions,
        draws=draws,
        is_live=is_live,
        is_open=is_live & ~has_failed & ~is_settled,
        rewards=zero_unless(trace.is_finite, rewards),
        cost=cost,
        is_failing=((scores < 0) & (targets > -jnp.inf)).any(),
        length=trace.is_live.sum(dtype=float),
    )


def _features(problem: Problem, obs: Observation, signals: Mapping[str, Scalar]) -> jax.Array:
    """The action and the reward of a sample belong to the step that follows it, so they are no part of its state."""
    names = {part.detail[0] for part in problem.spec.walk() if part.op == "signal"} - {"action", "reward"}
    return flatten((obs, {name: signals[name] for name in names}))
