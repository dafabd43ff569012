"""A saved file is exactly the policy, or it is not written."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dpr
from dpr.policy import onnx_export, onnx_ops
from tests.onnx_models import normal, run, session, write

X, W = normal(4), normal(4, 3)
Pair = collections.namedtuple("Pair", "position speed")


def reloaded(policy, folder, obs=None):
    dpr.save_policy(policy, folder / "saved.onnx", obs)
    return dpr.load_policy(folder / "saved.onnx")


def assert_same(first, second, obs, tolerance=1e-6):
    a, b = first(obs), second(obs)
    assert (a.shape, a.dtype, first.discrete) == (b.shape, b.dtype, second.discrete)
    np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), tolerance, tolerance)


def stored(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    ("head", "discrete"),
    [
        (lambda z: z[0], False),
        (lambda z: z[:1], False),
        (lambda z: z[None], False),
        (lambda z: z.argmax()[None], False),
        (lambda z: z[0] > 0, False),
        (lambda z: jnp.ones(2), False),
        (lambda z: z, True),
        (lambda z: z[None], True),
    ],
)
def test_the_action_keeps_its_shape_and_type(head, discrete, tmp_path):
    policy = dpr.Policy(lambda w, x: head(x @ w), W, discrete)
    assert_same(policy, again := reloaded(policy, tmp_path, X), X)
    assert len(session(tmp_path / "saved.onnx").run(None, {"obs": normal(5, 4)})[0]) == 5
    assert_same(policy, reloaded(again, tmp_path), X)


@pytest.mark.parametrize(
    "obs",
    [
        Pair(X[0], X[1:]),
        collections.OrderedDict(z=X[:2], a=X[2:]),
        {"action": X[:1], "body": {"legs": X[1:3], "gear": np.int32(2)}},
    ],
)
def test_the_observation_keeps_its_structure(obs, tmp_path):
    policy = dpr.Policy(lambda w, obs: jnp.hstack(jax.tree.leaves(obs)) @ w, W)
    assert_same(policy, reloaded(policy, tmp_path, obs), obs)


def test_a_file_remembers_its_output_and_that_it_is_discrete(tmp_path):
    file = write(tmp_path, "action = MatMul(x, W) y = Neg(action)", "float[N,3] action, float[N,3] y", W=W)
    policy = dpr.load_policy(file, discrete=True, output="y")
    assert_same(policy, again := reloaded(policy, tmp_path), X)
    assert again(X) == (X @ W).argmin() and pickle.loads(pickle.dumps(again)).apply.func == policy.apply.func
    assert onnx.load(tmp_path / "saved.onnx").graph == onnx.load(file).graph
    np.testing.assert_allclose(dpr.load_policy(tmp_path / "saved.onnx", output=0)(X), X @ W, 1e-5)


def test_what_a_function_closes_over_stays_frozen_in_its_file(tmp_path):
    whitening, mixer = normal(4, 4), normal(3, 2)

    def apply(params, x):
        return jnp.tanh(x @ whitening @ params["w"].T * params["gain"] + 0.5) @ mixer

    again = reloaded(dpr.Policy(apply, {"w": W.T, "gain": 2.0}), tmp_path, X)
    assert [value.tolist() for value in again.params.values() if value.ndim] == [W.tolist()]
    assert sum(value.size for value in again.params.values()) == W.size + 1


def test_notes_on_a_graph_that_was_edited_are_not_trusted(tmp_path):
    dpr.save_policy(dpr.Policy(lambda w, x: x @ w, W), file := tmp_path / "saved.onnx", X)
    (name,) = dpr.load_policy(file).params
    file.write_bytes(file.read_bytes().replace(name.encode(), name.upper().encode(), 2))
    assert list(dpr.load_policy(file).params) == [name.upper()]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_precision_is_kept(dtype, tmp_path):
    with jax.enable_x64(True):
        policy = dpr.Policy(lambda w, x: jnp.tanh(x.astype(dtype) @ w), jnp.asarray(W.astype(float) / 3, dtype))
        assert_same(policy, again := reloaded(policy, tmp_path, X), X, 0)
        assert [(value.dtype, value.tolist()) for value in again.params.values()] == [(dtype, policy.params.tolist())]


def test_float32_weights_meet_a_float64_observation(tmp_path):
    with jax.enable_x64(True):
        policy, obs = dpr.Policy(lambda w, x: x @ w, W), X.astype(float) / 3
        assert_same(policy, reloaded(policy, tmp_path, obs), obs, 1e-14)
        np.testing.assert_allclose(run(tmp_path / "saved.onnx", [obs])[0], policy(obs), 1e-14)


@pytest.mark.parametrize("opset", [6, 20])
def test_float64_weights_are_not_rounded_without_x64(opset, tmp_path):
    exact, scale = W.astype(float) / 3, np.full((1, 3), 0.1)
    file = write(tmp_path, "z = MatMul(x, W) y = Mul(z, s)", "double[1,3] y", "double[1,4] x", opset, W=exact, s=scale)
    policy = dpr.load_policy(file)
    dpr.save_policy(policy.with_params({"W": policy.params["W"].at[0, 0].set(2)}), tmp_path / "saved.onnx")
    saved = {value.shape: value for value in stored(tmp_path / "saved.onnx").values()}
    assert saved[4, 3].ravel().tolist() == [2, *exact.ravel()[1:]] and np.array_equal(saved[1, 3], scale)
    with jax.enable_x64(True):
        np.testing.assert_allclose(policy(X), X @ exact * 0.1, 1e-14)


@pytest.mark.parametrize(("primitive", "wrong"), [("tanh", "Atan"), ("min", "Max"), ("log", "Sqrt"), ("abs", "Log")])
def test_a_wrong_export_is_not_written(primitive, wrong, tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_export._ELEMENTWISE, primitive, wrong)
    policy = dpr.Policy(lambda w, x: jnp.minimum(jnp.log(1 + jnp.abs(x @ w)) + jnp.tanh(x[0]), 3), W)
    with pytest.raises(dpr.InputError, match="would differ"):
        dpr.save_policy(policy, tmp_path / "saved.onnx", X)
    assert not any(tmp_path.iterdir())


def test_a_large_output_does_not_hide_a_wrong_small_one(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_export._ELEMENTWISE, "tanh", "Atan")
    with pytest.raises(dpr.InputError, match="its output 1 is"):
        reloaded(dpr.Policy(lambda w, x: jnp.stack([w + x[0], jnp.tanh(x[1])]), 1e4), tmp_path, X)


def test_amplified_rounding_is_a_mismatch(tmp_path):
    """ONNX gets exp(x) - 1 for expm1, which is 0 here."""
    with pytest.raises(dpr.InputError, match="would differ"):
        reloaded(dpr.Policy(lambda w, x: 1e12 * jnp.expm1(1e-12 * (x @ w)), W), tmp_path, X)


def test_the_example_may_be_a_list_of_numbers(tmp_path):
    policy = dpr.Policy(lambda w, x: x @ w, W)
    assert_same(policy, reloaded(policy, tmp_path, [1, 2, 3, 4.5]), X)


def test_a_misread_graph_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_ops.OPERATORS, "Softsign", jnp.tanh)
    with pytest.raises(dpr.InputError, match="would differ"):
        reloaded(dpr.load_policy(write(tmp_path, "misread = MatMul(x, W) y = Softsign(misread)", W=W)), tmp_path)


@pytest.mark.parametrize(
    "apply",
    [
        lambda w, x: jnp.stack([(x @ w).sum(), x @ w.sum(1), (x[::-1] @ w[::-1]).sum()]).argmax(),
        lambda w, x: jnp.sign((x @ w).sum() - x @ w.sum(1)),
        lambda w, x: (x @ w + 1e4 * x[0]).sum() - 3e4 * x[0],
        lambda w, x: jnp.sin(1e4 * (x @ w)),
        lambda w, x: jnp.maximum(jnp.log(x @ w), 0) + jnp.exp(9 * x[0]),
        lambda w, x: jnp.nan * (x @ w),
        lambda w, x: jax.nn.softplus(0.1 * x @ w - 12),
    ],
)
def test_ties_rounding_and_nan_are_no_mismatch(apply, tmp_path):
    assert reloaded(dpr.Policy(apply, W), tmp_path, X)(X).shape == apply(W, X).shape


def test_what_onnx_cannot_express_is_refused(tmp_path):
    for apply, named in [(lambda w, x: (w * x).astype(int) & 3, "And"), (lambda w, x: x @ jnp.ones(5), "does not fit")]:
        with pytest.raises(dpr.InputError, match=named):
            reloaded(dpr.Policy(apply, 1.0), tmp_path, X)


def random_step(rng, x):
    """One operation on an array of any shape."""

    def constant(*shape):
        return rng.normal(size=shape).astype("f4")

    def pick(*options):
        return options[rng.integers(len(options))]

    anywhere = [
        lambda: pick(jnp.tanh, jnp.sin, jnp.abs, jnp.square, jax.nn.relu, jax.nn.softplus, jax.nn.gelu, jax.nn.elu)(x),
        lambda: pick(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum)(constant(*x.shape), x),
        lambda: pick(jnp.add, jnp.minimum, jnp.logaddexp)(x, x.mean()),
        lambda: jnp.where(pick(jnp.less, jnp.not_equal)(x.sum(), 0.3), x, pick(1.0, constant(*x.shape))),
        lambda: jax.lax.clamp(-0.5, x, 1 + x.max() ** 2) ** pick(1, 2, 3),
        lambda: jax.lax.rsqrt(1 + x * x) + 2.0 ** jnp.tanh(x),
        lambda: jnp.stack([x, constant(*x.shape)], rng.integers(x.ndim + 1)),
        lambda: jnp.broadcast_to(x, (2, *x.shape)) * constant(2, *[1] * x.ndim),
        lambda: jnp.tensordot(constant(2), x, 0),
        lambda: x + (3.3 * x).astype(int) + (x > 0.1),
    ]
    if not x.ndim:
        return pick(*anywhere)()
    axis = int(rng.integers(x.ndim))
    n = x.shape[axis]
    along = [
        lambda: pick(jnp.sum, jnp.max, jnp.min, jnp.mean, jnp.prod, jnp.var)(x, axis, keepdims=pick(True, False)),
        lambda: pick(jax.nn.softmax, jax.nn.log_softmax, jnp.flip)(x, axis),
        lambda: jnp.tensordot(x, constant(n, 3), (axis, 0)),
        lambda: jnp.tensordot(constant(2, n), x, (1, axis)),
        lambda: jnp.tensordot(x, jnp.cos(x), (axis, axis)),
        lambda: x.transpose(rng.permutation(x.ndim)),
        lambda: x.reshape(-1, n, order=pick("C", "F")),
        lambda: jnp.take(x, rng.integers(-n, n, 3), axis),
        lambda: x[(slice(None),) * axis + (pick(-1, slice(None, None, 2), slice(None, None, -1), np.array([0, -1])),)],
        lambda: jnp.concatenate([constant(*x.shape), x, x], axis),
        lambda: jnp.roll(x, 1, axis),
        lambda: jax.nn.one_hot(pick(jnp.argmax, jnp.argmin)(jnp.floor(x), axis), n),
    ]
    return pick(*anywhere, *along, *along)()


def random_policy(seed):
    def apply(w, x):
        rng, x = np.random.default_rng(seed), (x @ w).reshape(2, 3)
        for _ in range(5):
            x = random_step(rng, x if x.size < 50 else x.ravel()[:6])
        return x

    return dpr.Policy(apply, normal(4, 6, seed=seed) / 2)


@pytest.mark.parametrize(
    "seeds",
    [
        range(6),
        pytest.param(range(6, 40), marks=pytest.mark.slow),
        pytest.param(range(40, 150), marks=pytest.mark.exhaustive),
    ],
)
def test_random_policies_match_onnxruntime_or_are_refused_by_name(seeds, tmp_path):
    observations, refused = normal(5, 4), []
    for seed in seeds:
        policy = random_policy(seed)
        try:
            dpr.save_policy(policy, tmp_path / "saved.onnx", X)
        except dpr.InputError as error:
            assert "the policy uses '" in str(error), (seed, error)
            refused.append(str(error))
            continue
        expected = jax.jit(jax.vmap(policy), compiler_options={"xla_backend_optimization_level": 0})(observations)
        (actual,) = session(tmp_path / "saved.onnx").run(None, {"obs": observations})
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4, err_msg=f"seed {seed}", strict=True)
    assert len(refused) <= len(seeds) / 10
