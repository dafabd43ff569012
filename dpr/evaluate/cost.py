"""What a rollout costs, from which default sizes follow."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import rollout

_PROBE = 4096  # a batch is traced, not run, so that work shared by all rollouts counts once


class Cost(NamedTuple):
    """Estimated from the traced program and never from a clock, so that a run can be repeated exactly."""

    seconds: float  # roughly what one rollout of a large batch takes
    chunk: int  # how many rollouts to run at once
    size: float = 0.0  # bytes in the signals of one
    operations: int = 0  # in its program
    budget: float = math.inf  # the most rollouts that the whole call may make

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """The largest power of two of rollouts that fits in this time, within limits."""
        return min(max(2 ** math.floor(math.log2(max(seconds / self.seconds, 1))), least), most)

    def within_budget(self, wanted: int, share: float, least: int = 1) -> int:
        """The `wanted` rollouts, unless they are more than a share of the budget: then a power of two within it."""
        if wanted <= max(share * self.budget, least):
            return wanted
        return max(2 ** math.floor(math.log2(share * self.budget)), least)


def estimate(problem: Problem, policy: Policy | None) -> Cost:
    """The cost of a frozen problem and policy."""
    traced = _trace.trace(problem, policy)
    is_cpu = jax.default_backend() == "cpu"
    seconds = 1e-6 + _work(traced.jaxpr.jaxpr) / _PROBE * 1e-10
    size = 4 * sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(traced.out_info)) / _PROBE
    fitting = 2 ** int(math.log2(max(2 ** (26 if is_cpu else 30) / size, 1)))
    operations = num_operations(traced.jaxpr.jaxpr)
    if is_cpu:  # a chunk this small stays in one core's cache
        return Cost(seconds, min(Cost(seconds, 0).affordable(1.0, 16, 256), fitting), size, operations)
    return Cost(seconds / 64, min(2**16, fitting), size, operations)


@jax.jit
def _trace(problem: Problem, policy: Policy | None) -> dict[str, jax.Array]:
    def run(point: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        return rollout(problem.system, policy, problem.box.env(point), key).signals

    return jax.vmap(run)(jnp.zeros((_PROBE, problem.box.dim)), jax.random.split(jax.random.key(0), _PROBE))


@functools.lru_cache(1024)
def _work(jaxpr: core.Jaxpr) -> float:
    """Array elements computed, with a matrix product's multiplications at a discount."""
    total = 0.0
    for eqn in jaxpr.eqns:
        size = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
        inner = sum(map(_work, core.jaxprs_in_params(eqn.params)))
        if eqn.primitive.name == "dot_general":
            shape = getattr(eqn.invars[0].aval, "shape", ())
            size *= 1 + math.prod(shape[axis] for axis in eqn.params["dimension_numbers"][0][0]) / 32
        total += inner * eqn.params.get("length", 2 if eqn.primitive.name == "while" else 1) or size
    return total


@functools.lru_cache(1024)
def num_operations(jaxpr: core.Jaxpr) -> int:
    """Equations at any depth, to which the time to compile is roughly proportional."""
    return sum(1 + sum(map(num_operations, core.jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)
