"""Third-party policies with the conditions in which they fail."""

import functools
import math

import dpr
from benchmarks import arch
from dpr.tasks import classic

RESET_BOX = dpr.Box(theta=(-math.pi, math.pi), omega=(-1, 1))
CART_BOX = dpr.Box(
    **dict.fromkeys(["x", "v", "theta", "omega"], (-0.05, 0.05)), mass=(0.05, 0.15), length=(0.4, 0.6), force=(8, 12)
)
CART = (classic.cartpole, CART_BOX, "always (abs(theta) <= 0.2 and abs(x) <= 2.4)")
GYMNASIUM = {
    "a2c_cartpole": ("sb3/a2c_CartPole-v1.onnx", *CART),
    "neurips_cartpole": ("neurips21/ppo_actorCartPole-v0.onnx", *CART),
    "neurips_pendulum": (
        "neurips21/ppo_actorPendulum-v0.onnx",
        classic.pendulum,
        dpr.Box(theta=(-1, 1), omega=(0, 1)),
        "always[10,10] (return >= -300)",
    ),
    "sac_mountain_car": (
        "sb3/sac_MountainCarContinuous-v0.onnx",
        classic.mountain_car,
        dpr.Box(p=(-0.6, -0.4)),
        "(always (p > -1.2)) and eventually (p >= 0.45)",
    ),
    "ppo_pendulum": ("sb3/ppo_Pendulum-v1.onnx", classic.pendulum, RESET_BOX, "always[7.5,10] (cos(theta) >= 0.9)"),
}
REPAIRS = ["single_pendulum_2023", "dp_more", "airplane_0.9", *GYMNASIUM]


@functools.cache
def load(name):
    """A problem and its policy."""
    if name in GYMNASIUM:
        file, system, box, spec = GYMNASIUM[name]
        return dpr.Problem(system, box, spec), dpr.load_policy(arch.data(file), discrete=system is classic.cartpole)
    if name == "airplane_0.9":
        problem, policy = arch.instance("airplane")
        return problem.replace(box=dpr.Box(x=(0, [0, 0, 0, 1, 1, 1, 0.9, 0.9, 0.9, 0, 0, 0]))), policy
    return arch.instance(name)
