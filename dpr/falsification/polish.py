"""Gradient descent on robustness, for simulators that have a gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

STEPS = 32


def polish(score: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """The lowest point on a descent from `start` [D], which takes `STEPS` rollouts.

    Forward mode works through while loops and MJX, where reverse mode does not. Steps follow the
    gradient's sign, so the scale of the robustness plays no part.
    """
    optimiser = optax.sign_sgd(optax.exponential_decay(0.15, STEPS, 0.002))

    def step(carry: tuple[jax.Array, optax.OptState], _: None) -> tuple[tuple[jax.Array, optax.OptState], tuple]:
        point, state = carry
        gradient, value = jax.jacfwd(lambda x: (score(x),) * 2, has_aux=True)(point)
        update, state = optimiser.update(jnp.nan_to_num(gradient), state)
        return (jnp.clip(point + update, 0, 1), state), (point, value)

    points, values = jax.lax.scan(step, (start, optimiser.init(start)), length=STEPS)[1]
    return points[jnp.argmin(values)]
