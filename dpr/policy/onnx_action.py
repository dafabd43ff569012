"""Finds which output of an ONNX graph is the action.

Exporters also write version numbers, value estimates, log-probabilities, samples and recurrent states. The action
depends on the observation and draws no random numbers. Among the outputs that meet both conditions, the choice goes by
name, and failing that by the structure of the graph. If it is still unclear, the error lists the outputs.
"""

import dataclasses
import enum
import math
import re

import onnx

from dpr.errors import InputError, unknown_name
from dpr.policy.onnx_wiring import FLOATS, LAYERS, SQUASHES, VIEWS, dims, downstream, inputs_of, needed, upstream

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")

_CRITIC_WORDS = {"value", "values", "vf", "critic", "baseline"}
_SPREAD_WORDS = {"std", "stds", "stddev", "logstd", "sigma", "sigmas", "var", "variance", "logvar", "entropy"}
_INTERNAL_WORDS = {"state", "states", "hidden", "memory", "recurrent", "features", "latent", "mask", "masks"}
_SCORE_WORDS = {"logits", "logit", "scores", "q", "qvalues", "prob", "probs", "probabilities", "logp", "logprob",
                "logprobs", "neglogp", "neglogpacs", "dist"}  # fmt: skip
_MEAN_WORDS = {"mu", "mus", "mean", "means", "loc", "pi", "policy", "actor"}
_ACTION_WORDS = {"action", "actions", "act", "control", "controls"}


class _Role(enum.IntEnum):
    """What an output's name suggests that it is, from the least to the most likely to be the action."""

    OTHER = enum.auto()
    UNNAMED = enum.auto()
    SCORES = enum.auto()
    MEAN = enum.auto()
    ACTION = enum.auto()
    DETERMINISTIC = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Output:
    name: str
    role: _Role
    is_observed: bool  # whether it depends on an input
    is_random: bool
    is_number: bool  # whether it is one real number, as a value or a log-probability is
    origin: str  # the tensor of which it is a view
    sources: set[str]  # every tensor whose values reach it
    layers: set[str]  # the results of its last layers
    tail: set[str]  # the operators that follow those

    @property
    def looks_like_critic(self) -> bool:
        return self.is_number and self.tail.isdisjoint(SQUASHES)

    def is_log_probability_of(self, other: "_Output") -> bool:
        is_summed = not self.tail.isdisjoint(("ReduceSum", "GatherElements"))
        return self.is_number and is_summed and bool(self.layers & other.layers)

    def continues(self, other: "_Output") -> bool:
        """Whether it is computed from the other, as a squashed action is from its mean."""
        return other.origin in self.sources and other.origin != self.origin


def find_action(model: onnx.ModelProto, output: str | int | None) -> str:
    """The name of the action. `output` is the user's choice, by name or by position."""
    graph = model.graph
    names = [value.name for value in graph.output]
    if isinstance(output, int):
        if not -len(names) <= output < len(names):
            raise InputError(f"there is no ONNX output number {output}: the outputs are {', '.join(names)}")
        return names[output]
    if output is not None:
        if output not in names:
            raise unknown_name("ONNX output", str(output), names)
        return output
    observed = downstream(graph.node, (value.name for value in inputs_of(graph)))
    if len(names) == 1 and names[0] in observed:
        return names[0]
    sampled = downstream(graph.node, (name for node in graph.node if node.op_type in _RANDOM for name in node.output))
    outputs = [_describe(graph, value, observed, sampled) for value in _with_shapes(model)]
    if action := _choose(outputs):
        return action.name
    raise InputError(_ambiguity_message(outputs))


def is_index(graph: onnx.GraphProto, output: str) -> bool:
    """Whether an output holds nothing but the results of ArgMax, in whatever type."""
    indices: set[str] = set()
    for node in needed(graph.node, output):
        is_passed_on = node.op_type in VIEWS and node.input[0] in indices
        is_joined = node.op_type == "Concat" and indices.issuperset(node.input)
        if is_passed_on or is_joined or node.op_type in ("ArgMax", "ArgMin"):
            indices.update(node.output)
    return output in indices


