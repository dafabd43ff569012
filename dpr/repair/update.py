"""One repair update: explore, fit the reward to the safest runs, and step the policy (Eqs. 2 and 3).

`update` is a differentiable function of the traced settings. Acceptance is elsewhere.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr.config import Config
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair import irl, policy_step
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.exploration import Explored, explore, log_prob
from dpr.repair.policy_step import centred, to_go
from dpr.repair.reference import Cases, Reference, targets
from dpr.repair.scales import shortfall
from dpr.rollout import judge

_NOISE_RANGE = 4.0  # groups explore with up to this many times more, or less, than the typical noise


class RepairState(NamedTuple):
    params: Any
    momentum: Any
    log_noise: jax.Array  # learned, relative to `Config.noise`
    reward: irl.Reward
    reward_fit: Any  # the optimiser's state
    task_weight: jax.Array  # of the task's reward, against 1 for safety


def init(key: jax.Array, policy: Policy, reference: Reference, config: Config) -> RepairState:
    reward = irl.Reward.create(key, reference.scales.features, reference.num_choices, config.reward_model)
    momentum, fit = policy_step.MOMENTUM.init(policy.params), irl.OPTIMISER.init(reward.params)
    return RepairState(policy.params, momentum, jnp.zeros(()), reward, fit, jnp.full((), 0.1, float))


def draw_cases(key: jax.Array, problem: Problem, known: Cases, urgency: jax.Array, reference: Reference, config: Config) -> Cases:
    """Three quarters from the known cases, in proportion to `urgency`; the rest fresh and uniform."""
    pick_key, point_key, run_key = jax.random.split(key, 3)
    count: Any = config.groups
    rows = jax.random.choice(pick_key, len(urgency), (count - count // 4,), p=urgency + 1e-9)
    points, keys = jax.random.uniform(point_key, (count // 4, problem.box.dim)), jax.random.split(run_key, count // 4)
    fresh = Cases(points, jax.random.key_data(keys), targets(problem, points, keys, reference.scales, config))
    return jax.tree.map(lambda old, new: jnp.concatenate([old[rows], new]), known, fresh)


def update(
    key: jax.Array,
    problem: Problem,
    policy: Policy,
    state: RepairState,
    cases: Cases,
    reference: Reference,
    config: Config,
    demonstrations: Demonstrations | None = None,
) -> RepairState:
    """Improve `state.params` on the G `cases`. `policy` supplies the architecture."""
    level_key, noise_key, shown_key, state_key, anchor_key, step_key = jax.random.split(key, 6)
    policy, scales, count = policy.with_params(state.params), reference.scales, len(cases.points)
    envs = jax.vmap(problem.box.env)(cases.points)
    shown = None
    if demonstrations is not None:  # the last quarter of the groups start where a demonstration does
        rows = jax.random.choice(shown_key, len(demonstrations.actions), (max(count // 4, 1),))
        shown = jax.tree.map(lambda x: x[rows], demonstrations)
        envs = jax.tree.map(lambda own, given: own.at[-len(rows) :].set(given), envs, shown.env)
    levels = _NOISE_RANGE ** jax.random.uniform(level_key, (count,), minval=-1)
    noise = jax.vmap(lambda level: level * config.noise * jnp.exp(state.log_noise) * scales.raw)(levels)

    def attempt(params: Any) -> tuple[jax.Array, tuple[Explored, jax.Array]]:
        keys, categorical = jax.random.wrap_key_data(cases.keys), reference.num_choices > 0
        runs = explore(noise_key, problem.system, policy.with_params(params), envs, keys, noise,
                       config.group_size, categorical, config.mesh)  # fmt: skip

        def badness(trace: Any, goals: jax.Array) -> jax.Array:
            smooth = judge(problem, trace, config.temperature * scales.score).scores
            return shortfall(judge(problem, trace).scores, goals, scales.score, smooth)

        bad = jax.vmap(jax.vmap(badness, (0, None)))(runs.trace, cases.targets)
        return state.task_weight * runs.trace.rewards.sum(2).mean() / scales.total - bad.mean(), (runs, bad)

    if config.gradient == "simulator":
        gradient, (runs, bad) = jax.grad(attempt, has_aux=True)(state.params)
        gradient, noise_gradient = jax.tree.map(jnp.nan_to_num, gradient), jnp.zeros(())
        attention = (bad > 0)[..., None] + 0.1 * runs.trace.is_live
    else:
        runs, bad = attempt(state.params)[1]
        merit = centred(-bad)
        advantages = jnp.broadcast_to(merit[..., None], runs.trace.is_live.shape)
        if config.learned_reward:
            state, rewards = _fit_reward(state, runs, merit, shown)
            is_telling = (merit != 0).any(1)
            share = jnp.full(count, config.reward_share)
            if shown is not None:
                is_telling = is_telling.at[-len(shown.actions) :].set(True)
            credit = centred(to_go(rewards, 1 - 1 / max(rewards.shape[2] / 8, 2))) * is_telling[:, None, None]
            advantages += share[:, None, None] * (credit - advantages)
        attention = jnp.square(advantages).mean((1, 2), keepdims=True) + 0.01 * runs.trace.is_live
        if problem.system.reward is not None:
            advantages += state.task_weight * centred(to_go(runs.trace.rewards))
        weighted = advantages * levels[:, None, None]  # or the quietest groups would have all the say
        gradient, noise_gradient = policy_step.score_gradient(policy, runs, weighted, config.entropy)

    gradient, momentum = policy_step.MOMENTUM.update(gradient, state.momentum)
    rows = jax.random.randint(anchor_key, (policy_step.STATES,), 0, len(reference.anchor.weight))
    anchor = jax.tree.map(lambda x: x[rows], reference.anchor)
    observations = policy_step.visited(state_key, runs, attention)
    params = policy_step.step(step_key, policy, gradient, observations, scales.raw, config.step_size, anchor, config.anchor)
    log_noise = jnp.clip(state.log_noise + 0.5 * jnp.tanh(noise_gradient), -2, 1.5)
    return state._replace(params=params, momentum=momentum, log_noise=log_noise)


def reward_loss(
    reward: irl.Reward, runs: Explored, merit: jax.Array, shown: Demonstrations | None = None
) -> tuple[jax.Array, jax.Array]:
    """The max-ent IRL loss, and the reward [G, S, N] along the runs.

    In each group the demonstrations are its own runs, weighted by the softmax of their `merit` [G, S]. In the
    last groups they are the user's, if `shown` has any: one for each group, from that group's conditions.
    """
    decisions, is_live = runs.trace.decisions, runs.trace.is_live
    rewards = reward.along(irl.Paths(decisions.obs, decisions.action, is_live))
    totals = rewards.sum(2)
    losses = irl.loss(totals, jax.nn.softmax(merit, axis=1), totals) * (merit != 0).any(1)
    if shown is not None:
        last = slice(-len(shown.actions), None)
        given = reward.along(jax.tree.map(lambda x: x[:, None], irl.Paths(shown.observations, shown.actions, shown.is_live)))
        run = jax.vmap(lambda raw, scale, noisy: log_prob(raw, scale, noisy, reward.num_choices > 0), (0, None, 0))
        log_pi = (jax.vmap(jax.vmap(run))(decisions.raw[last], runs.scale[last], runs.noisy[last]) * is_live[last]).sum(2)
        losses = losses.at[last].set(irl.loss(given.sum(2), jnp.ones(given.shape[:2]), totals[last], log_pi))
    return losses.mean(), rewards


def _fit_reward(state: RepairState, runs: Explored, merit: jax.Array, shown: Any) -> tuple[RepairState, jax.Array]:
    def descend(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], jax.Array]:
        params, fit = carry
        objective = jax.grad(lambda p: reward_loss(dataclasses.replace(state.reward, params=p), runs, merit, shown), has_aux=True)
        gradient, rewards = objective(params)
        change, fit = irl.OPTIMISER.update(gradient, fit)
        return (optax.apply_updates(params, change), fit), rewards

    (params, fit), rewards = jax.lax.scan(descend, (state.reward.params, state.reward_fit), length=3)
    return state._replace(reward=dataclasses.replace(state.reward, params=params), reward_fit=fit), rewards[-1]
