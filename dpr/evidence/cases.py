"""The conditions that a refinement keeps, and what a policy has to achieve in each.

Axis letters: K cases, D coordinates of the unit cube, C clauses.
"""

import enum
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr import ending
from dpr.problem import Problem
from dpr.rollout import ceiling
from dpr.types import Array, Flag

NUM_RETAINED = 128  # rows for the cases that searches find
NUM_ADDED = 32  # the most that one search adds to them


class Kind(enum.IntEnum):
    """Why a case is kept.

    Attributes:
        SAMPLE: It belongs to a fixed uniform sample of the box.
        OUTSIDE_SAFE: It lies around the box, and the original policy is safe there. A repair should keep it so.
        OUTSIDE_FAILING: It lies around the box, and the original policy fails there. Nothing is asked of a repair.
        LATEST: It is a counterexample or a near miss from the latest search.
        EARLIER: It is one from an earlier search.
        EMPTY: It is a free row, for a later search to fill.

    Example:
        >>> Kind(0).name
        'SAMPLE'
    """

    SAMPLE = 0
    OUTSIDE_SAFE = 1
    OUTSIDE_FAILING = 2
    LATEST = 3
    EARLIER = 4
    EMPTY = 5


class Cases(NamedTuple):
    """K conditions, each with the simulator's key."""

    points: Array  # [K, D]
    keys: Array  # [K, 2] raw key data
    kinds: Array  # [K] a `Kind`
    ceilings: Array  # [K, C] the most robustness that can be asked for; negative if the start itself breaks the rule
    due: ending.Baseline | None  # [K] how long a run has to last, if the system has a `done`

    def are(self, *kinds: Kind) -> Array:
        """[K] Whether each case is of one of these kinds."""
        return functools.reduce(operator.or_, (self.kinds == int(kind) for kind in kinds))

    @property
    def is_in_box(self) -> Array:
        """[K] Whether a failure of each case is a counterexample."""
        return self.are(Kind.SAMPLE, Kind.LATEST, Kind.EARLIER)

    @property
    def is_violated_at_start(self) -> Flag:
        """Whether some case in the box breaks the rule whatever the policy does."""
        return ((self.ceilings < 0).any(1) & self.is_in_box).any()

    def targets(self, margins: Array) -> jax.Array:
        """[K, C] The robustness to reach: the `margins` [C], or less where there is no room. -inf if any will do."""
        reachable = jnp.minimum(margins[None], jnp.maximum(self.ceilings, 0))
        return jnp.where(self.are(Kind.OUTSIDE_FAILING, Kind.EMPTY)[:, None], -jnp.inf, reachable)


def at(problem: Problem, points: Array, keys: Array, kinds: Array | Kind, due: ending.Baseline | None) -> Cases:
    """Cases at these points, with the ceilings that their signals at time 0 set."""
    ceilings = jax.vmap(lambda point, key: ceiling(problem, point, jax.random.wrap_key_data(key)))(points, keys)
    return Cases(points, keys, jnp.full(len(points), kinds, int), ceilings, due)
