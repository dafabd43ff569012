"""The default repair: explore, learn a reward from the runs that fail, and ascend it (Eqs. 2 and 3).

Axis letters: G groups, each from one condition; S runs in a group; B runs; K segments in a run.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr import parts, prng
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence.cases import Kind
from dpr.evidence.evidence import PATIENCE, Evidence
from dpr.evidence.reference import Reference
from dpr.policy.policy import Policy
from dpr.repair import archive, credit, curriculum, demonstrations, irl, pace, policy_step, potential, segments
from dpr.repair.curriculum import Curriculum
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.segments import Segments
from dpr.types import Array, Params, Scalar

_MEMORY = 256  # the latest runs, to which the potential is fitted
_REUSE = 4  # updates in which a run counts towards the policy's gradient
_CATCH_UP = 0.15  # the share of the way that the trailing weights move towards the latest, in each update
_DAMPING = 3.0  # of the natural gradient; with so few runs, less would magnify their noise
_FIT_STEPS = 32  # on the potential, in each update
_STATES = 192  # of the latest runs, and as many of the anchor, on which a step's size is measured


class GuidedState(NamedTuple):
    params: Params  # the candidate that is being worked on
    trailing: Params  # a running mean of the same, which trails it by a few updates
    pace: pace.Pace
    memory: Segments  # newest first
    potential: potential.Fit
    archive: archive.Archive
    reward: irl.Fit  # that explains the user's demonstrations


class _Round(NamedTuple):
    state: GuidedState
    curriculum: Curriculum
    streak: Array  # updates in a row in which every plain run had its margins


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GuidedRepair:
    """Learns a reward from safe runs and counterexamples (Eq. 2), and takes entropy-regularised steps on it (Eq. 3).

    An update makes a few runs, fits the reward to the latest ones, and ascends E[Σ A log π] + λ H(π) along the natural
    gradient. The advantage A is that of the learned reward, plus a share of the task's.

    Attributes:
        step_size: The typical RMS change of the policy's raw output in one update, over its usual spread.
        noise: The typical exploration noise, in the same unit.
        entropy: λ of Eq. 3, which acts on the learned scale of the noise.
        anchor: The share of the drift on runs that were safe that each update takes back.
        temperature: That of the smooth robustness which ranks noisy runs, over the typical robustness of a safe run.
        reward_share: The share of the advantage that comes from the learned reward. The rest is each run's own outcome.
        task: A factor on the weight of the task's reward.
        demonstrations: The user's own, or None.
        learned_reward: False leaves out Eq. 2.
        gradient: "simulator" differentiates through the plant, in place of the score function and the learned reward.
        reward_model: A Flax module from features to one number. The default has two layers of 64.
        updates: The most updates in a round. It ends sooner if nothing falls short any more.
        groups: The number of conditions in an update.
        group_size: The number of noisy runs from each, beside one with no noise.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(repair=GuidedRepair(step_size=0.1, learned_reward=False))
    """

    step_size: Scalar = parts.rate(0.05)
    noise: Scalar = parts.rate(0.5, above_zero=True)
    entropy: Scalar = parts.rate(0.01)
    anchor: Scalar = parts.rate(0.01)
    temperature: Scalar = parts.rate(0.05, above_zero=True)
    reward_share: Scalar = parts.rate(1.0)
    task: Scalar = parts.rate(1.0)
    demonstrations: Demonstrations | None = None
    learned_reward: bool = parts.choice(True)
    gradient: Literal["score", "simulator"] = parts.choice("score", "score", "simulator")
    reward_model: nn.Module | None = parts.choice(None)
    updates: int = parts.size(20, 1, 10**5)
    groups: int = parts.size(5, 1, 10**6)
    group_size: int = parts.size(2, 2, 10**6)

    @compiler.program(is_brief=True)
    def init(self, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> GuidedState:
        """The state before the first update."""
        reference, params, first = (
            evidence.reference,
            evidence.params,
            pace.init(evaluator.problem.system.num_decisions),
        )
        like = segments.shapes(evaluator)
        size = self._batch * max(_MEMORY // self._batch, _REUSE)
        return GuidedState(
            params=params,
            trailing=params,
            pace=first,
            memory=segments.blank(like, size),
            potential=potential.init(key, like.features.shape[-1], self.reward_model),
            archive=archive.init(like),
            reward=irl.init(key, reference.scales.features, reference.num_choices, self.reward_model),
        )

    @counting_program()
    def step(
        self, key: jax.Array, state: GuidedState, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[GuidedState, Evaluator, Params]:
        """See `dpr.parts.Repair`. A rejected candidate is worked on for a few rounds before it is dropped."""
        trial, is_kept = evidence.trial, evidence.rejections % PATIENCE > 0
        params, scores = optax.tree.where(is_kept, (trial.params, trial.scores), (evidence.params, evidence.scores))
        # A run that is cut short needs work, as a failing one does.
        priorities = evidence.shortfalls(scores) + (trial.is_cut_short & (is_kept | trial.is_accepted))
        failure_rate = (scores < 0).any(1).mean(where=evidence.cases.are(Kind.SAMPLE))
        paced = pace.after_trial(state.pace, trial, failure_rate)
        state = state._replace(params=params, trailing=params, pace=paced)

        @functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient holds the runs of one update at a time
        def update(evaluator: Evaluator, now: _Round, index: jax.Array) -> tuple[Evaluator, _Round, None]:
            is_due = (now.streak < paced.patience) & (evaluator.room >= self._batch)
            body = functools.partial(self._update, prng.derive(key, index), evidence.reference)
            return *evaluator.when(is_due, body, now), None

        first = _Round(state, Curriculum(evidence.cases, priorities), jnp.zeros((), int))
        evaluator, last, _ = evaluator.scan(update, first, self.updates)
        return last.state, evaluator, last.state.params

    def reward(self, state: GuidedState) -> irl.Reward | None:
        """The learned reward, or None if there has been nothing to learn from."""
        if not (self._learns and (state.archive.runs.cost > 0).any()):
            return state.reward.reward if state.reward.has_learned else None  # as an earlier release stored it
        return archive.reward(state.archive, state.reward.reward, self.demonstrations is not None)

    @property
    def _size(self) -> int:
        """Of a group, with its plain run."""
        return self.group_size + 1

    @property
    def _batch(self) -> int:
        return self.groups * self._size

    @property
    def _learns(self) -> bool:
        return self.learned_reward and self.gradient == "score"

    def _update(
        self, key: jax.Array, reference: Reference, evaluator: Evaluator, now: _Round
    ) -> tuple[Evaluator, _Round]:
        case_key, shown_key, noise_key, fit_key, archive_key, step_key = jax.random.split(key, 6)
        state, problem = now.state, evaluator.problem
        policy, unit = evaluator.policy.with_params(state.params), reference.scales.raw * jnp.exp(state.pace.log_gain)
        lesson = curriculum.draw(case_key, problem, reference, now.curriculum, self.groups)
        envs, shown = jax.vmap(problem.box.env)(lesson.cases.points), None
        if self.demonstrations is not None:  # the last quarter of the groups start where a demonstration does
            rows = jax.random.choice(shown_key, len(self.demonstrations.actions), (max(self.groups // 4, 1),))
            shown = jax.tree.map(lambda x: jnp.asarray(x)[rows], self.demonstrations)
            envs = jax.tree.map(lambda own, given: own.at[-len(rows) :].set(given), envs, shown.env)
        noise = segments.Noise(self.noise * jnp.exp(state.pace.log_noise) * unit, self.group_size, state.pace.length)
        task_weight = self.task * state.pace.task_weight

        def objective(params: Params) -> tuple[jax.Array, tuple[Evaluator, Segments]]:
            arguments = reference, lesson.cases, envs, noise, self.temperature
            after, runs = segments.explore(noise_key, evaluator, params, *arguments)
            return (task_weight * runs.rewards.sum(1) / reference.scales.total - runs.cost).mean(), (after, runs)

        if self.gradient == "simulator":
            direct, (evaluator, runs) = jax.grad(objective, has_aux=True)(state.params)
        else:
            evaluator, runs = objective(state.params)[1]
        memory = jax.tree.map(lambda new, old: jnp.concatenate([new, old[: -len(new)]]), runs, state.memory)
        state, recent = state._replace(memory=memory), jax.tree.map(lambda x: x[: _REUSE * self._batch], memory)
        if self._learns:
            fit = potential.improve(fit_key, state.potential, memory, _FIT_STEPS)
            state = state._replace(potential=fit, archive=archive.offer(archive_key, state.archive, runs))
        if self.gradient == "simulator":
            direct = jax.tree.map(jnp.nan_to_num, direct)
            slope = optax.tree.vdot(direct, optax.tree.sub(state.params, state.trailing))
            gradient = credit.Gradient(direct, jnp.asarray(slope), jnp.zeros(()))
        else:
            state, advantages = self._advantages(state, recent, task_weight)
            if self.learned_reward and shown is not None:
                state, advantages = self._following(shown, state, runs, advantages)
            shape = self.groups, self._size
            gradient = credit.score_gradient(policy, state.trailing, unit, recent, advantages, shape)
        runs = segments.grouped(runs, self._size)
        paced = pace.after_update(state.pace, runs, gradient.slopes, gradient.log_noise + self.entropy)
        state = self._stepped(step_key, policy, state._replace(pace=paced), gradient.weights, unit, recent, reference)
        streak = (now.streak + 1) * (runs.cost[:, 0] == 0).all()
        return evaluator, _Round(state, curriculum.after(now.curriculum, lesson, runs.cost), streak)

    def _advantages(self, state: GuidedState, runs: Segments, task_weight: Scalar) -> tuple[GuidedState, jax.Array]:
        """The state, and [B, K] how much better each segment did than those of its group."""
        is_newest = jnp.arange(len(runs.cost)) < self._batch
        safety = credit.centred(-runs.cost[:, None], runs.is_live & is_newest[:, None], self._size)
        if self.learned_reward:
            learned = credit.centred(potential.advantages(state.potential.potential, runs), runs.is_open, self._size)
            safety += self.reward_share * (learned - safety)
        return state, safety + task_weight * credit.centred(policy_step.to_go(runs.rewards), runs.is_live, self._size)

    def _following(
        self, shown: Demonstrations, state: GuidedState, runs: Segments, advantages: jax.Array
    ) -> tuple[GuidedState, jax.Array]:
        """The same with the reward that explains the demonstrations, in the groups that start where they do."""
        rows = slice(self._batch - len(shown.actions) * self._size, self._batch)
        runs = jax.tree.map(lambda x: x[rows], runs)
        fit, rewards = demonstrations.explain(state.reward, shown, segments.grouped(runs, self._size))
        extra = credit.centred(policy_step.to_go(rewards.reshape(runs.is_live.shape)), runs.is_live, self._size)
        return state._replace(reward=fit), advantages.at[rows].add(extra)

    def _stepped(
        self,
        key: jax.Array,
        policy: Policy,
        state: GuidedState,
        gradient: Params,
        unit: jax.Array,
        runs: Segments,
        reference: Reference,
    ) -> GuidedState:
        """With the weights moved along the natural gradient, and a little back towards the anchor."""
        state_key, anchor_key, step_key = jax.random.split(key, 3)
        visited = potential.draw(state_key, runs.is_open.ravel(), (_STATES,))
        observations = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[visited], runs.obs)
        rows = (len(reference.anchor.weight) * jax.random.uniform(anchor_key, (_STATES,))).astype(int)
        anchor = jax.tree.map(lambda x: x[rows], reference.anchor)
        size, pull = self.step_size * state.pace.step, self.anchor * state.pace.step
        params = policy_step.step(step_key, policy, gradient, observations, unit, size, anchor, pull, _DAMPING)
        trailing = optax.incremental_update(state.params, state.trailing, _CATCH_UP)
        return state._replace(params=params, trailing=trailing)
