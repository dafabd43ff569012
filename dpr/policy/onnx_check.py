"""Compare an ONNX model with the policy that it was written from, before it is saved.

The model is run by `onnx.reference`, which shares no code with dpr's reader or writer.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from dpr.errors import InputError, one_line
from dpr.policy.onnx_graph import Graph, from_onnx
from dpr.policy.onnx_wiring import FLOATS
from dpr.policy.policy import Policy
from dpr.types import Observation, Params, PyTree

# One observation is drawn at each scale: small ones expose a wrong bias, and large ones a wrong limit.
_SCALES = (0.01, 0.1, 0.1, 0.5, 1, 1, 1, 1, 3, 3, 10, 100)
_JITTER = 8  # the rounding error allowed for in each stored number and input, in units of the last place
_TRIALS = 64  # runs with such errors, enough to break a tie among several logits every way
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}  # the program runs once

type _Evaluator = Callable[[dict[str, np.ndarray]], np.ndarray]


def check(model: onnx.ModelProto, policy: Policy, obs: Observation) -> None:
    """Refuse a model whose outputs differ from the policy's, either in dpr's reader or in ONNX's reference evaluator.

    `obs` gives the structure, shapes and types of an observation.
    """
    from dpr.policy.onnx_reference import evaluator  # slow to import, and needed only for saving

    loaded = from_onnx(onnx.load_from_string(model.SerializeToString()))
    graph = cast(Graph, loaded.apply.func)
    expected, read_back, feeds = _run_both(policy, loaded, graph, obs)
    epsilon, reference = _epsilon(model), evaluator(model, graph.output)
    tolerances = _tolerances(expected, epsilon)
    exponents = {
        node.input[1] for node in model.graph.node if node.op_type == "Pow"
    }  # a perturbed integer would give NaN
    tensors = [tensor for tensor in model.graph.initializer if tensor.data_type in FLOATS]
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors if tensor.name not in exponents}
    errors = []
    for i, scale in enumerate(_SCALES):
        feed = {name: value[i].astype(_input_dtype(graph, name)) for name, value in feeds.items()}
        try:
            actual = _quietly(reference, feed)
        except Exception as error:  # such as an index that is out of range for this observation
            errors.append(error)
            continue
        for values in (actual, read_back[i]):
            if values.size != expected[i].size:
                raise _mismatch(f"it has {values.size} outputs, not {expected[i].size}")
            gap = _excess(values, expected[i], tolerances[i])
            if gap.any() and not _is_rounding(gap, actual, reference, stored | feed, epsilon):
                worst = gap.argmax()
                raise _mismatch(f"at an observation of size {scale:g}, its output {worst} is {values[worst]:.8g}, "
                                f"not {expected[i, worst]:.8g}")  # fmt: skip
    # The reference lacks some old operators. In a graph that came from a file, dpr wrote only the weights, so
    # it is enough to read those back. A graph that dpr wrote itself has to run.
    source = policy.apply.func
    is_from_a_file = isinstance(source, Graph) and source.template == graph.template
    if len(errors) == len(_SCALES) and (not is_from_a_file or _excess(read_back, expected, tolerances).any()):
        raise _mismatch(f"it does not run ({one_line(errors[0])})")


def _run_both(
    policy: Policy, loaded: Policy, graph: Graph, obs: Observation
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The outputs of the policy and of its copy, one row for each scale, and the inputs that the model gets."""

    @jax.disable_jit()  # as when the policy was exported
    def run(params: Params, loaded_params: Params, obs: Observation) -> PyTree:
        first, second = policy.with_params(params), loaded.with_params(loaded_params)
        wanted, found = (f"{action.dtype} of shape {action.shape}" for action in (first(obs), second(obs)))
        if wanted != found:
            raise _mismatch(f"its action is {found}, not {wanted}")
        return first.outputs(obs), second.outputs(obs), graph.feed(obs)

    batched = jax.jit(jax.vmap(run, (None, None, 0), axis_size=len(_SCALES)), compiler_options=_QUICK_COMPILE)
    *outputs, feeds = jax.device_get(batched(policy.params, loaded.params, _sample_observations(obs)))
    expected, read_back = (np.asarray(x, np.float64).reshape(len(_SCALES), -1) for x in outputs)
    return expected, read_back, feeds


def _tolerances(expected: np.ndarray, epsilon: float) -> np.ndarray:
    """The error allowed in each output: half of its digits must agree.

    So that an output near zero is not held to more, the tolerance also has a term for the output's median size and a
    smaller one for the largest output at the same observation.
    """
    sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    sizes = sizes + np.median(sizes, 0)
    return epsilon**0.5 * sizes + epsilon**0.75 * sizes.max(1, keepdims=True, initial=0)


def _mismatch(reason: str) -> InputError:
    return InputError(f"the policy cannot be saved, because the ONNX model would differ from it: {reason}")


def _input_dtype(graph: Graph, name: str) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(graph.program.inputs[name].element_type)


def _sample_observations(obs: Observation) -> Observation:
    """One seeded observation for each scale, stacked. Integers are small, since they are often indices."""
    generator = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        values = np.stack([scale * generator.standard_normal(leaf.shape) for scale in _SCALES])
        values[::2] = np.abs(values[::2])  # for a policy that takes a root or a logarithm
        is_real = jnp.issubdtype(leaf.dtype, jnp.floating)
        return (values if is_real else np.minimum(np.abs(values), 100).round()).astype(leaf.dtype)

    return jax.tree.map(draw, obs)


def _epsilon(model: onnx.ModelProto) -> float:
    """The precision of the coarsest type in which either side computes."""
    graph = model.graph
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to"}
    dtypes = [helper.tensor_dtype_to_np_dtype(each) for each in types.intersection(FLOATS)]
    return max(float(jnp.finfo(dtype).eps) for dtype in [*dtypes, jnp.result_type(float)])


def _quietly(reference: _Evaluator, feed: dict[str, np.ndarray]) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return np.asarray(reference(feed), np.float64).ravel()


def _excess(values: np.ndarray, expected: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """By how much each value is out of tolerance. Runtimes differ on NaN, so only finite outputs are compared."""
    is_finite = np.isfinite(expected)
    gap = np.nan_to_num(np.abs(values - np.where(is_finite, expected, 0)), nan=np.inf, posinf=np.inf)
    return np.where(is_finite, np.maximum(gap - tolerance, 0), 0)


def _is_rounding(
    gap: np.ndarray, actual: np.ndarray, reference: _Evaluator, given: dict[str, np.ndarray], epsilon: float
) -> bool:
    """Whether rounding can explain the gap, as at a tie, a threshold or a cancellation.

    It can if perturbing the inputs and stored numbers by a rounding error moves the model's own output as far.
    """
    generator, spread = np.random.default_rng(0), np.zeros_like(actual)
    # Scalars, such as the 1 in log(1 + x), are perturbed only if the gap is small. An amplified error is refused.
    is_small = gap.max() < epsilon**0.5
    real = {name: x for name, x in given.items() if jnp.issubdtype(x.dtype, jnp.floating) and (x.ndim or is_small)}
    for _ in range(_TRIALS):
        noise = {name: _JITTER * epsilon * generator.uniform(-1, 1, x.shape) for name, x in real.items()}
        jittered = {name: np.asarray(x * (1 + noise[name]), x.dtype) for name, x in real.items()}
        with np.errstate(invalid="ignore"), contextlib.suppress(IndexError, ValueError):
            spread = np.fmax(spread, np.abs(_quietly(reference, given | jittered) - actual))
        if (gap <= spread).all():
            return True
    return False
