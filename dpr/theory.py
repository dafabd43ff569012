"""The paper's five theorems, as quantities measured on a finished run.

Each function returns a dict of `Quantity`, whose `kind` says how far the number can be trusted. `result` is what
`dpr.refine` returned. For a system with no reward, the "return" of a run is 1 if it is safe and 0 if not.
"""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import batch, rollout
from dpr.errors import InputError
from dpr.evaluate.snapshot import freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem, System
from dpr.repair.scales import flatten
from dpr.stl.predicates import restore_ties


class Kind(enum.StrEnum):
    BOUND = "bound"  # holds, under the conditions that its meaning states
    ESTIMATE = "estimate"  # of something that was not computed exactly
    OBSERVATION = "observation"  # true of the runs that were made


class Quantity(NamedTuple):
    value: Any
    kind: Kind
    meaning: str


Figures = dict[str, Quantity]


class Sample(NamedTuple):
    """The K distinct policies of a run, in order, on N held-out conditions."""

    weights: np.ndarray  # [K, P]
    robustness: np.ndarray  # [K, N]
    is_safe: np.ndarray  # [K, N]
    returns: np.ndarray  # [K, N]


def sample(key: jax.Array, result: Any, count: int | None = None) -> Sample:
    """Run each accepted policy from the same fresh conditions."""
    result = result.judged or result
    problem, cost = result.problem, batch.cost(result.problem, result.original)
    points, keys = _conditions(key, problem, count or cost.affordable(0.1, 64, 1024))
    is_new = np.concatenate([[True], result.history["is_accepted"][:-1]])
    policies = [policy for policy, new in zip(result.iterates, is_new, strict=True) if new]
    seen = [jax.device_get(batch.outcomes(problem, policy, points, keys, cost.chunk)) for policy in policies]
    scores = np.stack([outcome.score for outcome in seen])
    returns = np.stack([outcome.total for outcome in seen]) if problem.system.reward else scores > 0
    weights = np.stack([np.concatenate([np.ravel(x) for x in jax.tree.leaves(p.params)]) for p in policies])
    return Sample(
        weights.astype(float), np.asarray(restore_ties(jnp.asarray(scores)), float), scores > 0, returns.astype(float)
    )


def convergence(result: Any, held_out: Sample) -> Figures:
    """Theorem 1. Acceptance makes each step an improvement on the known cases; safety itself is not guaranteed."""
    accepted = {name: column[result.history["is_accepted"]] for name, column in result.history.items()}
    means, is_safe = held_out.returns.mean(1), held_out.is_safe.all(1)
    best = means[is_safe].max() if is_safe.any() else np.nan
    return {
        "shortfall_before": _seen(accepted["shortfall_before"], "mean shortfall on the known cases before each step"),
        "shortfall_after": _seen(accepted["shortfall_after"], "and after it, on the same cases (Eq. 5)"),
        "robustness_before": _seen(accepted["robustness"], "lowest robustness on the known cases before each step"),
        "robustness_after": _seen(accepted["robustness_after"], "and after it, on the same cases"),
        "regret": Quantity(best - means, Kind.ESTIMATE, "Eq. 9, against the best iterate with no held-out failure"),
    }


def robustness_bound(held_out: Sample, max_step: float = math.inf) -> Figures:
    """Theorem 2: g(θₙ; e) ≥ g(θ₁; e) - L C (n - 1). `max_step` is the setting of the run."""
    steps = np.linalg.norm(np.diff(held_out.weights, axis=0), axis=1)
    changes = np.abs(np.diff(held_out.robustness, axis=0))
    lipschitz = (changes.max(1, where=np.isfinite(changes), initial=0) / np.maximum(steps, 1e-300)).max(initial=0)
    cap = float(max_step) * max(np.linalg.norm(held_out.weights, axis=1).max(), 1e-300)
    first, last = held_out.robustness[0], held_out.robustness[-1]
    floor = first.min() - lipschitz * steps.max(initial=0) * len(steps)
    return {
        "step_cap": Quantity(cap, Kind.BOUND, "C: no step in weights can have been longer"),
        "longest_step": _seen(steps.max(initial=0), "the longest step in weights"),
        "lipschitz": Quantity(lipschitz, Kind.ESTIMATE, "L: the steepest change seen; the true one may be larger"),
        "floor": Quantity(floor, Kind.ESTIMATE, "Eq. 11 for the lowest robustness, with that L and the longest step"),
        "lowest_first": _seen(first.min(), "lowest held-out robustness of the first policy"),
        "lowest_last": _seen(last.min(), "and of the last"),
    }


