"""`falsify`: look for conditions in which a policy breaks the specification."""

import dataclasses
import functools

import jax
import numpy as np

from dpr import parts
from dpr.errors import warn
from dpr.evaluate import threads
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import PolicyLike, as_policy, thawed
from dpr.falsification import Bayes, Method, as_method
from dpr.falsification.plan import SMALL_BUDGET, Plan
from dpr.garbage import seldom_collected
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace
from dpr.types import Seed
from dpr.workflows import checks, host, runs
from dpr.workflows.runs import Counterexample, Runner, Runs

_MAX_PROBES = 16  # points from which each coordinate is moved, to see whether it has any effect


@dataclasses.dataclass(frozen=True, repr=False)
class Falsification:
    """What a search saw. `robustness`, `env` and `key` belong to its worst run, violation or not."""

    found: bool
    robustness: float
    env: dict[str, np.ndarray]
    key: jax.Array
    num_rollouts: int
    counterexamples: tuple[Counterexample, ...]  # distinct, worst first; each was replayed alone
    unconfirmed: tuple[Counterexample, ...]  # runs that failed in a batch, but passed when replayed alone
    inert: tuple[str, ...]  # conditions whose value made no difference to the trajectory
    problem: Problem
    policy: Policy | None
    runs: Runs  # every rollout of the search
    trace: Trace | None  # of the worst counterexample
    judged: "Falsification | None" = None  # the same with `problem` and `policy` frozen as they were in the search

    @functools.cached_property
    def explanation(self) -> list[str]:
        """Which clauses the worst counterexample breaks, when, and by how much."""
        return [] if self.trace is None else runs.explain((self.judged or self).problem, self.trace)

    @property
    def notes(self) -> list[str]:
        return self.explanation + ([runs.unconfirmed_note(self.unconfirmed)] if self.unconfirmed else [])

    def __repr__(self) -> str:
        verdict = "No counterexample that replays" if self.unconfirmed else "No counterexample"
        verdict = f"{len(self.counterexamples)} counterexample(s)" if self.found else verdict
        place = Counterexample(self.env, self.key, self.robustness).place
        lines = [f"{verdict} in {self.num_rollouts:,} rollouts.", f"Lowest robustness {self.robustness:.4g} at {place}"]
        return "\n".join(lines + self.notes)


@seldom_collected()
def falsify(
    key: Seed,
    problem: Problem,
    policy: PolicyLike = None,
    budget: int | None = None,
    *,
    method: Method | str | None = None,
    stop_early: bool = True,
    progress: bool | None = None,
) -> Falsification:
    """Search the box for the lowest robustness (Eq. 1), in at most `budget` rollouts.

    It finds e* = argmin g(θ; e) by corners, a low-discrepancy screen as large as the budget allows, a gradient descent
    and Bayesian optimisation, in that order.

    Args:
        key: A seed or a JAX key.
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path, a Flax module, a function of the observation, or None.
        budget: The most rollouts, replays included. The default is a few seconds' worth.
        method: A search method or its name, to run alone instead.
        stop_early: Whether to stop at the first batch that holds a counterexample.
        progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.

    Returns:
        A `Falsification`, which has `found`, the worst run's `robustness`, `env` and `key`, and the `counterexamples`.

    Example:
        >>> import dpr
        >>> falsify(0, *dpr.tasks.load("cruise"), budget=200).found
        True
    """
    checks.num_rollouts("budget", budget, problem)
    key, policy = as_key(key), as_policy(policy)
    runner = Runner(Evaluator.of(problem, policy))
    search = Search(
        key, runner, runner.evaluator.policy, budget or runner.cost.affordable(10, 256, 2**18), method, stop_early
    )
    search.finish(progress)
    found = search.result()
    return dataclasses.replace(found, problem=problem, policy=thawed(found.policy, policy), judged=found)


