"""The refinement loop as pure functions: search, repair, accept, in one `lax.scan`.

    state = init(key, problem, policy)
    state, info = step(key, problem, policy, state)
    state, history = run(key, problem, policy)

All three work under `jit` and `vmap`. `policy` is always the original; `state.best.params` is the result.
Each call traces the user's functions as they are then, but a `jit` around it keeps the trace of its own first call.
"""

import enum
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from dpr import batch, ending
from dpr.config import Config
from dpr.evaluate.snapshot import freeze
from dpr.falsification import as_method
from dpr.falsification.hunt import hunt
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair import acceptance, update
from dpr.repair.demonstrations import Demonstrations
from dpr.repair.reference import Cases, Reference, measure, targets
from dpr.rollout import Outcome, ceiling, judge, rollout

CAUGHT = 32  # cases that each search adds to those retained
RETAINED = 4 * CAUGHT
_TRIES = 5  # lengths of one step
_PATIENCE = 3  # rounds for which a rejected candidate is worked on before it is dropped


class Status(enum.StrEnum):
    """How a refinement ended. In compiled code it is the member's position, `Status.code`."""

    RUNNING = "running"
    ALREADY_SAFE = "already safe"  # as far as the search can see
    REPAIRED = "repaired"  # the search finds no violation any more
    IMPROVED = "improved"
    NOT_REPAIRED = "not repaired"
    VIOLATED_AT_START = "violated at time 0"  # whatever the policy does
    DIVERGED = "simulator diverged"

    @property
    def code(self) -> int:
        return list(Status).index(self)

    @classmethod
    def of(cls, code: Any) -> "Status":
        return list(cls)[int(code)]


class Best(NamedTuple):
    params: Any
    failures: jax.Array  # in the fixed sample
    failure_rate: jax.Array  # as its search estimated it
    round: jax.Array  # in which it was searched; 0 is the original
    lowest: jax.Array  # the lowest score known for it

    def status(self) -> jax.Array:
        """The code with which a run ends that has this as its result."""
        is_changed = self.round > 0
        clean = jnp.where(is_changed, Status.REPAIRED.code, Status.ALREADY_SAFE.code)
        failing = jnp.where(is_changed, Status.IMPROVED.code, Status.NOT_REPAIRED.code)
        return jnp.select([self.lowest > 0, jnp.isneginf(self.lowest)], [clean, Status.DIVERGED.code], failing)


class LoopState(NamedTuple):
    """K known cases: the reference's, then the counterexamples and near misses that are retained."""

    status: jax.Array
    round: jax.Array
    num_rollouts: jax.Array
    reference: Reference
    cases: Cases  # [K]
    params: Any  # the incumbent: the last policy accepted
    scores: jax.Array  # [K, C] the incumbent's
    is_searched: jax.Array  # whether the incumbent has been
    repair: update.RepairState  # the candidate that is being worked on
    urgency: jax.Array  # [K] the candidate's shortfall on each case
    rejections: jax.Array  # in a row
    pace: jax.Array  # multiplies the step size
    allowance: jax.Array  # the share of the tolerance in return that may be used
    evasions: jax.Array  # candidates that were rejected for cutting runs short
    best: Best


class Round(NamedTuple):
    """What one round did. Its policy is the incumbent at its start."""

    is_run: jax.Array  # false for rounds after the end
    num_rollouts: jax.Array  # so far
    failure_rate: jax.Array  # the search's estimate; NaN if this round had no screen
    robustness: jax.Array  # the lowest known
    params: Any
    mean_return: jax.Array  # of the candidate, on the fixed sample
    is_accepted: jax.Array
    shortfall_before: jax.Array  # the incumbent's mean shortfall on the known cases
    shortfall_after: jax.Array  # the candidate's, on the same cases
    robustness_after: jax.Array  # the candidate's lowest, on the same cases


def sized(problem: Problem, policy: Policy, config: Config | None) -> Config:
    """The configuration with its sizes filled in for this problem."""
    return _prepared(problem, policy, config)[2]


def _prepared(problem: Problem, policy: Policy, config: Config | None) -> tuple[Problem, Any, Config]:
    snapshot = freeze(problem, policy)
    return *snapshot, (config or Config()).sized(batch.cost(*snapshot))


