"""Checkpoints between rounds. Orbax commits a step by renaming it, so a kill leaves the last one whole."""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dpr.errors import InputError, one_line
from dpr.evaluate import fingerprint, identity
from dpr.evaluate.program import Program
from dpr.evaluate.snapshot import freeze
from dpr.evidence.state import LoopState, Round
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.types import Json, PyTree

FORMAT = 2
MARKER = "dpr-checkpoint"  # an empty file that claims the folder before the first step is whole
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what a file browser leaves in a folder that it shows
_IN_A_STEP = {"arrays", "notes", "_CHECKPOINT_METADATA", "commit_success.txt"}


class Contents(NamedTuple):
    """An array is stored under its path here, such as `state.best.round`."""

    state: LoopState
    rounds: Round


def fingerprints(key: jax.Array, problem: Problem, policy: Policy, settings: PyTree) -> dict[str, str]:
    """Digests of all that a run depends on."""

    def digest(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    problem, frozen = freeze(problem, policy)
    assert frozen is not None
    decide = Program(Policy.__call__, frozen, frozen.example, inline=True)
    static = fingerprint.ADDRESS.sub("", str(jax.tree.structure(settings)))
    return {
        "seed": hashlib.sha256(np.asarray(jax.random.key_data(key)).tobytes()).hexdigest(),
        "problem": digest(identity.describe(problem), fingerprint.of_arrays(problem)),
        "policy": digest(decide.fingerprint[:2], fingerprint.of_arrays(frozen)),
        "configuration": digest(static, fingerprint.of_arrays(settings)),
    }


def is_own(folder: Path) -> bool:
    """Whether the folder is empty or was made by `Checkpoints`, with nothing of the user's that looks like a step."""
    if not folder.is_dir():
        return False
    names = {path.name for path in folder.iterdir()}
    steps = [folder / name for name in sorted(filter(str.isdecimal, names), key=int)]
    if not all(step.is_dir() and {path.name for path in step.iterdir()} <= _IN_A_STEP | LITTER for step in steps):
        return False
    if MARKER in names or names <= LITTER:
        return True
    try:  # format 1 has no marker, but its notes tell
        return json.loads((steps[-1] / "notes" / "metadata").read_bytes()).keys() >= {"format", "identity"}
    except (IndexError, OSError, ValueError, AttributeError):
        return False


@dataclasses.dataclass(frozen=True)
class Saved:
    """The latest step of a checkpoint."""

    folder: Path
    arrays: dict[str, np.ndarray]
    notes: Json
    is_trusted: bool  # whether it is known to be about the present problem, so that its results still hold

    def damaged(self, cause: str) -> InputError:
        return InputError(f"the checkpoint in '{self.folder}' is damaged ({cause})")

    def array(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            raise self.damaged(f"the array '{name}' is missing")
        return self.arrays[name]

    def note(self, name: str) -> Any:
        if name not in self.notes:
            raise self.damaged(f"the note '{name}' is missing")
        return self.notes[name]

    def tree(self, like: Contents) -> Contents:
        """The arrays, which have to be shaped as `like`, with a row of its `rounds` for each round."""

        def read(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            name = _name(path)
            shape = (len(self.array("rounds.is_run")), *leaf.shape) if name.startswith("rounds.") else leaf.shape
            array = self.array(name) if leaf.size else np.zeros(shape, leaf.dtype)  # Orbax stores no empty array
            if (array.shape, array.dtype) != (shape, leaf.dtype):
                raise self.damaged(f"'{name}' is {array.dtype}{list(array.shape)}, not {leaf.dtype}{list(shape)}")
            return array

        return jax.tree.map_with_path(read, like)


@dataclasses.dataclass
class Checkpoints:
    """A folder that holds one run: its arrays by name, and a little JSON."""

    folder: Path
    identity: dict[str, str]
    problem: Json  # its description, to say how another differs
    is_transparent: bool  # whether `identity` covers all of the simulator and the policy

    @classmethod
    def of(cls, folder: Path, key: jax.Array, problem: Problem, policy: Policy, settings: PyTree) -> "Checkpoints":
        """Orbax deletes old steps, so a folder with anything of the user's in it is refused."""
        if folder.exists() and not is_own(folder):
            raise InputError(f"'{folder}' is neither empty nor a checkpoint of dpr's; choose another folder")
        frozen = freeze(problem, policy)
        digests = fingerprints(key, problem, policy, settings)
        return cls(folder, digests, identity.describe(frozen.problem), identity.is_transparent(frozen))

    def _manager(self) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(os.path.abspath(self.folder), options=options)

    def save(self, tree: Contents, notes: Json) -> None:
        """From a thread, so that Ctrl-C waits for the write and does not leave Orbax's own threads stranded."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(self._write, tree, notes).result()

    def _write(self, tree: Contents, notes: Json) -> None:
        import orbax.checkpoint as ocp

        arrays = {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}
        origin = {"identity": self.identity, "problem": self.problem, "versions": identity.tracing_versions()}
        notes = {"format": FORMAT, **origin, "names": list(arrays), **notes}
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / MARKER).touch()
        with self._manager() as manager:
            parts = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(notes))
            try:
                manager.save((manager.latest_step() or 0) + 1, args=parts)
            except ValueError as error:  # how TensorStore reports a full disk
                raise OSError(f"cannot write a checkpoint in '{self.folder}' ({one_line(error)})") from error

    def load(self) -> Saved | None:
        """The latest step, or None if there is none yet. One that is known to be of another run is refused."""
        import orbax.checkpoint as ocp

        with self._manager() as manager:
            if (step := manager.latest_step()) is None:
                return None
            try:
                parts = manager.restore(
                    step, args=ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), notes=ocp.args.JsonRestore())
                )
            except Exception as error:  # Orbax and TensorStore raise plain Exception and ValueError
                raise InputError(f"the checkpoint in '{self.folder}' is damaged ({one_line(error)})") from None
        saved = Saved(self.folder, parts["arrays"], parts["notes"], False)
        if saved.note("format") > FORMAT:
            raise InputError(f"the checkpoint in '{self.folder}' was written by a newer dpr")
        # Digests of traced programs can be compared only if the same software made them. Format 1 names none.
        is_comparable = saved.notes.get("versions") == identity.tracing_versions()
        for name in self.identity if is_comparable else ["seed"]:
            if saved.note("identity").get(name) != self.identity[name]:
                changes = identity.differences(saved.note("problem"), self.problem) if name == "problem" else []
                how = f" ({'; '.join(changes)})" if changes else ""
                raise InputError(f"cannot resume from '{self.folder}': it was made with another {name}{how}")
        return dataclasses.replace(saved, is_trusted=is_comparable and self.is_transparent)


def _name(path: jax.tree_util.KeyPath) -> str:
    """Such as `state.params.dense%2Fbias`: the name of a weight may have any character in it."""
    parts = (jax.tree_util.keystr((part,), simple=True) for part in path)
    return ".".join(urllib.parse.quote(part, safe="").replace(".", "%2E") for part in parts)
