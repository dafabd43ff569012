"""The default repair: explore, fit a reward to the safest runs, and step the policy (Eqs. 2 and 3).

Axis letters: K known cases; G groups, each from one condition; S noisy runs in a group; N decisions in a run.
"""

import dataclasses
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr import ending, parts
from dpr.evaluate import compiler, shares
from dpr.evaluate.cost import Cost
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence import cases as known
from dpr.evidence.cases import Cases, Kind
from dpr.evidence.evidence import PATIENCE, RETURN_TOLERANCE, Evidence
from dpr.evidence.scales import shortfall
from dpr.repair import irl, learning, policy_step
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.exploration import Explored, Steps, explore
from dpr.repair.policy_step import centred, to_go
from dpr.rollout import Trace, judge
from dpr.types import Array, Params, Scalar

_NOISE_RANGE = 4.0  # groups explore with up to this many times more, or less, than the typical noise
_LOG_NOISE_LIMITS = (-2.0, 1.5)  # of the learned factor on that noise
_STEP_SCALE_LIMITS = (0.05, 2.5)
_TASK_WEIGHT_LIMITS = (0.05, 4.0)
_FIRST_TASK_WEIGHT = 0.1
_SLOWER, _FASTER = 0.7, 1.25  # factors on the step after a candidate that was no safer, and after an accepted one
_NOTICED_LOSS = 1 / 32  # of the tolerance in return: from there on the task's weight doubles in each round


