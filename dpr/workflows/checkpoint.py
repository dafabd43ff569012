"""Checkpoints between rounds. Orbax commits a step by renaming it, so a kill leaves the last one whole."""

import concurrent.futures
import dataclasses
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpr.errors import InputError, one_line
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import outcome

FORMAT = 1


def fingerprints(key: jax.Array, problem: Problem, policy: Policy, settings: Any) -> dict[str, str]:
    """Digests of what a run depends on. The simulator is identified by its traced program and its constants."""

    def digest(text: Any, tree: Any) -> str:
        value = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+| at \S+:\d+", "", str(text)).encode())
        for leaf in jax.tree.leaves(tree):
            is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            value.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
        return value.hexdigest()

    program = jax.make_jaxpr(outcome)(problem, policy, problem.box.low, key)
    return {
        "seed": digest("", key),
        "policy": digest(policy.discrete, policy),
        "problem": digest((problem.spec, problem.box.shapes, program), (problem, program.consts)),
        "configuration": digest(jax.tree.structure(settings), settings),
    }


@dataclasses.dataclass
class Checkpoints:
    """The arrays of a pytree, with a little JSON, in a folder that holds one run."""

    folder: Path
    identity: dict[str, str]

    def _manager(self) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(os.path.abspath(self.folder), options=options)

    def save(self, tree: Any, notes: dict[str, Any]) -> None:
        """From a thread, so that Ctrl-C waits for the write and does not leave Orbax's own threads stranded."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(self._write, tree, notes).result()

    def _write(self, tree: Any, notes: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp

        arrays = {str(i): np.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(tree)) if leaf.size}
        notes = {"format": FORMAT, "identity": self.identity, **notes}
        with self._manager() as manager:
            parts = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(notes))
            try:
                manager.save((manager.latest_step() or 0) + 1, args=parts)
            except ValueError as error:  # how TensorStore reports a full disk
                raise OSError(f"cannot write a checkpoint in '{self.folder}' ({one_line(error)})") from error

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The latest tree, shaped as `like` but for the length of its arrays, or None if there is none yet."""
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
        if parts["notes"]["format"] > FORMAT:
            raise InputError(f"the checkpoint in '{self.folder}' was written by a newer dpr")
        for name, digest in self.identity.items():
            if parts["notes"]["identity"][name] != digest:
                raise InputError(f"cannot resume from '{self.folder}': it was made with another {name}")
        leaves, structure = jax.tree.flatten(like)
        arrays = [parts["arrays"].get(str(i), np.zeros(leaf.shape, leaf.dtype)) for i, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, arrays), parts["notes"]
