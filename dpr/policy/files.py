"""Policies on disk."""

import tempfile
from pathlib import Path

import jax
import onnx
from google.protobuf.message import DecodeError

from dpr.errors import InputError, as_input_error
from dpr.garbage import seldom_collected
from dpr.policy import brax_checkpoint
from dpr.policy.onnx_check import check
from dpr.policy.onnx_export import to_onnx
from dpr.policy.onnx_graph import Graph, from_onnx
from dpr.policy.onnx_ops import dtype_of
from dpr.policy.onnx_opsets import opset_of
from dpr.policy.policy import Policy, shapes_of
from dpr.types import Observation, PathLike

_READ_ERRORS = (DecodeError, OSError, ValueError, onnx.checker.ValidationError)
_OLDEST_RUNNABLE_OPSET = 7  # for onnxruntime


def load_policy(path: PathLike, discrete: bool = False, *, output: str | int | None = None) -> Policy:
    """Read a policy from an ONNX file, or from the folder of a Brax PPO checkpoint.

    A file that dpr saved records `discrete` and `output`, so neither has to be given again.

    Args:
        path: The file or folder. Of a folder with several checkpoint steps, the latest is read.
        discrete: Whether the ONNX outputs are logits, whose argmax is the action. A graph that ends in ArgMax gives
            its index either way.
        output: The name or position of the ONNX output that is the action. By default dpr looks for the deterministic
            action, and raises an error if it is in doubt.

    Returns:
        The policy. The weights and biases of its layers are trainable, and all else is frozen.

    Raises:
        InputError: If the file is missing or damaged, or uses something that dpr does not support, or if
            `discrete` or `output` is given for a Brax checkpoint.

    Example:
        >>> import dpr, pathlib
        >>> policy = dpr.load_policy(pathlib.Path(dpr.__file__).parent / "tasks/policies/cartpole.onnx", discrete=True)
        >>> policy.discrete
        True
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"the policy file '{path}' does not exist")
    if path.is_dir():
        if discrete or output is not None:
            raise InputError(
                f"'{path}' is a folder, and a Brax checkpoint has one continuous action; "
                f"leave out {'discrete' if discrete else 'output'}, which applies only to an ONNX file"
            )
        return brax_checkpoint.load(path)
    with as_input_error(f"'{path}' is truncated or is not an ONNX file", *_READ_ERRORS):
        model = onnx.load(path, format="protobuf")
        if not model.graph.output or not model.opset_import:
            raise DecodeError("the model is incomplete")
    return from_onnx(model, discrete, output)


@seldom_collected()
def save_policy(policy: Policy, path: PathLike, obs: Observation = None) -> None:
    """Write a policy as ONNX, or as a Brax checkpoint if it came from one and `path` does not end in .onnx.

    A policy that came from ONNX keeps its graph, names and shapes. Any other function is traced. An ONNX model is
    compared with the policy before it is written.

    Args:
        policy: The policy.
        path: Where to write. An ONNX file is replaced, but a checkpoint is never overwritten.
        obs: An example observation to trace the policy on. It is not needed for a policy that came from a file, that
            has an `example`, or that `refine` or `train` returned.

    Raises:
        InputError: If the policy cannot be written as ONNX, or the model would differ from it. Nothing is written.

    Example:
        >>> import dpr, numpy as np, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     dpr.save_policy(dpr.Policy(lambda gain, obs: gain * obs, 2.0), f"{folder}/gain.onnx", np.ones(1))
        ...     dpr.load_policy(f"{folder}/gain.onnx")
        Policy(1 trainable weights)
    """
    path = Path(path).expanduser()
    if isinstance(_function_of(policy), brax_checkpoint.Network) and path.suffix != ".onnx":
        brax_checkpoint.save(policy, path)
        return
    data = as_onnx(policy, obs).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # a failed write leaves the old file intact
        (draft := Path(scratch, path.name)).write_bytes(data)
        draft.replace(path)


def as_onnx(policy: Policy, obs: Observation = None) -> onnx.ModelProto:
    """The ONNX model that `save_policy` writes, checked against the policy."""
    graph = _function_of(policy)
    if isinstance(graph, Graph):
        model = graph.to_model(policy.params, policy.discrete)
        if opset_of(model) < _OLDEST_RUNNABLE_OPSET:
            with jax.enable_x64(True):  # so that float64 weights keep their precision
                model = to_onnx(from_onnx(model), _declared_example(graph), like=graph)
        obs = _declared_example(graph)
    else:
        obs = policy.example if obs is None else shapes_of(obs)
        if obs is None:
            raise InputError("save_policy needs an example observation to trace this policy: pass obs=")
        model = to_onnx(policy, obs)
    check(model, policy, obs)
    return model


def _function_of(policy: Policy) -> object:
    if not isinstance(policy, Policy):
        raise InputError(f"expected a dpr.Policy, not a {type(policy).__name__}; wrap it as Policy(apply, params)")
    return policy.apply.func


def _declared_example(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    inputs = graph.program.inputs
    return {name: jax.ShapeDtypeStruct(each.shape, dtype_of(each.element_type)) for name, each in inputs.items()}
