"""Single operations: bounds that hold the executed values, ties that are kept, and refusals by name."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from dpr.evaluate import compiler
from dpr.verification import primitives, rules
from dpr.verification.interpreter import Opaque, enclose

KNOTS, HEIGHTS = np.float32([0, 0.3, 0.6, 1]), np.float32([0.1, 0.4, 0.2, 0.3])
UNOPTIMISED = {"xla_backend_optimization_level": 0}  # each program runs once


def bounded(function, low, high, dtype=np.float32):
    """The bounds on a function of one number, after a check against runs between `low` and `high`."""
    points = np.linspace(low, high, 101).astype(dtype)
    traced = jax.make_jaxpr(function)(points[0])
    with jax.enable_x64(True):
        compiled = jax.jit(lambda low, high: enclose(traced, [low], [high]), compiler_options=UNOPTIMISED)
        (found,) = jax.device_get(compiled(float(points[0]), float(points[-1])))
    if isinstance(found, Opaque):
        return found.reason
    values = np.asarray(jax.jit(jax.vmap(function))(points)).astype(float)
    assert (np.isnan(found[0]) | ((found[0] <= values) & (values <= found[1]))).all()
    return tuple(end.tolist() for end in found)


def halve(x):
    return lax.while_loop(lambda y: y > 0.25, lambda y: y / 2, x)


def added_to_a_reference(x):
    reference = jax.new_ref(jnp.int32(0))
    jax.ref.addupdate(reference, (), x.astype(int))
    return reference[...]


def printed(x):
    jax.debug.callback(lambda value: None, x)
    return x


EXACT = {
    "a clip": (lambda x: 2 - 2 * jnp.abs(jnp.clip(3 * x, -1, 1)), -1, 1, (0, 2)),
    "a counter": (lambda x: lax.fori_loop(0, 50, lambda i, t: t + 1, x), 3, 3, (53, 53)),
    "a cast that may be skipped": (lambda x: x.astype(jnp.bfloat16).astype(float), 300.5, 301.5, (300, 302)),
    "a large integer": (lambda x: (x.astype(int) + 2**24).astype(float), 1, 1, (2**24, 2**24 + 2)),
    "wrapping": (lambda x: x.astype(jnp.int8) + jnp.int8(100), 100, 110, (-56, -46)),
    "a quotient": (lambda x: lax.div(jnp.round(x).astype(int), -2), -5, 3, (-1, 2)),
    "a floored quotient": (lambda x: x.astype(int) // 3, 0, 7, (0, 2)),
    "a remainder": (lambda x: x.astype(int) % 3, -1, 0, (0, 2)),
    "a truncated remainder": (lambda x: lax.rem(x.astype(int), 5), -8, -6, (-3, -1)),
    "an integer product": (lambda x: (x > 0).astype(int)[None] @ jnp.array([3]), -1, 1, (0, 3)),
    "an integer that rounds onto a table": (
        lambda x: jnp.interp(x.astype(int) + 2**24, KNOTS * 2**24, np.float32([1, 1, 1, 0]), right=-5.0) >= -1,
        1,
        1,
        (0, 1),
    ),
    "an integer beyond a table": (lambda x: jnp.interp(x, KNOTS, HEIGHTS, right=2**24 + 1), 2, 3, (2**24, 2**24 + 2)),
    "a search": (lambda x: jnp.searchsorted(KNOTS, x, side="right"), 0.3, 0.9, (2, 3)),
    "an open index": (lambda x: jnp.arange(9.0)[x.astype(int)], 6, 20, (6, 8)),
    "a fill": (lambda x: jnp.take(jnp.arange(4.0), x.astype(int), fill_value=-7), 2, 9, (-7, 3)),
    "every platform": (lambda x: lax.platform_dependent(x, cpu=jnp.abs, default=jnp.negative), 1, 2, (-2, 2)),
    "no iterations": (lambda x: lax.scan(lambda c, _: (c + 1, c), x, None, 0)[0], 1, 2, (1, 2)),
    "printing": (printed, 1, 2, (1, 2)),
    "an unused unknown": (lambda x: (lax.lgamma(x), x)[1], 1, 2, (1, 2)),
}
CLOSE = {
    "a table": (lambda x: jnp.interp(x, KNOTS, HEIGHTS), 0.2, 0.7, (0.2, 0.4)),
    "a table at a knot": (lambda x: jnp.interp(x, KNOTS, HEIGHTS), 0.2999, 0.3001, (0.3999, 0.4)),
    "a mapped table": (
        lambda x: jax.vmap(jnp.interp, (0, None, None))(x[None], KNOTS, HEIGHTS)[0],
        0.2,
        0.7,
        (0.2, 0.4),
    ),
    "beyond a table": (lambda x: jnp.interp(x, KNOTS, HEIGHTS, right=5.0), 0.9, 2, (0.275, 5)),
    "a table that varies": (lambda x: jnp.interp(0.15, KNOTS, HEIGHTS * x) - x / 4, 1, 2, (0, 0)),
    "a batch of loops": (lambda x: jax.vmap(halve)(jnp.stack([x, x / 2])).sum(), 0.61, 0.64, (0.305, 0.32)),
    "a norm at 0": (lambda x: jnp.sqrt(x * x + (2 * x) ** 2 + (2 * x) ** 2), 0, 1, (0, 3)),
}
REWRITTEN = {  # XLA computes something else than what is written
    "constants of a sum": (lambda x: (x + 1e8) - 1e8, 1, 1),
    "a long sum": (lambda x: (x - 1e8) + 3 + 3 + 3 + 3 + 3 + 3 + 3 + 3 + 3 + 3 + 3 + 3, 1e8, 1e8),
    "the largest constant last": (lambda x: ((x - -4.434) + 0.7) + 16777216.0, 5, 5),
    "through an idle clip": (lambda x: jnp.maximum(x - 1e8, -jnp.inf) + 3, 1e8, 1e8),
    "through a factor of 1": (lambda x: (x - 1e8) * 1.0 + 3, 1e8, 1e8),
    "constants that overflow": (lambda x: x * 1e30 * 1e30, 1e-35, 1e-34),
    "constants that vanish": (lambda x: x * 1e-30 * 1e-30, 1e34, 1e35),
    "divisors that overflow": (lambda x: 1e30 / x / (x + 1), 1e25, 2e25),
    "a choice between equals": (lambda x: jnp.maximum(x - 1e8, x - 1e8) + 3, 1e8, 1e8),
    "a loop that changes nothing": (lambda x: lax.fori_loop(0, 3, lambda i, c: c * 1, x * 1e25) * 1e25, 1e-20, 2e-20),
    "a factor that moves": (lambda x: (jnp.stack([x, x + 1]) * 1e-25) @ jnp.full(2, 1e-25), 1e25, 2e25),
    "exponents": (lambda x: jnp.exp(x) * jnp.exp(x - 80.0000033), 80, 80),
    "a subnormal constant": (lambda x: x * np.float32(1e-40), 1e30, 1e30),
    "a constant cast": (lambda x: x * 0 + jnp.float32(301.2).astype(jnp.bfloat16).astype(float), 1, 1),
    "duplicate updates": (lambda x: jnp.zeros(2).at[jnp.array([0, 0])].set(jnp.stack([x, -x])), 1, 2),
}
REFUSED = {
    "'lgamma'": lax.lgamma,
    "update_jaxpr": lambda x: jnp.stack([x, x]).at[1].apply(jnp.tanh),
    "an effect": added_to_a_reference,
    "'io_callback'": lambda x: (jax.experimental.io_callback(lambda value: None, None, x), x)[1],
    "complex64": lambda x: jnp.abs(x * 1j),
    "float8": lambda x: x.astype(jnp.float8_e4m3fn).astype(float),
    "int4": lambda x: x.astype(jnp.int4).astype(int),
    "precision": lambda x: jnp.dot(x[None], x[None], precision=lax.DotAlgorithmPreset.BF16_BF16_F32),
    "accuracy": lambda x: lax.exp(x, accuracy=lax.AccuracyMode.DEFAULT),
    "'sort'": lambda x: jnp.sort(jnp.stack([x, -x])),
    "random": lambda x: x + jax.random.normal(jax.random.key(0)),
}


@pytest.mark.parametrize("name", EXACT)
def test_bounds_that_rounding_does_not_blur(name):
    function, low, high, expected = EXACT[name]
    assert bounded(function, low, high) == expected


@pytest.mark.parametrize("name", CLOSE)
def test_bounds_that_are_tight_but_for_rounding(name):
    function, low, high, expected = CLOSE[name]
    assert bounded(function, low, high) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("name", REWRITTEN)
def test_bounds_hold_what_xla_makes_of_a_program(name):
    assert isinstance(bounded(*REWRITTEN[name]), tuple)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_rule_lists_is_refused_by_name(reason):
    assert reason in bounded(REFUSED[reason], 1, 2)


def test_a_parameter_that_no_rule_lists_is_refused():
    (eqn,) = jax.make_jaxpr(lax.add)(1.0, 2.0).eqns
    assert primitives.refusal(eqn) is None
    assert "saturate=True" in primitives.refusal(eqn.replace(params={"saturate": True}))


def test_a_function_is_not_taken_for_interp_by_its_name():
    @jax.jit
    def _interp(x, xp, fp):
        return x + 5

    assert bounded(lambda x: _interp(x, KNOTS, HEIGHTS), 0, 1) == (5, 6)


def test_a_product_of_low_precision_allows_for_operands_in_bfloat16():
    def product(precision):
        return bounded(lambda x: jnp.dot(jnp.stack([x, x]), jnp.ones(2), precision=precision), 301.2, 301.2)

    assert product("default")[1] >= 604 and product("highest")[1] < 602.401


def test_a_convolution_is_refused_where_it_may_not_be_a_sum_of_products(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "only on a CPU" in bounded(lambda x: jnp.convolve(jnp.full(3, x), jnp.ones(2)), 1, 2)


OTHER_TYPES = ["float16", "bfloat16", "float64"]
REFERENCES = {
    **{name: getattr(np, name) for name in "sqrt exp exp2 expm1 log log1p tanh sinh cosh sin cos tan".split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "atan asin acos asinh".split()},
    **{name: lambda x, name=name: getattr(special, name)(x.astype(float)) for name in ("erf", "erfc")},
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(t, marks=pytest.mark.slow) for t in OTHER_TYPES)])
@pytest.mark.parametrize("is_batch", [True, False], ids=["as dpr compiles a batch", "as JAX compiles"])
def test_elementary_functions_use_at_most_half_of_their_tolerance(dtype, is_batch):
    """With vectors of 512 bits, jax 0.11.2 gets most arctangents wrong."""
    dtype = jnp.dtype(dtype)
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    signs, tiny = rng.choice([-1, 1], 4000), max(float(info.tiny), 1e-150)
    samples = [rng.uniform(-size, size, 4000) for size in (1, 10, 100, 330)] + [np.pi / 2 * np.arange(40_000)]
    samples += [signs * 10 ** rng.uniform(-38, 38, 4000), signs + 10 ** rng.uniform(-12, 0, 4000) * signs[::-1]]
    with np.errstate(all="ignore"), jax.enable_x64(True):
        x = np.concatenate(samples).astype(dtype)
        x = x[np.isfinite(x) & (np.abs(x) >= tiny)]
        x, options = np.resize(x, 2**16), compiler.options() if is_batch else None  # whole vectors of any width
        computed = jax.jit(lambda x: {name: getattr(lax, name)(x) for name in REFERENCES}, compiler_options=options)(x)
        for name, reference in REFERENCES.items():
            true = reference(x.astype(float).astype(np.longdouble))
            allowed = np.asarray(rules.relative_error(name, (x.astype(float),) * 2, dtype)) * np.abs(true)
            is_wrong = ~(np.abs(np.asarray(computed[name]).astype(float) - true) <= allowed / 2 + 4 * tiny)
            assert not (is_wrong & (np.abs(true) < min(float(info.max), 1e150) / 4)).any(), name


@pytest.mark.slow
def test_saturating_functions_stay_in_range_at_every_float32_where_they_level_off():
    x = np.arange(*np.float32([4, 20]).view(np.int32), dtype=np.int32).view(np.float32)
    for function, sign in itertools.product([jnp.tanh, lax.logistic], [1, -1]):
        assert jnp.abs(function(sign * x)).max() <= 1
    assert jnp.expm1(-x).min() >= -1


@pytest.mark.parametrize("shrink", [lambda x: x / 1e200, lambda x: x * 1e-200])
def test_a_float64_product_that_underflows_only_as_written_is_not_taken_for_zero(shrink):
    with jax.enable_x64(True):
        assert bounded(lambda x: shrink(x * 1e-140) * 1e100, 3, 3, np.float64) != (0, 0)
