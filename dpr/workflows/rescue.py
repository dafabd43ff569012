"""Whether any actions could save the starts that still fail, and if not, why.

From each start, an evolution strategy looks for offsets to the policy's raw output that make the run safe. That it
finds none is evidence, and no proof.

Axis letters: M starts, P attempts from each at a time, K pieces of an attempt, C clauses.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr.evaluate import shares
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence.scales import Scales, flatten, shortfall
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, ceiling_after, judge
from dpr.types import Array, Params
from dpr.workflows.runs import Runner, Runs

_ATTEMPTS, _ELITE, _GENERATIONS = 32, 6, 6
_PIECES = 8  # of constant offset; they grow longer with time, since the first actions decide most
_MOST_STARTS, _SECONDS = 64, 5.0  # enough to outline a region
_WIDEST = 30.0  # spreads of the raw output: the first attempts range from this down to its inverse
_SETTLED = 0.01  # the last generations gain less than this share of the cost, unless there is more to be found
_SATURATED = 0.01  # the action's response to a push on the raw output, over its usual spread, at its limit
_COMMON = 0.5  # of the starts or decisions, for a cause to be named


@dataclasses.dataclass(frozen=True)
class BeyondSaving:
    """Failing starts from which no actions were found that meet the rule."""

    count: int  # of the starts that were tried
    tried: int
    share: float  # of the whole box, estimated; NaN if no fresh sample failed
    region: dict[str, tuple[float, float]]  # the smallest box around them
    is_at_limits: bool  # whether the best actions are at their limits
    conflict: tuple[str, ...]  # clauses that could each be met, but not together

    def __str__(self) -> str:
        place = describe(self.region)
        found = f"No actions were found that save {self.count} of the {self.tried} failing starts that were tried"
        found += f", or about {100 * self.share:.2g}% of the box" * (self.share > 0) + f", within {place}" * bool(place)
        if self.conflict:
            clauses = " and ".join(f"'{clause}'" for clause in self.conflict)
            return f"{found}. The clauses {clauses} are in conflict there; relax one of them, or shrink the box."
        if self.is_at_limits:
            return f"{found}. The best actions are at their limits; raise those limits, or shrink the box."
        return f"{found}. Shrink the box, or relax the rule."


class _Outcome(NamedTuple):
    """What all the attempts from one start have shown."""

    is_lost: jax.Array  # none was safe, and they had stopped improving
    is_at_limits: jax.Array
    in_conflict: jax.Array  # [C] the best attempt's worst clause, and those that break whenever that one is met


def beyond_saving(
    rng: np.random.Generator, runner: Runner, policy: Policy, scales: Scales, fresh: Runs, seen: Runs
) -> BeyondSaving | None:
    """Try to save a sample of the failures: of the `fresh` runs if they have any, and otherwise of all those `seen`."""
    each = _ATTEMPTS * _GENERATIONS
    is_failing = _fails(fresh)
    failing = fresh.take(is_failing) if is_failing.any() else seen.take(_fails(seen))
    wanted = min(_MOST_STARTS * each, runner.cost.affordable(_SECONDS, 4 * each, 2**16))
    outcomes = []
    for row in range(min(len(failing.points), runner.affordable(wanted, shares.RESCUE) // each)):
        start = np.uint32(rng.integers(2**32)), failing.points[row], failing.keys[row]
        after, outcome = _rescue(runner.evaluator, policy.params, scales, *start)
        runner.adopt(after)
        outcomes.append(outcome)
    if not (lost := [row for row, outcome in enumerate(outcomes) if outcome.is_lost]):
        return None
    in_conflict = np.mean([outcomes[row].in_conflict for row in lost], 0) >= _COMMON
    return BeyondSaving(
        count=len(lost),
        tried=len(outcomes),
        share=float(is_failing.mean() * len(lost) / len(outcomes)) or np.nan,
        region=region(runner.problem, failing.values[lost]),
        is_at_limits=bool(np.mean([outcomes[row].is_at_limits for row in lost]) >= _COMMON),
        conflict=tuple(map(str, itertools.compress(runner.problem.clauses, in_conflict)))
        if in_conflict.sum() > 1
        else (),
    )


def region(problem: Problem, values: Array) -> dict[str, tuple[float, float]]:
    """The smallest box around some conditions [M, D], in the coordinates that vary."""
    sides = zip(problem.box.labels, values.min(0), values.max(0), problem.box.is_free, strict=True)
    return {name: (float(low), float(high)) for name, low, high, is_free in sides if is_free}


def describe(sides: dict[str, tuple[float, float]]) -> str:
    """A region in words."""
    return ", ".join(f"{name} in [{low:.4g}, {high:.4g}]" for name, (low, high) in sides.items())


def _fails(runs: Runs) -> np.ndarray:
    """Whether each run fails without diverging."""
    return np.asarray((runs.score < 0) & (runs.score > -np.inf))


@counting_program()
def _rescue(
    evaluator: Evaluator, params: Params, scales: Scales, seed: jax.Array, point: jax.Array, run_key: jax.Array
) -> tuple[Evaluator, _Outcome]:
    problem, policy = evaluator.problem, evaluator.policy.with_params(params)
    count = problem.system.num_decisions
    piece = np.unique((_PIECES * np.sqrt(np.arange(count) / count)).astype(int), return_inverse=True)[1]
    starts = np.flatnonzero(np.diff(piece, prepend=-1))
    envs, keys = jax.vmap(problem.box.env)(jnp.tile(point, (_ATTEMPTS, 1))), jnp.tile(run_key, (_ATTEMPTS, 1))
    shape = (_ATTEMPTS, len(starts), *scales.raw.shape)

    def assess(trace: Trace, offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The cost, in which a later failure is better; each clause's score; and whether the action is at a limit."""
        scores = judge(problem, trace).scores
        ceilings = jax.vmap(lambda start: ceiling_after(problem, trace, start))(starts * problem.system.hold)
        is_open = (ceilings > 0).all(1) & trace.is_live[starts]
        cost = shortfall(scores, jnp.zeros_like(scores), scales.score) * (2 - trace.length / problem.system.horizon)

        def response(start: Array, offset: jax.Array) -> jax.Array:
            raw, head = policy.split(jax.tree.map(lambda x: x[start], trace.decisions.obs))
            change = flatten(head(raw + offset + jnp.sign(offset) * scales.raw)) - flatten(head(raw + offset))
            return (jnp.abs(change) <= _SATURATED * scales.features.spread[-len(change) :]).any()

        is_continuous = jnp.issubdtype(trace.decisions.action.dtype, jnp.inexact)
        return cost, scores, is_continuous & (jax.vmap(response)(starts, offsets).mean(where=is_open) >= _COMMON)

    def generation(evaluator: Evaluator, elite: jax.Array, index: jax.Array) -> tuple[Evaluator, jax.Array, tuple]:
        own_key, shared_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        # The part that all the pieces share finds the runs that hold the action at a limit.
        draws = jax.random.normal(own_key, shape) + jax.random.normal(shared_key, (_ATTEMPTS, 1, *shape[2:]))
        widths = jax.vmap(lambda width: width * jnp.broadcast_to(scales.raw, shape[1:]))(
            jnp.geomspace(_WIDEST, 1 / _WIDEST, _ATTEMPTS)
        )
        parents = elite[jnp.arange(_ATTEMPTS) % _ELITE]
        offsets = (parents + widths * draws).at[-1].set(elite[0])  # the best so far is kept
        evaluator, traces = evaluator.simulate(params, envs, keys, offsets[:, piece])
        costs, scores, is_at_limits = jax.vmap(assess)(traces, offsets)
        order = jnp.argsort(costs)
        return evaluator, offsets[order[:_ELITE]], (costs[order[0]], scores[order], is_at_limits[order[0]])

    evaluator, _, (costs, scores, is_at_limits) = evaluator.scan(
        generation, jnp.zeros((_ELITE, *shape[1:])), _GENERATIONS
    )
    is_met, worst = scores.reshape(-1, scores.shape[2]) > 0, jnp.argmin(scores[-1, 0] / scales.score)
    rivals = (~is_met & is_met[:, worst, None]).sum(0) > _COMMON * is_met[:, worst].sum()
    in_conflict = rivals.at[worst].set(rivals.any())
    is_settled = costs[-3] - costs[-1] <= _SETTLED * costs[-1]
    return evaluator, _Outcome((costs[-1] > 0) & is_settled, is_at_limits[-1], in_conflict)
