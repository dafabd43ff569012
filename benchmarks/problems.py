"""Third-party policies with the conditions in which they fail."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

import dpr
from benchmarks import arch
from dpr.stl import formula, predicates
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


def bare(problem):
    reward = problem.system.reward if "return" in str(problem.spec) else None
    return problem.replace(system=dataclasses.replace(problem.system, reward=reward, done=None))


def verdict_only(problem):
    """The same runs fail, but each comparison is a Boolean signal, so no run seems nearer failing than another."""
    system, names = problem.system, {}

    def flag(part):
        if part.op in formula.COMPARISONS:
            names[name := f"holds{len(names)}"] = part
            return dpr.stl.parse(name)
        return dataclasses.replace(part, args=tuple(map(flag, part.args)))

    def step(state, action, env):
        following = system.step(state[0], action, env)
        return following, state[1] + (system.reward(state[0], action, following) if system.reward else 0.0)

    def signals(state):
        seen = system.signals(state[0]) | {"return": state[1]}
        return {name: predicates.margin(part, seen, {}) > 0 for name, part in names.items()}

    rule = flag(problem.spec)
    flagged = dataclasses.replace(
        system,
        init=lambda env, key: (system.init(env, key), 0.0),
        step=step,
        signals=signals,
        observe=lambda state: system.observe(state[0]) if system.observe else state[0],
        reward=system.reward and (lambda state, action, following: system.reward(state[0], action, following[0])),
        done=system.done and (lambda state: system.done(state[0])),
    )
    return dpr.Problem(flagged, problem.box, rule)


@functools.cache
def load(name):
    """A problem and its policy. `NAME:bare` has no reward or `done` that its rule does not need, and `NAME:verdict` a
    rule that gives only yes or no."""
    if ":" in name:
        name, variant = name.split(":")
        problem, policy = load(name)
        return {"bare": bare, "verdict": verdict_only}[variant](problem), policy
    if name in GYMNASIUM:
        file, system, box, spec = GYMNASIUM[name]
        return dpr.Problem(system, box, spec), dpr.load_policy(arch.data(file), discrete=system is classic.cartpole)
    if name == "airplane_0.9":
        problem, policy = arch.instance("airplane")
        return problem.replace(box=dpr.Box(x=(0, [0, 0, 0, 1, 1, 1, 0.9, 0.9, 0.9, 0, 0, 0]))), policy
    return arch.instance(name)


CHASING_CARS = {
    "CC1": "G[0,100] (y5 - y4 <= 40)",
    "CC2": "G[0,70] F[0,30] (y5 - y4 >= 15)",
    "CC3": "G[0,80] ((G[0,20] (y2 - y1 <= 20)) or (F[0,20] (y5 - y4 >= 40)))",
    "CC4": "G[0,65] F[0,30] G[0,5] (y5 - y4 >= 8)",
    "CC5": "G[0,72] F[0,8] ((G[0,5] (y2 - y1 >= 9)) -> (G[5,20] (y5 - y4 >= 9)))",
    "CCx": "G[0,50] ((y2 - y1 > 7.5) and (y3 - y2 > 7.5) and (y4 - y3 > 7.5) and (y5 - y4 > 7.5))",
}
KEEPING, CHASING, BRAKING = range(3)


def _cars_step(state, _, env):
    count, *cars = state
    throttle, brake = (dpr.piecewise(env[name], count, 1000) for name in ("throttle", "brake"))

    def euler(_, cars):
        y, v, mode = cars
        gap, is_keeping = y[1:] - y[:-1], mode == KEEPING
        chase = (is_keeping & (gap >= 15)) | ((mode == BRAKING) & (gap >= 20))
        calm = jnp.where((mode == CHASING) & (gap <= 10), KEEPING, mode)
        mode = jnp.where(chase, CHASING, jnp.where(is_keeping & (gap <= 5), BRAKING, calm))
        dv = jnp.append(-throttle - brake * v[0], jnp.where(mode == BRAKING, -v[1:], mode == CHASING))
        dy = jnp.append(v[0], jnp.where(mode == KEEPING, v[1:], -v[1:]))
        return y + 0.01 * dy, v + 0.01 * dv, mode

    return count + 1, *jax.lax.fori_loop(0, 10, euler, tuple(cars))


CARS = dpr.System(
    init=lambda env, key: (0, 10.0 * jnp.arange(5), jnp.zeros(5), jnp.zeros(4, int)),
    step=_cars_step,
    signals=lambda state: {f"y{i + 1}": state[1][i] for i in range(5)},
    dt=0.1,
    horizon=1000,
)


def chasing_cars(name):
    """ARCH-COMP's five cars, restated; the leader's throttle and brake are 20 constant pieces each."""
    return dpr.Problem(CARS, dpr.Box(throttle=(0, [1] * 20), brake=(0, [1] * 20)), CHASING_CARS[name])


def hartmann(x):
    a = jnp.array([[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8],
                   [17, 8, 0.05, 10, 0.1, 14]])  # fmt: skip
    p = jnp.array([[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
                   [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]) * 1e-4  # fmt: skip
    return -jnp.array([1, 1.2, 3, 3.2]) @ jnp.exp(-(a * (x[None] - p) ** 2).sum(1))


def branin(x):
    valley = x[1] - 5.1 / (4 * math.pi**2) * x[0] ** 2 + 5 / math.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * jnp.cos(x[0]) + 10


def ackley(x):
    return 20 + math.e - 20 * jnp.exp(-0.2 * jnp.sqrt((x**2).mean())) - jnp.exp(jnp.cos(2 * math.pi * x).mean())


def levy(x):
    w = (x + 3) / 4
    middle = ((w[:-1] - 1) ** 2 * (1 + 10 * jnp.sin(math.pi * w[:-1] + 1) ** 2)).sum()
    return jnp.sin(math.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + jnp.sin(2 * math.pi * w[-1]) ** 2)


FUNCTIONS = {
    "hartmann6": (hartmann, [0] * 6, [1] * 6),
    "branin": (branin, [-5, 0], [10, 15]),
    "ackley10": (ackley, [-32.768] * 10, [32.768] * 10),
    "levy20": (levy, [-10] * 20, [10] * 20),
}
