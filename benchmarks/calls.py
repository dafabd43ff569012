"""What a repeated call costs on the README's problem: python -m benchmarks.calls"""

import jax.numpy as jnp

import dpr
from benchmarks.timing import timed

SYSTEM = dpr.System(
    init=lambda env, key: jnp.stack([env["x"], env["v"]]),
    step=lambda s, force, env: s + 0.1 * jnp.stack([s[1], force[0] / env["mass"]]),
    signals=lambda s: {"x": s[0]},
    dt=0.1,
    horizon=30,
)


def main():
    problem = dpr.Problem(SYSTEM, dpr.Box(x=(0, 0.5), v=(0, 1.5), mass=(0.8, 1.2)), "always (x <= 1)")
    policy = dpr.Policy(lambda gain, s: gain @ s, jnp.array([[-1.0, -1.0]]))
    safe = policy.with_params(jnp.array([[-3.0, -4.0]]))
    calls = {
        "robustness": lambda: dpr.robustness(problem, policy, {"x": 0.5, "v": 1.5, "mass": 1.2}),
        "falsify": lambda: dpr.falsify(0, problem, policy, budget=200),
        "refine": lambda: dpr.refine(0, problem, policy),
        "verify": lambda: dpr.verify(0, problem, safe),
    }
    for name, call in calls.items():
        first, later = timed(call)
        print(f"{name:11} first call {first:6.2f} s, later calls {later:.4f} s", flush=True)


if __name__ == "__main__":
    main()
