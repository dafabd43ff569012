"""One repair update: explore, fit the reward to the safest runs, and step the policy (Eqs. 2 and 3).

`update` is a differentiable function of the traced settings. Acceptance is elsewhere.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr import ending
from dpr.config import Config
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair import irl, policy_step
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.exploration import Explored, Steps, explore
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


def improve(
    key: jax.Array,
    problem: Problem,
    policy: Policy,
    state: RepairState,
    known: Cases,
    urgency: jax.Array,
    reference: Reference,
    config: Config,
    demonstrations: Demonstrations | None = None,
) -> RepairState:
    """`config.updates` updates. Three quarters of the conditions are known cases, drawn in proportion to
    `urgency`, and the rest are fresh."""
    count: Any = config.groups

    def one(state: RepairState, key: jax.Array) -> tuple[RepairState, None]:
        pick_key, point_key, run_key, update_key = jax.random.split(key, 4)
        rows = jax.random.choice(pick_key, len(urgency), (count - count // 4,), p=urgency + 1e-9)
        points = jax.random.uniform(point_key, (count // 4, problem.box.dim))
        keys = jax.random.split(run_key, count // 4)
        fresh = Cases(points, jax.random.key_data(keys), targets(problem, points, keys, reference.scales, config))
        if reference.usual is not None:  # the original has not run here, so its usual length stands in
            least = jnp.full(len(points), reference.usual.least)
            fresh = fresh._replace(original=ending.Baseline(least, 0 * least, jnp.zeros(len(points), bool)))
        cases = jax.tree.map(lambda old, new: jnp.concatenate([old[rows], new]), known, fresh)
        return update(update_key, problem, policy, state, cases, reference, config, demonstrations), None

    return jax.lax.scan(one, state, jax.random.split(key, config.updates))[0]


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
    level_key, noise_key, shown_key, pick_key, state_key, anchor_key, step_key = jax.random.split(key, 7)
    policy, scales, count = policy.with_params(state.params), reference.scales, len(cases.points)
    envs = jax.vmap(problem.box.env)(cases.points)
    shown, task_weight = None, config.task * state.task_weight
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

        def badness(trace: Any, case: Cases) -> tuple[jax.Array, jax.Array | None]:
            exact, smooth = (judge(problem, trace, t).scores for t in (None, config.temperature * scales.score))
            end = ending.of(problem, trace)
            shortness = None if end is None or case.original is None else ending.shortness(exact, end, case.original)
            return shortfall(exact, case.targets, scales.score, smooth), shortness

        bad, shortness = jax.vmap(jax.vmap(badness, (0, None)))(runs.trace, cases)
        if shortness is not None:  # a run that is cut short is worse than any other of its group, failing or not
            bad = jnp.where(shortness > 0, jax.lax.stop_gradient(bad.max(1, keepdims=True)) + 1 + shortness, bad)
        return task_weight * runs.trace.rewards.sum(2).mean() / scales.total - bad.mean(), (runs, bad)

    if config.gradient == "simulator":
        gradient, (runs, bad) = jax.grad(attempt, has_aux=True)(state.params)
        gradient, noise_gradient = jax.tree.map(jnp.nan_to_num, gradient), jnp.zeros(())
        steps = Steps.of(pick_key, runs.trace.is_live)
    else:
        runs, bad = attempt(state.params)[1]
        merit, task = centred(-bad), centred(to_go(runs.trace.rewards))
        is_telling = (merit != 0).any(1).at[count - (len(shown.actions) if shown else 0) :].set(True)
        steps = Steps.of(pick_key, runs.trace.is_live & (is_telling | (task != 0).any((1, 2)))[:, None, None])
        advantages = jnp.broadcast_to(merit[..., None], task.shape)
        if config.learned_reward:
            reward, fit, rewards = irl.fit(state.reward, state.reward_fit, runs, steps, merit, shown)
            state = state._replace(reward=reward, reward_fit=fit)
            advantages += config.reward_share * irl.credit(rewards, merit)
            if shown is not None:  # where there is a demonstration, the learned reward is a goal of its own
                advantages = advantages.at[-len(shown.actions) :].add(centred(to_go(rewards[-len(shown.actions) :])))
        # Without the levels, the quietest groups would have all the say.
        advantages = (advantages + task_weight * task) * levels[:, None, None]
        gradient, noise_gradient = policy_step.score_gradient(policy, runs, steps, advantages, config.entropy)

    gradient, momentum = policy_step.MOMENTUM.update(gradient, state.momentum)
    rows = jax.random.randint(anchor_key, (policy_step.STATES,), 0, len(reference.anchor.weight))
    anchor = jax.tree.map(lambda x: x[rows], reference.anchor)
    observations = policy_step.visited(state_key, runs, steps)
    params = policy_step.step(
        step_key, policy, gradient, observations, scales.raw, config.step_size, anchor, config.anchor
    )
    log_noise = jnp.clip(state.log_noise + 0.5 * jnp.tanh(noise_gradient), -2, 1.5)
    return state._replace(params=params, momentum=momentum, log_noise=log_noise)
