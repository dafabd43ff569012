"""A slice of the differential test of the prover, and checks that the test itself can fail."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks import soundness
from benchmarks.differential import broken_rules, closed_loop, compare, conditions, goals, narrowing
from benchmarks.differential.cells import cells
from benchmarks.differential.programs import Program, generate

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of constants, on purpose


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def written(body):
    return Program(1, f"def program(x, y):\n    return ({body},)", (), "float32", False, "unoptimised", False)


@pytest.mark.parametrize("seeds", [range(1, 41), pytest.param(range(41, 2001), marks=pytest.mark.exhaustive)])
def test_bounds_hold_on_generated_programs_and_most_are_finite(seeds):
    tally = soundness.Tally()
    for first in range(0, len(seeds), soundness.CHUNK):
        tally += soundness.check(seeds[first : first + soundness.CHUNK])
    assert not tally.faults, "\n".join(tally.faults)
    assert tally.outcomes.total() == len(tally.digests) == len(seeds)
    assert tally.outcomes["finite"] > 0.65 * len(seeds)
    assert tally.outcomes["refused"] > 0


@pytest.mark.slow
def test_the_bound_on_a_closed_loop_holds():
    assert closed_loop.compare(written("jnp.where(x > 0.5, x * y, 0.1 - x)")) == ("finite", "")


@pytest.mark.parametrize("seeds", [range(3, 7), pytest.param(range(7, 301), marks=pytest.mark.exhaustive)])
def test_narrowed_bounds_hold_where_a_generated_condition_is_as_assumed(seeds):
    tally = soundness.check(seeds, optimise_every=5, suite="conditions")
    assert not tally.faults, "\n".join(tally.faults)
    assert tally.outcomes.total() == len(seeds)
    assert tally.outcomes["narrowed"] >= len(seeds) / 2


@pytest.mark.exhaustive
def test_a_loop_that_a_condition_ends_shows_a_false_conclusion_from_it():
    source = "def program(x, y):\n    return x[0] >= x[1], x[0], x[1], x[0] >= x[1]"
    parts = ["first", "second", "flag"], [conditions.Comparison("first", ">=", "second")]
    program = conditions.Condition(1, source, (4,), "float32", False, "unoptimised", False, *parts)
    assert closed_loop.compare(program, goals.build).outcome in ("finite", "loose")
    # Another seed gives other rules. With the same ones, the sound prover would be taken from the cache.
    with broken_rules.broken(broken_rules.FAULTS["a - b is mistaken for b - a"]):
        assert closed_loop.compare(dataclasses.replace(program, seed=2), goals.build).outcome == "unsound"


def narrowed(condition, value, dtype):
    """Bounds on a value for x in [-1, 1], if the condition holds."""
    source = f"def program(x, y):\n    x = stored(x)\n    return {condition}, {value}"
    program = Program(1, source, (), dtype, dtype == "float64", "unoptimised", False)
    low, high = compare.bounds(program, program.trace(), -np.ones((2, 1)), np.ones((2, 1)), False, narrowing.CHECK)[1]
    return low.item(), high.item()


@pytest.mark.parametrize("dtype", ["float32", slow("float16"), slow("float64")])
def test_a_number_above_zero_may_be_subnormal_and_its_margin_keeps_its_sign(dtype):
    """A GPU compares subnormal numbers, so runs on a CPU cannot show this."""
    least = float(jax.numpy.finfo(dtype).smallest_subnormal)
    assert not narrowed("x > 0", "jnp.log(x)", dtype)[0] > np.log(least)
    assert narrowed("x > 0", "(x - 0).astype(float)", dtype)[0] > 0
    assert narrowed("x < 0", "(0 - x).astype(float)", dtype)[0] > 0
    assert narrowed("x >= 0", "(x - 0).astype(float)", dtype)[0] == 0


def test_a_bfloat16_that_compares_as_zero_may_be_subnormal():
    assert narrowed("(x >= 0) & (x <= 0)", "x == 0", "bfloat16") == (0, 1)
    assert narrowed("x >= 0.5", "x", "bfloat16")[0] == 0.5


@pytest.mark.slow
def test_conditions_that_showed_a_fault():
    tally = soundness.check([940, 1011, 1316], optimise_every=4, suite="conditions")
    assert not tally.faults, "\n".join(tally.faults)
    assert tally.outcomes.total() == 3


def test_a_seed_gives_one_program_whose_points_are_in_their_cells():
    for seed in range(30):
        program = generate(seed)[0]
        assert program == generate(seed)[0]
        low, high, points = (x.astype(float) for x in cells(program))
        np.testing.assert_array_equal(points.min(2), low)
        np.testing.assert_array_equal(points.max(2), high)
        assert (low == high).any() and (low < high).any()


@pytest.mark.parametrize(
    ("body", "low", "high", "outcome"),
    [
        ("jnp.clip(x, 0, 1)", 0.0, 1.0, "finite"),
        ("jnp.clip(x, 0, 1)", 0.0, np.nextafter(1, 0), "unsound"),
        ("jnp.clip(x, 0, 1)", np.nan, np.nan, "loose"),
        ("jnp.clip(jnp.sqrt(x), 0, 1)", 0.0, 1.0, "unsound"),
        ("jnp.clip(jnp.sqrt(x), 0, 1)", 0.0, np.inf, "unsound"),
        ("jnp.exp(x)", 0.0, 1e300, "unsound"),
        ("jnp.exp(x)", 0.0, "not a number", "crash"),
    ],
)
def test_the_comparison_has_no_tolerance_and_sees_runs_that_are_not_finite(monkeypatch, body, low, high, outcome):
    def bounds(program, jaxpr, lows, highs, is_compiled, check):
        return [tuple(np.full(lows.shape[1:], end, float) for end in (low, high))]

    monkeypatch.setattr(compare, "bounds", bounds)
    program = written(body)
    assert compare.compare([(program, program.trace())])[0].outcome == outcome


@pytest.mark.parametrize(
    "seeds", [range(1, 3), slow(range(3, 10)), pytest.param(range(10, 40), marks=pytest.mark.exhaustive)]
)
def test_numpy_gives_the_bounds_that_xla_does(seeds):
    agreed = []
    for seed in seeds:
        program, jaxpr = generate(seed)
        low, high, _ = cells(program)
        ours, theirs = (jax.tree.leaves(compare.bounds(program, jaxpr, low, high, way)) for way in (False, True))
        agreed += [np.isclose(a, b, 1e-6, 1e-9, True).ravel() for a, b in zip(ours, theirs, strict=True)]
    assert np.concatenate(agreed).mean() > 0.99  # the last digit can decide a tie, or a bound that cancels


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", broken_rules.FAULTS)
def test_a_broken_rule_is_caught(fault):
    assert broken_rules.programs_needed(fault) is not None
