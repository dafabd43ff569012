"""Which tensors of an ONNX graph a repair may change: the weights and biases of its layers.

That is decided for each use of a tensor, because exporters merge equal constants: one stored zero may be both
a bias and the lower limit of the action.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from dpr.policy.onnx_program import array_of
from dpr.policy.onnx_wiring import FLOATS, LAYERS, SQUASHES, VIEWS, downstream, operands, upstream

type _Use = tuple[int, int]  # the position of a node in the graph, and of one of its inputs
type _Read = tuple[str, list[_Use]]  # an initialiser, and the chain of uses that takes it through any views to a node
_NORMALISER_STEPS = ("Add", "Sub", "Mul", "Div", "Clip", "Min", "Max", "Concat")


@dataclasses.dataclass(eq=False)
class _Layer:
    node: onnx.NodeProto
    weight: np.ndarray
    own: list[_Read]  # its weight, and its bias if the node has one
    added: list[_Read]  # a bias in an Add that follows

    @property
    def tensors(self) -> list[str]:
        return [name for name, _ in self.own + self.added]


def hoist_constants(model: onnx.ModelProto) -> None:
    """Turn Constant nodes into initialisers, so that weights are in one place whoever exported them."""
    graph = model.graph
    for position in [i for i, node in enumerate(graph.node) if node.op_type == "Constant"][::-1]:
        node, tensor = graph.node[position], None
        for attribute in node.attribute:
            if attribute.name == "value":
                tensor = attribute.t
            elif attribute.name.startswith(("value_float", "value_int")):
                dtype = np.float32 if "float" in attribute.name else np.int64
                tensor = numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(attribute), dtype))
        if tensor is not None:
            _store(model, tensor, node.output[0])
            del graph.node[position]


def layer_weights(model: onnx.ModelProto, output: str) -> list[str]:
    """The initialisers that are the weight or the bias of a layer on the way to the output."""
    return _trainable(model.graph, output)[0]


def separate_weights(model: onnx.ModelProto, output: str) -> list[str]:
    """Like `layer_weights`, but also give the model a frozen copy of each one that it uses for something else too."""
    names, uses = _trainable(model.graph, output)
    _freeze_other_uses(model, names, uses)
    return names


def _trainable(graph: onnx.GraphProto, output: str) -> tuple[list[str], set[_Use]]:
    nodes = list(graph.node)
    sources = upstream(nodes, output)
    layers = _find_layers(nodes, graph.initializer, sources)
    own = [layer for layer in layers if layer.node.output[0] in sources]
    trained = _without_scalings(own, [node for node in nodes if not sources.isdisjoint(node.output)])
    names = list(dict.fromkeys(name for layer in trained for name in layer.tensors))
    # Another output, such as a sampled action, may compute the same layer again, and should follow the repair.
    repeated = [layer for layer in layers if layer.node.output[0] not in sources and layer.tensors[0] in names]
    return names, {use for layer in trained + repeated for _, uses in layer.own + layer.added for use in uses}


def _find_layers(nodes: list[onnx.NodeProto], stored: Sequence[TensorProto], sources: set[str]) -> list[_Layer]:
    tensors = {tensor.name: tensor for tensor in stored if tensor.data_type in FLOATS}
    views: dict[str, _Read] = {name: (name, []) for name in tensors}
    unbiased: dict[str, _Layer] = {}
    layers = []
    for position, node in enumerate(nodes):
        op, inputs = node.op_type, operands(node)
        found = [(views[name][0], [*views[name][1], (position, i)]) for i, name in enumerate(inputs) if name in views]
        needs_bias = next((unbiased[name] for name in inputs if name in unbiased), None)
        if op in VIEWS and found:
            views[node.output[0]] = found[0]
        elif op in LAYERS and found:
            layers.append(_Layer(node, array_of(tensors[found[0][0]]), found, []))
            if len(found) == 1:
                unbiased[node.output[0]] = layers[-1]
        elif op in VIEWS and needs_bias:
            unbiased[node.output[0]] = needs_bias
        elif op == "Add" and needs_bias and (node.output[0] in sources) == (needs_bias.node.output[0] in sources):
            needs_bias.added += found
    return layers


def _without_scalings(layers: list[_Layer], nodes: list[onnx.NodeProto]) -> list[_Layer]:
    """Leave out the normalisers and output scales that are written as layers."""
    mixing = [layer for layer in layers if not _only_rescales(layer)]
    if len(mixing) == len(layers):
        return layers
    after_layer = downstream(nodes, (layer.node.output[0] for layer in layers))
    squashes = [node.output[0] for node in nodes if node.op_type in SQUASHES and node.output[0] in after_layer]
    squashed = downstream(nodes, squashes)
    activations = {node.op_type for node in nodes} - {*VIEWS, *_NORMALISER_STEPS}
    before_mixing = set().union(*(upstream(nodes, layer.node.output[0]) for layer in mixing))
    feeding = set().union(*(upstream(nodes, name, activations) for layer in mixing for name in layer.node.input))

    def is_narrow_layer(layer: _Layer) -> bool:
        """With a single input or output, a real layer can look like a scaling. Its place tells them apart."""
        result, weight = layer.node.output[0], layer.weight
        if weight.squeeze().ndim > 1 or np.count_nonzero(weight) > 1:
            return False
        if after_layer.isdisjoint(layer.node.input):  # a normaliser feeds a layer with no activation between them
            return result not in feeding
        return result in before_mixing or (result not in squashed and (len(layer.tensors) > 1 or weight.size > 1))

    real = [layer for layer in layers if layer in mixing or is_narrow_layer(layer)]
    # If there is no other layer, as in a diagonal gain, the scalings before the squash are the trainable weights.
    return real or [dataclasses.replace(layer, added=[]) for layer in layers if layer.node.output[0] not in squashed]


def _only_rescales(layer: _Layer) -> bool:
    """Whether each output is at most one input times a factor, and no input is used twice."""
    node, used = layer.node, layer.weight != 0
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type.endswith("Normalization") or not used.any():
        return False
    if node.op_type == "Einsum" and "equation" in attributes:
        terms, _, result = attributes["equation"].s.decode().replace(" ", "").replace(".", "").partition("->")
        if set(result) in [set(term) for term in terms.split(",")] and set(terms) - {","} == set(result):
            return True  # nothing is summed, so it is a product entry by entry
    if node.op_type == "Conv" and "group" in attributes and attributes["group"].i == len(used) == used.size:
        return True
    if sum(n > 1 for n in used.shape) > 2 or np.count_nonzero(used) > max(used.shape, default=1):
        return False
    matrix = np.atleast_2d(used.squeeze())
    return bool(matrix.sum(0).max() == matrix.sum(1).max() == 1)


def _freeze_other_uses(model: onnx.ModelProto, names: list[str], uses: set[_Use]) -> None:
    """Point every other use of these initialisers, or of a view of them, at a copy."""
    graph, nodes = model.graph, list(model.graph.node)
    views = {nodes[i].output[0]: i for i, _ in uses if nodes[i].op_type in VIEWS}
    shared = [(position, i) for position, node in enumerate(nodes) for i, name in enumerate(operands(node))
              if (name in names or name in views) and (position, i) not in uses]  # fmt: skip
    if not shared:
        return
    taken = {tensor.name for tensor in graph.initializer}.union(*(node.output for node in nodes))
    copies: dict[str, str] = {}
    added: dict[int, onnx.NodeProto] = {}

    def frozen(name: str) -> str:
        if name not in copies:
            copies[name] = f"{name}_frozen"
            while copies[name] in taken:
                copies[name] += "_"
            if name in views:
                view = added[views[name]] = onnx.NodeProto()
                view.CopyFrom(nodes[views[name]])
                view.name, view.input[0], view.output[0] = "", frozen(view.input[0]), copies[name]
            else:
                _store(model, next(tensor for tensor in graph.initializer if tensor.name == name), copies[name])
        return copies[name]

    for position, i in shared:
        nodes[position].input[i] = frozen(nodes[position].input[i])
    for position in sorted(added, reverse=True):
        graph.node.insert(position, added[position])


def _store(model: onnx.ModelProto, tensor: TensorProto, name: str) -> None:
    copy = model.graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
    model.ir_version = max(model.ir_version, 4)  # earlier versions list every initialiser as an input
