import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from onnx import helper

import dpr
from benchmarks import arch
from dpr.policy.onnx_ops import BINARY, UNARY
from tests import onnx_models, toys
from tests.onnx_models import run

RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(6, 4)).astype(np.float32)


def write(path, body, output="float[N,?] y", **stored):
    return onnx_models.write(path, body, output, W=onnx_models.normal(4, 4), b=onnx_models.normal(4), **stored)


@pytest.mark.slow
def test_every_reference_file_loads_and_its_export_keeps_its_signature(data, tmp_path):
    files = sorted(data().glob("*/*.onnx"))
    assert len(files) >= 23
    for file in files:
        policy = dpr.load_policy(file)
        observations = RNG.uniform(
            -0.5,
            0.5,
            (5, int(np.prod([d.dim_value or 1 for d in policy.apply.func.inputs[0].type.tensor_type.shape.dim]))),
        )
        if file.stem != "acc":  # onnxruntime refuses the original
            np.testing.assert_allclose(
                jax.vmap(policy)(observations), run(file, observations), 1e-5, 1e-5, err_msg=file.name
            )
        changed = policy.with_params(jax.tree.map(lambda w: 1.01 * w, policy.params))
        dpr.save_policy(changed, tmp_path / "out.onnx")
        np.testing.assert_allclose(
            jax.vmap(changed)(observations), run(tmp_path / "out.onnx", observations), 1e-5, 2e-5
        )
        again = dpr.load_policy(tmp_path / "out.onnx").apply.func
        assert (
            again.inputs == policy.apply.func.inputs
            and again.model.graph.output == policy.apply.func.model.graph.output
        )


def test_reference_actions(data):
    for name, facts in json.loads(data("sb3", "reference.json").read_text()).items():
        policy = dpr.load_policy(data("sb3", f"{name}.onnx"), discrete="logits" in facts)
        np.testing.assert_allclose([policy(obs) for obs in facts["observations"]], facts["actions"], atol=1e-5)
    assert dpr.load_policy(data("arch", "acc.onnx"))([30, 1.4, 30.1, 90, 2]) == pytest.approx(-0.330010, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(arch.PLANTS.keys() - {"tora_sigmoid_11y"}))
def test_arch_closed_loops_match_the_reference(data, name):
    facts = arch.reference(name)
    assert dpr.robustness(*arch.instance(name), {"x": facts["x0"]}) == pytest.approx(facts["rho"], rel=1e-5, abs=1e-5)


def test_normalisers_and_limits_are_not_trainable(data):
    for file, count in [
        ("sb3/a2c_Pendulum-v1", 6),
        ("sb3/sac_MountainCarContinuous-v0", 6),
        ("arch/docking", 6),
        ("arch/acc", 12),
    ]:
        assert len(dpr.load_policy(data(f"{file}.onnx")).params) == count


