"""The paper's five theorems, as quantities measured on a finished run.

Each function returns a dict of `Quantity`, whose `kind` says how far the number can be trusted. `result` is what
`dpr.refine` returned. For a system with no reward, the "return" of a run is 1 if it is safe and 0 if not.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.scales import flatten
from dpr.policy.policy import Policy
from dpr.problem import Env, Problem, System
from dpr.types import Action, Scalar, State
from dpr.workflows import host, runs
from dpr.workflows.result import Refinement


class Kind(enum.StrEnum):
    """How far a figure can be trusted.

    Attributes:
        BOUND: It holds, under the conditions that its meaning states.
        ESTIMATE: It stands for something that was not computed exactly.
        OBSERVATION: It is true of the runs that were made.

    Example:
        >>> Kind.BOUND == "bound"
        True
    """

    BOUND = "bound"
    ESTIMATE = "estimate"
    OBSERVATION = "observation"


class Quantity(NamedTuple):
    """One figure.

    Attributes:
        value: A number or an array.
        kind: How far it can be trusted.
        meaning: What it is, in words.

    Example:
        >>> Quantity(0.5, Kind.ESTIMATE, "a half").value
        0.5
    """

    value: Scalar
    kind: Kind
    meaning: str


type Figures = dict[str, Quantity]


class Sample(NamedTuple):
    """The K distinct policies of a run, in order, on N held-out conditions.

    Attributes:
        weights: [K, P] Each policy's weights, as one vector.
        robustness: [K, N] That of each run.
        is_safe: [K, N] Whether the run satisfies the rule.
        returns: [K, N] Its return.

    Example:
        >>> Sample(np.zeros((1, 2)), np.ones((1, 3)), np.ones((1, 3), bool), np.zeros((1, 3))).returns.shape
        (1, 3)
    """

    weights: np.ndarray
    robustness: np.ndarray
    is_safe: np.ndarray
    returns: np.ndarray


def sample(key: jax.Array, result: Refinement, count: int | None = None) -> Sample:
    """Run each accepted policy from the same fresh conditions.

    Args:
        key: A JAX random key.
        result: What `dpr.refine` returned.
        count: The number of fresh conditions. The default is up to 1,024.

    Returns:
        The policies and their results.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> sample(jax.random.key(0), result, 256).returns.shape[1]
        256
    """
    result = result.judged or result
    problem, evaluator = result.problem, Evaluator.of(result.problem, result.original)
    points, keys = _conditions(key, problem, count or evaluator.cost.affordable(0.1, 64, 1024))
    is_new = np.concatenate([[True], result.history["is_accepted"][:-1]])
    policies = [policy for policy, new in zip(result.iterates, is_new, strict=True) if new]
    seen = [evaluator.run(policy.params, points, keys)[1] for policy in policies]
    scores = np.stack([outcome.score for outcome in seen])
    returns = np.stack([outcome.total for outcome in seen]) if problem.system.reward else scores > 0
    weights = np.stack([np.concatenate([np.ravel(x) for x in jax.tree.leaves(p.params)]) for p in policies])
    robustness = np.array([[runs.shown(score) for score in row] for row in scores])
    return Sample(weights.astype(float), robustness, scores > 0, returns.astype(float))


def convergence(result: Refinement, held_out: Sample) -> Figures:
    """Theorem 1. Acceptance makes each step an improvement on the known cases; safety itself is not guaranteed.

    Args:
        result: What `dpr.refine` returned.
        held_out: What `sample` returned.

    Returns:
        The figures by name.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> held_out = sample(jax.random.key(0), result)
        >>> figures = convergence(result, held_out)
        >>> bool((figures["shortfall_after"].value < figures["shortfall_before"].value).all())
        True
    """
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
    """Theorem 2: g(θₙ; e) ≥ g(θ₁; e) - L C (n - 1).

    Args:
        held_out: What `sample` returned.
        max_step: The setting of that name in the run.

    Returns:
        The figures by name.

    Example:
        >>> returns = np.array([[0.0], [4], [6], [7]]) + np.zeros((4, 8))
        >>> held_out = Sample(np.arange(4.0)[:, None], returns, returns > 0, returns)
        >>> float(robustness_bound(held_out)["lipschitz"].value)
        4.0
    """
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
    """Eq. 19 for K functions at N points: E max over k of the mean of σᵢ values[k, i], by Monte Carlo.

    Args:
        values: [K, N] The value of each function at each point.
        draws: The number of draws of the signs σ.

    Returns:
        The Rademacher average.

    Example:
        >>> rademacher(np.array([[1.0], [-1.0]]))
        1.0
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (values.shape[1], draws // 2))
    means = values @ signs / values.shape[1]
    return float((means.max(0) - means.min(0)).mean() / 2)  # each draw with its negation


def generalisation(held_out: Sample, delta: float = 0.05, return_range: tuple[float, float] | None = None) -> Figures:
    """Theorem 3, with returns rescaled to [0, 1]. Half of the sample is the data set and half stands for the truth.

    Args:
        held_out: What `sample` returned.
        delta: The probability δ with which the bound may fail.
        return_range: The least and the greatest possible return. The theorem needs them; by default the observed range
            stands in.

    Returns:
        The figures by name.

    Example:
        >>> returns = np.array([[0.0], [4], [6], [7]]) + np.zeros((4, 8))
        >>> held_out = Sample(np.arange(4.0)[:, None], returns, returns > 0, returns)
        >>> float(generalisation(held_out)["gap"].value)
        0.0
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
    """Theorem 4: the change in return Δₖ (Eq. 22), and a fit of |Δₖ| = a·rᵏ if there are three to fit.

    Args:
        held_out: What `sample` returned.

    Returns:
        The figures by name.

    Example:
        >>> returns = np.array([[0.0], [4], [6], [7]]) + np.zeros((4, 8))
        >>> held_out = Sample(np.arange(4.0)[:, None], returns, returns > 0, returns)
        >>> round(float(rate(held_out)["ratio"].value), 3)
        0.5
    """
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

    Args:
        key: A JAX random key.
        problem: The problem, with the first system.
        other: The second system.
        policy: A `Policy`, or None.
        count: The number of fresh conditions.

    Returns:
        The figures by name.

    Example:
        >>> import dpr
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> model_mismatch(jax.random.key(0), problem, problem.system, policy)["return_gap"].value
        0.0
    """
    evaluator, changed = Evaluator.of(problem, policy), Evaluator.of(problem.replace(system=other), policy)
    problem, system, other = evaluator.problem, evaluator.problem.system, changed.problem.system
    params, (points, keys) = evaluator.policy and evaluator.policy.params, _conditions(key, problem, count)

    def step(pair: tuple[State, jax.Array], action: Action, env: Env) -> tuple[State, jax.Array]:
        """The problem's own step, with the error of the other model's prediction beside it."""
        following, guess = system.step(pair[0], action, env), other.step(pair[0], action, env)
        return following, jnp.abs(flatten(_numbers(following)) - flatten(_numbers(guess))).max()

    both = dataclasses.replace(
        system,
        init=lambda env, key: (system.init(env, key), jnp.zeros(())),
        step=step,
        signals=lambda pair: {"error": pair[1]},
        observe=lambda pair: system.observe(pair[0]) if system.observe else pair[0],
        reward=None,
        done=system.done and (lambda pair: system.done(pair[0])),  # type: ignore[misc]
    )
    paired = evaluator.replace(problem=Problem.tree_unflatten(both, (problem.box, problem.spec)))
    errors = jax.jit(lambda: paired.simulate(params, jax.vmap(problem.box.env)(points), keys)[1].signals["error"])()
    ours, theirs = (each.run(params, points, keys)[1] for each in (evaluator, changed))
    return {
        "one_step_error": _seen(np.asarray(errors).max(), "largest gap in a next state"),
        "return_gap": Quantity(abs(float((ours.total - theirs.total).mean())), Kind.ESTIMATE, "ΔJ of Eq. 24"),
        "robustness_gap": _seen(np.abs(np.asarray(ours.score - theirs.score)).max(), "largest gap in robustness"),
    }


def measure(key: jax.Array, result: Refinement, count: int | None = None) -> dict[str, Figures]:
    """Theorems 1 to 4, on one held-out sample. Theorem 5 needs a second system.

    Args:
        key: A JAX random key.
        result: What `dpr.refine` returned.
        count: The number of fresh conditions. The default is up to 1,024.

    Returns:
        The figures of each theorem.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> list(measure(jax.random.key(0), result))
        ['1 convergence', '2 robustness bound', '3 generalisation', '4 rate']
    """
    held_out = sample(key, result, count)
    with np.errstate(invalid="ignore"):
        return {
            "1 convergence": convergence(result, held_out),
            "2 robustness bound": robustness_bound(held_out, result.config.settings.get("max_step", math.inf)),
            "3 generalisation": generalisation(held_out),
            "4 rate": rate(held_out),
        }


def _seen(value: Scalar, meaning: str) -> Quantity:
    return Quantity(value, Kind.OBSERVATION, meaning)


def _numbers(state: State) -> list[jax.Array]:
    return [leaf for leaf in map(jnp.asarray, jax.tree.leaves(state)) if jnp.issubdtype(leaf.dtype, jnp.number)]


def _conditions(key: jax.Array, problem: Problem, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = host.generator(key, "theory")
    return rng.random((count, problem.box.dim)), runs.fresh_keys(rng, count)