def _choose(outputs: list[_Output]) -> _Output | None:
    eligible = [output for output in outputs if output.is_observed and output.role > _Role.OTHER]
    if any(output.layers for output in outputs):  # then an unnamed output with no layer just repeats an input
        eligible = [output for output in eligible if output.layers or output.role > _Role.UNNAMED]
    candidates = [output for output in eligible if not output.is_random]
    if not candidates:
        return None
    best = max(candidates, key=lambda output: output.role)
    if best.role < _Role.ACTION:
        best = candidates[0] if candidates[0].role == _Role.UNNAMED else best
        if best is not outputs[0] and any(output.is_random for output in eligible):
            return None  # the action itself is sampled, and this may be a value, or a mean before its squash
        is_squashed_later = any(other.is_random and "Tanh" in other.tail - best.tail for other in eligible)
        if is_squashed_later and best.role != _Role.SCORES:
            return None
    others = [output for output in eligible if output is not best]
    is_clear = _is_clear_by_structure if best.role == _Role.UNNAMED else _is_clear_by_name
    return best if is_clear(best, others) else None


def _is_clear_by_name(best: _Output, others: list[_Output]) -> bool:
    """Whether every output with as good a name is another form of `best`, and not a second part of the action."""
    for other in (other for other in others if other.role >= min(best.role, _Role.ACTION)):
        is_same_head = bool(other.layers & best.layers) or other.origin == best.origin or other.continues(best)
        if not is_same_head or (other.role == best.role and not other.is_random and other.continues(best)):
            return False
    return True


def _is_clear_by_structure(first: _Output, others: list[_Output]) -> bool:
    """Whether `first` is clearly the action: it is not a value estimate, and no other output could be the action."""
    if others and first.looks_like_critic and not any(other.is_log_probability_of(first) for other in others):
        return False
    for other in others:
        if first.continues(other) or other.is_log_probability_of(first):
            continue
        if other.continues(first) and not other.is_random:
            return False
        if not (other.layers & first.layers or other.looks_like_critic):
            return False
    return True


def _with_shapes(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The outputs, with the lengths that the exporter left open filled in where they follow from the graph."""
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.output]
    if all(shape and all(dim.dim_value for dim in shape[1:]) for shape in shapes):
        return list(model.graph.output)
    try:
        return list(onnx.shape_inference.infer_shapes(model).graph.output)
    except onnx.shape_inference.InferenceError:  # reading the action's nodes gives a clearer error later
        return list(model.graph.output)


def _describe(graph: onnx.GraphProto, value: onnx.ValueInfoProto, observed: set[str], sampled: set[str]) -> _Output:
    name, nodes = value.name, needed(graph.node, value.name)
    ending = upstream(nodes, name, stop_at=LAYERS)
    last = [node for node in nodes if not ending.isdisjoint(node.output)]
    layers = [node for node in last if node.op_type in LAYERS]
    origin = name
    for node in reversed(last):
        origin = node.input[0] if node.op_type in VIEWS and origin in node.output else origin
    is_number = value.type.tensor_type.elem_type in FLOATS and math.prod(dims(value)) == 1
    role = _role(name, is_number)
    # PyTorch numbers the outputs that it is given no names for, but names the weights after their modules.
    modules = [_words(" ".join(node.input[1:])) for node in layers]
    if role == _Role.UNNAMED and modules and all(words & (_CRITIC_WORDS | _SPREAD_WORDS) for words in modules):
        role = _Role.OTHER
    results, tail = {node.output[0] for node in layers}, {node.op_type for node in last}
    sources = upstream(nodes, name)
    return _Output(name, role, name in observed, name in sampled, is_number, origin, sources, results, tail)


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _role(name: str, is_number: bool) -> _Role:
    words = _words(name)
    if words & (_SPREAD_WORDS | _INTERNAL_WORDS):
        return _Role.OTHER
    if words & _SCORE_WORDS or (words & _CRITIC_WORDS and words & _ACTION_WORDS):
        return _Role.OTHER if is_number else _Role.SCORES
    if words & _CRITIC_WORDS:
        return _Role.OTHER
    if words & _ACTION_WORDS and "deterministic" in words:
        return _Role.DETERMINISTIC
    if words & _MEAN_WORDS:
        return _Role.MEAN
    return _Role.ACTION if words & _ACTION_WORDS else _Role.UNNAMED


def _ambiguity_message(outputs: list[_Output]) -> str:
    candidates = [output.name for output in outputs if output.is_observed and not output.is_random]
    random = [output.name for output in outputs if output.is_random]
    constant = [output.name for output in outputs if not output.is_observed and not output.is_random]
    groups = {"candidates": candidates, "random": random, "constant": constant}
    listing = "; ".join(f"{kind}: {', '.join(map(repr, names))}" for kind, names in groups.items() if names)
    remedy = "name it with load_policy(path, output=...)" + (", or export the deterministic action" if random else "")
    return f"cannot tell which ONNX output is the action ({listing}): {remedy}"
