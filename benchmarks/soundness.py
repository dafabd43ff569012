"""The prover's bounds against executed runs: python -m benchmarks.soundness FIRST_SEED COUNT [--workers N]

Each seed is one generated program. A fault is printed with its program, and `SEED 1` replays it alone.
With `--suite conditions`, each is a condition such as `done`, and the bounds are those that assuming it narrows.
With `--teeth`, it breaks the prover's rules one at a time, and says how many programs it takes to notice.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import gc
import hashlib
import multiprocessing
import queue
import resource
import sys
import time
import warnings

import jax

from benchmarks.differential import broken_rules, closed_loop
from benchmarks.differential.compare import FAULTS, Result, compare, execute, primitives
from benchmarks.differential.suites import SUITES

CHUNK = 125  # programs that are compiled together
CHUNKS_IN_A_LIFE = 200  # of a worker, whose caches make it faster and larger as it goes
MAX_MEMORY = 6 * 2**30  # bytes, at which a worker is replaced early
LOOP_EVERY = 499  # seeds, for a program that is also put in a closed loop; a prime, so that some are optimised
OUTCOMES = {
    "finite": "finite on most cells",
    "loose": "on fewer",
    "narrowed": "with a number narrowed",
    "unchanged": "with none",
    "refused": "refused by name",
}
OPTIMISE_HELP = """seeds for each program that is compiled just as dpr compiles it. The others keep XLA's rewrites and
fusions, but not LLVM's optimisations, such as fused multiply-adds, which take two thirds of the time to compile"""


@dataclasses.dataclass
class Tally:
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    loops: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    digests: set = dataclasses.field(default_factory=set)
    primitives: set = dataclasses.field(default_factory=set)
    bounded: set = dataclasses.field(default_factory=set)  # the primitives of programs with finite bounds
    faults: list = dataclasses.field(default_factory=list)
    left_out: list = dataclasses.field(default_factory=list)  # JAX itself cannot run these, so they are not counted
    seconds: float = 0.0

    def record(self, counts, program, result):
        report = f"{result.outcome}:\n{program}\n{result.detail}\n"
        if result.outcome == "unrunnable":
            self.left_out.append(report)
            return
        counts[result.outcome] += 1
        self.digests.add(hashlib.sha1(f"{program.dtype}{program.shape}{program.source}".encode()).digest())
        if result.outcome in FAULTS:
            self.faults.append(report)

    def __iadd__(self, other):
        for name in ("outcomes", "loops", "digests", "primitives", "bounded"):
            getattr(self, name).update(getattr(other, name))
        self.faults += other.faults
        self.left_out += other.left_out
        self.seconds += other.seconds
        return self

    def __str__(self):
        def shares(counts):
            faults = f"{counts['unsound']} unsound, {counts['crash']} crashes"
            return faults + "".join(f", {counts[k] / counts.total():.1%} {OUTCOMES[k]}" for k in OUTCOMES if counts[k])

        return (
            f"{self.outcomes.total():,} programs ({len(self.digests):,} distinct): {shares(self.outcomes)}\n"
            f"{self.loops.total():,} closed loops: {shares(self.loops)}\n"
            f"{len(self.primitives)} primitives, {len(self.bounded)} of them in programs with finite bounds\n"
            f"{len(self.left_out)} more left out, as JAX cannot run them; {self.seconds:,.0f} s of CPU time"
        )


def check(seeds, loop_every=LOOP_EVERY, optimise_every=1, suite="programs"):
    tally, start = Tally(), time.process_time()
    generate, claim, build = SUITES[suite]
    generated = [generate(seed, seed % optimise_every == 0) for seed in seeds]
    for (program, jaxpr), result in zip(generated, compare(generated, claim), strict=True):
        tally.record(tally.outcomes, program, result)
        if result.outcome == "unrunnable":
            continue
        if (program.seed + 1) % loop_every == 0:
            tally.record(tally.loops, program, closed_loop.compare(program, build))
        tally.primitives |= (used := primitives(jaxpr.jaxpr))
        tally.bounded |= used if result.outcome in ("finite", "narrowed") else set()
    tally.seconds = time.process_time() - start
    return tally


