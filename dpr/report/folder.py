"""Run folders: policy.onnx, report.json and report.html, with original.onnx and cells.npz where they apply."""

import dataclasses
import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dpr.errors import InputError, one_line
from dpr.policy import brax_checkpoint
from dpr.policy.files import load_policy, save_policy
from dpr.policy.policy import Policy
from dpr.report import record
from dpr.verification.cells import Cells
from dpr.workflows.falsify import Falsification
from dpr.workflows.result import Refinement
from dpr.workflows.runs import Counterexample

CHECKPOINT = "checkpoint"


def check_unused(folder: Path, is_resumed: bool = False) -> None:
    """Refuse a folder that holds anything but the unfinished run that is being resumed."""
    if (folder / "report.json").exists():
        raise InputError(f"'{folder}' holds a finished run, which is never overwritten; choose another folder")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"'{folder}' is a file, not a folder")
    if folder.exists() and any(folder.iterdir()) and not (is_resumed and (folder / CHECKPOINT).is_dir()):
        hint = ", or pass --resume" if (folder / CHECKPOINT).is_dir() else ""
        raise InputError(f"'{folder}' is not empty; choose another folder{hint}")


def save_run(result: record.Result, folder: str | os.PathLike[str], **origin: Any) -> Path:
    """Write what `refine`, `falsify` or `verify` returned. Keywords, such as `seed`, are noted in the report.

    The folder must be new or empty, but for the run's own `checkpoint` folder. report.json comes last, so a
    folder that has it is whole.
    """
    from dpr.report import page  # matplotlib is slow to import

    check_unused(folder := Path(folder).expanduser(), is_resumed=True)
    folder.mkdir(parents=True, exist_ok=True)
    policy = result.policy
    if policy is not None:
        save_policy(policy, folder / "policy.onnx")
    if isinstance(result, Refinement):
        save_policy(result.original, folder / "original.onnx")
        if isinstance(result.policy.apply.func, brax_checkpoint.Network) and not (folder / "brax").exists():
            save_policy(result.policy, folder / "brax")
    verdict = (
        result.verdict if isinstance(result, Refinement) else None if isinstance(result, Falsification) else result
    )
    if verdict is not None:
        np.savez_compressed(folder / "cells.npz", proved=verdict.proof.proved, undecided=verdict.proof.undecided)
    data = record.record(result, {"discrete": bool(policy and policy.discrete), **origin})
    (folder / "report.html").write_text(page.render(result, data), encoding="utf-8")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (draft := Path(scratch, "report.json")).write_text(
            json.dumps(data, indent=1, allow_nan=False), encoding="utf-8"
        )
        draft.replace(folder / "report.json")
    return folder


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder, read back."""

    report: dict[str, Any]
    policy: Policy | None
    counterexamples: list[tuple[Policy | None, Counterexample]]  # each with the policy that it breaks
    cells: Cells | None  # proved and undecided, for `verify(..., cells=)`


def load_run(folder: str | os.PathLike[str]) -> Run:
    folder = Path(folder).expanduser()
    if not (file := folder / "report.json").exists():
        raise InputError(f"'{folder}' is not a finished run: it has no report.json")
    try:
        report = json.loads(file.read_bytes())
        if report["format"] > record.FORMAT:
            raise InputError(f"'{file}' has format {report['format']}; this dpr reads up to {record.FORMAT}")
        paths = [folder / name for name in ("policy.onnx", "original.onnx")]
        policies = {path.name: load_policy(path, report["discrete"]) for path in paths if path.exists()}
        examples = [
            (policies.get(entry["policy"]), record.counterexample(entry)) for entry in report["counterexamples"]
        ]
        cells = None
        if report.get("verdict"):
            with open(folder / "cells.npz", "rb") as stream, np.load(stream, allow_pickle=False) as saved:
                cells = Cells(*np.concatenate([saved["proved"], saved["undecided"]], 1))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"the run in '{folder}' is truncated or damaged ({one_line(error)})") from None
    return Run(report, policies.get("policy.onnx"), examples, cells)
