"""Finding the problem that a command names: a built-in task, `file.py:name`, or an earlier run's folder."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

from dpr import tasks
from dpr.errors import InputError, one_line, unknown_name
from dpr.policy.files import as_onnx, load_policy
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.report.folder import Run, load_run
from dpr.workflows.checks import as_policy


@dataclasses.dataclass(frozen=True)
class Source:
    problem: Problem
    policy: Policy | None
    task: str  # a name or an absolute `file.py:name`
    spec: str | None  # the text that replaces the task's own
    run: Run | None = None

    @property
    def name(self) -> str:
        return self.task.rpartition(":")[2]


def find(task: str, policy_file: str | None = None, spec: str | None = None, discrete: bool = False) -> Source:
    run = None
    if task not in tasks.NAMES and Path(task).is_dir():
        run = load_run(task)
        if "task" not in run.report:
            raise InputError(f"the run in '{task}' does not name its task; save it with task='file.py:name'")
        task, spec = run.report["task"], run.report.get("spec") if spec is None else spec
    file, colon, name = task.rpartition(":")
    if colon:
        task = f"{Path(file).expanduser().resolve()}:{name}"
    elif task.endswith(".py"):
        raise InputError(f"name the problem in the file too, as in {task}:problem")
    problem, policy = _import(Path(file).expanduser(), name) if colon else tasks.load(task)
    problem = problem if spec is None else problem.replace(spec=spec)
    policy = run.policy if run else policy
    if policy_file is not None:
        policy = load_policy(policy_file, discrete or getattr(policy, "discrete", False))
    policy = as_policy(problem, policy)
    if policy is not None:
        as_onnx(policy)  # a policy that cannot be saved is refused now, not after the work
    return Source(problem, policy, task, spec, run)


def _import(file: Path, name: str) -> tuple[Problem, Any]:
    """`name` is a problem, a (problem, policy) pair, or a function that returns either."""
    spec = importlib.util.spec_from_file_location(f"dpr_task_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no Python file '{file}'")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # as when the file is run, its neighbours can be imported
    try:
        spec.loader.exec_module(module)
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
