"""Small problems whose answers can be derived."""

import jax.numpy as jnp
import numpy as np

import dpr

QUICK = dpr.Config(rounds=12, screen=4096, sample=128, chunk=256, search="halton")


def static(function, spec="always (y >= 0)", **bounds):
    """A problem whose one signal is a function of the conditions."""
    system = dpr.System(lambda env, key: function(**env), lambda y, action, env: y, lambda y: {"y": y}, 1.0, 1)
    return dpr.Problem(system, dpr.Box(**bounds), spec)


def _step(state, action, env):
    force = action[0] / env["action_unit"]
    return state | {"x": state["x"] + 0.1 * state["v"], "v": state["v"] + 0.1 * force, "force": force}


CART = dpr.System(
    init=lambda env, key: env | {"force": 0.0},
    step=_step,
    signals=lambda state: {"x": state["x"] * state["signal_unit"]},
    observe=lambda state: jnp.stack([state["x"], state["v"]]),
    reward=lambda _, action, state: (
        state["bonus"] - state["reward_unit"] * (state["x"] ** 2 + 0.1 * state["force"] ** 2)
    ),
    dt=0.1,
    horizon=20,
)


def linear(params, obs):
    return params["gain"] @ obs + params["bias"]


def cart(limit=1.0, speed=1.5, signal_unit=1.0, action_unit=1.0, reward_unit=1.0, bonus=0.0):
    """A cart that must stop short of a wall, under a controller that brakes too gently for the fastest starts."""
    units = {"signal_unit": signal_unit, "action_unit": action_unit, "reward_unit": reward_unit, "bonus": bonus}
    box = dpr.Box(x=(0.0, 0.5), v=(0.0, speed), **{name: (value, value) for name, value in units.items()})
    params = {"gain": np.array([[-1.0, -1.0]]) * action_unit, "bias": np.zeros(1)}
    spec = dpr.stl.parse("always (x <= limit)", limit=limit * signal_unit)
    return dpr.Problem(CART, box, spec), dpr.Policy(linear, params)


def cart_peak(policy, x, v):
    """The farthest that the cart goes, in NumPy."""
    (gain,), (bias,), peak = np.asarray(policy.params["gain"], float), np.asarray(policy.params["bias"], float), x
    for _ in range(20):
        x, v = x + 0.1 * v, v + 0.1 * (gain[0] * x + gain[1] * v + bias)
        peak = np.maximum(peak, x)
    return peak
