"""Rollout speed and scaling: python -m benchmarks.rollouts [speed] [scaling] [accelerator]

`accelerator` is the one command for a GPU or TPU. It needs no DPR_DATA.
"""

import dataclasses
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import dpr
from benchmarks import arch, problems
from benchmarks.timing import timed
from dpr import loop
from dpr.evaluate import batch


def robustness(problem, policy, count):
    envs = problem.box.sample(jax.random.key(0), count)
    return timed(jax.jit(jax.vmap(dpr.robustness, (None, None, 0))), problem, policy, envs)


@jax.jit
def bare(weights, theta, omega):
    def step(state, _):
        theta, omega = state
        hidden = jnp.stack([jnp.cos(theta), jnp.sin(theta), omega], 1)
        for w, b in weights[:2]:
            hidden = jnp.tanh(hidden @ w.T + b)
        torque = jnp.clip(hidden @ weights[2][0].T + weights[2][1], -2, 2)[:, 0]
        omega = jnp.clip(omega + 0.05 * (15 * jnp.sin(theta) + 3 * torque), -8, 8)
        return (theta + 0.05 * omega, omega), theta + 0.05 * omega

    return jnp.cos(jax.lax.scan(step, (theta, omega), length=200)[1][149:]).min(0) - 0.9


def gymnasium_loop():
    import gymnasium
    import onnxruntime

    env, session = gymnasium.make("Pendulum-v1"), onnxruntime.InferenceSession(arch.data("sb3/ppo_Pendulum-v1.onnx"))
    start = time.perf_counter()
    for seed in range(100):
        obs = env.reset(seed=seed)[0]
        for _ in range(200):
            obs = env.step(session.run(None, {"obs": obs[None]})[0][0])[0]
    return 20_000 / (time.perf_counter() - start)


def speed():
    problem, policy = problems.load("ppo_pendulum")
    weights = [
        [w for name, w in sorted(policy.params.items(), reverse=True) if layer in name]
        for layer in ("net.0", "net.2", "action_net")
    ]
    envs, steps = problem.box.sample(jax.random.key(0), 4096), 4096 * 200
    np.testing.assert_allclose(
        bare(weights, **envs)[0], dpr.robustness(problem, policy, {k: v[0] for k, v in envs.items()}), atol=1e-4
    )
    turns = [(*robustness(problem, policy, 4096), timed(lambda: bare(weights, **envs))[1]) for _ in range(9)]
    first, (_, ours, theirs) = turns[0][0], np.median(turns, 0)  # in turns, because a shared machine's speed drifts
    print(f"dpr {steps / ours / 1e6:.1f}M steps/s (compile {first:.2f} s): {100 * theirs / ours:.0f}% of a bare scan, "
          f"{steps / ours / gymnasium_loop():.0f}x gymnasium with onnxruntime")  # fmt: skip
    dpr.falsify(0, problem, policy, 8192, method="uniform")
    start = time.perf_counter()
    dpr.falsify(0, problem, policy, 10**6, method="uniform", stop_early=False)
    seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"falsify, a million rollouts: {seconds:.1f} s, peak memory {memory:.2f} GB")


def scaling():
    problem, policy = dpr.tasks.load("pendulum")

    def show(label, function, *args):
        compiled = function.lower(*args).compile()
        memory = compiled.memory_analysis()
        print(
            f"{label:28}{timed(compiled, *args, repeats=1)[1]:8.3f} s "
            f"{(memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6:8.1f} MB"
        )

    for horizon, count in [(200, 4096), (2000, 4096), (200, 40960)]:
        longer = problem.replace(system=dataclasses.replace(problem.system, horizon=horizon))
        points, keys = jnp.full((count, problem.box.dim), 0.3), jax.random.split(jax.random.key(0), count)
        show(f"horizon {horizon}, batch {count}", jax.jit(batch.outcomes), longer, policy, points, keys)
    impossible = problem.replace(spec="always[0.05,10] (cos(theta) >= 0.9)")
    for rounds in (4, 40):
        show(f"{rounds} rounds", jax.jit(loop.run), jax.random.key(0), impossible, policy, dpr.Config(rounds=rounds))


def accelerator():
    device, (problem, policy) = jax.devices()[0], dpr.tasks.load("pendulum")
    print(device.device_kind)
    for count in (64, 4096, 2**16, 2**20 if device.platform != "cpu" else 2**17):
        first, seconds = robustness(problem, policy, count)
        print(f"{count:8} rollouts: {count * 200 / seconds:.3g} steps/s (compile {first:.2f} s)")
    count = 2**22 if device.platform != "cpu" else 2**17
    seconds = timed(lambda: dpr.falsify(0, problem, policy, count, method="uniform", stop_early=False), repeats=3)[1]
    print(f"{count:8} rollouts through falsify: {count * 200 / seconds:.3g} steps/s")
    block = jnp.ones(2**27)
    bandwidth = 2 * block.nbytes / timed(jax.jit(jnp.negative), block)[1]
    traffic = 2 * 4 * (3 + 32 + 32 + 1 + 2)  # each activation and state, written once and read once
    print(f"memory: {bandwidth / 1e9:.0f} GB/s, a limit of {bandwidth / traffic:.3g} steps/s unless layers are fused")
    problem, policy = dpr.tasks.load("cruise")
    one, many = (timed(lambda n=n: dpr.sweep(problem, policy, n), repeats=1)[1] for n in (1, 64))
    print(f"sweep of cruise: 1 seed {one:.2f} s, 64 seeds {many:.2f} s ({many / one:.1f}x)")
    key, advance = jax.random.key(0), jax.jit(loop.advance, static_argnums=4)
    arguments = jax.device_put((key, problem, policy, jax.jit(loop.init)(key, problem, policy)))
    jax.block_until_ready(advance(*arguments, 2))
    with jax.profiler.trace("runs/profile"), jax.transfer_guard_device_to_host("disallow"):
        jax.block_until_ready(advance(*arguments, 2))
    print("two rounds ran with no array fetched by Python; runs/profile shows the runtime's own transfers")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "scaling"]:
        globals()[part]()
