"""What `refine` returns."""

import dataclasses
import functools

import jax
import numpy as np

from dpr.composition import Composition
from dpr.errors import InputError
from dpr.evaluate import identity
from dpr.evidence.status import Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.irl import Reward
from dpr.types import Params, PyTree
from dpr.workflows.harm import Harm
from dpr.workflows.rescue import BeyondSaving, describe, region
from dpr.workflows.runs import Counterexample, Runs
from dpr.workflows.verify import Verdict


@dataclasses.dataclass(frozen=True)
class Unresolved:
    """A clause that still fails, and the smallest box around the failures that were seen."""

    clause: str
    region: dict[str, tuple[float, float]]

    def __str__(self) -> str:
        place = describe(self.region)
        return f"'{self.clause}' still fails" + (f" within {place}" if place else "")


def unresolved(problem: Problem, seen: Runs) -> tuple[Unresolved, ...]:
    failing = ((clause, seen.values[scores < 0]) for clause, scores in zip(problem.clauses, seen.scores.T, strict=True))
    return tuple(Unresolved(str(clause), region(problem, values)) for clause, values in failing if len(values))


@dataclasses.dataclass(frozen=True, repr=False)
class Refinement:
    """`policy` is the best one found, or the original if none was better."""

    policy: Policy
    status: Status
    history: dict[str, np.ndarray]  # a column for each field of `loop.Round`; `pandas.DataFrame` takes it
    harm: Harm
    counterexamples: tuple[Counterexample, ...]  # of the original policy, worst first
    remaining: tuple[Counterexample, ...]  # of `policy`
    unconfirmed: tuple[Counterexample, ...]  # runs of `policy` that failed in a batch, but passed when replayed alone
    unresolved: tuple[Unresolved, ...]
    beyond_saving: BeyondSaving | None  # failing starts for which no safe actions were found
    notes: tuple[str, ...]  # what stood in the way, and what to try
    verdict: Verdict | None  # with `prove=True`
    num_rollouts: int  # every one of the call; the history has the loop's own
    first_return: float  # the original's mean on the fixed sample, to compare with the history's
    original: Policy
    problem: Problem
    config: Composition  # the parts and the settings that ran
    weights: Params  # [rounds, ...] of each round's policy
    repair_state: PyTree  # the repair part's, at the end
    judged: "Refinement | None" = None  # the same with the problem and the policies frozen as they were judged

    @functools.cached_property
    def learned(self) -> Reward | None:
        """The learned reward, if one was learned. It is fitted to the repair's runs when it is first asked for."""
        if self.judged is not None:
            return self.judged.learned
        with jax.enable_x64(identity.is_x64(self.problem)):
            return self.config.repair.reward(self.repair_state) if hasattr(self.config.repair, "reward") else None

    @property
    def reward(self) -> Reward:
        """The learned reward. Call it on one observation, one action and the share of the horizon gone by."""
        if self.learned is not None:
            return self.learned
        if not self.config.settings.get("learned_reward") or self.config.settings.get("gradient") != "score":
            raise InputError("no reward was learned: that needs learned_reward=True and gradient='score'")
        raise InputError(f"no reward was learned: the run ended as '{self.status}' with nothing to learn from")

    @property
    def iterates(self) -> list[Policy]:
        """The policy at the start of each round."""
        rounds = range(len(self.history["round"]))
        return [self.original.with_params(jax.tree.map(lambda x, i=i: x[i], self.weights)) for i in rounds]

    def __repr__(self) -> str:
        headline = f"{self.status} after {len(self.history['round'])} round(s) and {self.num_rollouts:,} rollouts"
        return "\n".join(map(str, [headline, self.harm, *self.unresolved, *self.notes, *filter(None, [self.verdict])]))
