"""The interface of a search method, and the pure loop that runs one.

Axis letters: D coordinates of the unit cube, C clauses, B points in a batch.
"""

from collections.abc import Callable
from typing import Protocol

import jax

from dpr.types import PyTree

type Objective = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps points [B, D] and their keys [B] to scores [B, C]. A negative score is a violation."""


class Method(Protocol):
    """Proposes points and learns from their scores. It must be hashable, and its state a pytree.

    Example:
        >>> class Centre:
        ...     def init(self, key, is_free, num_clauses): return 0.5 + 0 * is_free
        ...     def ask(self, key, state, count): return state, jax.numpy.tile(state, (count, 1))
        ...     def tell(self, state, points, scores): return state
    """

    def __hash__(self) -> int: ...

    def init(self, key: jax.Array, is_free: jax.Array, num_clauses: int) -> PyTree:
        """`is_free` [D] marks the coordinates that the box does not fix."""

    def ask(self, key: jax.Array, state: PyTree, count: int) -> tuple[PyTree, jax.Array]:
        """The next `count` points."""

    def tell(self, state: PyTree, points: jax.Array, scores: jax.Array) -> PyTree:
        """Record results, which may be of any points."""


def step(key: jax.Array, method: Method, state: PyTree, objective: Objective, count: int) -> tuple[PyTree, PyTree]:
    """Propose, evaluate and record one batch.

    Args:
        key: A JAX random key.
        method: The search method.
        state: Its state, at first from `method.init`.
        objective: A function from points [B, D] and keys [B] to scores [B, C].
        count: The number of points in the batch.

    Returns:
        The new state, and the batch as (points, keys, scores).

    Example:
        >>> from dpr.falsification import Uniform
        >>> state = Uniform().init(key := jax.random.key(0), jax.numpy.ones(2, bool), 1)
        >>> step(key, Uniform(), state, lambda points, keys: points[:, :1], 4)[1][2].shape
        (4, 1)
    """
    ask_key, run_key = jax.random.split(key)
    state, points = method.ask(ask_key, state, count)
    keys = jax.random.split(run_key, count)
    scores = objective(points, keys)
    return method.tell(state, points, scores), (points, keys, scores)


def run(
    key: jax.Array, method: Method, state: PyTree, objective: Objective, count: int, steps: int
) -> tuple[PyTree, PyTree]:
    """Several batches in one `lax.scan`.

    Args:
        key: A JAX random key.
        method: The search method.
        state: Its state, at first from `method.init`.
        objective: A function from points [B, D] and keys [B] to scores [B, C].
        count: The number of points in a batch.
        steps: The number of batches.

    Returns:
        The last state, and the batches as stacked (points, keys, scores).

    Example:
        >>> from dpr.falsification import Uniform
        >>> state = Uniform().init(key := jax.random.key(0), jax.numpy.ones(2, bool), 1)
        >>> run(key, Uniform(), state, lambda points, keys: points[:, :1], 4, 3)[1][2].shape
        (3, 4, 1)
    """
    return jax.lax.scan(lambda s, k: step(k, method, s, objective, count), state, jax.random.split(key, steps))
