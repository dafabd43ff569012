"""Updates and lookups that XLA gets wrong by itself give NumPy's values through dpr."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dpr
from dpr.evaluate.program import Program
from tests import onnx_models

SHIFTS = {
    "set": lambda v: v.at[1:].set(v[:-1]),
    "slice": lambda v: lax.dynamic_update_slice(v, v[:-1], [1]),
    "jitted": jax.jit(lambda v: v.at[1:].set(v[:-1])),
    "in a loop": lambda v: lax.fori_loop(0, 1, lambda _, v: v.at[1:].set(v[:-1]), v),
    "add": lambda v: v.at[1:].add(v[:-1] - v[1:]),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, float) for name in SHIFTS), *(("set", dtype) for dtype in (int, bool, jnp.bfloat16))]
)
def test_a_delay_line_shifts(name, dtype):
    start = np.array([[1, 0, 3, 0, 5, 6]]).astype(dtype)
    step = Program(lambda s: SHIFTS[name](s[0])[None], jnp.asarray(start))
    run = jax.jit(lambda s: lax.scan(lambda s, _: (step(s),) * 2, s, length=3)[1])
    expected = np.stack([start[:, np.maximum(np.arange(6) - n, 0)] for n in (1, 2, 3)])
    np.testing.assert_array_equal(run(start), expected)
    np.testing.assert_array_equal(jax.vmap(run)(np.stack([start] * 3)), [expected] * 3)


def test_a_lookup_in_a_rolled_array_clamps_its_index():
    table = 10 * jnp.arange(9.0)
    lookup = Program(lambda x, shift, start: lax.dynamic_slice(jnp.roll(x, shift), [start], [4]), table, 4, 12)
    np.testing.assert_array_equal(jax.jit(lambda *args: lookup(*args))(table, 4, 12), np.roll(table, 4)[5:])


def test_an_update_that_is_dropped_leaves_a_computed_slice_alone():
    def program(x, start, row):
        pairs = jnp.tile(lax.dynamic_slice(x, [start], [2]), 2)
        return pairs.reshape(2, 2).at[row, jnp.int32(3)].add(pairs[0], mode="drop")

    run = Program(program, *(arguments := (jnp.array([1.0, 2, 3, 4]), 1, 0)))
    assert jax.jit(lambda *args: run(*args))(*arguments).tolist() == [[2, 3], [2, 3]]


def test_a_square_that_wraps_around_is_negative():
    run = Program(lambda n: lax.rem(jnp.square(n), jnp.int8(2)), jnp.int8(21))
    assert jax.jit(lambda n: run(n))(jnp.int8(21)) == -1  # 441 is stored as -71


@pytest.mark.slow
def test_a_plant_with_a_delay_line_is_simulated_differentiated_and_proved():
    def step(line, action, env):
        return jnp.interp(line[0].at[1:3].set(line[0, :2]), jnp.arange(6.0), jnp.arange(6.0))[None]

    system = dpr.System(lambda env, key: jnp.arange(1.0, 5)[None] + env["a"], step, lambda s: {"z": s[0, 2]}, 1.0, 2)
    problem = dpr.Problem(system, dpr.Box(a=(0.1, 0.2)), "always[1,1] (z >= 1.5)")
    value, slope = jax.value_and_grad(lambda a: dpr.robustness(problem, None, {"a": a}))(0.125)
    assert (value, slope) == (0.625, 1)
    assert dpr.verify(0, problem, search=False, samples=256, timeout=60).status == "proved"


@pytest.mark.parametrize("shape", [(), (64,)])
@pytest.mark.parametrize("dtype", [float, int, bool])
def test_a_value_behind_a_barrier_is_computed_once_for_all_its_readers(shape, dtype):
    def readers(x, v):
        shared = lax.optimization_barrier((x + 0.125 * v + x * v).astype(dtype))
        return shared * x, shared >= v, shared + v

    x, v = jnp.full(shape, 3.0), jnp.full(shape, -8.0)
    program = Program(readers, x, v)
    compiled = jax.jit(lambda *args: program(*args)).lower(x, v).compile()
    assert compiled.as_text().count("constant(0.125)") == 1
    jax.tree.map(np.testing.assert_array_equal, compiled(x, v), readers(x, v))


@pytest.mark.parametrize("power", [lambda n: 2.0 ** n.astype(jnp.float16), lambda n: lax.pow(jnp.float16(2), n)])
def test_two_to_a_whole_power_in_half_precision(power):
    exponents = np.arange(64, dtype=np.int32) % 12
    program = Program(power, exponents)
    np.testing.assert_array_equal(jax.jit(lambda n: program(n))(exponents), 2.0**exponents)


WEIGHTS = np.linspace(-1, 0.3, 16, dtype=np.float32)
EQUAL_ENTRIES = {
    "then a minimum": lambda x, xp: (xp.tanh(x @ xp.full((4, 16), 0.5, "f")) * WEIGHTS).min(),
    "then a sum": lambda x, xp: (xp.tile(x @ xp.full((4, 4), 0.5, "f"), 4) * WEIGHTS).sum(),
    "after a sum": lambda x, xp: ((x[None] * WEIGHTS[:, None]).sum(1) @ xp.full((16, 16), 0.5, "f") * WEIGHTS).min(),
}


def in_every_interface(problem, policy=None):
    """Conditions, with their robustness from a search and from a user's own `jit`."""
    runs = dpr.falsify(0, problem, policy, 8192, method="uniform", stop_early=False).runs.take(slice(512))
    return runs.values, runs.score, jax.jit(jax.vmap(lambda x: dpr.robustness(problem, policy, {"x": x})))(runs.values)


def one_step(step):
    system = dpr.System(lambda env, key: env["x"], step, lambda x: {"y": x[0]}, dt=1.0, horizon=1)
    return dpr.Problem(system, dpr.Box(x=([0] * 4, [1] * 4)), "next (y > 0)")


@pytest.mark.parametrize("name", EQUAL_ENTRIES)
def test_a_product_with_a_matrix_of_equal_entries_beside_a_reduction(name):
    function = EQUAL_ENTRIES[name]
    points, *results = in_every_interface(one_step(lambda x, action, env: jnp.full(4, function(x, jnp))))
    for result in results:
        np.testing.assert_allclose(result, [function(x, np) for x in points], atol=1e-4)


ONNX_PRODUCTS = {
    "weights": "h = MatMul(x, w)",
    "a constant": "c = ConstantOfShape<value=float[1]{0.5}>(shape) h = MatMul(x, c)",
    "einsum": 'h = Einsum<equation="i,ij->j">(x, w)',
}


@pytest.mark.parametrize("name", ONNX_PRODUCTS)
def test_such_a_product_in_an_onnx_policy(tmp_path, name):
    body = f"{ONNX_PRODUCTS[name]} t = Tanh(h) m = Mul(t, scale) y = ReduceMin<axes=[0]>(m)"
    stored = {"w": np.full((4, 16), 0.5, "f"), "shape": [4, 16], "scale": WEIGHTS}
    policy = dpr.load_policy(onnx_models.write(tmp_path, body, "float[1] y", "float[4] x", 17, **stored))
    points, *results = in_every_interface(one_step(lambda x, action, env: jnp.full(4, action[0])), policy)
    for result in (*results, jax.jit(jax.vmap(policy))(points)[:, 0]):
        np.testing.assert_allclose(result, [EQUAL_ENTRIES["then a minimum"](x, np) for x in points], atol=1e-4)
