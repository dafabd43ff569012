"""Train the shipped policies on their nominal conditions: python -m benchmarks.train_policies [TASK ...]"""

import sys

import jax
import numpy as np

import dpr
from dpr.policy.networks import MLP
from dpr.tasks.catalogue import POLICIES, RECIPES

SETTINGS = {  # observation size, network, and keywords of dpr.train
    "cruise": (4, MLP((16, 16, 1), limit=6.0), {"updates": 400, "noise": 0.1, "step_size": 0.02}),
    "pendulum": (3, MLP((32, 32, 1), limit=2.0), {"updates": 1000}),
    "cartpole": (4, MLP((32, 32, 2)), {"updates": 100, "noise": 1.0}),
    "mountain_car": (2, MLP((32, 32, 1), limit=1.0), {"updates": 400, "noise": 1.5}),
    "inverted_pendulum": (4, MLP((32, 32, 1), limit=1.0), {"updates": 60, "noise": 0.1, "step_size": 0.03}),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SETTINGS:
        (size, network, options), recipe = SETTINGS[name], RECIPES[name]
        start = dpr.Policy.from_flax(network, network.init(jax.random.key(0), np.zeros(size)), name == "cartpole")
        policy, returns = dpr.train(0, recipe.system(), dpr.Box(**recipe.nominal), start, **options)
        dpr.save_policy(policy, POLICIES / f"{name}.onnx")
        print(name, "mean return by tenth of the run:", returns.reshape(10, -1).mean(1).round(2), flush=True)
