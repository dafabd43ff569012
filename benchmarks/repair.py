"""Repair of third-party policies.

    python -m benchmarks.repair defaults [PROBLEM ...]   dpr.refine as a user runs it
    python -m benchmarks.repair budget [PROBLEM ...]     the same with budget=2000
    python -m benchmarks.repair compare [PROBLEM ...]    beside the baselines
    python -m benchmarks.repair ablate [PROBLEM ...]     beside no learned reward, and another fit of it

A policy is judged on 100,000 fresh starts plus the corners, and on 1,000,000 for ppo_pendulum, where the
goal is 12 failures or fewer. A problem may be NAME:bare or NAME:verdict; see `problems.load`. In the environment,
SEEDS and STARTS set those numbers, and METHODS is a pattern for the methods to run beside dpr.
"""

import dataclasses
import functools
import itertools
import os
import re
import resource
import statistics
import sys
import time

import jax
import numpy as np

import dpr
from benchmarks import problems
from dpr import baselines
from dpr.repair import credit, irl, policy_step, segments
from dpr.workflows import harm, runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaxEntFit(dpr.repair.GuidedRepair):
    """The default repair, led by a reward that is fitted by maximum entropy to the safest runs of each group."""

    def _advantages(self, state, runs, task_weight):
        memory = segments.grouped(state.memory, self._size)
        safety = policy_step.centred(-memory.cost)

        def objective(reward):
            rewards = jax.vmap(jax.vmap(jax.vmap(reward)))(memory.obs, memory.action, memory.times[..., :-1])
            rewards *= memory.is_live / rewards.shape[2] ** 0.5
            return (irl.loss(rewards.sum(2), jax.nn.softmax(safety, axis=1)) * (safety != 0).any(1)).mean(), rewards

        fit, rewards = irl.improve(state.reward, objective)
        learned = policy_step.to_go(rewards.reshape(-1, rewards.shape[2])[: len(runs.cost)], 0.9)
        advantages = credit.centred(learned, runs.is_open, self._size)
        task = credit.centred(policy_step.to_go(runs.rewards), runs.is_live, self._size)
        return state._replace(reward=fit), advantages + task_weight * task


SEEDS = range(int(os.environ.get("SEEDS", 5)))
STARTS = int(os.environ.get("STARTS", 100_000))
DEFAULT = dpr.refinement()
BASELINES = {
    "Lagrangian": baselines.LAGRANGIAN,
    "Lagrangian, 4 x 4, step 0.03": baselines.LAGRANGIAN.replace(groups=4, group_size=4, updates=20, step_size=0.03),
    "Lagrangian, 4 x 4, step 0.12": baselines.LAGRANGIAN.replace(groups=4, group_size=4, updates=20, step_size=0.12),
    "simulator gradient": dpr.config.compose(baselines.SIMULATOR_GRADIENT),
    "paper": baselines.PAPER,
}
ABLATIONS = {f"no reward, step {step}": DEFAULT.replace(learned_reward=False, step_size=step) for step in (0.05, 0.1)}
ABLATIONS["max-ent fit"] = DEFAULT.replace(repair=MaxEntFit())
LIMIT = 20_000  # rollouts; a method that has not passed by then counts as if it had


