"""How a run ends, and whether a repair meets the rule by ending runs early.

After `done` the state freezes, so a policy can meet `always (heat <= 5)` by tripping the plant at once. A run is *cut
short* if it satisfies the rule but ends sooner than the original policy's run from the same conditions gives reason
to, and the rule does not ask for that end. Nothing here applies to a system without `done`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr.problem import Problem
from dpr.rollout import Trace, judge
from dpr.stl.formula import Formula
from dpr.types import Array

ADVICE = "If such an end is wanted, ask for it in the rule, as in 'and eventually finished'."
_LEEWAY = 0.75  # of its length, that a run keeps if it used to end by itself: a repair may finish a little sooner
_USUAL = 0.75  # of the runs that no failure ends have to end by themselves, for that to be how episodes finish
_COMMON = 0.25  # and this share of all runs, so that a few that end at once are not taken for the rule
_SHORT = 0.1  # the quantile of their lengths that then counts as a short episode


class Ending(NamedTuple):
    length: jax.Array  # steps before `done`, or the horizon
    is_calm: jax.Array  # the last state breaks nothing that has to hold throughout
    is_asked: jax.Array  # the last step is the one that meets a clause
    is_at_goal: jax.Array  # the last state meets a goal, such as `eventually (x >= 1)`, that the first did not


class Norm(NamedTuple):
    """How the original policy's runs end, over the whole box."""

    least: jax.Array  # the length that any run may have: the horizon, unless episodes usually finish before it
    rate: jax.Array  # the share of runs that end sooner than that by themselves


class Baseline(NamedTuple):
    """What the original policy's run from one condition asks of a repaired one."""

    least: jax.Array  # steps
    least_at_goal: jax.Array  # steps, for a run that ends at a goal
    is_failing: jax.Array  # whether the original's run breaks the rule


def of(problem: Problem, trace: Trace) -> Ending | None:
    """The ending of one run. A state is judged by the run that stays in it from start to finish."""
    if problem.system.done is None:
        return None

    def holds_in(index: jax.Array) -> jax.Array:
        # `done` itself stops the reward, which is no achievement, so only the state is taken from another sample.
        signals = {
            name: jnp.broadcast_to(values[-1 if name in ("action", "reward") else index], values.shape)
            for name, values in trace.signals.items()
        }
        return judge(problem, trace._replace(signals=signals)).scores > 0

    first, previous, last = jax.vmap(holds_in)(jnp.stack([0, jnp.maximum(trace.length - 1, 0), trace.length]))
    is_goal = goals(problem)
    return Ending(trace.length, (last | is_goal).all(), (last & ~previous).any(), (last & ~first & is_goal).any())


def norm(problem: Problem, endings: Ending) -> Norm:
    """From the endings [B] of the original policy, uniform on the box."""
    horizon = problem.system.horizon
    is_finished = (endings.length < horizon) & endings.is_calm
    finished, whole = is_finished.mean(), (endings.length == horizon).mean()
    is_usual = (finished >= _USUAL * (finished + whole)) & (finished >= _COMMON)
    short = jnp.nanquantile(jnp.where(is_finished, endings.length, jnp.nan), _SHORT)
    least = jnp.where(is_usual, _LEEWAY * short, horizon)
    return Norm(least, (is_finished & ~endings.is_asked & (endings.length < least)).mean())


def baseline(problem: Problem, usual: Norm, scores: Array, endings: Ending) -> Baseline:
    """From the original policy's scores [B, C] and endings [B]."""
    is_early = endings.length < problem.system.horizon
    least = jnp.where(is_early & endings.is_calm, jnp.minimum(_LEEWAY * endings.length, usual.least), usual.least)
    # A goal that the original reached and then ran on from is no reason to end.
    runs_on = ((scores > 0) | ~goals(problem)[None]).all(1) & ~is_early
    return Baseline(least, jnp.where(runs_on, least, 0), jnp.any(scores < 0, axis=1))


def shortness(scores: Array, endings: Ending, original: Baseline) -> jax.Array:
    """The share of its due length that each run [...] is cut short by, from scores [..., C]. 0 if it is not."""
    least = jnp.where(endings.is_at_goal, original.least_at_goal, original.least)
    is_cut = (scores > 0).all(-1) & ~endings.is_asked & (endings.length < least)
    return jnp.where(is_cut, 1 - endings.length / jnp.maximum(least, 1), 0)


def is_excessive(is_cut: jax.Array, among: Array, usual: Norm) -> jax.Array:
    """Whether more of these runs are cut short than the original's own rate explains, by two standard deviations."""
    expected = usual.rate * among.sum()
    return (is_cut & among).sum() > expected + 2 * jnp.sqrt(expected * (1 - usual.rate))


def goals(problem: Problem) -> np.ndarray:
    """[C] Whether each clause asks for something to happen once."""

    def is_goal(formula: Formula, holds: bool) -> bool:
        if formula.op in ("not", "and", "or", "->"):
            is_negated = [formula.op == "not" or (formula.op == "->" and i == 0) for i in range(len(formula.args))]
            return any(is_goal(arg, holds != flips) for arg, flips in zip(formula.args, is_negated, strict=True))
        return formula.op in (("eventually", "until") if holds else ("always",))

    return np.array([is_goal(clause, True) for clause in problem.clauses])
