"""Each operator means what its opset says, or is refused by name."""

import collections
import re
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dpr
from dpr.policy.onnx_graph import from_onnx
from dpr.policy.onnx_ops import OPERATORS, STATIC_INPUTS
from dpr.policy.onnx_reference import evaluator
from tests.onnx_models import normal, run, write

QUICK = {"xla_backend_optimization_level": 0}


@pytest.fixture(scope="module")
def node_cases():
    """The onnx package's own cases that use only accepted operators, the expansions of functions among them."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [case for case in cases if {node.op_type for node in case.model.graph.node} <= {*OPERATORS, "Constant"}]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case, is_all_observed):
    """The first input is the observation and the others are stored, unless all that can be are observed."""
    ((inputs, outputs),) = case.data_sets
    model = onnx.load_from_string(case.model.SerializeToString())
    nodes, obs = model.graph.node, {}
    static = {name for n in nodes for i, name in enumerate(n.input) if i in STATIC_INPUTS.get(n.op_type, ())}
    for position, (value, given) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if not value.type.HasField("tensor_type"):
            continue
        array = as_array(given)
        if (position == 0 or is_all_observed) and value.name not in static and array.size:
            obs[value.name] = array
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    result = "passed"
    for position, expected in enumerate(outputs):
        try:
            policy = from_onnx(onnx.load_from_string(model.SerializeToString()), output=position)
        except dpr.InputError as error:
            assert re.search(r"ONNX (operator:?|type) [A-Z]\w+", str(error)), error
            result = "refused" if position == 0 or result == "refused" else "first output passed"
            continue
        actual, expected = jax.jit(lambda p, obs: p(obs), compiler_options=QUICK)(policy, obs), as_array(expected)
        assert actual.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
        assert np.squeeze(actual).shape == np.squeeze(expected).shape
        is_half = expected.dtype.name in ("float16", "bfloat16")
        rtol = 4 * float(jax.numpy.finfo(expected.dtype).eps) if is_half else case.rtol
        actual, expected = (np.ravel(np.asarray(x, float)) for x in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol, max(case.atol, rtol if is_half else 1e-6))
    return result


def outcomes(cases, is_all_observed):
    counts, wrong = collections.Counter(), {}
    for case in cases:
        try:
            counts[outcome(case, is_all_observed)] += 1
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {str(error)[:300]}"
    print(len(cases), "cases:", dict(counts))
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    return counts


def test_one_node_case_of_each_operator(node_cases):
    last = {case.model.graph.node[0].op_type: case for case in node_cases if len(case.model.graph.node) == 1}
    assert last.keys() >= OPERATORS.keys() - {"Swish", "RMSNormalization"}  # older releases of onnx lack these
    assert outcomes(last.values(), False)["passed"] > 0.8 * len(last)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("is_all_observed", "has_x64"), [(False, False), (True, True)])
def test_every_node_case_passes_or_is_refused_by_name(node_cases, is_all_observed, has_x64):
    with jax.enable_x64(has_x64):
        assert outcomes(node_cases, is_all_observed)["passed"] > 0.7 * len(node_cases)


IMAGE = "float[1,2,3,4] x"
STORED = {
    "c": normal(2), "v": np.abs(normal(2, seed=1)), "s": normal(2, 1, 1), "K": normal(4, 1, 2, 2), "W": normal(3, 24),
    "one": [1], "zero": [0], "back": [-1], "far": [-99], "three": [3], "end": [2**63 - 1], "picks": [-1, 0], "n": 3,
    "pads": [0, 0, 1, -1, 0, 0, 2, 1], "half": 0.5, "two": 2, "off_on": [-1.0, 2.0], "row": [1, -1],
}  # fmt: skip
BY_OPSET = [
    *((opset, f"y = {op}(x)") for op in ("Softmax", "LogSoftmax <axis=2>", "Softmax <axis=0>") for opset in (9, 13)),
    (7, "y = BatchNormalization <epsilon=0.1, momentum=0.5, spatial=1> (x, c, c, c, v)"),
    (9, "y = BatchNormalization(x, c, c, c, v)"),
    (7, "y = Clip <min=-0.5> (x)"),
    (11, "y = Clip(x, , half)"),
    (7, "y, mask = Dropout <ratio=0.3> (x)"),
    (7, "y = PRelu(x, s)"),
    (9, "y = Slice <starts=[1, -3], ends=[9, -1], axes=[1, 3]> (x)"),
    (13, "y = Slice(x, far, far, three, back)"),
    (13, "e = Concat <axis=0> (end) y = Slice(x, one, e, three)"),
    (9, "a, y = Split <axis=3, split=[1, 3]> (x)"),
    (11, "a, y = Split <axis=-1> (x)"),
    (9, "u = Unsqueeze <axes=[0, 5]> (x) q = Squeeze <axes=[1]> (u) y = Softmax <axis=3> (q)"),
    (9, 'y = Pad <pads=[0, 0, 1, 0, 0, 0, 0, 2], mode="reflect"> (x)'),
    (9, "y = Pad <pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5> (x)"),
    (11, "y = Pad(x, pads, half)"),
    *((11, f"y = Reduce{op} <axes=[-1, 1], keepdims=0> (x)") for op in ("Sum", "Mean", "Max", "L2", "LogSumExp")),
    (11, "y = Gather <axis=2> (x, picks)"),
    (11, "i = Cast <to=7> (x) y = OneHot <axis=1> (i, n, off_on)"),
    (13, "e = Exp(x) m = Neg(e) i = Cast <to=7> (m) d = Div(i, two) p = Pow(d, n) y = Cast <to=1> (p)"),
    (11, 'y = Conv <group=2, auto_pad="SAME_LOWER", strides=[2, 1]> (x, K)'),
    (11, 'y = Conv <group=2, auto_pad="SAME_UPPER"> (x, K)'),
    (11, 'y = Conv <group=2, auto_pad="VALID", dilations=[2, 2]> (x, K)'),
    (9, "y = MaxPool <kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]> (x)"),
    (9, "y = MaxPool <kernel_shape=[2, 2], pads=[1, 0, 0, 1]> (x)"),
    (9, 'y = MaxPool <kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER"> (x)'),
    (9, "y = AveragePool <kernel_shape=[2, 2], pads=[1, 0, 0, 1]> (x)"),
    (11, 'y = AveragePool <kernel_shape=[2, 2], auto_pad="SAME_UPPER", count_include_pad=1> (x)'),
    (9, "r = Reshape(x, row) y = Gemm <transB=1, beta=0.5> (r, W, half)"),
    (9, "f = Flatten <axis=3> (x) i = ArgMax(f) y = Cast <to=1> (i)"),
]


@pytest.mark.parametrize(("opset", "body"), BY_OPSET)
def test_each_opset_matches_onnxruntime(opset, body, tmp_path):
    """So does the evaluator behind `save_policy`, or it would refuse good files."""
    file, x = write(tmp_path, body, "float[] y", IMAGE, opset, **STORED), 2 * normal(1, 2, 3, 4)
    expected, policy = run(file, [x])[0], dpr.load_policy(file)
    np.testing.assert_allclose(jax.jit(policy, compiler_options=QUICK)(x[0]).ravel(), expected, 1e-5, 1e-5)
    np.testing.assert_allclose(evaluator(onnx.load(file), "y")({"x": x}).ravel(), expected, 1e-5, 1e-5)


def test_broadcasting_before_opset_7_starts_at_the_given_axis(tmp_path):
    x, c = normal(1, 2, 2), normal(2)
    for body, expected in [
        ("y = Sub <broadcast=1, axis=1> (x, c)", x - c[None, :, None]),
        ("y = Sub <broadcast=1> (x, c)", x - c[None, None]),
        ("y = PRelu(x, c)", np.where(x < 0, c[None, :, None] * x, x)),
    ]:
        policy = dpr.load_policy(write(tmp_path, body, "float[1,2,2] y", "float[1,2,2] x", 6, c=c))
        dpr.save_policy(policy, tmp_path / "new.onnx")
        np.testing.assert_allclose(policy(x), expected[0])
        np.testing.assert_allclose(run(tmp_path / "new.onnx", [x])[0], expected.ravel())


@pytest.mark.parametrize(
    ("opset", "body", "named"),
    [
        (20, "y = Hardmax(x)", "operator: Hardmax"),
        (20, "y = custom.Relu(x)", "operator: custom.Relu"),
        (20, "y = Relu <slope=0.1> (x)", "attribute 'slope'.*Relu"),
        (20, "y = Elu <alpha=1> (x)", "attribute 'alpha'.*Elu"),
        (13, "y = Clip <min=0.0> (x)", "attribute 'min'.*Clip in opset 13"),
        (11, "y = Squeeze(x, zero)", "Squeeze has 2 inputs"),
        (20, 'y = Gelu <approximate="sigmoid"> (x)', "approximate=sigmoid"),
        (15, "y = BatchNormalization <training_mode=1> (x, c, c, c, v)", "training_mode=1"),
        (9, "y, m, w, sm, sw = BatchNormalization(x, c, c, c, v)", "BatchNormalization is in training mode"),
        (7, "y = BatchNormalization <spatial=0> (x, c, c, c, v)", "spatial=0"),
        (6, "y = Dropout(x)", "is_test=0"),
        (13, "y = Dropout(x, half, yes)", "Dropout.*training mode"),
        (20, "a, y = LayerNormalization(x, c)", "first output.*LayerNormalization"),
        (20, "e = Cast <to=17> (x) y = Cast <to=1> (e)", "type FLOAT8E4M3FN"),
        (20, "i = Cast <to=7> (x) y = Reshape(x, i)", "Reshape.*constant shape"),
        (20, "y = Add(x, nowhere)", "reads 'nowhere'"),
        (999, "y = Relu(x)", "opset 999"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_on_loading(opset, body, named, tmp_path):
    with pytest.raises(dpr.InputError, match=named):
        dpr.load_policy(write(tmp_path, body, "float[] y", IMAGE, opset, yes=True, **STORED))


@pytest.mark.parametrize("body", ["y = MatMul(x, W)", "y = Gather <axis=1> (x, three)", "y = Concat(x, x)"])
def test_a_node_that_cannot_run_is_named(body, tmp_path):
    with pytest.raises(dpr.InputError, match=r"operator \w+ cannot compute 'y'"):
        dpr.load_policy(write(tmp_path, body, "float[] y", IMAGE, **STORED))(normal(2, 3, 4))


def test_a_graph_is_read_once(tmp_path, monkeypatch):
    policy = dpr.load_policy(write(tmp_path, "h = MatMul(x, W) y = Clip(h, half)", W=normal(4, 2), half=0.5))
    for module, name in [(numpy_helper, "to_array"), (onnx.helper, "get_attribute_value"), (onnx, "load_from_string")]:
        monkeypatch.delattr(module, name)
    assert jax.eval_shape(policy, normal(4)).shape == (2,)
