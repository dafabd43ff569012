"""Where a run folder's task file is. A project that is moved or copied has to find its own."""

import contextlib
import os
import shlex
from pathlib import Path

from dpr.errors import InputError, warn
from dpr.types import Json


def relative(task: object, folder: Path) -> str | None:
    """The path from a run folder to the file of a `file.py:name` task."""
    file = Path(str(task).rpartition(":")[0]).expanduser()
    with contextlib.suppress(ValueError):  # on Windows, another drive
        return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix() if file.is_file() else None
    return None


def task(report: Json, folder: Path) -> str:
    """The built-in name or the `file.py:name` of a stored run.

    The file is looked for where it was in relation to the folder. Only if it is not there, as when the folder has
    moved alone, is it looked for where it was on the machine.
    """
    if "task" not in report:
        raise InputError(f"the run in '{folder}' does not name its task; save it with task='file.py:name'")
    file, colon, name = report["task"].rpartition(":")
    if not colon:
        return name
    path = report.get("task_file") if report["format"] > 1 else _relative_in_command(report.get("command", ""), name)
    if path is not None and (beside := (folder.resolve() / path).resolve()).is_file():
        return f"{beside}:{name}"
    if not Path(file).expanduser().is_file():
        raise InputError(
            f"the task file of the run in '{folder}' is no longer at '{file}'; "
            f"name it yourself, as in: dpr verify FILE.py:{name} --policy {shlex.quote(str(folder / 'policy.onnx'))}"
        )
    if path is not None:
        warn(f"there is no task file at '{path}' from the run folder, so '{file}' is used")
    return report["task"]


def _relative_in_command(command: str, name: str) -> str | None:
    """Format 1 has only the task's absolute path, but its command has both paths as they were typed."""
    words = [part for word in shlex.split(command) for part in (word.split("=", 1) if word[:6] == "--out=" else [word])]
    file = next((word.rpartition(":")[0] for word in words if word.endswith(f".py:{name}")), None)
    out = words[words.index("--out") + 1] if "--out" in words else "runs/default"
    if file is None or any(os.path.isabs(path) or path.startswith("~") for path in (file, out)):
        return None
    return os.path.relpath(file, out)
