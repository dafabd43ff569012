"""Which output is the action, which inputs it needs, and which tensors a repair may change."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import dpr
from tests.onnx_models import normal, run, session, write

X = normal(4)
STORED = {
    "W": normal(4, 3), "U": normal(4, 3, seed=1), "V": normal(4, 1), "A": normal(4, 1, seed=1), "three": [3.0],
    "value_net_weight": normal(4, 1, seed=2), "F": normal(3, 2), "one": [1],
}  # fmt: skip
UNITY = "version_number = Identity(three) memory_size = Identity(three) "
CONTINUOUS = """mu = MatMul(x, W) noise = RandomNormalLike(mu) continuous_actions = Add(mu, noise)
    continuous_action_output_shape = Identity(three) deterministic_continuous_actions = Tanh(mu) """
DISCRETE = """z = MatMul(x, U) p = Softmax(z) discrete_actions = Multinomial(p)
    deterministic_discrete_actions = ArgMax <axis=1> (p) """
SB3 = "a = MatMul(x, A) b = MatMul(x, V) d = Sub(a, a) c = ReduceSum(d, one) "
SAMPLED = "m = MatMul(x, W) e = RandomNormalLike(m) a = Add(m, e) b = MatMul(x, V) c = ReduceSum(a, one) "


def model(folder, body, outputs):
    types = [("int64" if "discrete_actions" in name else "float") for name in outputs.split()]
    declared = ", ".join(f"{kind}[N,?] {name}" for kind, name in zip(types, outputs.split(), strict=True))
    return write(folder, body, declared, **STORED)


@pytest.mark.parametrize(
    ("body", "outputs", "action"),
    [
        (UNITY + CONTINUOUS, "version_number memory_size continuous_actions continuous_action_output_shape "
         "deterministic_continuous_actions", "deterministic_continuous_actions"),
        (UNITY + DISCRETE, "version_number discrete_actions deterministic_discrete_actions",
         "deterministic_discrete_actions"),
        ("s = Shape(x) a = Cast <to=1> (s) b = MatMul(x, A)", "a b", "b"),
        ("value = MatMul(x, V) action = MatMul(x, A)", "value action", "action"),
        ("stateValue = MatMul(x, V) y = MatMul(x, A)", "stateValue y", "y"),
        ("mu = MatMul(x, W) log_std = MatMul(x, U) value = MatMul(x, V)", "log_std mu value", "mu"),
        ("mean = MatMul(x, W) action = Tanh(mean)", "mean action", "action"),
        ("mean = MatMul(x, W) y = Tanh(mean)", "y mean", "y"),
        ("q_values = MatMul(x, W) value = MatMul(x, V)", "value q_values", "q_values"),
        ("output = MatMul(x, A) echo = Identity(x)", "echo output", "output"),
        ("a = MatMul(x, W) b = MatMul(x, V)", "a b", "a"),
        ("z = MatMul(x, A) a = Tanh(z) b = MatMul(x, V)", "a b", "a"),
        ("a = MatMul(x, A) b = MatMul(x, value_net_weight)", "b a", "a"),
        ("h = MatMul(x, W) a = MatMul(h, F)", "a h", "a"),
        (SB3, "a b c", "a"),
    ],
)  # fmt: skip
def test_the_deterministic_action_is_chosen(body, outputs, action, tmp_path):
    assert dpr.load_policy(model(tmp_path, body, outputs)).apply.func.output == action


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (CONTINUOUS + DISCRETE, "deterministic_continuous_actions deterministic_discrete_actions"),
        (CONTINUOUS + DISCRETE, "discrete_actions deterministic_continuous_actions"),
        (UNITY + CONTINUOUS, "version_number continuous_actions"),
        (UNITY, "version_number"),
        (SAMPLED, "a b c"),
        (SAMPLED, "b a c"),
        (SB3, "b a c"),
        ("a = MatMul(x, V) b = MatMul(x, W)", "a b"),
        ("a = MatMul(x, V) b = MatMul(x, A)", "a b"),
        ("a = MatMul(x, W) b = MatMul(x, U)", "a b"),
        ("h = MatMul(x, W) a = MatMul(h, F)", "h a"),
        ("value = MatMul(x, V) log_prob = MatMul(x, A)", "value log_prob"),
        ("mu = MatMul(x, W) e = RandomNormalLike(mu) s = Add(mu, e) action = Tanh(s)", "action mu"),
        ("mu = MatMul(x, W) e = RandomNormalLike(mu) s = Add(mu, e) action = Tanh(s)", "mu action"),
    ],
)
def test_a_doubt_about_the_action_lists_the_outputs(body, outputs, tmp_path):
    with pytest.raises(dpr.InputError, match="output=") as error:
        dpr.load_policy(model(tmp_path, body, outputs))
    assert all(repr(name) in str(error.value) for name in outputs.split())


def test_an_output_is_chosen_by_name_or_by_position(tmp_path):
    file = model(tmp_path, UNITY + "a = MatMul(x, V) b = MatMul(x, W)", "version_number a b")
    for output in ("b", 2):
        np.testing.assert_allclose(dpr.load_policy(file, output=output)(X), X @ STORED["W"], 1e-5)
    assert dpr.load_policy(file, output=0)(X) == 3
    for output in ("c", 3):
        with pytest.raises(dpr.InputError, match="ONNX output.*a, b"):
            dpr.load_policy(file, output=output)


def test_only_the_inputs_that_the_action_reads_are_needed(tmp_path):
    body = "h = MatMul(x, W) s = Shape(like) y = Reshape(h, s) state_outs = Identity(state_ins)"
    inputs = "float[1] state_ins, float[N,4] x, float[N,3] like"
    policy = dpr.load_policy(write(tmp_path, body, "float[N,3] y, float[1] state_outs", inputs, **STORED))
    for obs in (X, {"x": X}, (X[:1], X[1:])):
        np.testing.assert_allclose(policy(obs), X @ STORED["W"], 1e-5)
    with pytest.raises(dpr.InputError, match=r"reads the inputs \['x'\]"):
        policy({"state_ins": X})


def test_axes_may_be_merged_but_not_scrambled(tmp_path):
    policy = dpr.load_policy(write(tmp_path, "y = Flatten(x)", inputs="float[N,3,2,4] x"))
    for shape in [(3, 2, 4), (1, 3, 2, 4), (24,), (6, 4), (3, 8, 1)]:
        assert policy(np.arange(24.0).reshape(shape)).tolist() == list(range(24))
    for shape in [(2, 4, 3), (3, 4, 2), (8, 3)]:
        with pytest.raises(dpr.InputError, match="transpose"):
            policy(np.zeros(shape))


def test_discrete_never_takes_the_argmax_of_an_index(tmp_path):
    body = "z = MatMul(x, W) i = ArgMax <axis=1> (z) j = ArgMin <axis=1> (z) k = Concat <axis=1> (i, j) "
    z = X @ STORED["W"]
    for index, expected in [("i", z.argmax()), ("k", [z.argmax(), z.argmin()])]:
        policy = dpr.load_policy(model(tmp_path, body + f"y = Cast <to=1> ({index})", "y"), discrete=True)
        dpr.save_policy(policy, tmp_path / "saved.onnx")
        for action in (policy(X), dpr.load_policy(tmp_path / "saved.onnx")(X)):
            assert action.dtype == jnp.int32 and np.array_equal(action, expected)
    one_number = dpr.load_policy(model(tmp_path, "y = MatMul(x, V)", "y"), discrete=True)
    for policy in (one_number, dpr.Policy(lambda w, x: (w * x).reshape(2, 2).argmax(1), 1.0, discrete=True)):
        with pytest.raises(dpr.InputError, match="two or more real logits"):
            policy(X)


BRANCHES = """a = Gemm(x, W0, b0) p = Softmax(a) i = ArgMax <axis=1> (p)
    b = Gemm(x, W1, b1) j = ArgMax <axis=1> (b) y = Concat <axis=1> (i, j)"""


def two_brakes(folder):
    stored = {"W0": [[0.1, 1], [0.1, 1]], "b0": [1.0, 0], "W1": [[0.1, 0.5, 0], [0.1, 0.5, 0]], "b1": [1.0, 0, 0]}
    return dpr.load_policy(write(folder, BRANCHES, "int64[1,2] y", "float[1,2] x", **stored))


def test_each_discrete_branch_has_a_row_of_logits(tmp_path):
    raw, head = two_brakes(tmp_path).split(jnp.zeros(2))
    assert raw.tolist() == [[1, 0, 1], [1, 0, 0]] and head(raw).tolist() == head(raw + 0).tolist() == [0, 0]
    for favoured, action in [((1, 2), [1, 2]), ((2, 1), [0, 1])]:
        assert head(raw + 5 * jax.nn.one_hot(jnp.array(favoured), 3)).tolist() == action


def test_masked_branches_are_explored_before_their_masks(tmp_path):
    """As ML-Agents writes them, in opset 9."""
    branch = """z{0} = Gemm(obs_0, {1}, zero) m{0} = Slice <starts=[{2}], ends=[{3}], axes=[1]> (action_masks)
        k{0} = Mul(z{0}, m{0}) n{0} = Sub(m{0}, unit) o{0} = Mul(n{0}, huge) s{0} = Add(k{0}, o{0})
        p{0} = Softmax <axis=1> (s{0}) r{0} = Multinomial(p{0}) a{0} = ArgMax <axis=1> (p{0}) """
    body = (
        branch.format(0, "W", 0, 3)
        + branch.format(1, "U", 3, 5)
        + """memory_size = Identity(zero)
        discrete_actions = Concat <axis=1> (r0, r1) deterministic_discrete_actions = Concat <axis=1> (a0, a1)"""
    )
    outputs = "float[1] memory_size, int32[N,2] discrete_actions, int64[N,2] deterministic_discrete_actions"
    stored = {"W": normal(4, 3), "U": normal(4, 2), "zero": [0.0], "unit": 1.0, "huge": 1e8}
    policy = dpr.load_policy(write(tmp_path, body, outputs, "float[N,4] obs_0, float[N,5] action_masks", 9, **stored))
    obs = {"obs_0": X, "action_masks": np.float32([0, 1, 0, 1, 1])}
    raw, head = policy.split(obs)
    np.testing.assert_allclose(raw, [X @ stored["W"], (X @ stored["U"])[[0, 1, 0]]], 1e-5)
    assert head(raw.at[:, 0].add(99)).tolist() == [1, 0]
    dpr.save_policy(policy, file := tmp_path / "saved.onnx")
    expected = session(file).run(["deterministic_discrete_actions"], {name: x[None] for name, x in obs.items()})
    assert policy(obs).tolist() == expected[0][0].tolist()


@pytest.mark.slow
def test_discrete_branches_of_different_sizes_are_repaired(tmp_path):
    def step(state, action, env):
        return state + 0.1 * jnp.stack([state[1], -2.0 * action[0] - 1.0 * action[1]])

    system = dpr.System(lambda env, key: jnp.stack([env["x"], env["v"]]), step, lambda s: {"x": s[0]}, 0.1, 15)
    problem = dpr.Problem(system, dpr.Box(x=(0, 0.5), v=(0, 1.5)), "always (x <= 1)")
    assert dpr.refine(0, problem, two_brakes(tmp_path), rounds=12, screen=4096).status == "repaired"


TENSORS = {
    "W": normal(4, 2), "b": normal(2), "V": normal(4, 1), "c": [0.0], "R": normal(1, 2), "S": [[2.0]], "T": [[3.0]],
    "D": [[2.0, 0], [0, 3]], "E": [[1.0, 0], [0, 4]], "d": [2.0, 3], "P": [[0.0], [2]], "M": normal(2, 1), "o": [0.5],
    "K": np.diag(np.float32([2, 3])).reshape(2, 2, 1), "G": np.float32([2, 3]).reshape(2, 1, 1), "last": [-1],
    "first": [0], "pair": [0, 1],
}  # fmt: skip
WIDE, NARROW = "z = Gemm(x, W, b) t = Tanh(z) ", "z = Gemm(x, V, c) t = Tanh(z) "
SINGLE = "u = Gather <axis=1> (x, first) "


@pytest.mark.parametrize(
    ("body", "trainable"),
    [
        (NARROW + "y = MatMul(t, S)", "V c"),
        (NARROW + "y = Gemm(t, S, o)", "V c"),
        (NARROW + "s = MatMul(t, S) y = Add(s, o)", "V c"),
        (NARROW + "y = MatMul(z, S)", "V c"),
        (WIDE + "y = Gemm(t, D, d)", "W b"),
        (WIDE + "y = MatMul(t, P)", "W b"),
        (WIDE + 'y = Einsum <equation="ni,i->ni"> (t, d)', "W b"),
        (WIDE + "u = Unsqueeze(t, last) y = Conv(u, K, d)", "W b"),
        (WIDE + "u = Unsqueeze(t, last) y = Conv <group=2> (u, G)", "W b"),
        (WIDE + "m = Mul(t, d) s = Add(m, o) y = Min(s, d)", "W b"),
        (SINGLE + "n = Gemm(u, S, o) y = Gemm(n, R, b)", "R b"),
        (SINGLE + "z = Gemm(u, S, c) t = Tanh(z) y = MatMul(t, T)", "S c"),
        ("u = Gather <axis=1> (x, pair) z = MatMul(u, D) t = Tanh(z) y = MatMul(t, E)", "D"),
        (NARROW + "y = Gemm(t, R, b)", "R V b c"),
        (WIDE + "y = Gemm(t, M, c)", "M W b c"),
        (NARROW + "r = Relu(z) y = Gemm(r, S, o)", "S V c o"),
        (SINGLE + "z = Gemm(u, S, c) t = Tanh(z) y = Gemm(t, R, b)", "R S b c"),
    ],
)
def test_scalings_are_frozen_and_narrow_layers_are_not(body, trainable, tmp_path):
    assert list(dpr.load_policy(write(tmp_path, body, "float[] y", **TENSORS)).params) == trainable.split()


@pytest.mark.parametrize(
    "body",
    [
        "z = Gemm(x, V, c) y = Max(z, c)",
        "k = Identity(c) z = Gemm(x, V, k) y = Max(z, c)",
        "k = Identity(c) l = Identity(k) m = MatMul(x, V) z = Add(k, m) s = Squeeze(l) y = Clip(z, s)",
    ],
)
def test_a_limit_that_shares_a_tensor_with_a_bias_stays(body, tmp_path):
    outputs = "float[1] memory_size, float[N,1] y, float[N,1] value, float[N,1] twin_state"
    body += " memory_size = Identity(c) value = Gemm(x, A, c) twin_state = Gemm(x, V, c)"
    policy = dpr.load_policy(write(tmp_path, body, outputs, A=STORED["A"], **TENSORS))
    assert list(policy.params) == ["V", "c"]
    changed = policy.with_params({"V": jnp.ones((4, 1)), "c": jnp.ones(1)})
    dpr.save_policy(changed, file := tmp_path / "saved.onnx")
    onnx.checker.check_model(file)
    observations = np.float32([[-9] * 4, [0] * 4])
    assert jax.vmap(changed)(observations).tolist() == run(file, observations, "y").tolist() == [[0], [1]]
    assert [x.item() for x in session(file).run(None, {"x": observations[1:]})] == [0, 1, 0, 1]
    assert dpr.load_policy(file).apply.func == policy.apply.func
