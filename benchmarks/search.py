"""Counterexample search: python -m benchmarks.search [botorch] [cars] [needle] [small]"""

import statistics
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import dpr
from benchmarks import problems
from dpr import falsification

SEEDS = range(10)
STARTS, ITERATIONS = 12, 100


def on_cube(name):
    function, low, high = problems.FUNCTIONS[name]
    return jax.vmap(lambda u: function(jnp.array(low) + u * (jnp.array(high) - jnp.array(low)))[None]), len(low)


def start_points(seed, dim):
    return np.random.default_rng(seed).random((STARTS, dim))


def ours(name):
    function, dim = on_cube(name)
    method = falsification.Bayes()

    @jax.jit
    def optimise(seed, points):
        key, values = jax.random.key(seed), function(points)
        state = method.tell(method.init(key, jnp.ones(dim, bool), 1), points, values)
        scores = falsification.run(key, method, state, lambda x, keys: function(x), 1, ITERATIONS)[1][2]
        return jnp.minimum(scores.min(), values.min())

    return lambda seed: float(optimise(seed, start_points(seed, dim)))


def theirs(name):
    import torch
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    function, dim = on_cube(name)
    function, bounds = jax.jit(function), torch.tensor([[0.0] * dim, [1.0] * dim], dtype=torch.double)

    def optimise(seed):
        torch.manual_seed(seed)
        x = torch.tensor(start_points(seed, dim))
        y = -torch.tensor(np.array(function(x.numpy()), float))
        for _ in range(ITERATIONS):
            model = SingleTaskGP(x, y)
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            new = optimize_acqf(LogExpectedImprovement(model, y.max()), bounds, 1, 8, 512)[0]
            x, y = torch.cat([x, new]), torch.cat([y, -torch.tensor(np.array(function(new.numpy()), float))])
        return -float(y.max())

    return optimise


def botorch():
    """BoTorch takes most of a minute for each run, so beyond Hartmann-6 it gets three seeds."""
    warnings.simplefilter("ignore")
    for name in problems.FUNCTIONS:
        for label, build, seeds in [
            ("dpr", ours, SEEDS),
            ("BoTorch", theirs, SEEDS if name == "hartmann6" else range(3)),
        ]:
            optimise, bests, times = build(name), [], []
            for seed in seeds:
                start = time.perf_counter()
                bests.append(optimise(seed))
                times.append(time.perf_counter() - start)
            print(f"{name:10} {label:8} median best {statistics.median(bests):8.4f}  first run {times[0]:6.2f} s"
                  f"  later runs {statistics.median(times[1:]):7.3f} s  ({len(seeds)} seeds)", flush=True)  # fmt: skip


def tally(problem, policy, budget, method=None):
    found = [dpr.falsify(seed, problem, policy, budget, method=method) for seed in SEEDS]
    return f"{sum(f.found for f in found):2}/10 in {statistics.mean(f.num_rollouts for f in found):6.1f}"


def cars():
    """Runs that falsified, and mean rollouts; a run that finds nothing counts with its whole budget."""
    methods = [None, "corners", "uniform", "halton", "cross_entropy"]
    print("     " + "  ".join(f"{method or 'default':>15}" for method in methods))
    for name in problems.CHASING_CARS:
        print(name, "", "  ".join(tally(problems.chasing_cars(name), None, 1500, m) for m in methods), flush=True)


def needle():
    """Each run is a new process, so its time includes importing and compiling."""
    code = "import dpr; from benchmarks.problems import load; exit(not dpr.falsify({}, *load('ppo_pendulum')).found)"
    found, times = 0, []
    for seed in SEEDS:
        start = time.perf_counter()
        found += subprocess.run([sys.executable, "-c", code.format(seed)]).returncode == 0
        times.append(time.perf_counter() - start)
    print(f"ppo_pendulum: {found}/10 found, median {statistics.median(times):.1f} s, slowest {max(times):.1f} s")


def small():
    for name in ["single_pendulum_2023", "dp_more", "airplane", "a2c_cartpole"]:
        print(f"{name:21} budget 30: {tally(*problems.load(name), 30)}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["botorch", "cars", "needle", "small"]:
        globals()[part]()
