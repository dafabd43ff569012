"""Problems that are hard to finish: some starts cannot be saved, or safety costs return, or the plant is chaotic.

python -m benchmarks.stalls [vehicle] [quadrotor] [acrobot]
"""

import math
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import dpr
from benchmarks import arch
from dpr.workflows import runs


def weights(file):
    return {name: np.float32(array) for name, array in np.load(arch.data(file)).items()}


def vehicle(least_distance=12.0):
    """ISAR's underwater vehicle, which follows a pipeline."""
    stored = weights("isar/uuv.npz")
    a, b, c, d = (stored.pop(name) for name in "ABCD")

    def wrapped(angle):
        return jnp.where(angle >= math.pi, angle - 2 * math.pi, angle)

    def advance(x, y, turn, start):
        command = jnp.stack([turn, 0.48556, 45.0])
        heading, speed = (c @ x + d @ command)[:2]
        heading = wrapped(heading)
        return {"x": a @ x + b @ command, "y": y - speed * jnp.sin(heading + start), "h": heading, "start": start}

    def step(state, action, env):
        return advance(state["x"], state["y"], wrapped(math.radians(5) * action[0] + state["h"]), state["start"])

    def network(w, obs):
        for layer in "123":
            obs = jnp.tanh(w[f"W{layer}"] @ obs + w[f"b{layer}"].ravel())
        return obs

    # The first step has no command to follow, so a run starts after it.
    system = dpr.System(
        init=lambda env, key: advance(jnp.zeros(len(a)), env["y"], 0.0, jnp.radians(env["heading"])),
        step=step,
        signals=lambda state: {"y": state["y"]},
        observe=lambda s: jnp.stack([-(s["h"] + s["start"]), s["y"] / jnp.cos(s["h"] + s["start"])]),
        dt=1.0,
        horizon=29,
    )
    box = dpr.Box(y=(least_distance, 22), heading=(10, 30))
    return dpr.Problem(system, box, "always (10 <= y <= 50)"), dpr.Policy(network, stored)


def quadrotor():
    """A planar quadrotor that flies round a disc in wind, with noisy sensors and a delay of one step."""

    def signals(state):
        x, z, tilt = state["body"][:3]
        return {"clear": jnp.hypot(x + 1.5, z - 1.4) - 0.5, "err": jnp.hypot(x, z - 2), "z": z, "tilt": tilt}

    def init(env, key):
        body = jnp.array([env["x"], env["z"], 0, env["vx"], 0, 0])
        return {"body": body, "pending": jnp.zeros(2), "noise": jnp.zeros(6), "key": key}

    def step(state, action, env):
        (_, _, tilt, vx, vz, omega), (key, noise_key) = state["body"], jax.random.split(state["key"])
        left, right = 4.905 * (1 + 0.8 * state["pending"]) * jnp.array([jnp.where(env["weak"] > 0.5, 0.95, 1), 1])
        along, up = -(left + right) * jnp.sin(tilt), (left + right) * jnp.cos(tilt) - 9.81
        change = jnp.stack([along + 0.3 * (env["wind"] - vx), up - 0.3 * vz, 4 * (right - left) - omega])
        speeds = state["body"][3:] + 0.05 * change
        noise = jax.random.normal(noise_key, (6,)) * jnp.array([0.02, 0.02, 0.01, 0.05, 0.05, 0.05])
        body = jnp.concatenate([state["body"][:3] + 0.05 * speeds, speeds])
        return {"body": body, "pending": action, "noise": noise, "key": key}

    def reward(_, action, state):
        seen, omega = signals(state), state["body"][5]
        effort = 0.3 * (action**2).sum() + 0.5 * seen["tilt"] ** 2 + 0.02 * omega**2
        return -seen["err"] - effort - 20 * jax.nn.relu(0.15 - seen["clear"])

    def observe(state):
        return jnp.concatenate([state["body"].at[1].add(-2) + state["noise"], state["pending"]])

    def network(w, obs):
        for layer in "123":
            obs = jnp.tanh(obs @ w[f"W{layer}"] + w[f"b{layer}"])
        return obs

    system = dpr.System(init, step, signals, 0.05, 100, observe=observe, reward=reward)
    box = dpr.Box(x=(-3.2, -2.4), z=(1.4, 2.6), vx=(-0.5, 0.8), weak=(0, 1), wind=(-4, 4))
    rule = "(always (clear >= 0)) and (always (z >= 0.3)) and (always (abs(tilt) <= 0.8)) and always[4,5] (err <= 0.5)"
    return dpr.Problem(system, box, rule), dpr.Policy(network, weights("quadrotor/policy.npz"))


