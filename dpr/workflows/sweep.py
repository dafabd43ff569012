"""`sweep`: seeds crossed with settings, as one compiled program."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dpr import batch, loop
from dpr.config import Config
from dpr.errors import InputError, unknown_name
from dpr.loop import Status
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.stl.predicates import restore_ties
from dpr.workflows import checks, harm, host


class Table(dict[str, np.ndarray]):
    """A column for each name and a row for each run: `pandas.DataFrame(table)`. `policies` has each row's result."""

    policies: list[Policy]


def sweep(
    problem: Problem,
    policy: Any,
    seeds: int | Iterable[int] = 1,
    config: Config | None = None,
    *,
    samples: int | None = None,
    devices: Any = None,
    **settings: Any,
) -> Table:
    """Run the refinement loop for each seed and each combination of the settings that are given as lists.

    A setting is a traced field of `Config` or a named constant of the specification. One that is not a list
    applies to every run. The run for `seed` is the loop of `refine(seed, ...)`. Failures, return and drift are
    measured on `samples` fresh runs. `devices` share the runs.

        sweep(problem, policy, seeds=8, entropy=[0.0, 0.1], anchor=[0.0, 0.02], rounds=16)
    """
    policy = checks.as_trainable(problem, policy)
    axes = {name: list(np.asarray(values).tolist()) for name, values in settings.items() if _is_axis(values)}
    constants = {part.detail for part in problem.spec.walk() if part.op == "constant" and part.detail}
    traced = {field.name for field in dataclasses.fields(Config) if not field.metadata.get("static")}
    for name in axes.keys() - traced - constants:
        if hasattr(Config, name):
            raise InputError(f"'{name}' changes the compiled program, so it takes one value in a sweep")
        raise unknown_name("setting", name, traced | constants)
    axes = {"seed": list(range(seeds) if isinstance(seeds, int) else seeds), **axes}
    rows = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if not rows:
        raise InputError("a sweep needs at least one seed and one value of each setting")

    def arguments(row: dict[str, Any]) -> tuple[Any, ...]:
        chosen = {**settings, **row}
        spec = problem.spec.bind(**{name: float(chosen.pop(name)) for name in constants & chosen.keys()})
        key = jax.random.key_data(checks.as_key(chosen.pop("seed")))
        return key, spec, checks.as_config(problem, policy, config, chosen)

    mesh = host.mesh(devices)
    cost = batch.cost(problem, policy)
    samples = cost.affordable(0.5, 256, 2**14) if samples is None else samples
    checks.positive("samples", samples)
    padded = [arguments(row) for row in rows]
    padded += padded[:1] * (-len(rows) % (mesh.size if mesh else 1))
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *padded)
    columns, weights = jax.device_get(_compiled(mesh, samples)(problem, policy, stacked))

    table = Table({name: np.array([row[name] for row in rows]) for name in axes})
    table.update({name: column[: len(rows)] for name, column in columns.items()})
    table["status"] = np.array([str(Status.of(code)) for code in table["status"]])
    table.policies = [policy.with_params(jax.tree.map(lambda x, i=i: x[i], weights)) for i in range(len(rows))]
    return table


def _is_axis(values: Any) -> bool:
    return isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0


def _one(samples: int, problem: Problem, policy: Policy, row: Any) -> Any:
    key, spec, config = row
    key, problem = jax.random.wrap_key_data(key), Problem.tree_unflatten(problem.system, (problem.box, spec))
    state = loop.run(key, problem, policy, config)[0]
    result = policy.with_params(state.best.params)
    point_key, run_key = jax.random.split(jax.random.fold_in(key, config.rounds + 2))
    points, keys = jax.random.uniform(point_key, (samples, problem.box.dim)), jax.random.split(run_key, samples)
    both = jax.tree.map(lambda *xs: jnp.stack(xs), policy.params, result.params)
    seen = jax.lax.map(
        lambda params: batch.outcomes(problem, policy.with_params(params), points, keys, config.chunk), both
    )
    columns = {"status": state.status, "rounds": state.round, "num_rollouts": state.num_rollouts}
    for i, when in enumerate(("before", "after")):
        columns[f"failure_rate_{when}"] = (seen.score[i] < 0).mean()
        columns[f"robustness_{when}"] = restore_ties(seen.score[i].min())
        columns[f"return_{when}"] = seen.total[i].mean()
    columns["drift"] = harm.drift(problem, policy, result, points[:64], jax.random.key_data(keys[:64]))
    return columns, result.params


@functools.cache
def _compiled(mesh: Any, samples: int) -> Any:
    def share(problem: Problem, policy: Policy, rows: Any) -> Any:
        """A CPU gains nothing from lockstep, and in turn each run can stop as soon as it is done."""
        one = functools.partial(_one, samples, problem, policy)
        return jax.lax.map(one, rows) if jax.default_backend() == "cpu" else jax.vmap(one)(rows)

    if mesh is None:
        return jax.jit(share, compiler_options=host.compiler_options())
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    sharded = jax.shard_map(share, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False)
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, whole), compiler_options=host.compiler_options())
