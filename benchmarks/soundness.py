"""The prover's bounds against executed runs: python -m benchmarks.soundness FIRST_SEED COUNT [--workers N]

Each seed is one generated program. A fault is printed with its program, and `SEED 1` replays it alone.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import gc
import hashlib
import multiprocessing
import sys
import time
import warnings

import jax

from benchmarks.differential import closed_loop
from benchmarks.differential.compare import FAULTS, compare, primitives
from benchmarks.differential.programs import generate

CHUNK = 125  # programs that are compiled together
CHUNKS_IN_A_LIFE = 100  # of a worker, whose caches make it faster and larger as it goes
LOOP_EVERY = 500  # seeds, for a program that is also put in a closed loop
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
    seconds: float = 0.0

    def __iadd__(self, other):
        for name in ("outcomes", "loops", "digests", "primitives", "bounded"):
            getattr(self, name).update(getattr(other, name))
        self.faults += other.faults
        self.seconds += other.seconds
        return self

    def __str__(self):
        def shares(counts):
            faults = f"{counts['unsound']} unsound, {counts['crash']} crashes"
            kinds = {"finite": "finite on most cells", "loose": "on fewer", "refused": "refused by name"}
            return faults + "".join(f", {counts[k] / max(counts.total(), 1):.1%} {text}" for k, text in kinds.items())

        return (
            f"{self.outcomes.total():,} programs ({len(self.digests):,} distinct): {shares(self.outcomes)}\n"
            f"{self.loops.total():,} closed loops: {shares(self.loops)}\n"
            f"{len(self.primitives)} primitives, {len(self.bounded)} of them in programs with finite bounds\n"
            f"{self.seconds:,.0f} s of CPU time"
        )


def check(seeds, loop_every=LOOP_EVERY, optimise_every=1):
    tally, start = Tally(), time.process_time()
    with warnings.catch_warnings(action="ignore"):  # constants overflow their types on purpose
        generated = [generate(seed, seed % optimise_every == 0) for seed in seeds]
        for (program, jaxpr), result in zip(generated, compare(generated), strict=True):
            if result.outcome == "unrunnable":
                print(f"left out, as JAX cannot run it:\n{program}\n{result.detail}", flush=True)
                continue
            results = [(tally.outcomes, result)]
            if (program.seed + 1) % loop_every == 0:
                results.append((tally.loops, closed_loop.compare(program)))
            for counts, (outcome, detail) in results:
                counts[outcome] += 1
                tally.faults += [f"{outcome}:\n{program}\n{detail}\n"] * (outcome in FAULTS)
            tally.digests.add(hashlib.sha1(f"{program.dtype}{program.shape}{program.source}".encode()).digest())
            tally.primitives |= (used := primitives(jaxpr.jaxpr))
            tally.bounded |= used if result.outcome == "finite" else set()
    tally.seconds = time.process_time() - start
    return tally


def _prepare_worker():
    jax.config.update("jax_enable_compilation_cache", False)  # no program is compiled twice
    gc.set_threshold(100_000, 50, 1000)  # the caches hold millions of objects, and each collection walks them


def run(seeds, num_workers, **settings):
    tally, start = Tally(), time.monotonic()
    chunks = [seeds[i : i + CHUNK] for i in range(0, len(seeds), CHUNK)]
    for first in range(0, len(chunks), life := CHUNKS_IN_A_LIFE * num_workers):
        some = chunks[first : first + life]
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(num_workers, context, _prepare_worker) as pool:
            for chunk, part in zip(some, pool.map(functools.partial(check, **settings), some), strict=True):
                tally += part
                progress = f"seeds to {chunk[-1]}: {len(tally.faults)} faults, {time.monotonic() - start:.0f} s"
                print(*part.faults, f"{progress}, {1000 * part.seconds / len(chunk):.0f} ms each", sep="\n", flush=True)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--loop-every", type=int, default=LOOP_EVERY, help="seeds for each closed loop")
    parser.add_argument("--optimise-every", type=int, default=1, help=OPTIMISE_HELP)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    tally = run(seeds, options.workers, loop_every=options.loop_every, optimise_every=options.optimise_every)
    print(tally)
    return int(bool(tally.faults))


if __name__ == "__main__":
    sys.exit(main())
