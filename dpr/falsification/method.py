"""The interface of a search method, and the pure loop that runs one.

Axis letters: D coordinates of the unit cube, C clauses, B points in a batch.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax

Objective = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps points [B, D] and their keys [B] to scores [B, C]. A negative score is a violation."""


class Method(Protocol):
    """Proposes points and learns from their scores. It must be hashable, and its state a pytree."""

    def __hash__(self) -> int: ...

    def init(self, key: jax.Array, is_free: jax.Array, num_clauses: int) -> Any:
        """`is_free` [D] marks the coordinates that the box does not fix."""

    def ask(self, key: jax.Array, state: Any, count: int) -> tuple[Any, jax.Array]:
        """The next `count` points."""

    def tell(self, state: Any, points: jax.Array, scores: jax.Array) -> Any:
        """Record results, which may be of any points."""


def step(key: jax.Array, method: Method, state: Any, objective: Objective, count: int) -> tuple[Any, Any]:
    """Propose, evaluate and record one batch. Returns the new state and the (points, keys, scores)."""
    ask_key, run_key = jax.random.split(key)
    state, points = method.ask(ask_key, state, count)
    keys = jax.random.split(run_key, count)
    scores = objective(points, keys)
    return method.tell(state, points, scores), (points, keys, scores)


def run(key: jax.Array, method: Method, state: Any, objective: Objective, count: int, steps: int) -> tuple[Any, Any]:
    """`steps` batches in one `lax.scan`."""
    return jax.lax.scan(lambda s, k: step(k, method, s, objective, count), state, jax.random.split(key, steps))
