"""The acceptance rule (Eqs. 4 and 5): exact robustness on known cases, a floor on return, a cap on the step.

A candidate that meets the rule by ending runs early is not accepted either.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr import ending
from dpr.config import Config
from dpr.repair.reference import Cases, Reference
from dpr.repair.scales import root, shortfall
from dpr.rollout import Outcome


class Decision(NamedTuple):
    is_accepted: jax.Array
    before: jax.Array  # mean shortfall of the incumbent on the known cases
    after: jax.Array  # and of the candidate, on the same cases
    return_change: jax.Array  # against the original policy, over the spread of returns
    is_ample: jax.Array  # whether every known case in the box has at least half of its margin
    is_evasive: jax.Array  # whether it cuts runs short, in the sense of `dpr.ending`


FIRST_ALLOWANCE = 1 / 16  # of the tolerance in return; it doubles each time it alone stops a step


def shortfalls(scores: jax.Array, cases: Cases, reference: Reference) -> jax.Array:
    return jax.vmap(shortfall, (0, 0, None))(scores, cases.targets, reference.scales.score)


def cap(params: Any, incumbent: Any, config: Config) -> Any:
    """Shorten a step to the cap, which is the constant C of Theorem 2."""
    step = optax.tree.sub(params, incumbent)
    limit = config.max_step * root(optax.tree.norm(incumbent, squared=True))
    return optax.tree.add(incumbent, optax.projections.projection_l2_ball(step, limit))


def decide(
    candidate: Outcome,
    incumbent: jax.Array,
    cases: Cases,
    reference: Reference,
    config: Config,
    allowance: Any = 1.0,
    shortness: jax.Array | None = None,
) -> Decision:
    """`incumbent` has the current policy's scores on the same cases, which start with the reference's.

    `shortness` is by how much the candidate cuts each of their runs short.
    """
    before, after = (shortfalls(scores, cases, reference).mean() for scores in (incumbent, candidate.scores))
    inside = slice(config.sample)
    change = candidate.total[inside] - reference.outcome.total[inside]
    change = jnp.nan_to_num(change.mean(where=jnp.isfinite(change))) / reference.scales.total
    is_evasive = jnp.array(False)
    if shortness is not None and cases.original is not None and reference.usual is not None:
        is_cut, was_failing = in_box(shortness > 0, config), in_box(cases.original.is_failing, config)
        for among in (was_failing, ~was_failing):  # apart, or the many safe runs would hide the few that failed
            is_evasive |= ending.is_excessive(is_cut, among, reference.usual)
    is_accepted = (after < before) & (change >= -allowance * config.return_tolerance) & ~is_evasive
    is_ample = in_box(candidate.scores >= cases.targets / 2, config).all()
    return Decision(is_accepted, before, after, change, is_ample, is_evasive)


def in_box(values: jax.Array, config: Any) -> jax.Array:
    """The rows of the known cases that are inside the box."""
    return jnp.concatenate([values[: config.sample], values[2 * config.sample :]])
