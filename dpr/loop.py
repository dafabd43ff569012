"""The refinement loop: search, repair and accept, in one `lax.scan`.

Its functions are pure, and work under `jit`, `vmap` and `grad`. `policy` is always the original policy, and
`state.best.params` is the result. Each call traces the user's functions as they are then, but a `jit` around it keeps
the trace of its own first call.
"""

import jax
import jax.numpy as jnp

from dpr import parts, searching
from dpr.composition import Composition
from dpr.config import Settings, compose
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.snapshot import PolicyLike
from dpr.evidence import reference
from dpr.evidence.evidence import Evidence
from dpr.evidence.state import LoopState, Round, record
from dpr.evidence.status import Status
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.types import Array

__all__ = ["LoopState", "Round", "Status", "advance", "init", "run", "step"]


def init(key: jax.Array, problem: Problem, policy: PolicyLike, config: Settings = None) -> LoopState:
    """Measure the original policy on a fixed sample, and start each part.

    Args:
        key: A JAX random key.
        problem: The simulator, the box and the rule.
        policy: The original policy.
        config: A `dpr.Config` or the result of `dpr.refinement`. None gives the defaults.

    Returns:
        The state before the first round.

    Example:
        >>> import dpr
        >>> int(init(jax.random.key(0), *dpr.tasks.load("cruise")).round)
        0
    """
    algorithm = compose(config)
    evaluator = algorithm.for_loop(Evaluator.of(problem, policy))
    reference_key, *keys = parts.keys(key, 0)
    evaluator, yardstick, cases, scores = reference.measure(
        reference_key, evaluator, algorithm.sample_size(evaluator.cost), algorithm.margin
    )
    evidence = Evidence.first(evaluator.policy.params, yardstick, cases, scores)
    states = (parts.first_state(part, k, evaluator, evidence) for part, k in zip(algorithm.parts, keys, strict=True))
    return LoopState.first(evidence, evaluator.count, *states)


def step(
    key: jax.Array,
    problem: Problem,
    policy: PolicyLike,
    state: LoopState,
    config: Settings = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """One round. It takes its randomness from the key and its own number, so one key serves every round.

    Args:
        key: A JAX random key.
        problem: The simulator, the box and the rule.
        policy: The original policy.
        config: A `dpr.Config`, the result of `dpr.refinement`, or None for the defaults.
        state: The state before the round. A finished one does not change.
        demonstrations: Runs for the repair to learn from, or None.

    Returns:
        The state after the round, and what the round did.

    Example:
        >>> import dpr
        >>> key, (problem, policy) = jax.random.key(0), dpr.tasks.load("cruise")
        >>> state, info = step(key, problem, policy, init(key, problem, policy))
        >>> int(state.round), bool(info.robustness < 0)
        (1, True)
    """
    algorithm = compose(config, demonstrations)
    return _round(key, algorithm.for_loop(Evaluator.of(problem, policy)), algorithm, state)


def advance(
    key: jax.Array,
    problem: Problem,
    policy: PolicyLike,
    state: LoopState,
    count: int,
    config: Settings = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """Several rounds in one `lax.scan`. The result does not depend on how a run is cut up.

    Under `vmap`, a member of the batch that is in a long search falls behind while the others repair, so that all
    make their long searches together. The scan has room for each to fall `count` steps behind.

    Args:
        key: A JAX random key.
        problem: The simulator, the box and the rule.
        policy: The original policy.
        state: The state to go on from.
        config: A `dpr.Config`, the result of `dpr.refinement`, or None for the defaults.
        demonstrations: Runs for the repair to learn from, or None.
        count: The number of rounds, which is static.

    Returns:
        The last state, and a `Round` with a row for each round.

    Example:
        >>> import dpr
        >>> key, (problem, policy) = jax.random.key(0), dpr.tasks.load("cruise")
        >>> config = dpr.Config(screen=64, search="halton")
        >>> int(advance(key, problem, policy, init(key, problem, policy, config), 2, config)[0].round)
        2
    """
    algorithm, first = compose(config, demonstrations), state.round
    evaluator = algorithm.for_loop(Evaluator.of(problem, policy))

    def tick(state: LoopState, index: jax.Array) -> tuple[LoopState, Round]:
        made = state.round - first
        return _round(key, evaluator.replace(is_active=made < count), algorithm, state, index - made < count)

    state, ticks = jax.lax.scan(tick, state, jnp.arange(2 * count))
    rows = jnp.searchsorted(jnp.cumsum(ticks.is_run), jnp.arange(count), side="right").clip(max=2 * count - 1)
    return state, jax.tree.map(lambda column: column[rows], ticks)


def run(
    key: jax.Array,
    problem: Problem,
    policy: PolicyLike,
    config: Settings = None,
    demonstrations: Demonstrations | None = None,
) -> tuple[LoopState, Round]:
    """The whole loop of the paper's Figure 1.

    `jax.grad` of any function of `state.best.params` works, with respect to any traced setting. It holds the loop's
    decisions fixed: which cases are found and drawn, and which candidates are accepted.

    Args:
        key: A JAX random key.
        problem: The simulator, the box and the rule.
        policy: The original policy.
        config: A `dpr.Config`, the result of `dpr.refinement`, or None for the defaults.
        demonstrations: Runs for the repair to learn from, or None.

    Returns:
        The last state, and a `Round` with a row for each of `config.rounds`.

    Example:
        >>> import dpr
        >>> config = dpr.Config(rounds=8, screen=64, search="halton")
        >>> state, _ = run(jax.random.key(0), *dpr.tasks.load("cruise"), config)
        >>> str(dpr.Status.of(state.status))
        'repaired'
    """
    algorithm = compose(config, demonstrations)
    return advance(key, problem, policy, init(key, problem, policy, algorithm), algorithm.rounds, algorithm)


def _round(
    key: jax.Array, evaluator: Evaluator, algorithm: Composition, start: LoopState, may_wait: Array | None = None
) -> tuple[LoopState, Round]:
    _, search_key, repair_key, accept_key = parts.keys(key, start.round + 1)

    def judge(evaluator: Evaluator, state: LoopState) -> tuple[Evaluator, LoopState]:
        is_last = (state.round + 1 >= algorithm.rounds) | algorithm.is_spent(evaluator, state.evidence) | is_cut_off
        state = state.reviewed(~start.is_searched & ~is_cut_off, is_last)._replace(round=state.round + 1)
        return evaluator.when(state.is_running, improve, state)

    def improve(evaluator: Evaluator, state: LoopState) -> tuple[Evaluator, LoopState]:
        evidence, (after_repair, after_accept) = state.evidence, algorithm.reserves(evaluator, state.evidence)
        allowed = evaluator.keeping(after_repair)
        repair, used, candidate = parts.step(algorithm.repair, repair_key, state.repair, allowed, evidence)
        allowed = evaluator.replace(count=used.count).keeping(after_accept)
        accept, used, trial = parts.step(algorithm.accept, accept_key, state.accept, allowed, evidence, candidate)
        state = state.after(trial._replace(is_accepted=trial.is_accepted & ~used.has_refused))
        return evaluator.replace(count=used.count), state._replace(repair=repair, accept=accept)

    evaluator = evaluator.replace(count=start.num_rollouts)
    evaluator, searched, is_cut_off = searching.search(search_key, evaluator, algorithm.search, start, may_wait)
    evaluator, end = evaluator.when(searched.is_running & searched.is_searched, judge, searched)
    end = end._replace(num_rollouts=evaluator.count)
    return end, record(start, searched, end)
