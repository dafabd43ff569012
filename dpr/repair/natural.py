"""Natural gradients: the step that gains most for the least change in the policy's outputs.

Measuring a step by its effect on outputs, not by its length in weights, is what lets one step size serve
networks of any shape, inputs of any scale and actions in any unit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from dpr.evidence.scales import root
from dpr.types import Observation, Params, PyTree

_ITERATIONS = 10  # of conjugate gradients
_ROUNDING = 1e-8  # of the first squared residual; further iterations would only amplify what is left
_FLOOR = 0.3  # of a layer's mean curvature: a unit that is idle on the sample may not be elsewhere
_PROBES = 128  # observations from which that diagonal is estimated


def curvature(
    key: jax.Array, output: Callable[[Params, Observation], jax.Array], params: Params, observations: Observation
) -> Params:
    """An estimate of each weight's mean squared effect on `output(params, obs)`, kept away from zero."""
    count = len(jax.tree.leaves(observations)[0])

    def probe(key: jax.Array, obs: Observation) -> Params:
        value, pull = jax.vjp(lambda params: output(params, obs), params)
        return pull(jax.random.normal(key, value.shape))[0]

    some = jax.tree.map(lambda x: x[:: max(count // _PROBES, 1)], observations)
    effects = jax.vmap(probe)(jax.random.split(key, len(jax.tree.leaves(some)[0])), some)
    squares = jax.tree.map(lambda x: jnp.square(x).mean(0), effects)
    return jax.tree.map(lambda x: root(x + _FLOOR * x.mean()) ** 2, squares)


def solve(change: Callable[[Params], jax.Array], diagonal: Params, gradient: Params, damping: float = 1.0) -> Params:
    """(JᵀJ + damping · diagonal)⁻¹ gradient, where the linear map J = `change` takes a step to its effect.

    A fixed number of conjugate-gradient iterations keeps the result differentiable as it is computed.
    """
    back = jax.linear_transpose(change, gradient)
    # The solution is proportional to the gradient. Scaling that to 1 keeps the derivatives of the ratios below finite.
    scale = jax.lax.stop_gradient(root(optax.tree.vdot(gradient, optax.tree.div(gradient, diagonal))))

    def iterate(carry: tuple[PyTree, ...], _: None) -> tuple[tuple[PyTree, ...], None]:
        solution, residual, direction, previous = carry
        scaled = optax.tree.div(residual, diagonal)
        size = optax.tree.vdot(residual, scaled)
        is_left = size > _ROUNDING
        direction = optax.tree.add_scale(scaled, size / previous, direction)
        image = optax.tree.add_scale(back(change(direction))[0], damping, optax.tree.mul(diagonal, direction))
        length = is_left * size / jnp.where(is_left, optax.tree.vdot(direction, image), 1)
        solution = optax.tree.add_scale(solution, length, direction)
        return (solution, optax.tree.add_scale(residual, -length, image), direction, jnp.where(is_left, size, 1)), None

    zeros = optax.tree.zeros_like(gradient)
    start = (zeros, optax.tree.scale(1 / scale, gradient), zeros, jnp.ones_like(scale))
    return optax.tree.scale(scale, jax.lax.scan(iterate, start, length=_ITERATIONS)[0][0])
