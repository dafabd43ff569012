"""Soundness of the interpreter: every sampled value lies within its bounds."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from dpr.evaluate import compiler
from dpr.verification import affine, functions, interpreter, primitives, reduction
from dpr.verification.affine import Form
from dpr.verification.interpreter import Interpreter

MATRIX = np.array([[1.5, -2.0, 0.25], [0.5, 3.0, -1.0], [-0.75, 0.5, 2.0]], np.float32)
SMOOTH = "sqrt exp expm1 log log1p tanh arctan arcsin arccos sinh cosh arcsinh sin cos tan"
UNARY = f"{SMOOTH} abs square exp2 log2 floor ceil round sign negative reciprocal"
BINARY = "add subtract multiply divide maximum minimum power arctan2 hypot remainder greater less_equal equal not_equal"
PROGRAMS = {
    **{name: getattr(jnp, name) for name in UNARY.split()},
    **{name: getattr(jax.nn, name) for name in ["relu", "sigmoid", "softplus", "silu", "elu", "softmax", "hard_tanh"]},
    **{f"power {n}": (lambda x, n=n: x**n) for n in (-3, -2, 0, 1, 3, 4, 0.25, 1.5, -0.5, 2.0)},
    **{name: (lambda x, name=name: getattr(jnp, name)(x, x[::-1] / 2)) for name in BINARY.split()},
    **{
        name: getattr(jnp, name)
        for name in ["sum", "cumsum", "prod", "max", "min", "argmax", "argmin", "isfinite", "isnan"]
    },
    "erf": lambda x: lax.erf(x) + lax.erfc(x / 2),
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, 0.125),
    "rsqrt": lax.rsqrt,
    "self product": lambda x: x * x - x,
    "clamp": lambda x: lax.clamp(-1.0, x, x[0]) + jnp.clip(x, -jnp.inf, 0.5),
    "where": lambda x: jnp.where((x > 0) & ~(x[0] > 1) | ((x < -2) ^ (x[1] < 0)), x + 1, -2 * x),
    "any and all": lambda x: (x > 0).any() * 2.0 + (x > 0).all() + x[0].astype(bool),
    "integers": lambda x: (jnp.clip(x, -1e6, 1e6).astype(int) * 3 + 1) // 2 % 5 + (x > 0).astype(int),
    "matrix": lambda x: MATRIX @ x + x @ MATRIX + jnp.outer(x, x) @ x,
    "network": lambda x: MATRIX @ jax.nn.relu(jnp.tanh(x @ MATRIX) @ MATRIX.T),
    "convolution": lambda x: jnp.convolve(x, MATRIX[0, :2]),
    "moves": lambda x: jnp.pad(jnp.stack([*jnp.split(jnp.tile(x, 2), 2)]).T.reshape(-1)[1:4], 1, constant_values=2),
    "lookup": lambda x: x[jnp.argmax(x)] + jnp.asarray(MATRIX)[0, (x > 0).astype(int)] + x[jnp.array([2, 0, 1])],
    "updates": lambda x: lax.dynamic_update_slice(x.at[0].add(x[1]).at[2].set(1.0), x[:1], (jnp.argmin(x),)),
    "cond": lambda x: (
        lax.cond(x[0] > 0, jnp.sin, jnp.cos, x) + lax.switch(jnp.argmax(x), [jnp.abs, jnp.tanh, jnp.negative], x)
    ),
    "scan": lambda x: sum(lax.scan(lambda c, u: (jnp.sin(c) + u, c * u), 0.0, x, reverse=True)),
    "counting scan": lambda x: lax.scan(lambda n, u: (n + (u > 0), None), 0, x)[0],
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, c: c / 2 + x[i], x),
    "while": lambda x: lax.while_loop(lambda c: (c[0] < 3) & (c[1][0] < 1), lambda c: (c[0] + 1, c[1] + 0.5), (0, x))[
        1
    ],
    "calls": lambda x: (
        jax.jit(jax.checkpoint(jnp.sin))(x) + jax.grad(lambda v: jnp.tanh(v).sum())(lax.stop_gradient(x))
    ),
}


def cells(rng, count=600):
    """Centres and generators: of zero width, across kinks and poles, and at huge and tiny scales."""
    centres = rng.normal(size=(count, 1, 3)) * rng.choice(
        [0, 1e-30, 1e-6, 0.5, 0.5, 1, 3, 80, 1e9, 1e36], (count, 1, 1)
    )
    centres = np.where(rng.random((count, 1, 1)) < 0.3, np.abs(centres), centres)
    widths = rng.choice([0, 1e-30, 1e-9, 1e-3, 0.05, 0.3, 2, 1e4], (count, 1, 1))
    return np.concatenate([centres, rng.normal(size=(count, 2, 3)) * widths], 1), np.abs(
        rng.normal(size=(count, 3))
    ) * widths[:, 0] / 4


def interpret(function, rows, radius, dtype=np.float32):
    with jax.enable_x64(dtype == np.float64):
        traced = jax.make_jaxpr(function)(jnp.zeros(3))

    def one(rows, radius):
        result = affine.lift(Interpreter(3, names_errors=True)(traced, affine.renew_reserve(Form(rows, radius)))[0])
        return affine.widen(affine.absorb_symbols(result, 3), 3), result.bounds

    with jax.enable_x64(True):
        return jax.device_get(jax.jit(jax.vmap(one), compiler_options=compiler.options())(rows, radius))


def escapes(function, seed=0):
    """How many sampled values break their bounds or their form, and the share of ordinary cells that get bounds."""
    rng = np.random.default_rng(seed)
    rows, radius = cells(rng)
    form, (low, high) = interpret(function, rows, radius)
    is_bounded, count = np.isfinite(low) & np.isfinite(high), 0
    with jax.enable_x64(True):
        precisely = jax.jit(jax.vmap(function))
    plainly = jax.jit(jax.vmap(function))
    for turn in range(24):
        draws = rng.uniform(-1, 1, (len(rows), 5))
        draws = np.sign(draws) if turn < 8 else draws * (turn > 8)
        symbols = np.insert(draws[:, :2], 0, 1, axis=1)
        points = np.einsum("bk,bkd->bd", symbols, rows) + draws[:, 2:] * radius
        with jax.enable_x64(True):
            values = np.asarray(precisely(points), float)
        with np.errstate(invalid="ignore", over="ignore"):
            is_near = np.abs(values - np.einsum("bk,bk...->b...", symbols, form.rows)) <= form.radius
            is_inside = (low <= values) & (values <= high) & is_near & (np.abs(values) < 3.4e38)
            has_overflowed = np.isinf(np.asarray(plainly(points.astype(np.float32)), float))
        count += (is_bounded & (~is_inside | has_overflowed)).sum()
    is_ordinary = (
        (np.abs(rows[:, 0]).max(1) < 1) & (rows[:, 0].min(1) > 0.01) & (np.abs(rows[:, 1:]).max((1, 2)) < 1e-6)
    )
    return count, is_bounded[is_ordinary].mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_operation_is_sound_and_gives_bounds(name):
    count, share = escapes(PROGRAMS[name])
    assert count == 0 and share > 0.9


def test_the_programs_cover_every_rule_that_rounds():
    def names(jaxpr):
        return {
            name
            for eqn in jaxpr.eqns
            for name in (
                eqn.primitive.name,
                *(n for j in jax.extend.core.jaxprs_in_params(eqn.params) for n in names(j)),
            )
        }

    used = set().union(*(names(jax.make_jaxpr(f)(jnp.zeros(3)).jaxpr) for f in PROGRAMS.values()))
    on_floats = {name for name, rule in primitives.RULES.items() if rule.kind == "rounds"}
    assert on_floats - used <= {"add_any"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_are_sound(seed):
    rng = np.random.default_rng(seed)
    names = "abs square tanh sin cos relu sigmoid exp multiply maximum hypot where matrix network cond".split()
    steps = [
        (PROGRAMS[rng.choice(names)], rng.integers(i + 1, size=2), float(rng.choice([-1, 0.5, 2]))) for i in range(6)
    ]

    def program(x):
        values = [x]
        for function, (a, b), weight in steps:
            values.append(function(values[a]) + weight * values[b])
        return sum(values)

    assert escapes(program, seed)[0] == 0


@pytest.mark.parametrize("fault", ["tangent", "product"])
def test_an_unsound_rule_is_caught(fault, monkeypatch):
    if fault == "tangent":
        monkeypatch.setitem(functions.CURVES, "tanh", functions.CURVES["tanh"]._replace(tangent_points=lambda s: []))
    else:
        linear = primitives.RULES["mul"]._replace(apply=lambda eqn, x, y: affine.combine([(affine.lift(y).centre, x)]))
        monkeypatch.setitem(primitives.RULES, "mul", linear)
    interpreter._apply.clear_cache()
    try:
        assert escapes(lambda x: jnp.tanh(x) * x[::-1])[0] > 0
    finally:
        interpreter._apply.clear_cache()


@pytest.mark.slow
def test_rounding_against_rational_arithmetic():
    def program(x):
        total = (x[0] + 4096) - 4096
        for _ in range(100):
            total = (total * 3 + x[1]) / 3
        return total * x[2] - x[0] * x[2]

    rows = (
        np.random.default_rng(0).normal(size=(200, 3, 3))
        * [[1], [0], [0]]
        * 10.0 ** np.arange(-10, 10, 0.1)[:, None, None]
    )
    low, high = interpret(program, rows, np.zeros((200, 3)), np.float64)[1]
    for point, least, most in zip(rows[:, 0], low, high, strict=True):
        assert Fraction(least) <= program([Fraction(x) for x in point]) <= Fraction(most)
    assert (high - low)[100] < 1e-5  # 300 operations, each with a reserve of 2⁻⁴⁰ times terms of 8,192


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH.split())
def test_rounding_against_high_precision(name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 3, 3)) * [[1], [0], [0]] * 10 ** rng.uniform(-12, 6, (300, 1, 1))
    low, high = interpret(getattr(jnp, name), rows, np.zeros((300, 3)), np.float64)[1]
    is_bounded = np.isfinite(high - low)
    assert is_bounded.mean() > 0.3
    with mpmath.workdps(60):
        for x, least, most in zip(rows[:, 0][is_bounded], low[is_bounded], high[is_bounded], strict=True):
            assert least <= getattr(mpmath, name.replace("arc", "a"))(mpmath.mpf(x)) <= most


def test_reduction_keeps_the_whole_set_and_little_more():
    rng = np.random.default_rng(0)
    rows, radius = rng.normal(size=(40, 3)) * 0.8 ** np.arange(40)[:, None] * [1e-6, 1, 1e6], np.array([1e-9, 0, 1e3])
    with jax.enable_x64(True):
        (state,), _ = jax.device_get(
            jax.jit(lambda r, e: reduction.reduce([affine.renew_reserve(Form(r, e))], [], 2, 20))(rows, radius)
        )
    directions = rng.normal(size=(3, 500)) / np.array([1e-6, 1, 1e6])[:, None]
    before, after = (
        np.abs(r[3:] @ directions).sum(0) + e @ np.abs(directions)
        for r, e in ((rows, radius), (state.rows, state.radius))
    )
    assert (state.rows[:3] == rows[:3]).all() and len(state.rows) == 20
    assert (before <= after).all() and (after < 1.3 * before).all()
