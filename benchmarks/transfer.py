"""A learned reward on a policy that it was not learned from.

    python -m benchmarks.transfer [FOLDER]     with a folder, the pictures of the danger go there

One policy is repaired, and its reward is frozen. The other is then trained on that reward alone, in a simulator with
no signals, no task reward and no `done`. The rule only counts the failures afterwards, in 20,000 fresh starts.
"""

import dataclasses
import os
import sys

import numpy as np

import dpr
from benchmarks import problems
from dpr.workflows import runs

PAIRS = [("a2c_cartpole", "neurips_cartpole"), ("neurips_cartpole", "a2c_cartpole")]


def failures(problem, policy):
    return (
        runs.Runner(dpr.Evaluator.of(problem, policy)).sample(np.random.default_rng(0), policy, 20_000).score < 0
    ).sum()


def transferred(seed, learned, problem, policy, **settings):
    observe = problem.system.observe
    blind = dataclasses.replace(
        problem.system, signals=lambda _: {}, done=None, reward=lambda _, action, state: -learned.danger(observe(state))
    )
    return dpr.train(seed, blind, problem.box, policy, **settings).policy


if __name__ == "__main__":
    for source, target in PAIRS:
        problem, policy = problems.load(target)
        before = failures(problem, policy)
        for seed in range(int(os.environ.get("SEEDS", 3))):
            result = dpr.refine(seed, *problems.load(source), budget=2000)
            after = failures(problem, transferred(seed, result.reward, problem, policy, updates=20))
            print(f"from {source} to {target}, seed {seed}: {before:,} failures, then {after:,}", flush=True)
            if sys.argv[1:]:
                dpr.plot.danger(result).figure.savefig(f"{sys.argv[1]}/{source}-{seed}.png")
