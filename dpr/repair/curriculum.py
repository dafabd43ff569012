"""The conditions that a repair practises on: hard ones that it knows, their neighbours, and fresh ones.

Axis letters: K known cases, G cases in an update, S runs from each, D coordinates of the unit cube.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr import ending
from dpr.evidence import cases as known
from dpr.evidence.cases import Cases, Kind
from dpr.evidence.reference import Reference
from dpr.problem import Problem

_FRESH = 0.35  # the share of an update's cases that come from the whole box
_NEARBY = 0.45  # and the share that lie near a hard case
_HOPELESS = 0.2  # a factor on the priority of a case that exploring did not improve
_REACH = 0.25  # of the box's width, that a nearby case moves at most in each coordinate
_STRETCH = 8.0  # fresh cases come from a box up to this many times wider, and are clipped onto its faces and corners


class Curriculum(NamedTuple):
    """The cases of one round."""

    cases: Cases  # [K]
    priorities: jax.Array  # [K] how much each needs work


class Lesson(NamedTuple):
    """The cases of one update."""

    cases: Cases  # [G]
    rows: jax.Array  # [G] in the curriculum, that each takes when its runs are in


def draw(key: jax.Array, problem: Problem, reference: Reference, curriculum: Curriculum, count: int) -> Lesson:
    pick_key, kind_key, point_key, stretch_key, run_key = jax.random.split(key, 5)
    priorities = jax.lax.stop_gradient(curriculum.priorities) + 1e-6 * curriculum.cases.is_in_box
    order = jnp.argsort(-jnp.log(priorities) - jax.random.gumbel(pick_key, priorities.shape))
    turns = jnp.arange(count) % len(order)
    old = jax.tree.map(lambda x: x[order[turns]], curriculum.cases)
    kind = (jnp.arange(count) + jax.random.uniform(kind_key)) / count
    offsets = jax.random.uniform(point_key, old.points.shape, minval=-1)
    fresh = 0.5 + offsets / 2 * _STRETCH ** jax.random.uniform(stretch_key, (count, 1))
    points = jnp.where(kind[:, None] > 1 - _FRESH, fresh, old.points + _REACH * offsets).clip(0, 1)
    due = None
    if reference.usual is not None:  # the original policy has not run here, so its usual length stands in
        due = ending.Baseline(jnp.full(count, reference.usual.least), jnp.zeros(count), jnp.zeros(count, bool))
    new = known.at(problem, points, jax.random.bits(run_key, (count, 2), jnp.uint32), Kind.SAMPLE, due)
    is_new = kind > 1 - _FRESH - _NEARBY
    return Lesson(jax.vmap(optax.tree.where)(is_new, new, old), jnp.where(is_new, order[-1 - turns], order[turns]))


def after(curriculum: Curriculum, lesson: Lesson, costs: jax.Array) -> Curriculum:
    """With what the lesson's runs [G, S] have shown. New cases take the place of those that need work least."""
    # Where no noisy run does better than the plain one, there may be nothing to gain.
    priorities = costs.mean(1) * jnp.where(costs.argmin(1) == 0, _HOPELESS, 1)
    return jax.tree.map(lambda old, new: old.at[lesson.rows].set(new), curriculum, Curriculum(lesson.cases, priorities))
