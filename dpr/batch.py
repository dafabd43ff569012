"""Many rollouts at once: in chunks of bounded memory, on one device or several, at a known cost."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Outcome, outcome, rollout

_PROBE = 4096  # a batch is traced, not run, so that work shared by all rollouts counts once


class Cost(NamedTuple):
    """Estimated from the traced program and never from a clock, so that a run can be repeated exactly."""

    seconds: float  # roughly what one rollout of a large batch takes
    chunk: int  # how many rollouts to run at once
    size: float = 0.0  # bytes in the signals of one

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """The largest power of two of rollouts that fits in this time, within limits."""
        return min(max(2 ** math.floor(math.log2(max(seconds / self.seconds, 1))), least), most)


def cost(problem: Problem, policy: Policy | None) -> Cost:
    traced = _trace.trace(problem, policy)
    is_cpu = jax.default_backend() == "cpu"
    seconds = 1e-6 + _work(traced.jaxpr.jaxpr) / _PROBE * 1e-10
    size = 4 * sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(traced.out_info)) / _PROBE
    fitting = 2 ** int(math.log2(max(2 ** (26 if is_cpu else 30) / size, 1)))
    if is_cpu:  # a chunk this small stays in one core's cache
        return Cost(seconds, min(Cost(seconds, 0).affordable(1.0, 16, 256), fitting), size)
    return Cost(seconds / 64, min(2**16, fitting), size)


@jax.jit
def _trace(problem: Problem, policy: Policy | None) -> Any:
    def run(point: jax.Array, key: jax.Array) -> Any:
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


def vmap(function: Callable[..., Any], mesh: Mesh | None = None) -> Callable[..., Any]:
    """`jax.vmap`, with the batch spread over the devices of a mesh if there is one."""
    if mesh is None:
        return jax.vmap(function)

    def place(tree: Any, *axes: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*axes)))

    def mapped(*args: Any) -> Any:
        count = len(jax.tree.leaves(args)[0])
        rows = jnp.arange(count + -count % mesh.size) % count
        results = jax.vmap(function)(*place(jax.tree.map(lambda x: x[rows], args), mesh.axis_names))
        return jax.tree.map(lambda x: x[:count], place(results))

    return mapped


def chunked(function: Callable[..., Any], chunk: int, mesh: Mesh | None = None) -> Callable[..., Any]:
    """`vmap`, `chunk` rows at a time. The last chunk is padded, so that the function is compiled once."""

    def mapped(*args: Any) -> Any:
        count = len(jax.tree.leaves(args)[0])
        if count <= chunk:
            return vmap(function, mesh)(*args)
        rows = (jnp.arange(count + -count % chunk) % count).reshape(-1, chunk)
        results = jax.lax.map(lambda row: vmap(function, mesh)(*jax.tree.map(lambda x: x[row], args)), rows)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    return mapped


@functools.partial(jax.jit, static_argnames=("chunk", "mesh"))
def outcomes(
    problem: Problem,
    policy: Policy | None,
    points: jax.Array,
    keys: jax.Array,
    chunk: int = 256,
    mesh: Mesh | None = None,
) -> Outcome:
    """The outcome at each point [B, D] of the unit cube."""
    return chunked(functools.partial(outcome, problem, policy), chunk, mesh)(points, keys)
