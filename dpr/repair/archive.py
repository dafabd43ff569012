"""A sample of all the runs of a repair, and the reward that they give, as a function of what the policy sees.

The potential that leads a repair follows the latest policy, so it forgets a danger once that is avoided. The archive
keeps the counterexamples from the start.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr.evaluate import compiler
from dpr.evidence.scales import flatten, root
from dpr.repair import irl, potential
from dpr.repair.segments import Segments, blank
from dpr.types import Params

_SIZE = 128  # runs that are safe, and as many that fail
_NUM_VISITED = 2048  # states that a reward keeps, to show where it is known
_SWEEPS, _STEPS = 24, 48  # of TD(λ): the targets are renewed in each sweep
_REGRESSION_STEPS, _REGRESSION_BATCH, _REGRESSION_RATE = 512, 256, 0.02


class Archive(NamedTuple):
    runs: Segments  # the safe ones, and then those that fail
    counts: jax.Array  # [2] of each kind that have been offered


def init(like: Segments) -> Archive:
    return Archive(blank(like, 2 * _SIZE), jnp.zeros(2, int))


def offer(key: jax.Array, archive: Archive, runs: Segments) -> Archive:
    """Reservoir sampling, by which every run of a kind is as likely to be kept as any other."""
    kinds = runs.is_failing.astype(int)
    counts = archive.counts[None] + jnp.cumsum(jax.nn.one_hot(kinds, 2, dtype=int), 0)
    rank = jnp.where(runs.is_failing, counts[:, 1], counts[:, 0])
    slots = jnp.where(rank <= _SIZE, rank - 1, (rank * jax.random.uniform(key, rank.shape)).astype(int))
    rows = jnp.where(slots < _SIZE, slots + _SIZE * kinds, -1)
    # Two runs may draw one row. Choosing between them once keeps the fields of a row together.
    sources = jnp.where(jnp.arange(2 * _SIZE)[:, None] == rows[None], jnp.arange(len(rows))[None], -1).max(1)
    new = jax.tree.map(lambda x: x[sources], jax.lax.stop_gradient(runs))
    return Archive(jax.vmap(optax.tree.where)(sources >= 0, new, archive.runs), counts[-1])


@compiler.program("is_explained")
def reward(archive: Archive, first: irl.Reward, is_explained: bool) -> irl.Reward:
    """A potential of the observation, and the mean of P(next) - P(now) for each observation, action and time.

    `first` is where the fit of that mean starts. If it `is_explained` by demonstrations, it stays as it is.
    """
    key, runs = jax.random.key(0), archive.runs
    runs = runs._replace(features=jax.vmap(jax.vmap(flatten))(runs.obs))
    fit = potential.init(key, runs.features.shape[-1], None if first.model == irl.DEFAULT_MODEL else first.model)
    keys = jax.random.split(key, _SWEEPS)
    learned = jax.lax.scan(lambda fit, key: (potential.improve(key, fit, runs, _STEPS), None), fit, keys)[0].potential
    visited = jnp.concatenate([runs.features, runs.times[:, :-1, None]], 2).reshape(runs.is_open.size, -1)
    visited = visited[potential.draw(key, runs.is_open.ravel(), (_NUM_VISITED,))]
    first = dataclasses.replace(first, potential=learned, visited=visited)
    if is_explained:
        return first
    targets = potential.rewards(runs, learned.along(runs))
    targets /= root(jnp.square(targets).mean(where=runs.is_open))
    *inputs, targets = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:]), (runs.obs, runs.action, runs.times[:, :-1], targets)
    )
    optimiser = optax.adam(optax.cosine_decay_schedule(_REGRESSION_RATE, _REGRESSION_STEPS))

    def descend(carry: tuple[Params, optax.OptState], rows: jax.Array) -> tuple[tuple[Params, optax.OptState], None]:
        def loss(params: Params) -> jax.Array:
            values = jax.vmap(first.with_params(params))(*jax.tree.map(lambda x: x[rows], inputs))
            return jnp.square(values - targets[rows]).mean()

        change, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    rows = potential.draw(key, runs.is_open.ravel(), (_REGRESSION_STEPS, _REGRESSION_BATCH))
    return first.with_params(jax.lax.scan(descend, (first.params, optimiser.init(first.params)), rows)[0][0])
