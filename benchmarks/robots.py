"""Brax robots under MJX: python -m benchmarks.robots [pendulum] [hopper] [hopper_repair]"""

import sys
import time

import dpr
from benchmarks.arch import data


def repair(task, file, samples):
    start = time.perf_counter()
    result = dpr.refine(0, dpr.tasks.load(task).problem, dpr.load_policy(data(file)), samples=samples)
    print(f"{result}\n{time.perf_counter() - start:.0f} s, compiling and these samples included")


def pendulum():
    repair("inverted_pendulum", "brax/inverted_pendulum_ppo", 20_000)


def hopper():
    start = time.perf_counter()
    found = dpr.falsify(0, dpr.tasks.load("hopper").problem, dpr.load_policy(data("sb3/trpo_Hopper-v3.onnx")))
    print(f"{found}\n{time.perf_counter() - start:.0f} s")


def hopper_repair():
    """For a GPU."""
    repair("hopper", "sb3/trpo_Hopper-v3.onnx", 8192)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["pendulum", "hopper"]:
        globals()[part]()