def _prepare_worker():
    warnings.simplefilter("ignore", RuntimeWarning)  # constants overflow their types on purpose
    jax.config.update("jax_enable_compilation_cache", False)  # no program is compiled twice
    gc.set_threshold(100_000, 50, 1000)  # the caches hold millions of objects, and each collection walks them


class Worker:
    """A process that is replaced when it has grown old or large, or when XLA has brought it down."""

    def __init__(self, **settings):
        self.settings, self.pool, self.age = settings, None, 0

    def call(self, function, *args):
        if self.pool is None:
            self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_worker)
        try:
            return self.pool.submit(function, *args).result()
        except concurrent.futures.BrokenExecutor:
            self.close()
            return None

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool, self.age = None, 0

    def check(self, seeds):
        """If the process dies, find the program that kills it. That is a crash, unless it does so with no prover."""
        if tally := self.call(functools.partial(check, **self.settings), seeds):
            self.age += 1
            if self.age >= CHUNKS_IN_A_LIFE or self.call(_is_large):
                self.close()
            return tally
        if len(seeds) > 1:
            tally = self.check(seeds[: len(seeds) // 2])
            tally += self.check(seeds[len(seeds) // 2 :])
            return tally
        generate, claim, _ = SUITES[self.settings["suite"]]
        program, tally = generate(seeds[0], seeds[0] % self.settings["optimise_every"] == 0)[0], Tally()
        outcome = "crash" if self.call(_can_run, program, claim.cells(program)) else "unrunnable"
        tally.record(tally.outcomes, program, Result(outcome, "the process died"))
        return tally


def _is_large():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) > MAX_MEMORY


def _can_run(program, cells):
    return bool(execute([(program, program.trace())], [cells]))


def run(seeds, num_workers, **settings):
    tally, start, idle = Tally(), time.monotonic(), queue.SimpleQueue()
    chunks = [seeds[i : i + CHUNK] for i in range(0, len(seeds), CHUNK)]

    def work(chunk):
        worker = idle.get()
        try:
            return worker.check(chunk)
        finally:
            idle.put(worker)

    for _ in range(num_workers):
        idle.put(Worker(**settings))
    with concurrent.futures.ThreadPoolExecutor(num_workers) as threads:
        for chunk, part in zip(chunks, threads.map(work, chunks), strict=True):
            tally += part
            progress = f"seeds to {chunk[-1]}: {len(tally.faults)} faults, {time.monotonic() - start:.0f} s"
            cost = f"{1000 * part.seconds / len(chunk):.0f} ms each"
            print(*part.faults, *part.left_out, f"{progress}, {cost}", sep="\n", flush=True)
    for _ in range(num_workers):
        idle.get().close()
    return tally


def teeth(suite):
    _prepare_worker()
    num_missed = 0
    for name in [name for name, fault in broken_rules.FAULTS.items() if fault.suite == suite]:
        count = broken_rules.programs_needed(name)
        print(f"{name:34}", f"caught by program {count:,}" if count else "missed", flush=True)
        num_missed += not count
    return int(num_missed > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=1000)
    parser.add_argument("--suite", choices=SUITES, default="programs")
    parser.add_argument("--teeth", action="store_true")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--loop-every", type=int, default=LOOP_EVERY, help="seeds for each closed loop")
    parser.add_argument("--optimise-every", type=int, default=1, help=OPTIMISE_HELP)
    options = parser.parse_args()
    if options.teeth:
        return teeth(options.suite)
    seeds = range(options.first_seed, options.first_seed + options.count)
    settings = {name: getattr(options, name) for name in ("suite", "loop_every", "optimise_every")}
    tally = run(seeds, options.workers, **settings)
    print(tally)
    return int(bool(tally.faults))


if __name__ == "__main__":
    sys.exit(main())
