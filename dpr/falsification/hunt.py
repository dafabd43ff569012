"""The search of one round of refinement, as a pure function: corners, a screen, then a guided search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.falsification import method as search
from dpr.falsification.baselines import Corners, Halton
from dpr.falsification.method import Method, Objective
from dpr.falsification.selection import diverse

_KEPT, _BATCH, _STEPS = 64, 16, 8


class Catch(NamedTuple):
    points: jax.Array  # [count, D] varied violations, the worst first, and then the nearest misses
    keys: jax.Array  # [count, 2] raw key data
    scores: jax.Array  # [count, C]
    failure_rate: jax.Array  # estimated from the screen, and never 0; NaN if there was none
    num_rollouts: jax.Array


def hunt(
    key: jax.Array,
    objective: Objective,
    method: Method,
    is_free: jax.Array,
    units: jax.Array,
    known: tuple[jax.Array, jax.Array],
    quota: jax.Array,
    chunk: int,
    count: int,
) -> Catch:
    """Screen `chunk` points at a time until one fails or `quota` have run; then let `method` go on from the lowest.

    `units` [C] puts the clauses on one scale. `known` has points [K, D] whose scores [K, C] are already at hand.
    Failures are cheap to find while they are common, so most rollouts go to the last rounds, where they decide
    whether the repair is complete.
    """
    design_key, screen_key, guide_key = jax.random.split(key, 3)
    design = Halton().init(design_key, is_free, len(units))
    corners = Corners().ask(design_key, design, chunk)[1]
    num_corners = jnp.minimum(2 ** jnp.minimum(is_free.sum(), 20), chunk // 2)

    def lowest(scores: jax.Array) -> jax.Array:
        worst = (scores / units[None]).min(1)
        return jnp.where((scores < 0).any(1), jnp.minimum(worst, -1e-30), worst)

    def informative(scores: jax.Array) -> jax.Array:
        """Violations are kept as they come, not by depth, so that they stay spread over the failing set."""
        rank = lowest(scores)
        return jax.lax.top_k(jnp.where(rank < 0, 1.0 + (rank == rank.min()), -rank), _KEPT)[1]

    def goes_on(carry: tuple) -> jax.Array:
        spent, _, (_, _, scores) = carry
        return (spent < quota) & (scores > 0).all()

    def screen(carry: tuple) -> tuple:
        spent, failures, kept = carry
        is_corner = spent + jnp.arange(chunk) < num_corners
        points = jnp.where(is_corner[:, None], corners, Halton().points(key, design, spent + jnp.arange(chunk)))
        keys = jax.random.split(jax.random.fold_in(screen_key, spent), chunk)
        scores = objective(points, keys)
        seen = jax.tree.map(lambda *xs: jnp.concatenate(xs), kept, (points, jax.random.key_data(keys), scores))
        rows = informative(seen[2])
        failures += ((scores < 0).any(1) & ~is_corner).sum()
        return spent + chunk, failures, jax.tree.map(lambda x: x[rows], seen)

    empty = (
        jnp.zeros((_KEPT, len(is_free))),
        jnp.zeros((_KEPT, 2), jnp.uint32),
        jnp.full((_KEPT, len(units)), jnp.inf, float),
    )
    zero = jnp.zeros((), int)
    spent, failures, kept = jax.lax.while_loop(goes_on, screen, (zero, zero, empty))

    points, scores = jnp.concatenate([kept[0], known[0]]), jnp.concatenate([kept[2], known[1]])
    rows = informative(scores)
    state = method.tell(method.init(design_key, is_free, len(units)), points[rows], scores[rows])
    points, keys, scores = search.run(guide_key, method, state, objective, _BATCH, _STEPS)[1]
    guided = (points, jax.random.key_data(keys), scores)
    seen = jax.tree.map(lambda old, new: jnp.concatenate([old, new.reshape(-1, new.shape[-1])]), kept, guided)
    rows = diverse(seen[0] * is_free[None], lowest(seen[2]), count)
    rate = jnp.where(spent > 0, (failures + 1) / (spent - num_corners + 1), jnp.nan)
    return Catch(seen[0][rows], seen[1][rows], seen[2][rows], rate, spent + _BATCH * _STEPS)
