"""Run folders: policy.onnx, report.json and report.html, with original.onnx, reward.npz and cells.npz where they
apply."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from dpr.errors import InputError, one_line, warn
from dpr.evaluate import identity
from dpr.policy import brax_checkpoint
from dpr.policy.files import load_policy, save_policy
from dpr.policy.policy import Policy
from dpr.repair.irl import Reward
from dpr.report import origin, record, reward_file
from dpr.types import Json, PathLike
from dpr.verification.cells import Cells
from dpr.workflows import checkpoint
from dpr.workflows.falsify import Falsification
from dpr.workflows.result import Refinement
from dpr.workflows.runs import Counterexample

CHECKPOINT = "checkpoint"
_DRAFT = ".dpr-draft"  # a run is written here in full, and then moved up
_REPORT = "report.json"
_REWARD = "reward.npz"
_POLICIES = ("policy.onnx", "original.onnx")


def check_unused(folder: Path, is_resumed: bool = False) -> None:
    """Refuse a folder that holds anything but the unfinished run that is being resumed."""
    if (folder / _REPORT).exists():
        raise InputError(f"'{folder}' holds a finished run, which is never overwritten; choose another folder")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"'{folder}' is a file, not a folder")
    own = _leftovers(folder) + [folder / CHECKPOINT] * checkpoint.is_own(folder / CHECKPOINT)
    if others := sorted(
        path.name for path in folder.iterdir() if path not in own and path.name not in checkpoint.LITTER
    ):
        shown = ", ".join(map(repr, others[:3])) + ", ..." * (len(others) > 3)
        raise InputError(f"'{folder}' is not empty: it has {shown}; choose another folder")
    if folder / CHECKPOINT in own and not is_resumed:
        raise InputError(f"'{folder}' is not empty: it has an unfinished run; choose another folder, or pass --resume")


def _leftovers(folder: Path) -> list[Path]:
    """What an interrupted `save_run` left: its draft, and the files that it had moved up, if they are unchanged."""
    if not (draft := folder / _DRAFT).is_dir():
        return []
    try:
        digests = json.loads((draft / _REPORT).read_bytes())["files"]
    except (OSError, ValueError):  # it was interrupted before it moved anything
        digests = {}
    return [path for path in folder.iterdir() if path.name in digests and digests[path.name] == _digest(path)] + [draft]


def _digest(path: Path) -> str:
    """Of a file, or of the files in a folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def save_run(result: record.Result, folder: PathLike, **notes: object) -> Path:
    """Write what `refine`, `falsify` or `verify` returned.

    The policy and the problem are saved as they were judged, whatever has changed since. report.json comes last, so a
    folder that has it is whole.

    Args:
        result: The result.
        folder: A new or empty folder. It may hold the run's own `checkpoint` folder.
        **notes: Anything to note in the report, such as `seed`.

    Returns:
        The folder's path.

    Example:
        >>> import dpr, tempfile
        >>> found = dpr.falsify(0, *dpr.tasks.load("cruise"), budget=200)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sorted(file.name for file in save_run(found, folder).iterdir())
        ['policy.onnx', 'report.html', 'report.json']
    """
    if not isinstance(result, record.Result):
        raise InputError(f"save_run takes the result of refine, falsify or verify, not a {type(result).__name__}")
    check_unused(folder := Path(folder).expanduser(), is_resumed=True)
    for path in _leftovers(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (draft := folder / _DRAFT).mkdir(parents=True)
    result = result.judged or result
    try:
        with jax.enable_x64(identity.is_x64(result.problem)):
            _write(result, draft, {**notes, "task_file": origin.relative(notes.get("task"), folder)})
        check_unused(folder, is_resumed=True)  # drawing takes a while, and the folder may have been used meanwhile
    except BaseException:
        shutil.rmtree(draft)
        raise
    for path in sorted(draft.iterdir(), key=lambda path: path.name == _REPORT):
        path.rename(folder / path.name)
    draft.rmdir()
    return folder


def _write(result: record.Result, folder: Path, notes: Json) -> None:
    from dpr.report import page  # matplotlib is slow to import

    policy = result.policy
    if policy is not None:
        save_policy(policy, folder / "policy.onnx")
    if isinstance(result, Refinement):
        save_policy(result.original, folder / "original.onnx")
        if result.learned is not None:
            reward_file.save(result.learned, folder / _REWARD)
        if isinstance(result.policy.apply.func, brax_checkpoint.Network):
            save_policy(result.policy, folder / "brax")
    verdict = (
        result.verdict if isinstance(result, Refinement) else None if isinstance(result, Falsification) else result
    )
    if verdict is not None:
        np.savez_compressed(folder / "cells.npz", proved=verdict.proof.proved, undecided=verdict.proof.undecided)
    data = record.record(result, {**notes, "discrete": bool(policy and policy.discrete)})
    (folder / "report.html").write_text(page.render(result, data), encoding="utf-8")
    data["files"] = {path.name: _digest(path) for path in sorted(folder.iterdir())}
    (folder / _REPORT).write_text(json.dumps(data, indent=1, allow_nan=False), encoding="utf-8")


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder, read back."""

    report: Json
    policy: Policy | None
    counterexamples: list[tuple[Policy | None, Counterexample]]  # each with the policy that it breaks
    cells: Cells | None  # proved and undecided, for `verify(..., cells=)`
    unconfirmed: list[tuple[Policy | None, Counterexample]]  # runs that failed in a batch, but not alone
    reward: Reward | None  # that a repair learned


def read_report(folder: Path) -> Json:
    """report.json alone. Unlike the policies, it reads the same whatever JAX's precision is."""
    if not (file := folder / _REPORT).exists():
        raise InputError(f"'{folder}' is not a finished run: it has no report.json")
    with _reading(folder):
        report = json.loads(file.read_bytes())
        if report["format"] > record.FORMAT:
            raise InputError(f"'{file}' has format {report['format']}; this dpr reads up to {record.FORMAT}")
    return report


def load_run(folder: PathLike, reward_model: nn.Module | None = None) -> Run:
    """Read a run folder of any format. A warning names a policy that is no longer the one that was judged.

    Args:
        folder: A folder that `save_run` or the command line wrote.
        reward_model: The repair's setting of that name, if it had one. Its reward cannot be read without it.

    Returns:
        The `report`, the `policy`, the `counterexamples`, the `cells` of a proof and the learned `reward`.

    Example:
        >>> import dpr, tempfile
        >>> found = dpr.falsify(0, *dpr.tasks.load("cruise"), budget=200)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     load_run(save_run(found, folder)).report["status"]
        'falsified'
    """
    report = read_report(folder := Path(folder).expanduser())
    with _reading(folder):
        digests = report.get("files", {})
        for name in (name for name in _POLICIES if name in digests and digests[name] != _digest(folder / name)):
            warn(f"'{folder / name}' has changed: the report is about another policy")
        if report["problem"].get("precision") == "float64" and not jax.config.read("jax_enable_x64"):
            message = f"the run in '{folder}' was made in float64; set JAX_ENABLE_X64=1, or its policy is rounded"
            warn(message)
        output = 0 if report["format"] == 1 else None  # later files name their action themselves
        paths = [folder / name for name in _POLICIES if (folder / name).exists()]
        policies = {path.name: load_policy(path, report["discrete"], output=output) for path in paths}
        examples = [
            (policies.get(entry["policy"]), record.counterexample(entry))
            for entry in report["counterexamples"] + report.get("unconfirmed", [])
        ]
        cells = None
        if report.get("verdict"):
            with open(folder / "cells.npz", "rb") as stream, np.load(stream, allow_pickle=False) as saved:
                cells = Cells(*np.concatenate([saved["proved"], saved["undecided"]], 1))
        reward = reward_file.load(folder / _REWARD, reward_model) if (folder / _REWARD).exists() else None
    count = len(report["counterexamples"])
    return Run(report, policies.get("policy.onnx"), examples[:count], cells, examples[count:], reward)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"the run in '{folder}' is truncated or damaged ({one_line(error)})") from None
