"""One run of a problem as it is now. Both functions also work under `jit`, `vmap` and `grad`."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dpr.errors import InputError
from dpr.evaluate.snapshot import freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, judge, rollout
from dpr.stl.algebra import Smooth
from dpr.stl.predicates import restore_ties


def simulate(problem: Problem, policy: Any, env: Mapping[str, Any], key: jax.Array | None = None) -> Trace:
    """The trace of one run in the conditions `env`. `key` seeds a noisy simulator."""
    problem, policy = freeze(problem, policy)
    return _simulate(problem, policy, problem.box.pack(env), None if key is None else as_key(key))


def robustness(
    problem: Problem, policy: Any, env: Mapping[str, Any], key: jax.Array | None = None, *, temperature: Any = None
) -> jax.Array:
    """The paper's g(θ; e): by how much the run in the conditions `env` satisfies the specification.

    Exact, jittable and differentiable. A run that is not finite scores -inf. At 0 a strict comparison
    fails and any other holds. A `temperature` gives a smooth lower bound instead.
    """
    problem, policy = freeze(problem, policy)
    return _robustness(problem, simulate(problem, policy, env, key), temperature)


def as_key(key: Any) -> jax.Array:
    """A typed key from a typed key, a raw one or a seed."""
    if isinstance(key, numbers.Integral):
        return jax.random.key(int(key))
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or shape:
        raise InputError(f"the key must be one JAX random key or a seed, not a {type(key).__name__}")
    return key


@jax.jit
def _simulate(problem: Problem, policy: Policy | None, values: jax.Array, key: jax.Array | None) -> Trace:
    return rollout(problem.system, policy, problem.box.unpack(values), jax.random.key(0) if key is None else key)


@jax.jit
def _robustness(problem: Problem, trace: Trace, temperature: Any) -> jax.Array:
    result = judge(problem, trace, temperature)
    return restore_ties(result.score) if temperature is None else Smooth(temperature).reduce(-1, result.scores)
