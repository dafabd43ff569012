"""Turning what a user passes into what the pure layer takes, or into a clear error."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from dpr.composition import Composition
from dpr.errors import InputError, one_line
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.snapshot import PolicyLike, first_outcome
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.rollout import first_decision
from dpr.types import Array

MAX_ROLLOUTS = 10**8  # of a search or a sample, each of which is kept in memory
MAX_NUMBERS = 10**9  # in the conditions of those rollouts: 8 GB
MAX_TRACE_BYTES = 2**37  # of the runs that a repair holds at once: more than the largest accelerator has


def positive(name: str, value: object, kind: type = numbers.Integral, most: float = math.inf) -> None:
    if not isinstance(value, kind) or not value > 0:  # type: ignore[operator]
        raise InputError(f"{name} must be a positive {'integer' if kind is numbers.Integral else 'number'}: {value!r}")
    if value > most:  # type: ignore[operator]
        raise InputError(f"{name} is {value:,}, above the limit of {most:,}")


def num_rollouts(name: str, value: object, problem: Problem) -> None:
    """Check a number of rollouts whose results are all kept, or None for the default."""
    if value is not None:
        positive(name, value, most=most_rollouts(problem))


def most_rollouts(problem: Problem) -> int:
    dim = problem.box.dim if isinstance(problem, Problem) else 1  # `freeze` says what else it is
    return min(MAX_ROLLOUTS, MAX_NUMBERS // dim)


def trainable(problem: Problem, policy: PolicyLike) -> Evaluator:
    """`Evaluator.of`, for a policy whose weights are to change."""
    evaluator = Evaluator.of(problem, policy)
    if policy is None or not jax.tree.leaves(evaluator.policy.params):
        raise InputError("there are no weights to change: pass a Policy(apply, params), a Flax module or a file")
    if not jnp.issubdtype(first_decision(evaluator.problem, evaluator.policy).raw.dtype, jnp.floating):
        raise InputError("the policy has no real-valued output to explore around; return logits, with discrete=True")
    return evaluator


def fitted(evaluator: Evaluator, algorithm: Composition) -> tuple[Evaluator, Composition]:
    """The evaluator with the algorithm's chunk, mesh and budget, and the algorithm if it suits the problem."""
    evaluator = algorithm.fit(evaluator)
    problem, policy, settings = evaluator.problem, evaluator.policy, algorithm.settings
    explored = (settings.get("groups") or 1) * (settings.get("group_size", 0) + 1)
    at_once = max(evaluator.chunk, explored)
    if (needed := at_once * evaluator.cost.size) > MAX_TRACE_BYTES:
        raise InputError(
            f"{at_once:,} runs at once would take {needed / 2**30:,.0f} GB, above the limit of "
            f"{MAX_TRACE_BYTES // 2**30} GB: shorten the horizon, or lower chunk, groups and group_size"
        )
    if settings.get("gradient") == "simulator":
        if not jnp.issubdtype(first_decision(problem, policy).action.dtype, jnp.floating):
            raise InputError("gradient='simulator' needs a continuous action")
        try:
            jax.eval_shape(jax.grad(lambda w: first_outcome(problem, policy.with_params(w)).score), policy.params)
        except Exception as error:
            raise InputError(f"gradient='simulator' needs a reverse-mode gradient: {one_line(error)}") from error
    if (shown := settings.get("demonstrations")) is not None:
        algorithm = algorithm.replace(demonstrations=_as_demonstrations(evaluator, shown))
    return evaluator, algorithm


def _as_demonstrations(evaluator: Evaluator, given: Demonstrations) -> Demonstrations:
    problem, policy = evaluator.problem, evaluator.policy
    first, leading = first_decision(problem, policy), (len(given.actions), problem.system.num_decisions)

    def convert(like: jax.ShapeDtypeStruct, value: Array) -> jax.Array:
        if np.shape(value) != (*leading, *like.shape) or not np.isfinite(np.asarray(value)).all():
            raise InputError(
                f"demonstrations need finite arrays of shape {(*leading, *like.shape)}, not {np.shape(value)}"
            )
        return jnp.asarray(value, like.dtype)

    is_live = np.ones(leading, bool) if given.is_live is None else given.is_live
    likes = (first.obs, first.action, jax.ShapeDtypeStruct((), bool))
    values = jnp.stack([problem.box.pack({name: x[i] for name, x in given.env.items()}) for i in range(leading[0])])
    arrays = jax.tree.map(convert, likes, (given.observations, given.actions, is_live))
    return Demonstrations(problem.box.unpack(values), *arrays)
