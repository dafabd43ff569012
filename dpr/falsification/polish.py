"""Gradient descent on robustness, for simulators that have a gradient."""

import jax
import jax.numpy as jnp

from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.types import Params

STEPS = 32
_FIRST_STEP, _LAST_STEP = 0.15, 3e-4  # in widths of the box


@counting_program()
def polish(evaluator: Evaluator, params: Params, starts: jax.Array, keys: jax.Array) -> tuple[Evaluator, jax.Array]:
    """The lowest point on a descent from each of `starts` [B, D], which takes `STEPS` rollouts.

    Steps follow the gradient's sign, so the scale of the robustness plays no part.
    """

    def step(evaluator: Evaluator, points: jax.Array, index: jax.Array) -> tuple[Evaluator, jax.Array, tuple]:
        evaluator, (scores, gradients) = evaluator.slopes(params, points, keys)
        length = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (index / STEPS)
        return evaluator, jnp.clip(points - length * jnp.sign(jnp.nan_to_num(gradients)), 0, 1), (points, scores)

    evaluator, _, (points, scores) = evaluator.scan(step, starts, STEPS)
    return evaluator, points[scores.argmin(0), jnp.arange(len(starts))]
