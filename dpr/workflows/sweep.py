"""`sweep`: seeds crossed with settings and parts, in one table."""

import collections
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dpr import loop
from dpr.composition import Composition, Setting
from dpr.config import Settings, compose
from dpr.errors import InputError
from dpr.evaluate import batch, compiler, threads
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import PolicyLike, as_policy, thawed
from dpr.garbage import seldom_collected
from dpr.loop import LoopState
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.types import PyTree
from dpr.workflows import assess, checks, custom, host
from dpr.workflows.progress import Progress
from dpr.workflows.refine import warn_of_inert_conditions
from dpr.workflows.runs import Runner, shown

MAX_RUNS = 100_000  # in a sweep; each takes a second or so


class Table(dict[str, np.ndarray]):
    """A column for each name and a row for each run: `pandas.DataFrame(table)`. `policies` has each row's result."""

    policies: list[Policy]


class _Run(NamedTuple):
    key: jax.Array
    evaluator: Evaluator
    algorithm: Composition


@seldom_collected()
def sweep(
    problem: Problem,
    policy: PolicyLike,
    seeds: int | Iterable[int] = 1,
    config: Settings = None,
    *,
    samples: int | None = None,
    devices: Sequence[jax.Device] | None = None,  # type: ignore[valid-type]
    **settings: Setting,
) -> Table:
    """Refine the policy once for each seed and each combination of the settings that are given as lists.

    Runs that differ only in their seeds and their traced settings share compiled code.

    Args:
        problem: The simulator, the box and the rule.
        policy: A `Policy`, a file's path or a Flax module.
        seeds: The seeds, or their number.
        config: A `dpr.Config` or the result of `dpr.refinement`, which the settings change.
        samples: The number of fresh runs on which failures and return are measured.
        devices: Devices to share the runs, such as `jax.devices()`. Each takes its share in lockstep.
        **settings: A value, or a list of values, for any setting, any part or any named constant of the rule.

    Returns:
        A table with a row for each run, which holds what `refine(seed, ...)` reports.

    Example:
        >>> import dpr
        >>> table = sweep(*dpr.tasks.load("cruise"), seeds=2, anchor=[0.0, 0.02])
        >>> table["seed"].tolist(), table["anchor"].tolist()
        ([0, 0, 1, 1], [0.0, 0.02, 0.0, 0.02])
    """
    checks.num_rollouts("samples", samples, problem)
    seeds = range(seeds) if isinstance(seeds, numbers.Integral) else seeds
    axes = {name: values for name, values in settings.items() if _is_axis(values)}
    axes = {"seed": list(itertools.islice(seeds, MAX_RUNS + 1)), **axes}  # type: ignore[arg-type]
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"the sweep has more runs than the limit of {MAX_RUNS:,}")
    columns = (values.tolist() if hasattr(values, "tolist") else values for values in axes.values())
    if not (rows := [dict(zip(axes, values, strict=True)) for values in itertools.product(*columns)]):
        raise InputError("a sweep needs at least one seed and one value of each setting")
    policy = as_policy(policy)
    runs = _runs(checks.trainable(problem, policy), compose(config), [settings | row for row in rows])

    mesh, runners = host.mesh(devices), [Runner(run.evaluator) for run in runs]
    # A CPU gains nothing from lockstep, so its cores each take a run at a time, through the code of `refine`.
    is_lockstep = mesh is not None or jax.default_backend() != "cpu"
    for run, runner in zip(runs[:1] if is_lockstep else runs, runners, strict=False):
        warn_of_inert_conditions(run.key, runner)
    states = _lockstep_states(runs, mesh) if is_lockstep else None

    def finish(row: int) -> tuple[Policy, dict[str, Setting]]:
        state = states[row] if states else Progress(*runs[row]).finish(False)
        return _result(runs[row].key, runners[row], state, samples, has_details=not is_lockstep)

    is_shared = any(run.evaluator.mesh for run in runs)  # several hosts have to make their calls in the same order
    chosen, results = zip(*(map if is_shared else threads.parallel)(finish, range(len(runs))), strict=True)
    table = Table({name: np.array([_label(row[name]) for row in rows]) for name in axes})
    table.policies = [thawed(frozen, policy) for frozen in chosen]
    # A sweep over the setting `rounds` keeps that column, and has the rounds that ran in `rounds_run`.
    table.update({f"{name}_run" if name in axes else name: np.array([x[name] for x in results]) for name in results[0]})
    return table