def probe(
    rng: np.random.Generator, runner: Runner, policy: Policy | None, allowed: int, chunk: int
) -> tuple[tuple[str, ...], list[Runs]]:
    """The conditions that make no difference to the trajectory, with a warning that names them, and the runs made.

    Each coordinate is moved alone, from a few points, in at most `allowed` rollouts.
    """
    box = runner.problem.box
    free = np.flatnonzero(box.is_free)
    trials = min(allowed // (len(free) + 1), _MAX_PROBES)
    if trials < 2 or not len(free):
        return (), []
    points = np.repeat(rng.random((trials, 1, box.dim)), len(free) + 1, axis=1)
    points[:, 1 + np.arange(len(free)), free] = points[:, 0, free] < 0.5
    keys = np.repeat(runs.fresh_keys(rng, trials), len(free) + 1, axis=0)
    result = runner.run(policy, points.reshape(len(keys), -1), keys, chunk=chunk)
    digests = result.digest.reshape(trials, -1)
    is_inert = (digests[:, 1:] == digests[:, :1]).all(0) & ~np.isneginf(result.score).all()
    if inert := tuple(box.labels[i] for i in free[is_inert]):
        warn(f"no effect on any signal or action in {trials} trials: {', '.join(inert)}")
    return inert, [result]


class Search:
    """Follows a `Plan` from the host, keeps every run, and replays the failures. It first probes the conditions."""

    def __init__(
        self,
        key: jax.Array,
        runner: Runner,
        policy: Policy | None,
        budget: int,
        method: Method | str | None = None,
        stop_early: bool = True,
    ) -> None:
        self.runner, self.policy, self.budget, self.stop_early = runner, policy, int(budget), stop_early
        self.key = parts.keys(key, 0)[0]  # of the loop's kind, so that both share compiled code
        evaluator, before = runner.evaluator, runner.count
        self.plan = (
            Plan.alone(evaluator, budget, as_method(method)) if method else Plan.staged(evaluator, budget, Bayes())
        )
        allowed = budget // 10 if budget > SMALL_BUDGET else min(budget // 10, 32)
        self.inert, self.seen = probe(host.generator(key, "falsify"), runner, policy, allowed, self.plan.chunk)
        self.replays = runs.Replays()
        self.left = self.budget - (runner.count - before)
        self._confirm_if_stopping()

    def finish(self, progress: bool | None) -> None:
        """Spend what is left of the budget, but for the rollouts that it takes to replay counterexamples."""
        reserve = min(1 if self.stop_early else self.budget // 8 + 1, runs.MAX_EXAMPLES, self.budget - 1)
        params, state = self.policy and self.policy.params, None
        with host.progress_bar(progress, "falsify", self.budget, "rollout") as bar:
            while (
                room := min(self.left, self.runner.room) - reserve
            ) >= self.plan.chunk and not self.replays.confirmed:
                before = self.runner.evaluator
                state = state or self.plan.init(self.key, before)
                after, state = self.plan.advance(self.key, before, params, state, np.array(room), self.seen.append)
                self.runner.adopt(after)
                self.left -= self.runner.count - int(before.count)
                self._confirm_if_stopping()
                bar.update(self.budget - self.left - bar.n)

    def result(self) -> Falsification:
        problem, seen = self.runner.problem, threads.concatenate(self.seen)
        if not self.stop_early:
            self._confirm(seen)
        examples, unconfirmed, trace = self.replays
        worst = examples[0] if examples else Counterexample.of(problem, seen, seen.score.argmin())
        summary = (bool(examples), worst.robustness, worst.env, worst.key, self.runner.count)
        return Falsification(*summary, examples, unconfirmed, self.inert, problem, self.policy, seen, trace)

    def _confirm_if_stopping(self) -> None:
        if self.stop_early and self.seen and (self.seen[-1].score < 0).any():
            self._confirm(self.seen[-1])

    def _confirm(self, seen: Runs) -> None:
        """Replay distinct violations alone."""
        before = self.runner.count
        if self.budget == 1:  # the only rollout has already run alone, and is repeated only for its trace
            self.replays = Runner(self.runner.evaluator).replays(self.policy, seen)
        else:
            self.replays = self.replays.merged(
                self.runner.replays(self.policy, seen, min(runs.MAX_EXAMPLES, self.left))
            )
        self.left -= self.runner.count - before
