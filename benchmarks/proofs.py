"""Proofs: python -m benchmarks.proofs [safe] [repaired] [swing_up]"""

import resource
import sys
import time

import dpr
from benchmarks import arch, problems


def report(name, verdict, seconds):
    proof = verdict.proof
    print(f"{name:21}{verdict.status:10}{100 * verdict.proved_volume:7.2f}% in {len(proof.proved.low):6} cells, bound "
          f"{verdict.lower_bound:9.3g}, compile {proof.compile_seconds:5.1f} s, run {proof.run_seconds:6.2f} s, "
          f"whole call {seconds:5.1f} s", flush=True)  # fmt: skip


def timed(name, problem, policy, **options):
    start = time.perf_counter()
    verdict = dpr.verify(0, problem, policy, **options)
    report(name, verdict, time.perf_counter() - start)


def safe():
    start = time.perf_counter()
    for name in arch.SAFE:
        timed(name, *arch.instance(name))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"all {len(arch.SAFE)}: {time.perf_counter() - start:.0f} s, peak memory {memory:.1f} GB")


def repaired():
    for name in ["single_pendulum_2023", "dp_more", "airplane", "airplane_0.9"]:
        problem, policy = problems.load(name)
        timed(name, problem, policy)
        timed("  after refine", problem, dpr.refine(0, problem, policy).policy)


def swing_up():
    problem, policy = problems.load("ppo_pendulum")
    timed("ppo_pendulum", problem, policy, timeout=60, search=False)
    timed("  after refine", problem, dpr.refine(0, problem, policy).policy, timeout=60, search=False)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["safe", "repaired", "swing_up"]:
        globals()[part]()
