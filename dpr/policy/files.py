"""Policies on disk."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from dpr.errors import InputError, one_line
from dpr.policy import brax_checkpoint
from dpr.policy.onnx_export import to_onnx
from dpr.policy.onnx_graph import Graph, dims, from_onnx
from dpr.policy.policy import Policy

_OLDEST_RUNNABLE_OPSET = 7  # for onnxruntime


def load_policy(path: str | os.PathLike[str], discrete: bool = False, *, output: str | None = None) -> Policy:
    """Read an ONNX file, or the folder of a Brax PPO checkpoint.

    With `discrete=True` the outputs are logits and the action is their argmax; a graph that ends in ArgMax
    needs no telling. `output` names the action in a graph with several outputs, by default the first.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"the policy file '{path}' does not exist")
    if path.is_dir():
        return brax_checkpoint.load(path)
    try:
        model = onnx.load(path, format="protobuf")
        if not model.graph.output or not model.opset_import:
            raise DecodeError("the model is incomplete")
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"'{path}' is truncated or is not an ONNX file ({one_line(error)})") from None
    return from_onnx(model, discrete, output)


def save_policy(policy: Policy, path: str | os.PathLike[str], obs: Any = None) -> None:
    """Write a policy as ONNX, or as a Brax checkpoint if it came from one and `path` does not end in .onnx.

    A policy that came from ONNX keeps its graph, names and shapes. Any other function is traced, on the
    example observation `obs`; policies returned by `refine` and `train` need none.
    """
    path = Path(path).expanduser()
    if isinstance(policy.apply.func, brax_checkpoint.Network) and path.suffix != ".onnx":
        brax_checkpoint.save(policy, path)
        return
    data = as_onnx(policy, obs).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # a failed write leaves the old file whole
        (draft := Path(scratch, path.name)).write_bytes(data)
        draft.replace(path)


def as_onnx(policy: Policy, obs: Any = None) -> onnx.ModelProto:
    """The ONNX model that `save_policy` writes."""
    graph = policy.apply.func
    if isinstance(graph, Graph):
        opset = max(entry.version for entry in graph.model.opset_import if entry.domain in ("", "ai.onnx"))
        if opset >= _OLDEST_RUNNABLE_OPSET:
            return graph.filled(policy.params)
        sizes = {value.name: math.prod(n for n in dims(value) if isinstance(n, int)) for value in graph.inputs}
        output = next(value for value in graph.model.graph.output if value.name == graph.output)
        example = {name: np.zeros(size, np.float32) for name, size in sizes.items()}
        return to_onnx(policy, example, (sorted(graph.inputs, key=lambda value: value.name), output))
    obs = policy.example if obs is None else obs
    if obs is None:
        raise InputError("save_policy needs an example observation to trace this policy: pass obs=")
    return to_onnx(policy, obs)