class MaxEntState(NamedTuple):
    params: Params  # the candidate that is being worked on
    momentum: optax.OptState
    log_noise: Array  # learned, relative to the setting `noise`
    reward: irl.Reward
    reward_fit: optax.OptState
    task_weight: Array  # of the task's reward, against 1 for safety
    step_scale: Array  # multiplies the setting `step_size`
    has_proposed: Array  # whether the evidence's last trial is of a candidate from here


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaxEntRepair:
    """Max-ent inverse RL on the policy's own safest runs (Eq. 2), then an entropy-regularised step (Eq. 3).

    An update ascends E[Σ A log π] + λ H(π) along the natural gradient. The advantage A is that of a run's shortfall
    within its group, shared out in time by the learned reward, plus that of the task's reward.

    Attributes:
        step_size: The RMS change of the policy's raw output in one update, over its usual spread.
        noise: The typical exploration noise, in the same unit.
        entropy: λ of Eq. 3, which acts on the learned scale of the noise.
        anchor: The share of the drift on runs that were safe that each update takes back.
        temperature: That of the smooth robustness which ranks noisy runs, over the typical robustness of a safe run.
        reward_share: How far the learned reward decides which actions get the credit.
        task: A factor on the weight of the task's reward.
        return_tolerance: The acceptance test's. The task's weight rises once a little of it is used.
        demonstrations: The user's own, or None.
        learned_reward: False leaves out Eq. 2.
        gradient: "simulator" differentiates through the plant, in place of the score function and the learned reward.
        reward_model: A Flax module from features to one number. The default has 32 ReLUs.
        updates: The number of updates in a round.
        groups: The number of conditions in an update. The default is 32, or fewer for a slow simulator or a
            small budget.
        group_size: The number of noisy runs from each.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(repair=MaxEntRepair(step_size=0.1, learned_reward=False))
    """

    step_size: Scalar = parts.rate(0.05)
    noise: Scalar = parts.rate(0.3, above_zero=True)
    entropy: Scalar = parts.rate(0.01)
    anchor: Scalar = parts.rate(0.02)
    temperature: Scalar = parts.rate(0.05, above_zero=True)
    reward_share: Scalar = parts.rate(1.0)
    task: Scalar = parts.rate(1.0)
    return_tolerance: Scalar = parts.rate(RETURN_TOLERANCE)
    demonstrations: Demonstrations | None = None
    learned_reward: bool = parts.choice(True)
    gradient: Literal["score", "simulator"] = parts.choice("score", "score", "simulator")
    reward_model: nn.Module | None = parts.choice(None)
    updates: int = parts.size(8, 1, 10**5)
    groups: int | None = parts.size(None, 1, 10**6)
    group_size: int = parts.size(8, 2, 10**6)

    @compiler.program(is_brief=True)
    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> MaxEntState:
        """The state before the first update."""
        reference, params, one = evidence.reference, evidence.params, jnp.ones(())
        reward = irl.Reward.create(key, reference.scales.features, reference.num_choices, self.reward_model)
        momentum, fit = policy_step.MOMENTUM.init(params), irl.OPTIMISER.init(reward.params)
        return MaxEntState(params, momentum, 0 * one, reward, fit, _FIRST_TASK_WEIGHT * one, one, jnp.array(False))

    @counting_program()
    def step(
        self, key: jax.Array, state: MaxEntState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[MaxEntState, Evaluator, Params]:
        """See `dpr.parts.Repair`. A rejected candidate is worked on for a few rounds before it is dropped."""
        trial, is_kept = evidence.trial, evidence.rejections % PATIENCE > 0
        params, scores = optax.tree.where(is_kept, (trial.params, trial.scores), (evidence.params, evidence.scores))
        # A run that is cut short needs work, as a failing one does.
        sampling_weights = evidence.shortfalls(scores) + (trial.is_cut_short & (is_kept | trial.is_accepted))
        state = self._adapted(state, evidence)._replace(params=params)

        def update(key: jax.Array, evaluator: Evaluator, state: MaxEntState) -> tuple[Evaluator, MaxEntState]:
            case_key, update_key = jax.random.split(key)
            cases = self._draw(
                case_key, evaluator, evidence, sampling_weights, self.groups or default_groups(evaluator.cost)
            )
            return self._update(update_key, evaluator, state, cases, evidence)

        evaluator, state = learning.repeated(key, evaluator, update, state, self.updates)
        return state, evaluator, state.params

    def reward(self, state: MaxEntState) -> irl.Reward | None:
        """The learned reward, or None if there has been nothing to learn from."""
        return state.reward if irl.has_learned(state.reward_fit) else None

    def _adapted(self, state: MaxEntState, evidence: Evidence) -> MaxEntState:
        """With the step's scale and the task's weight changed by how the last candidate did."""
        trial = evidence.trial
        step_scale = state.step_scale * jnp.where(trial.is_accepted, _FASTER, jnp.where(trial.is_safer, 1, _SLOWER))
        is_costly = trial.return_change < -_NOTICED_LOSS * self.return_tolerance
        task_weight = state.task_weight * jnp.where(is_costly, 2, _SLOWER)
        return state._replace(
            step_scale=jnp.where(state.has_proposed, step_scale.clip(*_STEP_SCALE_LIMITS), state.step_scale),
            task_weight=jnp.where(state.has_proposed, task_weight.clip(*_TASK_WEIGHT_LIMITS), state.task_weight),
            has_proposed=jnp.array(True),
        )

    def _draw(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence, weights: jax.Array, count: int) -> Cases:
        """Three quarters are known cases, drawn in proportion to their `weights` [K]. The rest are fresh."""
        pick_key, point_key, run_key = jax.random.split(key, 3)
        num_fresh, usual = count // 4, evidence.reference.usual
        rows = jax.random.categorical(pick_key, jnp.log(weights + 1e-9), shape=(count - num_fresh,))
        points = jax.random.uniform(point_key, (num_fresh, evaluator.problem.box.dim))
        due = None
        if usual is not None:  # the original policy has not run here, so its usual length stands in
            due = ending.Baseline(jnp.full(num_fresh, usual.least), jnp.zeros(num_fresh), jnp.zeros(num_fresh, bool))
        fresh = known.at(
            evaluator.problem, points, jax.random.bits(run_key, (num_fresh, 2), jnp.uint32), Kind.SAMPLE, due
        )
        return jax.tree.map(lambda old, new: jnp.concatenate([old[rows], new]), evidence.cases, fresh)

    def _update(
        self, key: jax.Array, evaluator: Evaluator, state: MaxEntState, cases: Cases, evidence: Evidence
    ) -> tuple[Evaluator, MaxEntState]:
        """Improve `state.params` on G cases."""
        level_key, noise_key, shown_key, pick_key, state_key, anchor_key, step_key = jax.random.split(key, 7)
        reference, count = evidence.reference, len(cases.points)
        policy, scales = evaluator.policy.with_params(state.params), reference.scales
        envs, shown = jax.vmap(evaluator.problem.box.env)(cases.points), None
        if self.demonstrations is not None:  # the last quarter of the groups start where a demonstration does
            rows = jax.random.choice(shown_key, len(self.demonstrations.actions), (max(count // 4, 1),))
            shown = jax.tree.map(lambda x: jnp.asarray(x)[rows], self.demonstrations)
            envs = jax.tree.map(lambda own, given: own.at[-len(rows) :].set(given), envs, shown.env)
        levels = _NOISE_RANGE ** jax.random.uniform(level_key, (count,), minval=-1)
        noise = jax.vmap(lambda level: level * self.noise * jnp.exp(state.log_noise) * scales.raw)(levels)
        task_weight = self.task * state.task_weight

        def objective(params: Params) -> tuple[Array, tuple[Evaluator, Explored, jax.Array]]:
            categorical = reference.num_choices > 0
            after, runs = explore(noise_key, evaluator, params, envs, cases.keys, noise, self.group_size, categorical)
            costs = self._costs(evaluator, evidence, cases, runs)
            return task_weight * runs.trace.rewards.sum(2).mean() / scales.total - costs.mean(), (after, runs, costs)

        if self.gradient == "simulator":
            gradient, (after, runs, _) = jax.grad(objective, has_aux=True)(state.params)
            gradient, noise_gradient = jax.tree.map(jnp.nan_to_num, gradient), jnp.zeros(())
            steps = Steps.of(pick_key, runs.trace.is_live)
        else:
            after, runs, costs = objective(state.params)[1]
            state, steps, advantages = self._advantages(pick_key, state, runs, costs, task_weight, shown)
            # The score function scales as 1/σ. Multiply by σ so that low-noise groups do not dominate the gradient.
            advantages *= levels[:, None, None]
            gradient, noise_gradient = policy_step.score_gradient(policy, runs, steps, advantages, self.entropy)

        gradient, momentum = policy_step.MOMENTUM.update(gradient, state.momentum)
        rows = (len(reference.anchor.weight) * jax.random.uniform(anchor_key, (policy_step.STATES,))).astype(int)
        anchor = jax.tree.map(lambda x: x[rows], reference.anchor)
        size, pull = self.step_size * state.step_scale, self.anchor * jnp.minimum(state.step_scale, 1)
        observations = policy_step.visited(state_key, runs, steps)
        params = policy_step.step(step_key, policy, gradient, observations, scales.raw, size, anchor, pull)
        log_noise = jnp.clip(state.log_noise + jnp.tanh(noise_gradient) / 2, *_LOG_NOISE_LIMITS)
        return after, state._replace(params=params, momentum=momentum, log_noise=log_noise)

    def _costs(self, evaluator: Evaluator, evidence: Evidence, cases: Cases, runs: Explored) -> jax.Array:
        """[G, S] Each run's shortfall. A run that is cut short costs more than any other of its group."""
        problem, reference = evaluator.problem, evidence.reference

        def one(trace: Trace, targets: jax.Array, due: ending.Baseline | None) -> tuple[jax.Array, jax.Array | None]:
            exact, smooth = (judge(problem, trace, t).scores for t in (None, self.temperature * reference.scales.score))
            end = ending.of(problem, trace)
            shortness = None if end is None or due is None else ending.shortness(exact, end, due)
            return shortfall(exact, targets, reference.scales.score, smooth), shortness

        costs, shortness = jax.vmap(jax.vmap(one, (0, None, None)))(
            runs.trace, cases.targets(reference.margins), cases.due
        )
        if shortness is None:
            return costs
        worst = costs.max(1, keepdims=True)
        worst = jax.lax.stop_gradient(worst) if self.gradient == "simulator" else worst
        return jnp.where(shortness > 0, worst + 1 + shortness, costs)

    def _advantages(
        self,
        key: jax.Array,
        state: MaxEntState,
        runs: Explored,
        costs: jax.Array,
        task_weight: Scalar,
        shown: Demonstrations | None,
    ) -> tuple[MaxEntState, Steps, jax.Array]:
        """The state with its reward fitted to these runs, the decisions to learn from, and advantages [G, S, N]."""
        safety, task = centred(-costs), centred(to_go(runs.trace.rewards))
        demonstrated = slice(len(costs) - (len(shown.actions) if shown else 0), None)
        is_informative = ((safety != 0).any(1) | (task != 0).any((1, 2))).at[demonstrated].set(True)
        steps = Steps.of(key, runs.trace.is_live & is_informative[:, None, None])
        advantages = safety[..., None] + task_weight * task
        if self.learned_reward:
            reward, fit, rewards = irl.fit(state.reward, state.reward_fit, runs, steps, safety, shown)
            state = state._replace(reward=reward, reward_fit=fit)
            advantages += self.reward_share * irl.credit(rewards, safety)
            if shown is not None:  # where there is a demonstration, the learned reward is a goal of its own
                advantages = advantages.at[demonstrated].add(centred(to_go(rewards[demonstrated])))
        return state, steps, advantages


def default_groups(cost: Cost) -> int:
    """From 8 to 32 conditions, so that 8 runs from each take about half a second. A budget may make it fewer."""
    return cost.within_budget(cost.affordable(0.5, 64, 256) // 8, shares.GROUPS, 2)
