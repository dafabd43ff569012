"""Train the shipped policies on their nominal conditions: python -m benchmarks.train_policies [TASK ...]"""

import dataclasses
import sys

import jax
import numpy as np

import dpr
from dpr.policy.networks import MLP
from dpr.tasks.catalogue import POLICIES, RECIPES

# Each task's network, the scale of its observation, and its stages: steps to hold an action, and dpr.train's keywords.
# Held actions let random exploration find the mountain's top.
SETTINGS = {
    "cruise": (
        MLP((16, 1), limit=6.0, output_scale=4.0),
        [1] * 4,
        [(1, {"updates": 300, "noise": 0.05, "step_size": 0.01, "discount": 0.97})],
    ),
    "pendulum": (MLP((32, 32, 1), limit=2.0), [1, 1, 4], [(1, {"updates": 1000, "noise": 1.0, "discount": 0.97})]),
    "cartpole": (MLP((32, 32, 2)), [1] * 4, [(1, {"updates": 100, "noise": 1.0})]),
    "mountain_car": (
        MLP((32, 32, 1), limit=1.0),
        [1, 0.05],
        [(10, {"updates": 100, "noise": 1.0, "discount": 0.9}), (1, {"updates": 300, "noise": 0.2, "step_size": 0.02})],
    ),
    "inverted_pendulum": (
        MLP((32, 32, 1), limit=1.0),
        [1, 0.2, 1, 1],
        [(1, {"updates": 100, "noise": 0.02, "step_size": 0.01})],
    ),
}


def train(name):
    (network, scale, stages), recipe = SETTINGS[name], RECIPES[name]
    params = network.init(jax.random.key(0), np.zeros(len(scale)))
    policy = dpr.Policy(lambda params, obs: network.apply(params, obs / np.float32(scale)), params, name == "cartpole")
    for hold, options in stages:
        system = dataclasses.replace(recipe.system(), hold=hold)
        policy, returns = dpr.train(0, system, dpr.Box(**recipe.nominal), policy, **options)
        print(name, "mean return by tenth of the run:", returns.reshape(10, -1).mean(1).round(2), flush=True)
    dpr.save_policy(policy, POLICIES / f"{name}.onnx")


if __name__ == "__main__":
    for name in sys.argv[1:] or SETTINGS:
        train(name)
