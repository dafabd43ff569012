"""The pure loop on `cruise`: python -m benchmarks.loop [gradient] [lockstep]"""

import dataclasses
import sys

import jax
import numpy as np

import dpr
from benchmarks.timing import timed
from dpr.guards import any_in_batch

ENV = {"gap": 20.0, "speed": 22.0, "lead_speed": 18.0, "braking": 2.0, "lag": 0.6}


def gradient():
    """The gradient in all the traced settings at once, beside one forward run."""
    problem, policy = dpr.tasks.load("cruise")
    for label, config in {"defaults": dpr.Config(), "a screen of 4,096": dpr.Config(screen=4096)}.items():

        def smooth(config):
            best = dpr.loop.run(jax.random.key(0), problem, policy, config)[0].best.params
            return dpr.robustness(problem, policy.with_params(best), ENV, temperature=0.1)

        (first, forward), (second, backward) = (
            timed(jax.jit(f), config, repeats=3) for f in (smooth, jax.grad(smooth))
        )
        print(f"{label}: {forward:.2f} s forward, {backward:.2f} s with the gradient, {backward / forward:.1f}x; "
              f"first calls {first:.0f} s and {second:.0f} s", flush=True)  # fmt: skip


def counting(problem, sizes):
    """The problem with a simulator that appends to `sizes` the size of each batch that it really starts."""

    @jax.custom_batching.custom_vmap
    def note(x):
        jax.debug.callback(lambda x: sizes.append(x.size), x)
        return x

    note.def_vmap(lambda size, is_batched, xs: (note(xs), True))
    system = problem.system

    def step(state, action, env):
        inner, is_first = state
        marker = jax.lax.stop_gradient(sum(x.sum() for x in jax.tree.leaves((inner, action))))
        jax.lax.cond(any_in_batch(is_first), note, lambda x: x, marker)
        return system.step(inner, action, env), False

    changes = {
        "init": lambda env, key: (system.init(env, key), True),
        "signals": lambda state: system.signals(state[0]),
        "observe": lambda state: system.observe(state[0]),
        "reward": lambda state, action, following: system.reward(state[0], action, following[0]),
    }
    return problem.replace(system=dataclasses.replace(system, step=step, **changes))


def lockstep():
    """The rollouts that a sweep of 16 seeds executes in lockstep, counted inside the simulator."""
    problem, policy = dpr.tasks.load("cruise")
    for label, config in {"defaults": dpr.Config(), "a screen of 8,192": dpr.Config(screen=8192)}.items():
        sizes = []
        run = jax.vmap(lambda key: dpr.loop.run(key, counting(problem, sizes), policy, config)[0])  # noqa: B023
        states = jax.block_until_ready(jax.jit(run)(jax.vmap(jax.random.key)(np.arange(16))))
        jax.effects_barrier()
        slowest = int(states.num_rollouts.max())
        print(f"{label}: {sum(sizes):,} executed, {sum(sizes) / 16 / slowest:.2f} times 16 times the slowest seed's "
              f"{slowest:,}; {states.round.min()} to {states.round.max()} rounds", flush=True)  # fmt: skip


if __name__ == "__main__":
    for part in sys.argv[1:] or ["gradient", "lockstep"]:
        globals()[part]()
