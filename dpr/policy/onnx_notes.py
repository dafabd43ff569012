"""What dpr notes in the metadata of a model that it saves, so that the file alone gives the same policy again."""

import json
import zlib
from typing import NamedTuple

import onnx

from dpr.errors import InputError, one_line

_KEY = "dpr.policy"


class Notes(NamedTuple):
    output: str
    discrete: bool = False  # whether the action is an index: the output's argmax, unless it is one already
    shape: tuple[int, ...] | None = None  # of the output for one observation; None drops the axes of length 1
    weights: tuple[str, ...] | None = None  # the trainable initialisers; None leaves them to be found


def write_notes(model: onnx.ModelProto, notes: Notes) -> None:
    model.metadata_props.add(key=_KEY, value=json.dumps({**notes._asdict(), "wiring": _graph_checksum(model)}))


def take_notes(model: onnx.ModelProto) -> Notes | None:
    """Remove the notes from a model and return them.

    Other tools keep the metadata when they edit a graph. So the notes are dropped if their output is gone, and their
    list of weights is dropped if the nodes have changed.
    """
    position = next((i for i, entry in enumerate(model.metadata_props) if entry.key == _KEY), None)
    if position is None:
        return None
    try:
        fields = json.loads(model.metadata_props.pop(position).value)
        shape = None if fields["shape"] is None else tuple(map(int, fields["shape"]))
        is_current = fields["weights"] is not None and fields["wiring"] == _graph_checksum(model)
        notes = Notes(
            fields["output"], bool(fields["discrete"]), shape, tuple(fields["weights"]) if is_current else None
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"the ONNX metadata '{_KEY}' is damaged ({one_line(error)}): save the policy again") from None
    return notes if any(value.name == notes.output for value in model.graph.output) else None


def _graph_checksum(model: onnx.ModelProto) -> int:
    return zlib.crc32(json.dumps([[node.op_type, *node.input, *node.output] for node in model.graph.node]).encode())