def acrobot():
    """Sutton's two-link pendulum, which has to swing its tip one link's length above the pivot within 200 steps."""

    def slope(state, torque):
        shoulder, elbow, shoulder_rate, elbow_rate = state
        inertia, coupling, lever = 3.5 + jnp.cos(elbow), 1.25 + 0.5 * jnp.cos(elbow), 0.5 * jnp.sin(elbow)
        outer = 4.9 * jnp.sin(shoulder + elbow)
        inner = 14.7 * jnp.sin(shoulder) + outer - lever * elbow_rate * (elbow_rate + 2 * shoulder_rate)
        bend = (torque + coupling / inertia * inner - lever * shoulder_rate**2 - outer) / (1.25 - coupling**2 / inertia)
        return jnp.stack([shoulder_rate, elbow_rate, -(coupling * bend + inner) / inertia, bend])

    def step(state, action, env):
        slopes = [slope(state, action - 1.0)]
        for time in (0.1, 0.1, 0.2):
            slopes.append(slope(state + time * slopes[-1], action - 1.0))
        state += 0.2 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        limits = math.pi * jnp.array([4, 9])
        return jnp.concatenate([(state[:2] + math.pi) % (2 * math.pi) - math.pi, state[2:].clip(-limits, limits)])

    def height(state):
        return -jnp.cos(state[0]) - jnp.cos(state[0] + state[1])

    system = dpr.System(
        init=lambda env, key: env["start"],
        step=step,
        signals=lambda state: {"height": height(state)},
        observe=lambda s: jnp.stack([jnp.cos(s[0]), jnp.sin(s[0]), jnp.cos(s[1]), jnp.sin(s[1]), s[2], s[3]]),
        reward=lambda _, action, state: -1.0 * (height(state) <= 1),
        done=lambda state: height(state) > 1,
        dt=0.2,
        horizon=200,
    )
    problem = dpr.Problem(system, dpr.Box(start=([-0.1] * 4, [0.1] * 4)), "eventually (height > 1)")
    return problem, dpr.load_policy(arch.data("sb3/ppo_Acrobot-v1.onnx"), discrete=True)


def hardest_turn(policy):
    """The vehicle's controller with its output held at the limit that turns it away from the pipeline."""
    return policy.with_params(policy.params | {"b3": policy.params["b3"] - 1e3})


def failures(problem, policy, count):
    runner = runs.Runner(dpr.Evaluator.of(problem, policy))
    return int((runner.sample(np.random.default_rng(0), policy, count).score < 0).sum())


def report(name, problem, policy, count, **settings):
    """Repairs on each seed, and returns the last result."""
    print(f"{name}: {failures(problem, policy, count):,} of {count:,} fail before")
    for seed in range(int(os.environ.get("SEEDS", 3))):
        result = dpr.refine(seed, problem, policy, **settings)
        rounds, change = result.history["num_rollouts"], result.harm.return_change
        print(
            f"  seed {seed}: {result.status}, {failures(problem, result.policy, count):,} fail, after {len(rounds)} "
            f"rounds and {rounds[-1]:,} rollouts, {result.num_rollouts:,} in all; return changes by {change}",
            *result.notes,
            sep="\n    ",
            flush=True,
        )
    return result


def run_vehicle():
    problem, policy = vehicle()
    print(f"{failures(problem, hardest_turn(policy), 50_000):,} starts fail under the hardest turn")
    report("vehicle", problem, policy, 50_000)
    report("vehicle from 15.5", *vehicle(15.5), 50_000)


def run_quadrotor():
    result = report("quadrotor", *quadrotor(), 65_536)
    if suggested := re.search(r"return_tolerance=([\d.]+)", repr(result)):
        report(f"quadrotor with {suggested[0]}", *quadrotor(), 65_536, return_tolerance=float(suggested[1]))


if __name__ == "__main__":
    commands = {
        "vehicle": run_vehicle,
        "quadrotor": run_quadrotor,
        "acrobot": lambda: report("acrobot", *acrobot(), 2**15),
    }
    for command in sys.argv[1:] or commands:
        commands[command]()
