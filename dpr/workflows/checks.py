"""Turning what a user passes into what the pure layer takes, or into a clear error."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpr import batch, loop
from dpr.config import Config
from dpr.errors import InputError, one_line
from dpr.evaluate.snapshot import first_outcome, freeze
from dpr.falsification import as_method
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.demonstrations import Demonstrations
from dpr.rollout import decide

MAX_ROLLOUTS = 10**8  # of a search or a sample, each of which is kept in memory
MAX_NUMBERS = 10**9  # in the conditions of those rollouts: 8 GB
MAX_TRACE_BYTES = 2**37  # of the runs that a repair holds at once: more than the largest accelerator has


def positive(name: str, value: Any, kind: type = numbers.Integral, most: float = math.inf) -> None:
    if not isinstance(value, kind) or not value > 0:  # type: ignore[operator]
        raise InputError(f"{name} must be a positive {'integer' if kind is numbers.Integral else 'number'}: {value!r}")
    if value > most:  # type: ignore[operator]
        raise InputError(f"{name} is {value:,}, above the limit of {most:,}")


def num_rollouts(name: str, value: Any, problem: Problem) -> None:
    """Check a number of rollouts whose results are all kept, or None for the default."""
    if value is not None:
        positive(name, value, most=most_rollouts(problem))


def most_rollouts(problem: Problem) -> int:
    dim = problem.box.dim if isinstance(problem, Problem) else 1  # `freeze` says what else it is
    return min(MAX_ROLLOUTS, MAX_NUMBERS // dim)


def as_trainable(problem: Problem, policy: Any) -> tuple[Problem, Policy]:
    """`freeze`, for a policy whose weights are to change."""
    problem, policy = freeze(problem, policy)
    if policy is None or not jax.tree.leaves(policy.params):
        raise InputError("there are no weights to change: pass a Policy(apply, params), a Flax module or a file")
    if not jnp.issubdtype(_first_decision.eval_shape(problem, policy).raw.dtype, jnp.floating):
        raise InputError("the policy has no real-valued output to explore around; return logits, with discrete=True")
    return problem, policy


def as_config(problem: Problem, policy: Policy, config: Config | None, settings: dict[str, Any]) -> Config:
    """With its sizes filled in, and its traced fields as checked floats, so that 0 and 0.0 compile alike."""
    problem, policy = as_trainable(problem, policy)
    config = loop.sized(problem, policy, (config or Config()).replace(**settings))
    as_method(config.search)
    floats = {}
    for name in (field.name for field in dataclasses.fields(config) if not field.metadata.get("static")):
        value, is_scale = getattr(config, name), name in ("noise", "temperature", "max_step", "budget")
        if np.ndim(value) or isinstance(value, str) or not (value > 0 if is_scale else value >= 0):
            raise InputError(f"{name} must be a number {'above' if is_scale else 'of at least'} 0, not {value!r}")
        floats[name] = np.asarray(value, jnp.result_type(float))
    sizes: Any = config
    at_once = max(sizes.chunk, sizes.groups * sizes.group_size)
    if (needed := at_once * batch.cost(problem, policy).size) > MAX_TRACE_BYTES:
        raise InputError(
            f"{at_once:,} runs at once would take {needed / 2**30:,.0f} GB, above the limit of "
            f"{MAX_TRACE_BYTES // 2**30} GB: shorten the horizon, or lower chunk, groups and group_size"
        )
    if config.gradient == "simulator":
        if not jnp.issubdtype(_first_decision.eval_shape(problem, policy).action.dtype, jnp.floating):
            raise InputError("gradient='simulator' needs a continuous action")
        try:
            jax.eval_shape(jax.grad(lambda w: first_outcome(problem, policy.with_params(w)).score), policy.params)
        except Exception as error:
            raise InputError(f"gradient='simulator' needs a reverse-mode gradient: {one_line(error)}") from error
    return config.replace(**floats)


def as_demonstrations(problem: Problem, policy: Policy, given: Demonstrations | None) -> Demonstrations | None:
    if given is None:
        return None
    first, leading = _first_decision.eval_shape(problem, policy), (len(given.actions), problem.system.num_decisions)

    def convert(like: Any, value: Any) -> jax.Array:
        if np.shape(value) != (*leading, *like.shape) or not np.isfinite(value).all():
            raise InputError(
                f"demonstrations need finite arrays of shape {(*leading, *like.shape)}, not {np.shape(value)}"
            )
        return jnp.asarray(value, like.dtype)

    is_live = np.ones(leading, bool) if given.is_live is None else given.is_live
    likes = (first.obs, first.action, jax.ShapeDtypeStruct((), bool))
    values = jnp.stack([problem.box.pack({name: x[i] for name, x in given.env.items()}) for i in range(leading[0])])
    arrays = jax.tree.map(convert, likes, (given.observations, given.actions, is_live))
    return Demonstrations(problem.box.unpack(values), *arrays)


@jax.jit
def _first_decision(problem: Problem, policy: Policy | None) -> Any:
    return decide(problem.system, policy, problem.system.init(problem.box.unpack(problem.box.low), jax.random.key(0)))
