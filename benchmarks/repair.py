"""Repair of third-party policies.

    python -m benchmarks.repair defaults [PROBLEM ...]   dpr.refine as a user runs it
    python -m benchmarks.repair compare [PROBLEM ...]    beside the baselines

A policy is judged on 100,000 fresh starts plus the corners, and on 1,000,000 for ppo_pendulum, where the
goal is 12 failures or fewer. SEEDS in the environment sets the number of seeds.
"""

import itertools
import os
import resource
import statistics
import sys
import time

import numpy as np

import dpr
from benchmarks import problems
from dpr import baselines
from dpr.workflows import harm, runs

SEEDS = range(int(os.environ.get("SEEDS", 5)))
LIMIT = 100_000  # rollouts; a method that has not passed by then counts as if it had
# In a comparison, the default closing screen and report would add the same 400,000 rollouts to nearly every method.
SCREEN, SAMPLES = 2**15, 512
ROUNDS = 40  # enough for every method to come near the limit
METHODS = {
    "dpr": dpr.Config(screen=SCREEN),
    "Lagrangian": baselines.LAGRANGIAN.replace(screen=SCREEN),
    "simulator gradient": baselines.SIMULATOR_GRADIENT.replace(screen=SCREEN),
    "paper": baselines.PAPER,
}


def judged(name, problem, policy, give_up=False):
    """Failures, and mean return on the first 20,000 starts. With `give_up`, counting stops once the goal is missed."""
    rng, free = np.random.default_rng(2027), np.flatnonzero(problem.box.is_free)
    corners = np.zeros((2 ** len(free), problem.box.dim))
    corners[:, free] = list(itertools.product([0, 1], repeat=len(free)))
    runner = runs.Runner(dpr.Evaluator.of(problem, policy))
    failures = (runner.run(policy, corners, runs.fresh_keys(rng, len(corners))).score < 0).sum()
    sizes, totals = [1000, 4000, 15_000] + [20_000] * (49 if name == "ppo_pendulum" else 4), []
    for size in sizes:
        if give_up and failures > goal(name):
            break
        seen = runner.sample(rng, policy, size)
        failures += (seen.score < 0).sum()
        totals.extend(seen.total)
    return int(failures), float(np.mean(totals[:20_000] or [np.nan]))


def goal(name):
    return 12 if name == "ppo_pendulum" else 0


def change(before, after):
    return f"{100 * (after - before) / abs(before):+.1f}%" if before else "-"


def defaults(name):
    problem, policy = problems.load(name)
    before, first_return = judged(name, problem, policy)
    print(f"{name}: {before:,} failures before")
    for seed in SEEDS:
        start = time.perf_counter()
        result = dpr.refine(seed, problem, policy)
        seconds, (after, last_return) = time.perf_counter() - start, judged(name, problem, result.policy)
        line = f"  seed {seed}: {result.status}, {after} failures, return {change(first_return, last_return)}"
        line += f", drift {result.harm.drift:.2f}, {result.num_rollouts:,} rollouts, {seconds:.0f} s"
        if name == "neurips_pendulum":
            unseen = problem.replace(box=problems.RESET_BOX)
            line += f", reset box {judged(name, unseen, result.policy)[0] / judged(name, unseen, policy)[0]:.2f}x"
        print(line, flush=True)
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


def race(name, method, seed, runner, starts):
    """Rollouts until a policy first passes and until the call returns, and that policy's return and drift.

    Every method goes through `dpr.refine`, whose evaluator counts alike for all. If no policy passes, the figures are
    those of the result.
    """
    problem, policy = problems.load(name)
    result = dpr.refine(seed, problem, policy, METHODS[method], rounds=ROUNDS, samples=SAMPLES)
    history, passed, chosen = result.history, LIMIT, result.policy
    for spent, is_accepted, iterate in zip(history["num_rollouts"], history["is_accepted"], result.iterates[1:]):  # noqa: B905
        if is_accepted and spent < LIMIT and judged(name, problem, iterate, give_up=True)[0] <= goal(name):
            passed, chosen = spent, iterate
            break
    chosen = runner.evaluator.policy.with_params(chosen.params)
    total = runner.run(chosen, starts.points, starts.keys).total.mean()
    return passed, result.num_rollouts, total, harm.drift(runner, chosen, starts)


def compare(name):
    """Prints a row for each method, and returns its rollouts (geometric means) and its drift (median)."""
    runner, means = runs.Runner(dpr.Evaluator.of(*problems.load(name))), {}
    starts = runner.sample(np.random.default_rng(0), runner.evaluator.policy, 4096)
    for method in METHODS:
        if method == "simulator gradient" and runner.evaluator.policy.discrete:
            continue
        passed, returned, total, drift = np.array([race(name, method, seed, runner, starts) for seed in SEEDS]).T
        drift = np.median(drift) if (passed < LIMIT).any() else np.nan  # that of no repair would flatter a method
        means[method] = statistics.geometric_mean(passed), statistics.geometric_mean(returned), drift
        print(
            f"{name:21}{method:19} passes {(passed < LIMIT).sum()}/{len(passed)} after {means[method][0]:8,.0f}, "
            f"returns after {means[method][1]:9,.0f}; return {change(starts.total.mean(), np.median(total)):>7}, "
            f"drift {means[method][2]:.2f}",
            flush=True,
        )
    return means


def summarise(tables):
    for method in list(METHODS)[1:]:
        ratios = [np.divide(table["dpr"], table[method]) for table in tables if method in table]
        passed, returned, drift = np.exp(np.nanmean(np.log(ratios), 0))
        print(f"dpr over {method}, on {len(ratios)}: to pass {passed:.2f}, to return {returned:.2f}, drift {drift:.2f}")


if __name__ == "__main__":
    results = list(map({"defaults": defaults, "compare": compare}[sys.argv[1]], sys.argv[2:] or problems.REPAIRS))
    if sys.argv[1] == "compare":
        summarise(results)
