"""Rollouts for the host functions: fresh samples, and failing runs replayed as counterexamples."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from dpr import stl
from dpr.evaluate.batch import Runs
from dpr.evaluate.batch import outcomes as run
from dpr.evaluate.evaluator import Evaluator
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace
from dpr.types import Array
from dpr.verification.cells import Cells

__all__ = ["Counterexample", "Replays", "Runner", "Runs", "run"]

MAX_EXAMPLES = 16  # counterexamples that a result lists
_DISTINCT = 1e-3  # of the box's width: closer failures count as one


@dataclasses.dataclass(frozen=True)
class Counterexample:
    """A run that breaks the specification: `dpr.robustness(problem, policy, env, key)` repeats it."""

    env: dict[str, np.ndarray]
    key: jax.Array
    robustness: float

    @classmethod
    def of(cls, problem: Problem, runs: Runs, row: int) -> "Counterexample":
        key = jax.random.wrap_key_data(runs.keys[row])
        return cls(problem.box.unpack(runs.values[row]), key, shown(runs.score[row]))  # type: ignore[arg-type]

    @property
    def place(self) -> str:
        return ", ".join(f"{name} = {np.array2string(x, 10**6, precision=5)}" for name, x in self.env.items())


class Replays(NamedTuple):
    """Failing runs of a batch, each run again on its own. Both groups have the worst first."""

    confirmed: tuple[Counterexample, ...] = ()  # failed again
    unconfirmed: tuple[Counterexample, ...] = ()  # passed; here with their robustness in the batch
    trace: Trace | None = None  # of the worst confirmed one

    def merged(self, other: "Replays") -> "Replays":
        confirmed = _worst_first(self.confirmed + other.confirmed)
        trace = self.trace if self.confirmed and self.confirmed[0] is confirmed[0] else other.trace
        return Replays(confirmed, _worst_first(self.unconfirmed + other.unconfirmed), trace)


class Runner:
    """Holds the evaluator of one host call, so that its count takes in every rollout of the call.

    Each method takes the evaluator's own policy, or the same with other weights.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.problem, self.cost = evaluator, evaluator.problem, evaluator.cost
        self._whole = evaluator

    @property
    def count(self) -> int:
        return int(self.evaluator.count)

    @property
    def room(self) -> int:
        return int(self.evaluator.room)

    def affordable(self, wanted: int, share: float) -> int:
        """The `wanted` number of rollouts or, under a budget, as many whole chunks as a share of the room holds."""
        chunk = self.evaluator.chunk
        return min(wanted, int(self.room * share) // chunk * chunk)

    def leave(self, spent: int | Array) -> None:
        """Take account of the rollouts that the rest of the call has made, or may yet make, out of its budget."""
        self.evaluator = self._whole.replace(count=self.evaluator.count).keeping(spent)

    def adopt(self, after: Evaluator) -> None:
        """Go on from the count of an evaluator that came from this one."""
        assert not after.has_refused, "host functions choose sizes that fit the budget"
        self.evaluator = self.evaluator.counted_as(after)

    def run(self, policy: Policy | None, points: Array, keys: Array, **changes: object) -> Runs:
        """A run at each point. `changes` to the evaluator, such as another `chunk`, hold for this batch only."""
        after, runs = self.evaluator.replace(**changes).run(policy and policy.params, points, keys)
        self.adopt(after)
        return runs

    def sample(self, rng: np.random.Generator, policy: Policy | None, count: int, **changes: object) -> Runs:
        """Independent runs, uniform on the box."""
        return self.run(policy, rng.random((count, self.problem.box.dim)), fresh_keys(rng, count), **changes)

    def within(self, rng: np.random.Generator, policy: Policy | None, cells: Cells) -> Runs | None:
        """Runs from the centre of each cell, then from random corners and inner points until a chunk is full.

        Under a budget only the first cells may get one, or none, so that there is always room to replay a failure.
        """
        if not (count := self.affordable(len(cells.low), 1 / 4)):
            return None
        rows = np.arange(count + -count % self.evaluator.chunk)
        place = rng.random((len(rows), self.problem.box.dim))
        place = np.where(rows[:, None] < count, 0.5, np.where(rng.random((len(rows), 1)) < 0.5, place.round(), place))
        low, high = cells.take(rows % count)
        return self.run(policy, low + place * (high - low), fresh_keys(rng, len(rows)))

    def replay(self, policy: Policy | None, example: Counterexample) -> tuple[Runs, Trace]:
        """One run on its own, and its trace."""
        after, result = self.evaluator.replay(policy and policy.params, example.env, example.key)
        self.adopt(after)
        return result

    def replays(self, policy: Policy | None, seen: Runs, limit: int = MAX_EXAMPLES) -> Replays:
        """Replay up to `limit` distinct violations: the worst, then each time the most distant."""
        failing, found = seen.take(seen.score < 0), Replays()
        points, distance = failing.points * np.asarray(self.problem.box.is_free), np.full(len(failing.points), np.inf)
        for turn in range(min(limit, len(points), self.room)):
            row = int(np.argmax(distance) if turn else np.argmin(failing.score))
            if distance[row] < _DISTINCT:
                break
            example = Counterexample.of(self.problem, failing, row)
            alone, trace = self.replay(policy, example)
            again = dataclasses.replace(example, robustness=shown(alone.score[0]))
            found = found.merged(Replays((again,), (), trace) if alone.score[0] < 0 else Replays((), (example,)))
            distance = np.minimum(distance, np.abs(points - points[row]).max(1))
        return found


def fresh_keys(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def shown(score: Array) -> float:
    """A score as the robustness that users see: a tie is 0."""
    return 0.0 if abs(score) <= np.finfo(score.dtype).tiny else float(score)


def _worst_first(examples: tuple[Counterexample, ...]) -> tuple[Counterexample, ...]:
    return tuple(sorted(examples, key=lambda example: example.robustness))[:MAX_EXAMPLES]


def unconfirmed_note(examples: tuple[Counterexample, ...]) -> str:
    """What to tell the user about runs that failed in a batch only."""
    return (
        f"{len(examples)} run(s) broke the rule in a batch but not when replayed alone, the worst with robustness "
        f"{examples[0].robustness:.4g} at {examples[0].place}. Either rounding decides the outcome there, or the "
        "simulator does not repeat itself"
    )


def explain(problem: Problem, trace: Trace) -> list[str]:
    """Why a run fails, one line for each failing clause."""
    if not trace.is_finite:
        return ["the run is not finite: the simulator or the policy produced NaN or infinity"]
    return [str(violation) for violation in stl.explain(problem.spec, trace.signals, problem.system.dt, is_closed=True)]
