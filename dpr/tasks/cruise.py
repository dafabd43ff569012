"""Car following. The lead car brakes smoothly, and the ego car's acceleration lags its command."""

import jax
import jax.numpy as jnp

from dpr.problem import Env, System

DT = 0.25


def _init(env: Env, key: jax.Array) -> Env:
    return {"gap": env["gap"], "speed": env["speed"], "lead_speed": env["lead_speed"], "acceleration": jnp.zeros(())}


def _step(state: Env, action: jax.Array, env: Env) -> Env:
    command = jnp.clip(action, -6, 6).reshape(())
    return {
        "gap": state["gap"] + DT * (state["lead_speed"] - state["speed"]),
        "speed": state["speed"] + DT * state["acceleration"],
        "lead_speed": state["lead_speed"] - DT * env["braking"] * jnp.tanh((state["lead_speed"] - 8) / 4),
        "acceleration": state["acceleration"] + DT / env["lag"] * (command - state["acceleration"]),
    }


def _observe(state: Env) -> jax.Array:
    closing = state["speed"] - state["lead_speed"]
    return jnp.stack([state["gap"] / 40 - 0.5, closing / 16, state["speed"] / 40 - 0.5, state["acceleration"] / 12])


def _reward(state: Env, action: jax.Array, _: Env) -> jax.Array:
    return -0.02 * (state["gap"] - 5 - 0.7 * state["speed"]) ** 2 - 0.1 * action**2


cruise = System(_init, _step, dict, DT, 32, _observe, _reward)
"""Conditions: `gap` (m), `speed` and `lead_speed` (m/s), the lead's `braking` (m/s²) down to 8 m/s, and `lag` (s).

The reward is for keeping a gap of 5 m plus the distance driven in 0.7 s, with small accelerations.
"""