def judged(name, problem, policy, give_up=False):
    """Failures, and mean return on the first 20,000 starts. With `give_up`, counting stops once the goal is missed."""
    rng, free = np.random.default_rng(2027), np.flatnonzero(problem.box.is_free)
    corners = np.zeros((2 ** len(free), problem.box.dim))
    corners[:, free] = list(itertools.product([0, 1], repeat=len(free)))
    runner = runs.Runner(dpr.Evaluator.of(problem, policy))
    failures = (runner.run(policy, corners, runs.fresh_keys(rng, len(corners))).score < 0).sum()
    sizes, totals = [250, 750, 4000, 15_000] + [20_000] * (49 if goal(name) else STARTS // 20_000 - 1), []
    for size in sizes:
        if give_up and failures > goal(name):
            break
        seen = runner.sample(rng, policy, size)
        failures += (seen.score < 0).sum()
        totals.extend(seen.total)
    return int(failures), float(np.mean(totals[:20_000] or [np.nan]))


def goal(name):
    return 12 if name.startswith("ppo_pendulum") else 0


def change(before, after):
    return f"{100 * (after - before) / abs(before):+.1f}%" if before else "-"


def defaults(name, **settings):
    problem, policy = problems.load(name)
    before, first_return = judged(name, problem, policy)
    print(f"{name}: {before:,} failures before")
    unseen = problem.replace(box=problems.RESET_BOX) if name == "neurips_pendulum" else None
    unseen_before = unseen and judged(name, unseen, policy)[0]
    for seed in SEEDS:
        start = time.perf_counter()
        result = dpr.refine(seed, problem, policy, **settings)
        seconds, (after, last_return) = time.perf_counter() - start, judged(name, problem, result.policy)
        line = f"  seed {seed}: {result.status}, {after} failures, return {change(first_return, last_return)}"
        line += f", drift {result.harm.drift:.2f}, {result.num_rollouts:,} rollouts, {seconds:.0f} s"
        line += f" ({result.history['num_rollouts'][:-1].max(initial=0):,} before the last search)"
        if unseen:
            line += f", reset box {judged(name, unseen, result.policy)[0] / unseen_before:.2f}x"
        print(line, flush=True)
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


def race(name, algorithm, seed):
    """The rollouts until a policy first passes, and that policy. Every method is counted by the same evaluator."""
    (problem, policy), key, algorithm = problems.load(name), jax.random.key(seed), algorithm.checked()
    frozen = dpr.Evaluator.of(problem, policy)
    state = dpr.loop.init(key, frozen.problem, frozen.policy, algorithm)
    while state.is_running:
        state, info = dpr.loop.step(key, frozen.problem, frozen.policy, state, algorithm)
        if state.num_rollouts >= LIMIT:
            break
        incumbent = policy.with_params(state.evidence.params)
        if info.is_accepted and judged(name, problem, incumbent, give_up=True)[0] <= goal(name):
            return int(state.num_rollouts), incumbent
    return LIMIT, None


def compare(name, others):
    """Prints a row for each method, and returns its rollouts (a geometric mean) and its drift (a median)."""
    runner, means = runs.Runner(dpr.Evaluator.of(*problems.load(name))), {}
    original = runner.evaluator.policy
    starts = runner.sample(np.random.default_rng(0), original, 4096)
    others = {method: x for method, x in others.items() if re.search(os.environ.get("METHODS", ""), method)}
    for method, algorithm in ({"dpr": DEFAULT} | others).items():
        if method == "simulator gradient" and original.discrete:
            continue
        counts, policies = zip(*(race(name, algorithm, seed) for seed in SEEDS), strict=True)
        passed = [original.with_params(policy.params) for policy in policies if policy]
        totals = [runner.run(policy, starts.points, starts.keys).total.mean() for policy in passed]
        drift = np.median([harm.drift(runner, policy, starts) for policy in passed] or [np.nan])
        means[method] = statistics.geometric_mean(counts), drift
        print(
            f"{name:29}{method:29} passes {len(passed)}/{len(counts)} after {means[method][0]:6,.0f} {counts}; "
            f"return {change(starts.total.mean(), np.median(totals or [np.nan])):>7}, drift {drift:.2f}",
            flush=True,
        )
    return means


def summarise(tables):
    for method in {method: None for table in tables for method in table if method != "dpr"}:
        ratios = [np.divide(table["dpr"], table[method]) for table in tables if method in table]
        rollouts, drift = np.exp(np.nanmean(np.log(ratios), 0))
        print(f"dpr over {method}, on {len(ratios)}: rollouts {rollouts:.2f}, drift {drift:.2f}")


if __name__ == "__main__":
    commands = {
        "defaults": defaults,
        "budget": functools.partial(defaults, budget=2000),
        "compare": functools.partial(compare, others=BASELINES),
        "ablate": functools.partial(compare, others=ABLATIONS),
    }
    summarise(list(filter(None, map(commands[sys.argv[1]], sys.argv[2:] or problems.REPAIRS))))
