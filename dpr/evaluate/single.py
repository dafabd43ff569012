"""One run of a problem as it is now. Both functions also work under `jit`, `vmap` and `grad`."""

import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dpr.errors import InputError
from dpr.evaluate.snapshot import PolicyLike, freeze
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Trace, judge, rollout
from dpr.stl.algebra import Smooth
from dpr.stl.predicates import restore_ties
from dpr.types import Scalar, Seed


def simulate(problem: Problem, policy: PolicyLike, env: Mapping[str, ArrayLike], key: Seed | None = None) -> Trace:
    """One run of the closed loop.

    Args:
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path, a Flax module, a function of the observation, or None.
        env: A value for each of the box's conditions.
        key: A seed or a JAX key, for a noisy simulator.

    Returns:
        The run's `signals` at each sample, its `decisions`, its `total` reward and its `length`.

    Example:
        >>> import dpr
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> env = {"gap": 20.0, "speed": 22.0, "lead_speed": 18.0, "braking": 2.0, "lag": 0.6}
        >>> float(simulate(problem, policy, env).signals["gap"][0])
        20.0
    """
    problem, policy = freeze(problem, policy)
    return _simulate(problem, policy, problem.box.pack(env), None if key is None else as_key(key))


def robustness(
    problem: Problem,
    policy: PolicyLike,
    env: Mapping[str, ArrayLike],
    key: Seed | None = None,
    *,
    temperature: Scalar | None = None,
) -> jax.Array:
    """The paper's g(θ; e): by how much the run in the conditions `env` satisfies the specification.

    Args:
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path, a Flax module, a function of the observation, or None.
        env: A value for each of the box's conditions.
        key: A seed or a JAX key, for a noisy simulator.
        temperature: If given, minima and maxima are smoothed by log-sum-exp, to a lower bound.

    Returns:
        The robustness, which is negative if the rule is broken, and -inf if the run is not finite. At 0 a strict
        comparison fails and any other holds.

    Example:
        >>> import dpr
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> env = {"gap": 20.0, "speed": 22.0, "lead_speed": 18.0, "braking": 2.0, "lag": 0.6}
        >>> bool(robustness(problem, policy, env, temperature=0.1) <= robustness(problem, policy, env))
        True
    """
    if temperature is not None and not isinstance(temperature, jax.core.Tracer) and not 0 < temperature < jnp.inf:
        raise InputError(f"temperature must be a positive number, not {temperature!r}; omit it for the exact value")
    problem, policy = freeze(problem, policy)
    return _robustness(problem, simulate(problem, policy, env, key), temperature)


def as_key(key: Seed) -> jax.Array:
    """A typed key from a typed key, a raw one or a seed."""
    if isinstance(key, numbers.Integral):
        return jax.random.key(int(key))
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)  # type: ignore[arg-type]
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or shape:
        raise InputError(f"the key must be one JAX random key or a seed, not a {type(key).__name__}")
    return key  # type: ignore[return-value]


@jax.jit
def _simulate(problem: Problem, policy: Policy | None, values: jax.Array, key: jax.Array | None) -> Trace:
    return rollout(problem.system, policy, problem.box.unpack(values), jax.random.key(0) if key is None else key)


@jax.jit
def _robustness(problem: Problem, trace: Trace, temperature: Scalar | None) -> jax.Array:
    result = judge(problem, trace, temperature)
    return restore_ties(result.score) if temperature is None else Smooth(temperature).reduce(-1, result.scores)
