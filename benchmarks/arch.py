"""The closed loops of ARCH-COMP's AINNCS category, written with the public interface.

Each rule is checked at every RK4 sub-step. The controllers are read from $DPR_DATA/arch.
"""

import functools
import json
import os
from pathlib import Path

import jax.numpy as jnp
from jax.numpy import array, cos, sin, tan

import dpr

SAFE = [
    "acc", "tora_remain", "tora_tanh", "tora_sigmoid", "tora_sigmoid_11y", "single_pendulum", "dp_less",
    "attitude", "quad", "docking", "nav_standard", "nav_robust", "cartpole",
]  # fmt: skip


def data(*parts):
    return Path(os.environ["DPR_DATA"], *parts)


def acc(x, u):
    return [x[1], x[2], -2 * x[2] - 4 - 1e-4 * x[1] ** 2, x[4], x[5], -2 * x[5] + 2 * u[0] - 1e-4 * x[4] ** 2]


def tora(scale, shift):
    return lambda x, u: [x[1], -x[0] + 0.1 * sin(x[2]), x[3], scale * (u[0] - shift)]


def single_pendulum(x, u):
    return [x[1], 2 * sin(x[0]) + 8 * u[0]]


def double_pendulum(x, u):
    s, c = sin(x[0] - x[1]), cos(x[0] - x[1])
    a = 4 * u[0] + 2 * sin(x[0]) - 0.5 * s * x[3] ** 2
    b = 8 * u[1] + 2 * sin(x[1]) + s * x[2] ** 2
    second = (b - c * a) / (1 - 0.5 * c**2)
    return [x[2], x[3], a - 0.5 * c * second, second]


def to_world(phi, theta, psi, u, v, w):
    """A body velocity after roll, pitch and yaw."""
    v, w = cos(phi) * v - sin(phi) * w, sin(phi) * v + cos(phi) * w
    u, w = cos(theta) * u + sin(theta) * w, cos(theta) * w - sin(theta) * u
    return cos(psi) * u - sin(psi) * v, sin(psi) * u + cos(psi) * v, w


def euler_rates(phi, theta, p, q, r):
    turn = sin(phi) * q + cos(phi) * r
    return p + tan(theta) * turn, cos(phi) * q - sin(phi) * r, turn / cos(theta)


def airplane(x, force):
    _, _, _, u, v, w, phi, theta, psi, r, p, q = x
    return [
        *to_world(phi, theta, psi, u, v, w),
        -sin(theta) + force[0] - q * w + r * v,
        cos(theta) * sin(phi) + force[1] - r * u + p * w,
        cos(theta) * cos(phi) + force[2] - p * v + q * u,
        *euler_rates(phi, theta, p, q, r),
        force[5], force[3], force[4],
    ]  # fmt: skip


def attitude(x, u):
    w1, w2, w3, p1, p2, p3 = x
    s = p1**2 + p2**2 + p3**2
    return [
        0.25 * (u[0] + w2 * w3), 0.5 * (u[1] - 3 * w1 * w3), u[2] + 2 * w1 * w2,
        0.5 * (w1 * (s + 1) + w2 * (s - p3) + w3 * (s + p2)),
        0.5 * (w1 * (s + p3) + w2 * (s + 1) + w3 * (s - p1)),
        0.5 * (w1 * (s - p2) + w2 * (s + p1) + w3 * (s + 1)),
    ]  # fmt: skip


def quad(x, force):
    _, _, _, u, v, w, phi, theta, psi, p, q, r = x
    g, mass, jx, jy, jz = 9.81, 1.4, 0.054, 0.054, 0.104
    north, east, down = to_world(phi, theta, psi, u, v, w)
    return [
        north, east, -down,
        r * v - q * w - g * sin(theta),
        p * w - r * u + g * cos(theta) * sin(phi),
        q * u - p * v + g * cos(theta) * cos(phi) - g - force[0] / mass,
        *euler_rates(phi, theta, p, q, r),
        (jy - jz) / jx * q * r + force[1] / jx, (jz - jx) / jy * p * r + force[2] / jy, (jx - jy) / jz * p * q,
    ]  # fmt: skip


