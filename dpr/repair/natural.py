"""Natural gradients: the step that gains most for the least change in the policy's outputs.

Measuring a step by its effect on outputs, not by its length in weights, is what lets one step size serve
networks of any shape, inputs of any scale and actions in any unit.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpr.repair.scales import root

_ITERATIONS = 10
_DAMPING = 1.0
_FLOOR = 0.3  # of a layer's mean curvature: a unit that is idle on the sample may not be elsewhere
_PROBES = 128


def curvature(key: jax.Array, output: Callable[[Any, Any], jax.Array], params: Any, observations: Any) -> Any:
    """An estimate of each weight's mean squared effect on `output(params, obs)`, kept away from zero."""
    count = len(jax.tree.leaves(observations)[0])

    def probe(key: jax.Array, obs: Any) -> Any:
        value, pull = jax.vjp(lambda params: output(params, obs), params)
        return pull(jax.random.normal(key, value.shape))[0]

    some = jax.tree.map(lambda x: x[:: max(count // _PROBES, 1)], observations)
    effects = jax.vmap(probe)(jax.random.split(key, len(jax.tree.leaves(some)[0])), some)
    squares = jax.tree.map(lambda x: jnp.square(x).mean(0), effects)
    return jax.tree.map(lambda x: root(x + _FLOOR * x.mean()) ** 2, squares)


def solve(change: Callable[[Any], jax.Array], diagonal: Any, gradient: Any) -> Any:
    """(JᵀJ + damping · diagonal)⁻¹ gradient, where the linear map J = `change` takes a step to its effect.

    A fixed number of conjugate-gradient iterations keeps the result differentiable as it is computed.
    """
    back = jax.linear_transpose(change, gradient)
    initial = optax.tree.vdot(gradient, optax.tree.div(gradient, diagonal))

    def iterate(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        solution, residual, direction, previous = carry
        scaled = optax.tree.div(residual, diagonal)
        size = optax.tree.vdot(residual, scaled)
        direction = optax.tree.add_scale(scaled, size / root(previous) ** 2, direction)
        image = optax.tree.add_scale(back(change(direction))[0], _DAMPING, optax.tree.mul(diagonal, direction))
        # Once the residual is down to rounding, further steps would only amplify it.
        length = jnp.where(size > 1e-8 * initial, size / root(optax.tree.vdot(direction, image)) ** 2, 0)
        solution = optax.tree.add_scale(solution, length, direction)
        return (solution, optax.tree.add_scale(residual, -length, image), direction, size), None

    zeros = optax.tree.zeros_like(gradient)
    return jax.lax.scan(iterate, (zeros, gradient, zeros, jnp.ones(())), length=_ITERATIONS)[0][0]
