"""Policies on disk."""

import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import onnx
from google.protobuf.message import DecodeError

from dpr.errors import InputError, one_line
from dpr.policy import brax_checkpoint
from dpr.policy.onnx_check import check
from dpr.policy.onnx_export import to_onnx
from dpr.policy.onnx_graph import Graph, from_onnx
from dpr.policy.onnx_ops import dtype_of
from dpr.policy.onnx_opsets import opset_of
from dpr.policy.policy import Policy, shapes_of

_OLDEST_RUNNABLE_OPSET = 7  # for onnxruntime


def load_policy(path: str | os.PathLike[str], discrete: bool = False, *, output: str | int | None = None) -> Policy:
    """Read an ONNX file, or the folder of a Brax PPO checkpoint.

    With `discrete=True` the outputs are logits and the action is their argmax; a graph that ends in ArgMax
    needs no telling. Of several outputs, the deterministic action is found by itself; if that is in doubt,
    `output` gives its name or its position. A file that dpr saved remembers both.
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
    example observation `obs`; policies returned by `refine` and `train` need none. The model is compared
    with the policy first, and nothing is written if they differ.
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
    """The ONNX model that `save_policy` writes, checked against the policy."""
    if not isinstance(policy, Policy):
        raise InputError(f"expected a dpr.Policy, not a {type(policy).__name__}; wrap it as Policy(apply, params)")
    graph = policy.apply.func
    if isinstance(graph, Graph):
        model = graph.filled(policy.params, policy.discrete)
        if opset_of(model) < _OLDEST_RUNNABLE_OPSET:
            with jax.enable_x64(True):  # so that float64 weights stay whole
                model = to_onnx(from_onnx(model), _declared_example(graph), like=graph)
        obs = _declared_example(graph)
    else:
        obs = policy.example if obs is None else shapes_of(obs)
        if obs is None:
            raise InputError("save_policy needs an example observation to trace this policy: pass obs=")
        model = to_onnx(policy, obs)
    check(model, policy, obs)
    return model


def _declared_example(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    inputs = graph.program.inputs
    return {name: jax.ShapeDtypeStruct(each.shape, dtype_of(each.element_type)) for name, each in inputs.items()}
