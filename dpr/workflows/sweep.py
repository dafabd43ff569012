"""`sweep`: seeds crossed with settings, with the loop compiled once."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dpr import loop
from dpr.config import Config
from dpr.errors import InputError, unknown_name
from dpr.evaluate import compiler
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import Snapshot, as_policy
from dpr.loop import LoopState
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.workflows import assess, checks, host
from dpr.workflows.progress import Progress

MAX_RUNS = 100_000  # in a sweep; each takes a second or so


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
    applies to every run. A row is what `refine(seed, ...)` reports, with failures, return and drift
    measured on `samples` fresh runs. `devices` share the runs.

        sweep(problem, policy, seeds=8, entropy=[0.0, 0.1], anchor=[0.0, 0.02], rounds=16)
    """
    checks.num_rollouts("samples", samples, problem)
    seeds = range(seeds) if isinstance(seeds, numbers.Integral) else seeds
    seeds = list(itertools.islice(seeds, MAX_RUNS + 1))  # type: ignore[arg-type]
    if len(seeds) * math.prod(len(values) for values in settings.values() if _is_axis(values)) > MAX_RUNS:
        raise InputError(f"the sweep has more runs than the limit of {MAX_RUNS:,}")
    given = as_policy(policy)
    problem, policy = checks.as_trainable(problem, given)
    axes = {name: list(np.asarray(values).tolist()) for name, values in settings.items() if _is_axis(values)}
    constants = {part.detail for part in problem.spec.walk() if part.op == "constant" and part.detail}
    traced = {field.name for field in dataclasses.fields(Config) if not field.metadata.get("static")}
    for name in axes.keys() - traced - constants:
        if hasattr(Config, name):
            raise InputError(f"'{name}' changes the compiled program, so it takes one value in a sweep")
        raise unknown_name("setting", name, traced | constants)
    axes = {"seed": seeds, **axes}
    rows = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if not rows:
        raise InputError("a sweep needs at least one seed and one value of each setting")

    def arguments(row: dict[str, Any]) -> tuple[jax.Array, Problem, Config]:
        chosen = {**settings, **row}
        spec = problem.spec.bind(**{name: float(chosen.pop(name)) for name in constants & chosen.keys()})
        key, bound = as_key(chosen.pop("seed")), Problem.tree_unflatten(problem.system, (problem.box, spec))
        return key, bound, checks.as_config(problem, policy, config, chosen)

    runs, samples = [arguments(row) for row in rows], samples or assess.default_samples(problem, policy)
    table = Table({name: np.array([row[name] for row in rows]) for name in axes})
    template, table.policies, results = Snapshot(problem, policy).thawed(given), [], []
    for (key, bound, _), state in zip(runs, _final_states(runs, policy, host.mesh(devices)), strict=True):
        choice = assess.choose(assess.generator(key), bound, policy, state, samples)
        results.append(_columns(state, assess.assess(key, bound, policy, state, choice, samples)))
        table.policies.append(template.with_params(choice.policy.params))
    table.update({name: np.array([result[name] for result in results]) for name in results[0]})
    return table


def _is_axis(values: Any) -> bool:
    return isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0


def _columns(state: LoopState, assessment: assess.Assessment) -> dict[str, Any]:
    columns = {"status": str(assessment.status), "rounds": state.round, "num_rollouts": state.num_rollouts}
    for when, seen in (("before", assessment.before), ("after", assessment.after)):
        columns[f"failure_rate_{when}"] = (seen.score < 0).mean()
        columns[f"robustness_{when}"] = getattr(assessment.harm, f"robustness_{when}")
        columns[f"return_{when}"] = seen.total.mean()
    return columns | {"drift": assessment.harm.drift}


def _final_states(runs: list[tuple[jax.Array, Problem, Config]], policy: Policy, mesh: Any) -> list[LoopState]:
    """A CPU gains nothing from lockstep, so its cores each take a run at a time, through the code of `refine`."""
    if mesh is None and jax.default_backend() == "cpu":
        return host.parallel(lambda run: Progress(run[0], run[1], policy, run[2]).finish(False), runs)
    padded = runs + runs[:1] * (-len(runs) % (mesh.size if mesh else 1))
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *[(jax.random.key_data(key), *rest) for key, *rest in padded])
    states = jax.device_get(_compiled(mesh)(policy, stacked))
    return [jax.tree.map(lambda x, row=row: x[row], states) for row in range(len(runs))]


@functools.cache
def _compiled(mesh: Any) -> Any:
    def share(policy: Policy, rows: Any) -> LoopState:
        def one(row: Any) -> LoopState:
            key, problem, config = row
            return loop.run(jax.random.wrap_key_data(key), problem, policy, config)[0]

        return jax.lax.map(one, rows) if jax.default_backend() == "cpu" else jax.vmap(one)(rows)

    if mesh is None:
        return compiler.jit(share)
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    sharded = jax.shard_map(share, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, whole), compiler_options=compiler.options())
