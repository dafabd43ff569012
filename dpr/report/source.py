"""Finding the problem that a command names: a built-in task, `file.py:name`, or an earlier run's folder."""

import dataclasses
import sys
import types
from pathlib import Path
from typing import Any

from dpr import stl, tasks
from dpr.errors import InputError, one_line, unknown_name, warn
from dpr.evaluate import identity
from dpr.evaluate.snapshot import freeze
from dpr.policy.files import as_onnx, load_policy
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.report import origin, record
from dpr.report.folder import Run, load_run, read_report
from dpr.types import Json


@dataclasses.dataclass(frozen=True)
class Source:
    problem: Problem  # frozen, as the policy is
    policy: Policy | None
    task: str  # a name or an absolute `file.py:name`
    spec: str | None  # the text that replaces the task's own
    run: Run | None = None
    differences: tuple[str, ...] = ()  # from the problem that the run's report is about

    @property
    def name(self) -> str:
        return self.task.rpartition(":")[2]


def find(
    task: str,
    policy_file: str | None = None,
    spec: str | None = None,
    discrete: bool = False,
    output: str | None = None,
) -> Source:
    folder = Path(task) if task not in tasks.NAMES and Path(task).is_dir() else None
    if folder is not None:
        report = read_report(folder)
        task = origin.task(report, folder)
        spec = _as_meant(report.get("spec"), report) if spec is None else spec
    file, colon, name = task.rpartition(":")
    if colon:
        task = f"{Path(file).expanduser().resolve()}:{name}"
    elif task.endswith(".py"):
        raise InputError(f"name the problem in the file too, as in {task}:problem")
    problem, policy = _import(Path(file).expanduser(), name) if colon else tasks.load(task)
    run = None if folder is None else load_run(folder)  # only now, because the task file may turn float64 on
    problem = problem if spec is None else problem.replace(spec=spec)
    policy = run.policy if run else policy
    if policy_file is not None:
        policy = load_policy(policy_file, discrete or getattr(policy, "discrete", False), output=output)
    problem, policy = freeze(problem, policy)
    if policy is not None:
        as_onnx(policy)  # a policy that cannot be saved is refused now, not after the work
    differences = _differences(run.report, problem, task) if run else ()
    for line in differences:
        warn(line)
    return Source(problem, policy, task, spec, run, differences)


def _as_meant(spec: str | None, report: Json) -> str | None:
    """A stored rule in today's language. In format 1, a window to `inf` ended with the run."""
    return stl.inf_as_end(spec) if spec is not None and report["format"] == 1 else spec


def _differences(report: Json, problem: Problem, task: str) -> tuple[str, ...]:
    then = report["problem"] | {"spec": _as_meant(report["problem"]["spec"], report)}
    now = record.plain(identity.describe(problem))
    lines = [f"the report is about another problem than {task}: {line}" for line in identity.differences(then, now)]
    made_with = {name: report["versions"][name] for name in identity.tracing_versions()}
    if then.get("functions", now["functions"]) != now["functions"] and made_with != identity.tracing_versions():
        versions = " and ".join(map(" ".join, made_with.items()))
        lines.append(f"the report was made with {versions}, which may trace the same code differently")
    return tuple(lines)


def _import(file: Path, name: str) -> tuple[Problem, Any]:
    """`name` is a problem, a (problem, policy) pair, or a function that returns either."""
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"there is no Python file '{file}'")
    module = sys.modules[f"dpr_task_{file.stem}"] = types.ModuleType(f"dpr_task_{file.stem}")
    module.__file__ = str(file.resolve())
    sys.path.insert(0, str(file.resolve().parent))  # as when the file is run, its neighbours can be imported
    try:
        # From the source: Python's cache of bytecode misses an edit that keeps the size, made within a second.
        exec(compile(file.read_bytes(), module.__file__, "exec"), vars(module))
        if not hasattr(module, name):
            raise unknown_name("name", name, [key for key in vars(module) if not key.startswith("_")])
        value = getattr(module, name)
        value = value() if callable(value) else value
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"'{file}' fails: {one_line(error)}") from error
    pair = value if isinstance(value, tuple | list) else (value, None)
    if len(pair) != 2 or not isinstance(pair[0], Problem):
        raise InputError(
            f"'{name}' in '{file}' must be a Problem or a (problem, policy) pair, not a {type(value).__name__}"
        )
    return pair[0], pair[1]
