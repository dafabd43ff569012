"""Gymnasium's Pendulum-v1, CartPole-v1 and MountainCarContinuous-v0, step for step.

Physical parameters are read from the box where it names them, and otherwise have Gymnasium's values.
"""

import math

import jax
import jax.numpy as jnp

from dpr.problem import Env, System


def _pendulum_step(state: Env, action: jax.Array, env: Env) -> Env:
    mass, length = env.get("mass", 1.0), env.get("length", 1.0)
    torque = jnp.clip(action, -2, 2).reshape(())
    acceleration = 15 / length * jnp.sin(state["theta"]) + 3 / (mass * length**2) * torque
    omega = jnp.clip(state["omega"] + 0.05 * acceleration, -8, 8)
    return {"theta": state["theta"] + 0.05 * omega, "omega": omega}


def _pendulum_reward(state: Env, action: jax.Array, _: Env) -> jax.Array:
    angle = state["theta"] - math.tau * jnp.round(state["theta"] / math.tau)
    return -(angle**2 + 0.1 * state["omega"] ** 2 + 0.001 * jnp.clip(action, -2, 2) ** 2)


pendulum = System(
    init=lambda env, key: {"theta": env["theta"], "omega": env["omega"]},
    step=_pendulum_step,
    signals=dict,
    observe=lambda state: jnp.stack([jnp.cos(state["theta"]), jnp.sin(state["theta"]), state["omega"]]),
    reward=_pendulum_reward,
    dt=0.05,
    horizon=200,
)
"""Conditions: `theta` (0 is upright), `omega`, and optionally `mass` and `length`."""

_CART = ("x", "v", "theta", "omega")


def _cartpole_step(state: Env, action: jax.Array, env: Env) -> Env:
    mass, length, force = env.get("mass", 0.1), env.get("length", 0.5), env.get("force", 10.0)
    sin, cos, total = jnp.sin(state["theta"]), jnp.cos(state["theta"]), 1 + mass
    push = (jnp.where(action == 1, force, -force) + mass * length * state["omega"] ** 2 * sin) / total
    alpha = (9.8 * sin - cos * push) / (length * (4 / 3 - mass * cos**2 / total))
    rates = (state["v"], push - mass * length * alpha * cos / total, state["omega"], alpha)
    return {name: state[name] + 0.02 * rate for name, rate in zip(_CART, rates, strict=True)}


cartpole = System(
    init=lambda env, key: {name: env[name] for name in _CART},
    step=_cartpole_step,
    signals=dict,
    observe=lambda state: jnp.stack([state[name] for name in _CART]),
    reward=lambda state, action, following: 1.0,
    done=lambda state: (abs(state["x"]) > 2.4) | (abs(state["theta"]) > math.radians(12)),
    dt=0.02,
    horizon=500,
)
"""Conditions: `x`, `v`, `theta`, `omega`, and optionally the pole's `mass` and half `length`, and the `force`."""


def _mountain_car_step(state: Env, action: jax.Array, env: Env) -> Env:
    push = env.get("power", 0.0015) * jnp.clip(action, -1, 1).reshape(())
    v = jnp.clip(state["v"] + push - 0.0025 * jnp.cos(3 * state["p"]), -0.07, 0.07)
    p = jnp.clip(state["p"] + v, -1.2, 0.6)
    return {"p": p, "v": jnp.where((p <= -1.2) & (v < 0), 0.0, v)}


def _is_at_goal(state: Env) -> jax.Array:
    return (state["p"] >= 0.45) & (state["v"] >= 0)


mountain_car = System(
    init=lambda env, key: {"p": env["p"], "v": env.get("v", jnp.zeros(()))},
    step=_mountain_car_step,
    signals=dict,
    observe=lambda state: jnp.stack([state["p"], state["v"]]),
    reward=lambda state, action, following: 100.0 * _is_at_goal(following) - 0.1 * action**2,
    done=_is_at_goal,
    dt=1.0,
    horizon=999,
)
"""Conditions: the position `p`, and optionally the velocity `v` and the engine's `power`."""