BODIES = [
    *(f"y = {op}(h)" for op in sorted(UNARY.keys() - {"Not", "IsNaN", "Log", "Sqrt"})),
    *(f"y = {op}(h, b)" for op in ("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "PRelu")),
    *(f"c = {op}(h, b) y = Where(c, h, b)" for op in sorted(BINARY) if op.startswith(("Greater", "Less", "Equal"))),
    *(
        f"y = {op}(h)"
        for op in ("LeakyRelu <alpha=0.2>", "Elu", "Selu", "Gelu", "HardSigmoid", "Softmax", "LogSoftmax")
    ),
    *(f"y = Reduce{op}(h, one)" for op in ("Sum", "Mean", "Max", "Min", "LogSumExp")),
    "a = Abs(h) r = Sqrt(a) p = Pow(r, b) y = Log(p)",
    "y = Gemm <alpha=0.5, beta=2.0, transB=1> (h, W, b)",
    "y = LayerNormalization(h, b, b)",
    "v = Abs(b) y = BatchNormalization(h, b, b, b, v)",
    "p, q = Split <axis=1, num_outputs=2> (h) y = Concat <axis=1> (q, p)",
    "y = Slice(h, one, three, one)",
    "y = Gather <axis=1> (h, three)",
    "low = Constant <value_float=-0.5> () y = Clip(h, low)",
    "s = Shape(h) n = Slice(s, zero, one) t = Concat <axis=0> (n, one, last) u = Reshape(h, t) y = Squeeze(u, one)",
    "u = Unsqueeze(h, one) c = Conv <pads=[1, 0], strides=[2]> (u, K) y = Flatten(c)",
]


@pytest.mark.parametrize("body", BODIES)
def test_operators_match_onnxruntime(body, tmp_path):
    file = write(
        tmp_path, f"h = MatMul(x, W) {body}", zero=[0], one=[1], three=[3], last=[-1], K=onnx_models.normal(2, 1, 2)
    )
    np.testing.assert_allclose(jax.jit(jax.vmap(dpr.load_policy(file)))(OBS), run(file, OBS), 2e-4, 1e-5)


@pytest.mark.parametrize("discrete", [False, True])
def test_a_graph_that_ends_in_argmax_is_discrete(tmp_path, discrete):
    file = write(tmp_path, "h = Gemm(x, W, b) p = Softmax(h) y = ArgMax <axis=1, keepdims=0> (p)", "int64[N] y")
    policy = dpr.load_policy(file, discrete)
    assert [int(policy(obs)) for obs in OBS] == run(file, OBS).ravel().tolist()
    assert policy(OBS[0]).shape == () and policy.split(OBS[0])[0].size == 4


def test_exploration_happens_before_the_final_squash():
    policy = dpr.Policy(jax.jit(lambda w, obs: 2 * jnp.tanh(w[0] * obs[0] + w[1] * obs[1])), jnp.array([10.0, 20.0]))
    raw, head = policy.split(jnp.ones(2))
    assert raw == 30 and head(raw - 30) == 0


class Tower(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(self.activation(nn.Dense(8)(nn.BatchNorm(use_running_average=True)(x))))
        return jnp.clip(jnp.split(nn.Dense(4)(x), 2)[0], -0.5, 0.5)


def by_hand(w, x):
    mixed = jnp.stack([x[0], 1.0, jnp.where(x[1] > 0, x[2], x[3] ** 2), x.max()])
    return jnp.concatenate([w @ mixed * x[0], x[jnp.array([3, 1])]])


@pytest.mark.parametrize("kind", ["relu", "swish", "gelu", "elu", "softplus", "nnx", "function"])
def test_any_policy_is_saved_as_onnx_and_read_back(kind, tmp_path):
    if kind == "nnx":
        layers = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(8, 2, rngs=nnx.Rngs(1)))
        policy, expected = dpr.Policy.from_flax(layers), layers(OBS)
    elif kind == "function":
        policy = dpr.Policy(by_hand, OBS[:2])
        expected = [by_hand(OBS[:2], jnp.asarray(obs)) for obs in OBS]
    else:
        module = Tower(getattr(nn, kind))
        variables = module.init(jax.random.key(0), OBS[0])
        policy, expected = dpr.Policy.from_flax(module, variables), [module.apply(variables, obs) for obs in OBS]
        assert "batch_stats" not in str(jax.tree.structure(policy.params))
    dpr.save_policy(policy, file := tmp_path / "new.onnx", OBS[0])
    in_one_batch = onnxruntime.InferenceSession(file).run(None, {"obs": OBS})[0]
    for actual in (jax.vmap(policy)(OBS), in_one_batch, jax.vmap(dpr.load_policy(file))(OBS)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert dpr.load_policy(file).params


def test_a_dict_observation_becomes_named_inputs(tmp_path):
    policy, obs = dpr.Policy(lambda w, obs: obs["b"] @ w + obs["a"], OBS[:4, :2]), {"a": OBS[0, :2], "b": OBS[1]}
    dpr.save_policy(policy, tmp_path / "p.onnx", obs)
    np.testing.assert_allclose(dpr.load_policy(tmp_path / "p.onnx")(obs), policy(obs), atol=1e-6)


def test_bad_files_are_named(tmp_path):
    whole = write(tmp_path, "y = Gemm(x, W, b)").read_bytes()
    for size in range(0, len(whole), 3):
        (tmp_path / "cut.onnx").write_bytes(whole[:size])
        with pytest.raises(dpr.InputError, match="cut.onnx.*truncated"):
            dpr.load_policy(tmp_path / "cut.onnx")
    with pytest.raises(dpr.InputError, match="does not exist"):
        dpr.load_policy(tmp_path / "none.onnx")
    with pytest.raises(dpr.InputError, match="operator: Hardmax"):
        dpr.load_policy(write(tmp_path, "y = Hardmax(x)"))
    with pytest.raises(dpr.InputError, match="'sort'"):
        dpr.save_policy(dpr.Policy(lambda w, x: jnp.sort(w * x), 1.0), tmp_path / "p.onnx", OBS[0])


def test_unused_outputs_may_have_any_operator(tmp_path):
    model = onnx.load(write(tmp_path, "y = Gemm(x, W, b) z = Hardmax(x)"))
    model.graph.output.append(helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["N", 4]))
    onnx.save(model, tmp_path / "two.onnx")
    assert dpr.load_policy(tmp_path / "two.onnx")(OBS[0]).shape == (4,)


def test_shapes_that_do_not_fit_are_named(tmp_path):
    problem = toys.cart()[0]
    with pytest.raises(dpr.InputError, match="takes 4 numbers.*has 2"):
        dpr.falsify(0, problem, write(tmp_path, "y = Gemm(x, W, b)"))
    with pytest.raises(dpr.InputError, match="has 3 output.*reads 1"):
        dpr.falsify(0, problem, dpr.Policy(jnp.matmul, np.ones((3, 2))))
    system = dpr.System(lambda env, key: env["x"], lambda x, u, env: x + u[0] - u[1], lambda x: {"x": x}, 1.0, 2)
    with pytest.raises(dpr.InputError, match="has 1 output.*reads 2"):
        dpr.falsify(0, dpr.Problem(system, dpr.Box(x=(0, 1)), "always x < 9"), lambda x: x[None])


def test_saving_a_bare_function_says_how_to_wrap_it(tmp_path):
    with pytest.raises(dpr.InputError, match="wrap it as Policy"):
        dpr.save_policy(jnp.tanh, tmp_path / "policy.onnx", OBS[0])


@pytest.mark.parametrize(("name", "value"), [("discrete", True), ("output", 0), ("output", "mu")])
def test_options_for_onnx_are_refused_for_a_checkpoint(tmp_path, name, value):
    with pytest.raises(dpr.InputError, match=f"leave out {name}, which applies only to an ONNX file"):
        dpr.load_policy(tmp_path, **{name: value})
    with pytest.raises(dpr.InputError, match="is not a Brax PPO checkpoint"):
        dpr.load_policy(tmp_path, False, output=None)