def init(key: jax.Array, problem: Problem, policy: Policy, config: Config | None = None) -> LoopState:
    problem, policy, config = _prepared(problem, policy, config)
    reference_key, repair_key = jax.random.split(key)
    reference = measure(reference_key, problem, policy, config)

    def extend(x: jax.Array, fill: Any = 0) -> jax.Array:
        return jnp.concatenate([x, jnp.full((RETAINED, *x.shape[1:]), fill, x.dtype)])

    points, keys, goals, original = reference.cases
    cases = Cases(extend(points, 0.5), extend(keys), extend(goals, -jnp.inf), jax.tree.map(extend, original))
    scores, zero = extend(reference.outcome.scores, jnp.inf), jnp.zeros((), int)
    return LoopState(
        status=zero + Status.RUNNING.code,
        round=zero,
        num_rollouts=zero + len(reference.cases.points),
        reference=reference,
        cases=cases,
        params=policy.params,
        scores=scores,
        is_searched=jnp.array(False),
        repair=update.init(repair_key, policy, reference, config),
        urgency=acceptance.shortfalls(scores, cases, reference),
        rejections=zero,
        pace=jnp.ones(()),
        allowance=jnp.full((), acceptance.FIRST_ALLOWANCE, float),
        evasions=zero,
        best=Best(policy.params, zero + len(scores), jnp.ones(()), zero, -jnp.ones(())),
    )