def _is_axis(values: Setting) -> bool:
    is_list = isinstance(values, list | tuple | range) and not hasattr(values, "_fields")  # a part may be a named tuple
    return is_list or getattr(values, "ndim", 0) > 0


def _label(value: Setting) -> Setting:
    return value if isinstance(value, numbers.Number | np.bool_ | str | None) else custom.describe(value)


def _runs(evaluator: Evaluator, algorithm: Composition, rows: list[dict[str, Setting]]) -> list[_Run]:
    """Every row, checked before any runs. Rows with the same settings share one algorithm, and so its compiled code."""
    problem, runs, shared = evaluator.problem, [], {}
    constants = {part.detail for part in problem.spec.walk() if part.op == "constant" and part.detail}
    for row in rows:
        key, spec = (
            as_key(row.pop("seed")),
            problem.spec.bind(**{name: float(row.pop(name)) for name in constants & row.keys()}),
        )
        if (identity := tuple(map(id, row.values()))) not in shared:
            fitted, chosen = checks.fitted(evaluator, algorithm.replace(**row).checked())
            shared[identity] = fitted, chosen.map_parts(custom.prepared)
        fitted, chosen = shared[identity]
        runs.append(
            _Run(key, fitted.replace(problem=Problem.tree_unflatten(problem.system, (problem.box, spec))), chosen)
        )
    return runs


def _result(
    key: jax.Array, runner: Runner, state: LoopState, samples: int | None, has_details: bool
) -> tuple[Policy, dict[str, Setting]]:
    """A row's policy and columns. No column shows the details, but with them the count of rollouts is `refine`'s."""
    samples = samples or assess.default_samples(runner)
    runner.leave(state.num_rollouts)
    chosen = assess.choose(assess.generator(key), runner, state, samples)
    assessment = assess.assess(key, runner, state, chosen, samples)
    if has_details:
        assess.details(key, runner, state, chosen, assessment)
    count, fresh = int(state.num_rollouts) + runner.count, assessment.fresh
    columns: dict[str, Setting] = {"status": str(assessment.status), "rounds": state.round, "num_rollouts": count}
    for when, seen in (("before", fresh.before), ("after", fresh.after)):
        columns[f"failure_rate_{when}"] = (seen.score < 0).mean()
        columns[f"robustness_{when}"] = shown(seen.scores.min())
        columns[f"return_{when}"] = seen.total.mean()
    return chosen, columns | {"drift": fresh.drift}


def _lockstep_states(runs: list[_Run], mesh: Mesh | None) -> list[LoopState]:
    groups = collections.defaultdict(list)
    states: dict[int, LoopState] = {}
    for index, run in enumerate(runs):  # those with the same static settings run in lockstep
        groups[jax.tree.structure(run.algorithm)].append(index)
    for members in groups.values():
        chosen = [runs[index] for index in np.resize(members, batch.padded(len(members), mesh))]
        rows = [(jax.random.key_data(run.key), run.evaluator.problem.spec, run.algorithm) for run in chosen]
        stacked = _in_lockstep(chosen[0].evaluator, jax.tree.map(lambda *xs: np.stack(xs), *rows), mesh)
        states |= {index: jax.tree.map(lambda x, row=row: x[row], stacked) for row, index in enumerate(members)}
    return [states[index] for index in range(len(runs))]


@compiler.program("mesh")
def _in_lockstep(evaluator: Evaluator, rows: PyTree, mesh: Mesh | None) -> LoopState:
    def one(evaluator: Evaluator, row: PyTree) -> LoopState:
        (key, spec, algorithm), problem = row, evaluator.problem
        problem = Problem.tree_unflatten(problem.system, (problem.box, spec))
        return loop.run(jax.random.wrap_key_data(key), problem, evaluator.policy, algorithm)[0]

    share = jax.vmap(one, (None, 0))
    if mesh is None:
        return share(evaluator, rows)
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    states = jax.shard_map(share, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)(evaluator, rows)
    return jax.lax.with_sharding_constraint(states, NamedSharding(mesh, whole))