def docking(x, u):
    n = 0.001027
    return [x[2], x[3], 3 * n**2 * x[0] + 2 * n * x[3] + u[0] / 12, -2 * n * x[2] + u[1] / 12]


def navigation(x, u):
    return [x[2] * cos(x[3]), x[2] * sin(x[3]), u[0], u[1]]


def cartpole(x, u):
    return [x[1], 2 * u[0], x[3], (0.08 * 0.41 * (9.8 * sin(x[2]) - 2 * u[0] * cos(x[2])) - 0.0021 * x[3]) / 0.0105]


def inside(indices, low, high):
    sides = zip(indices, *(b if isinstance(b, list) else [b] * len(indices) for b in (low, high)), strict=True)
    return "(" + " and ".join(f"{a} <= x[{i}] <= {b}" for i, a, b in sides) + ")"


TORA_GOAL = "always[5,5] " + inside([0, 1], [-0.1, -0.9], [0.2, -0.6])
SWING = "always[0.5,1] " + inside([0], 0, 1)
ROUTE = f"(always not {inside([0, 1], 1, 2)}) and always[6,6] {inside([0, 1], -0.5, 0.5)}"
KEEP_OUT = inside(range(6), [-0.2, -0.5, 0, -0.7, 0.7, -0.4], [0, -0.4, 0.2, -0.6, 0.8, -0.2])
PLANTS = {
    "acc": (acc, "always (x[0] - x[3] >= 10 + 1.4 * x[4])"),
    "tora_remain": (tora(1, 10), "always " + inside(range(4), -2, 2)),
    "tora_tanh": (tora(11, 0), TORA_GOAL),
    "tora_sigmoid": (tora(22, 0.5), TORA_GOAL),
    "tora_sigmoid_11y": (tora(11, 0), TORA_GOAL),  # the competition's scaling since 2025
    "single_pendulum": (single_pendulum, SWING),
    "single_pendulum_2023": (single_pendulum, SWING),
    "dp_less": (double_pendulum, "always " + inside(range(4), -1.7, 2)),
    "dp_more": (double_pendulum, "always " + inside(range(4), -1.5, 1.5)),
    "airplane": (airplane, "always " + inside([1, 6, 7, 8], -1, 1)),
    "attitude": (attitude, "always not " + KEEP_OUT),
    "quad": (quad, "always[5,5] " + inside([2], 0.94, 1.06)),
    "docking": (docking, "always (sqrt(x[2]^2 + x[3]^2) <= 0.2 + 2 * 0.001027 * sqrt(x[0]^2 + x[1]^2))"),
    "nav_standard": (navigation, ROUTE),
    "nav_robust": (navigation, ROUTE),
    "cartpole": (cartpole, "always[8,10] " + inside([0, 2, 3], -0.001, 0.001)),
}


def reference(name):
    return json.loads(data("arch", "reference.json").read_text())[name.removesuffix("_11y")]


@functools.cache
def instance(name):
    """The problem and the published controller."""
    (rates, spec), facts = PLANTS[name], reference(name)
    h = facts["dt"] / facts["substeps"]

    def step(x, u, env):
        k1 = array(rates(x, u))
        k2 = array(rates(x + h / 2 * k1, u))
        k3 = array(rates(x + h / 2 * k2, u))
        k4 = array(rates(x + h * k3, u))
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    system = dpr.System(
        init=lambda env, key: env["x"],
        step=step,
        signals=lambda x: {"x": x},
        observe=(lambda x: jnp.array([30, 1.4, x[4], x[0] - x[3], x[1] - x[4]])) if name == "acc" else None,
        dt=h,
        horizon=facts["steps"] * facts["substeps"],
        hold=facts["substeps"],
    )
    problem = dpr.Problem(system, dpr.Box(x=(facts["lo"], facts["hi"])), spec)
    return problem, dpr.load_policy(data("arch", facts["file"]))