def rademacher(values: np.ndarray, draws: int = 2000) -> float:
    """Eq. 19 for K functions at N points: E max over k of the mean of σᵢ values[k, i], by Monte Carlo."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (values.shape[1], draws // 2))
    means = values @ signs / values.shape[1]
    return float((means.max(0) - means.min(0)).mean() / 2)  # each draw with its negation


def generalisation(held_out: Sample, delta: float = 0.05, return_range: tuple[float, float] | None = None) -> Figures:
    """Theorem 3, with returns rescaled to [0, 1]. Half of the sample is the data set and half stands for the truth.

    The theorem needs bounded returns. Unless `return_range` gives their limits, the observed range stands in.
    """
    returns = held_out.returns[:, np.isfinite(held_out.returns).all(0)]
    if returns.shape[1] < 2:
        return {}
    low, high = return_range or (returns.min(), returns.max())
    if returns.min() < low or returns.max() > high:
        raise InputError(f"returns from {returns.min():g} to {returns.max():g} are outside the range {return_range}")
    data, truth = np.array_split((returns - low) / (high - low or 1), 2, axis=1)
    (k, n), average = data.shape, rademacher(data)
    stated = 2 * k * average + math.sqrt(8 * k * math.log(1 / delta) / n)
    summed = 2 * k * average + k * math.sqrt(2 * math.log(k / delta) / n)
    return {
        "rademacher": Quantity(average, Kind.ESTIMATE, f"Eq. 19 over {k} iterate(s) and {n} conditions"),
        "stated": Quantity(stated, Kind.ESTIMATE, "the right side of Eq. 21, which the paper's proof does not reach"),
        "summed": Quantity(
            summed, Kind.BOUND if return_range else Kind.ESTIMATE, f"Eq. 20 summed over iterates, at δ = {delta:g}"
        ),
        "gap": _seen(
            np.abs(data.mean(1) - truth.mean(1)).sum(), "gap in mean return between the halves, summed likewise"
        ),
    }


def rate(held_out: Sample) -> Figures:
    """Theorem 4: the change in return Δₖ (Eq. 22), and a fit of |Δₖ| = a·rᵏ if there are three to fit."""
    changes = np.diff(held_out.returns.mean(1))
    steps = np.flatnonzero(np.isfinite(changes) & (changes != 0))
    ratio = quality = np.nan
    if len(steps) >= 3:
        sizes = np.log(np.abs(changes[steps]))
        line = np.polyfit(steps, sizes, 1)
        ratio, quality = np.exp(line[0]), 1 - (sizes - np.polyval(line, steps)).var() / (sizes.var() or 1)
    return {
        "changes": _seen(changes, "Δ: change in mean held-out return at each accepted step"),
        "ratio": Quantity(ratio, Kind.ESTIMATE, "r: the factor by which |Δ| shrinks in a step"),
        "fit": _seen(quality, "R² of that fit, on a logarithmic scale"),
    }


def model_mismatch(key: jax.Array, problem: Problem, other: System, policy: Policy | None, count: int = 256) -> Figures:
    """Theorem 5, between the problem's system and another with the same states.

    The theorem holds if the distance between models means their gap in return. A one-step error can grow.
    """
    changed, (problem, policy) = freeze(problem.replace(system=other), policy).problem, freeze(problem, policy)
    other, (points, keys) = changed.system, _conditions(key, problem, count)

    def error(point: jax.Array, key: jax.Array) -> jax.Array:
        """The problem's own run, with the other model's prediction of each step carried beside it."""

        def step(pair: Any, action: Any, env: Any) -> Any:
            following, guess = system.step(pair[0], action, env), other.step(pair[0], action, env)
            return following, jnp.abs(flatten(_numbers(following)) - flatten(_numbers(guess))).max()

        system = problem.system
        both = dataclasses.replace(
            system,
            init=lambda env, key: (system.init(env, key), jnp.zeros(())),
            step=step,
            signals=lambda pair: {"error": pair[1]},
            observe=lambda pair: system.observe(pair[0]) if system.observe else pair[0],
            reward=None,
            done=system.done and (lambda pair: system.done(pair[0])),  # type: ignore[misc]
        )
        return rollout.rollout(both, policy, problem.box.env(point), key).signals["error"].max()

    ours, theirs = (batch.outcomes(p, policy, points, keys) for p in (problem, changed))
    return {
        "one_step_error": _seen(
            np.asarray(jax.jit(jax.vmap(error))(points, keys)).max(), "largest gap in a next state"
        ),
        "return_gap": Quantity(abs(float((ours.total - theirs.total).mean())), Kind.ESTIMATE, "ΔJ of Eq. 24"),
        "robustness_gap": _seen(np.abs(np.asarray(ours.score - theirs.score)).max(), "largest gap in robustness"),
    }


def measure(key: jax.Array, result: Any, count: int | None = None) -> dict[str, Figures]:
    """Theorems 1 to 4, on one held-out sample. Theorem 5 needs a second system."""
    held_out = sample(key, result, count)
    with np.errstate(invalid="ignore"):
        return {
            "1 convergence": convergence(result, held_out),
            "2 robustness bound": robustness_bound(held_out, result.config.max_step),
            "3 generalisation": generalisation(held_out),
            "4 rate": rate(held_out),
        }


def _seen(value: Any, meaning: str) -> Quantity:
    return Quantity(value, Kind.OBSERVATION, meaning)


def _numbers(state: Any) -> list[jax.Array]:
    return [leaf for leaf in map(jnp.asarray, jax.tree.leaves(state)) if jnp.issubdtype(leaf.dtype, jnp.number)]


def _conditions(key: jax.Array, problem: Problem, count: int) -> tuple[jax.Array, jax.Array]:
    point_key, run_key = jax.random.split(key)
    return jax.random.uniform(point_key, (count, problem.box.dim)), jax.random.split(run_key, count)
