"""Repair of third-party policies.

    python -m benchmarks.repair defaults [PROBLEM ...]   dpr.refine as a user runs it
    python -m benchmarks.repair compare [PROBLEM ...]    beside the baselines and with no learned reward

A policy is judged on 100,000 fresh starts plus the corners, and on 1,000,000 for ppo_pendulum, where the
goal is 12 failures or fewer.
"""

import itertools
import resource
import statistics
import sys
import time

import jax
import numpy as np

import dpr
from benchmarks import problems
from dpr import baselines, loop
from dpr.workflows import checks, harm, runs

SEEDS = range(5)
LIMIT = 200_000  # rollouts for a baseline; one that has not reached the goal by then counts as if it had
LAGRANGIAN = {"step_size": 0.12, "noise": 0.3}  # the best of five settings on four of the problems


def judged(name, problem, policy, give_up=False):
    """Failures, and mean return on the first 20,000 starts. With `give_up`, counting stops once the goal is missed."""
    rng, free = np.random.default_rng(2027), np.flatnonzero(problem.box.is_free)
    corners = np.zeros((2 ** len(free), problem.box.dim))
    corners[:, free] = list(itertools.product([0, 1], repeat=len(free)))
    failures = (runs.run(problem, policy, corners, runs.fresh_keys(rng, len(corners)), 256).score < 0).sum()
    sizes, totals = [1000, 4000, 15_000] + [20_000] * (49 if name == "ppo_pendulum" else 4), []
    for size in sizes:
        if give_up and failures > goal(name):
            break
        seen = runs.sample(rng, problem, policy, size, 256)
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


init, advance = jax.jit(loop.init), jax.jit(loop.advance, static_argnums=4)


def looped(key, problem, policy, config):
    """Each accepted policy, with the rollouts spent by then."""
    state = init(jax.random.fold_in(key, 0), problem, policy, config)
    while loop.Status.of(state.status) == "running":
        state, info = advance(key, problem, policy, state, 1, config)
        if info.is_accepted[0]:
            yield state.params, int(state.num_rollouts)


@jax.jit
def _fine_tune(key, problem, policy, state, scales, config):
    def update(state, key):
        return baselines.lagrangian_step(key, problem, policy, state, scales, config), None

    return jax.lax.scan(update, state, jax.random.split(key, config.updates))[0]


def lagrangian(key, problem, policy, config):
    """The rollouts that measure its scales are not counted, and nor are the checks that tell it when to stop."""
    scales, state = init(key, problem, policy, config).reference.scales, baselines.lagrangian_init(policy)
    for turn in itertools.count(1):
        state = jax.block_until_ready(_fine_tune(jax.random.fold_in(key, turn), problem, policy, state, scales, config))
        yield state.learner.params, turn * config.updates * config.groups * config.group_size


METHODS = {
    "dpr": (looped, dpr.Config()),
    "reward = 0": (looped, dpr.Config(reward_share=0.0)),
    "Lagrangian": (lagrangian, dpr.Config(**LAGRANGIAN)),
    "simulator gradient": (looped, baselines.SIMULATOR_GRADIENT),
}


def race(name, method, seed, equal=None, **settings):
    """Rollouts to reach the goal; and the policy and seconds at `equal` rollouts, or at the goal if that is sooner."""
    (problem, policy), (iterates, config) = problems.load(name), METHODS[method]
    config, kept, seconds = checks.as_config(problem, policy, config, settings), (policy, 0.0), 0.0
    start = time.perf_counter()
    for params, spent in iterates(jax.random.key(seed), problem, policy, config):
        seconds += time.perf_counter() - start
        if spent > LIMIT and equal is not None and spent > equal:
            break
        kept = (policy.with_params(params), seconds) if equal is None or spent <= equal else kept
        if judged(name, problem, policy.with_params(params), give_up=True)[0] <= goal(name):
            return spent, *kept
        start = time.perf_counter()
    return max(LIMIT, equal or 0), *kept


def compare(name):
    """Prints a row for each method, and returns its rollouts to the goal (geometric mean) and its drift (median)."""
    problem, policy = problems.load(name)
    some, equal, means = runs.sample(np.random.default_rng(0), problem, policy, 20_000, 256), {}, {}
    for method in METHODS:
        if method == "simulator gradient" and policy.discrete:
            continue
        rows = []
        for seed in SEEDS:
            spent, result, seconds = race(name, method, seed, equal.get(seed))
            equal.setdefault(seed, spent)
            seen = runs.run(problem, result, some.points, some.keys, 256)
            drift = harm.drift(problem, policy, result, some.points[:64], some.keys[:64])
            rows.append((spent, (seen.score < 0).sum(), seen.total.mean(), drift, seconds))
        failures, total, drift, seconds = np.median(rows, 0)[1:]
        means[method] = statistics.geometric_mean([row[0] for row in rows]), drift
        print(
            f"{name:21}{method:19} to goal {means[method][0]:8,.0f} | at equal rollouts: {failures:5.0f} in 20,000,"
            f" return {change(some.total.mean(), total):>7}, drift {drift:.2f}, {seconds:.1f} s",
            flush=True,
        )
    return means


def summarise(tables):
    for method in list(METHODS)[1:]:
        ratios = [np.divide(table["dpr"], table[method]) for table in tables if method in table and table[method][1]]
        rollouts, drift = np.exp(np.log(ratios).mean(0))
        print(f"dpr over {method}, on {len(ratios)} problems: rollouts {rollouts:.2f}, drift {drift:.2f}")


if __name__ == "__main__":
    results = list(map({"defaults": defaults, "compare": compare}[sys.argv[1]], sys.argv[2:] or problems.REPAIRS))
    if sys.argv[1] == "compare":
        summarise(results)