def step(
    key: jax.Array,
    problem: Problem,
    policy: Policy,
    state: LoopState,
    config: Config | None = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """One round. A finished run does not change."""
    problem, policy, config = _prepared(problem, policy, config)
    search_key, repair_key = jax.random.split(key)
    is_run, incumbent, nan = state.status == Status.RUNNING.code, state.params, jnp.full((), jnp.nan, float)
    search = functools.partial(_search, search_key, problem, policy, config)
    state, rate = jax.lax.cond(is_run & ~state.is_searched, search, lambda s: (s, nan), state)
    lowest = _lowest(state.scores, config)

    is_spent = (state.round + 1 >= config.rounds) | (state.num_rollouts >= config.budget)
    is_ending = (state.status == Status.RUNNING.code) & is_spent
    state = state._replace(status=jnp.where(is_ending, state.best.status(), state.status))

    repair = functools.partial(_repair, repair_key, problem, policy, config, demonstrations)
    idle = (nan, jnp.array(False), nan, nan, nan)
    state, facts = jax.lax.cond(state.status == Status.RUNNING.code, repair, lambda s: (s, idle), state)
    state = state._replace(round=state.round + is_run)
    return state, Round(is_run, state.num_rollouts, rate, lowest, incumbent, *facts)


def advance(
    key: jax.Array,
    problem: Problem,
    policy: Policy,
    state: LoopState,
    count: int,
    config: Config | None = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """`count` rounds. Each takes its key from its number, so the result does not depend on how a run is cut up."""
    problem, policy, config = _prepared(problem, policy, config)

    def one(state: LoopState, _: None) -> tuple[LoopState, Round]:
        return step(jax.random.fold_in(key, state.round + 1), problem, policy, state, config, demonstrations)

    return jax.lax.scan(one, state, length=count)


def run(
    key: jax.Array,
    problem: Problem,
    policy: Policy,
    config: Config | None = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """The whole loop: the final state, and every round."""
    problem, policy, config = _prepared(problem, policy, config)
    state = init(jax.random.fold_in(key, 0), problem, policy, config)
    return advance(key, problem, policy, state, config.rounds, config, demonstrations)


def retain(
    problem: Problem, policy: Policy, state: LoopState, points: Any, keys: Any, scores: Any, config: Config
) -> LoopState:
    """Add cases with the incumbent's scores there, in place of the retained ones that it passes best."""
    reference = state.reference
    new = Cases(points, keys, targets(problem, points, jax.random.wrap_key_data(keys), reference.scales, config))
    if reference.usual is not None:  # how long runs have to last there depends on the original policy's
        seen, endings = _outcomes(problem, policy, config, points, jax.random.wrap_key_data(keys))
        new = new._replace(original=ending.baseline(problem, reference.usual, seen.scores, endings))
        state = state._replace(num_rollouts=state.num_rollouts + len(points))
    first = len(reference.cases.points)
    slack = (state.scores[first:] / reference.scales.score[None]).min(1)
    rows = first + jax.lax.top_k(slack, len(points))[1]
    cases, scores, urgency = jax.tree.map(
        lambda old, added: old.at[rows].set(added),
        (state.cases, state.scores, state.urgency),
        (new, scores, acceptance.shortfalls(scores, new, reference)),
    )
    return state._replace(cases=cases, scores=scores, urgency=urgency)


def reopen(
    problem: Problem, policy: Policy, state: LoopState, points: Any, keys: Any, scores: Any, config: Config
) -> LoopState:
    """Resume a finished run from cases found elsewhere, if the incumbent fails there or lacks the margin."""
    state = retain(problem, policy, state, points, keys, scores, config)
    is_thin = (scores < config.margin * state.reference.scales.score[None]).any()
    best = state.best._replace(lowest=jnp.minimum(state.best.lowest, scores.min()))
    return state._replace(status=jnp.where(is_thin, Status.RUNNING.code, state.status), best=best)


def adopt(key: jax.Array, problem: Problem, policy: Policy, state: LoopState, params: Any, config: Config) -> LoopState:
    """Make `params` the incumbent of round `state.round`, with no test of acceptance, and judge it by a search."""
    cases = state.cases
    seen = _outcomes(problem, policy.with_params(params), config, cases.points, jax.random.wrap_key_data(cases.keys))[0]
    state = state._replace(
        num_rollouts=state.num_rollouts + len(seen.scores),
        params=params,
        scores=seen.scores,
        repair=state.repair._replace(params=params),
        urgency=acceptance.shortfalls(seen.scores, cases, state.reference),
    )
    return _search(key, problem, policy, config, state)[0]


def _outcomes(problem: Problem, policy: Policy, config: Any, points: jax.Array, keys: jax.Array) -> tuple[Outcome, Any]:
    """The outcome of each run, and its ending if the system has a `done`."""
    chex.assert_shape(points, (len(keys), problem.box.dim))

    def one(point: jax.Array, key: jax.Array) -> tuple[Outcome, ending.Ending | None]:
        trace = rollout(problem.system, policy, problem.box.env(point), key)
        return judge(problem, trace), ending.of(problem, trace)

    return batch.chunked(one, 2 * config.chunk, config.mesh)(points, keys)


def _lowest(scores: jax.Array, config: Any) -> jax.Array:
    """The lowest score among the known cases that are inside the box."""
    return acceptance.in_box(scores, config).min()


def _search(key: jax.Array, problem: Problem, policy: Policy, config: Any, state: LoopState) -> tuple[LoopState, Any]:
    incumbent = policy.with_params(state.params)
    # While failures are at hand, a screen can only add variety: it gets a small share of the rollouts so far.
    share = jnp.minimum(state.num_rollouts // 16, config.screen // 32) // config.chunk * config.chunk
    quota = jnp.where(_lowest(state.scores, config) < 0, jnp.maximum(share, state.round == 0), config.screen)
    catch = hunt(
        key,
        lambda points, keys: _outcomes(problem, incumbent, config, points, keys)[0].scores,
        as_method(config.search),
        problem.box.is_free,
        state.reference.scales.score,
        (acceptance.in_box(state.cases.points, config), acceptance.in_box(state.scores, config)),
        quota,
        config.chunk,
        CAUGHT,
    )
    state = retain(problem, policy, state, catch.points, catch.keys, catch.scores, config)
    lowest, sample = _lowest(state.scores, config), state.scores[: config.sample].min(1)

    # The fixed sample ranks policies while it shows failures; the screens rank those that it cannot.
    best, failures = state.best, (sample < 0).sum()
    is_no_worse = (failures == best.failures) & ((failures > 4) | (catch.failure_rate <= best.failure_rate))
    found = Best(state.params, failures, jnp.nan_to_num(catch.failure_rate, nan=1), state.round, lowest)
    best = optax.tree.where(((failures < best.failures) | is_no_worse) & (best.lowest < 0) | (lowest > 0), found, best)

    limits = jax.vmap(functools.partial(ceiling, problem))(catch.points, jax.random.wrap_key_data(catch.keys))
    status = jnp.select(
        [lowest > 0, (limits < 0).any(), jnp.isneginf(sample).all()],
        [best.status(), Status.VIOLATED_AT_START.code, Status.DIVERGED.code],
        Status.RUNNING.code,
    )
    spent = state.num_rollouts + catch.num_rollouts
    return state._replace(status=status, num_rollouts=spent, is_searched=jnp.array(True), best=best), catch.failure_rate


def _repair(
    key: jax.Array, problem: Problem, policy: Policy, config: Any, demonstrations: Any, state: LoopState
) -> tuple[LoopState, Any]:
    reference, cases = state.reference, state.cases
    paced = config.replace(step_size=config.step_size * state.pace, anchor=config.anchor * jnp.minimum(state.pace, 1))
    repair = update.improve(key, problem, policy, state.repair, cases, state.urgency, reference, paced, demonstrations)
    capped = acceptance.cap(repair.params, state.params, config)

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        """The whole step, and then halves of it for as long as they are enough."""
        tries, _, kept = carry
        params = optax.incremental_update(capped, state.params, 0.5**tries)
        result, endings = _outcomes(
            problem, policy.with_params(params), config, cases.points, jax.random.wrap_key_data(cases.keys)
        )
        shortness = cases.original and ending.shortness(result.scores, endings, cases.original)
        decision = acceptance.decide(result, state.scores, cases, reference, config, state.allowance, shortness)
        is_enough = decision.is_accepted & decision.is_ample
        latest = (params, result, decision, shortness)
        return tries + 1, is_enough, optax.tree.where((tries == 0) | is_enough, latest, kept)

    blank = Outcome(state.scores, state.urgency)
    undecided = acceptance.decide(blank, state.scores, cases, reference, config)
    first = (jnp.zeros((), int), jnp.array(True), (capped, blank, undecided, cases.original and state.urgency))
    tries, _, kept = jax.lax.while_loop(lambda c: c[1] & (c[0] < _TRIES), attempt, first)
    candidate, result, decision, shortness = kept

    is_accepted = decision.is_accepted
    params, scores = optax.tree.where(is_accepted, (candidate, result.scores), (state.params, state.scores))
    rejections = jnp.where(is_accepted, 0, state.rejections + 1)
    is_dropped = rejections >= _PATIENCE
    candidate, working = optax.tree.where(is_dropped, (params, scores), (candidate, result.scores))
    is_costly = decision.return_change < -acceptance.FIRST_ALLOWANCE / 2 * config.return_tolerance
    is_safer = (decision.after < decision.before) & ~decision.is_evasive
    urgency = acceptance.shortfalls(working, cases, reference)
    if shortness is not None:  # a run that is cut short needs work as a failing one does
        urgency += (shortness > 0) & ~is_dropped
    task_weight = jnp.clip(repair.task_weight * jnp.where(is_costly, 2, 0.7), 0.05, 4)
    state = state._replace(
        num_rollouts=state.num_rollouts + config.updates * config.groups * config.group_size + tries * len(scores),
        status=jnp.where(is_dropped & (state.best.lowest > 0), state.best.status(), state.status),  # no wider margin
        params=params,
        scores=scores,
        is_searched=~is_accepted,
        repair=repair._replace(params=candidate, task_weight=task_weight),
        urgency=urgency,
        rejections=jnp.where(is_dropped, 0, rejections),
        pace=jnp.clip(state.pace * jnp.where(is_accepted, 1.25, jnp.where(is_safer, 1, 0.7)), 0.05, 2.5),
        allowance=jnp.minimum(state.allowance * (1 + (is_safer & ~is_accepted)), 1),
        evasions=state.evasions + decision.is_evasive,
    )
    mean_return = result.total[: config.sample].mean()
    return state, (mean_return, is_accepted, decision.before, decision.after, _lowest(result.scores, config))
