"""Small ONNX models written as text, and onnxruntime as the judge of what they compute."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

_NUMBERS = itertools.count()


def write(folder, body, outputs="float[N,?] y", inputs="float[N,4] x", opset=20, **stored):
    """A model whose stored tensors are the keywords. Python's floats become float32."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "custom": 1]>'
    model = parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input}
    for name, value in stored.items():
        array = value if isinstance(value, np.ndarray) else np.asarray(value)
        if name in used:
            is_plain = array is not value and array.dtype == float
            model.graph.initializer.append(numpy_helper.from_array(array.astype("f4") if is_plain else array, name))
    onnx.save(model, path := folder / f"model_{next(_NUMBERS)}.onnx")
    return path


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def run(path, observations, output=None):
    """onnxruntime's outputs for a model with one input, one observation at a time."""
    runner = session(path)
    (given,) = runner.get_inputs()
    shape, dtype = [n if isinstance(n, int) else 1 for n in given.shape], "f8" if "double" in given.type else "f4"
    feeds = [{given.name: np.asarray(obs, dtype).reshape(shape)} for obs in observations]
    return np.array([runner.run(output and [output], feed)[0].ravel() for feed in feeds])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)
