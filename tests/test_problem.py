"""What a `Problem`, a `Box` and a `System` accept, and what they refuse."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpr
from dpr import stl
from dpr.stl.formula import is_for_all_time
from tests import formulas

SYSTEM = dpr.System(
    init=lambda env, key: env["x"],
    step=lambda x, action, env: x + 0.25,
    signals=lambda x: {"x": x, "mode": x.astype(int), "alive": jnp.where(x < 1, 1.0, 0.0), "crashed": x >= 1},
    dt=0.1,
    horizon=8,
)
X = stl.signal("x")


def problem(rule):
    return dpr.Problem(SYSTEM, dpr.Box(x=(0, 0)), rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("always (x => 5)", "write x >= 5"),
        ("always (mode == 1 or 2)", "mode == 1 or mode == 2"),
        ("always alive", "alive > 0"),
        ("always not mode", "mode > 0"),
        ("always action", "not a truth value"),
        ("(1 - x) until crashed", "1 - x > 0"),
        ("always (crashed -> prev x)", "not a truth value"),
        ("always rise(alive)", "not a truth value"),
        ("always (1 - crashed)", "not a truth value"),
        (stl.always((X < 1) | 2), "not a truth value"),
        (stl.parse("always (on or x < 1)", on=0), "not a truth value"),
        ("always (abs(x < 1) >= 0)", "'x < 1' is a truth value"),
        ("always ((x > 0) + (mode > 0) <= 9)", "is a truth value"),
        ("always (x - (prev x < 1) < 9)", "is a truth value"),
        ("always (crashed != (prev crashed))", "is a truth value"),
        ("always (alive != true)", "'true' is a truth value"),
        ("always (crashed <= 1)", "always true"),
        ("always (0 > crashed -> x < 1)", "always false"),
        (stl.parse("always (crashed < limit)", limit=2), "always true"),
        ("always (x <= x)", "same in every run"),
        ("always (x < 1 or 1 < 2)", "same in every run"),
        ("mode = 1; always (x < 1)", "write == to compare"),
        ("r1 = always (x <= 1)\nr2 = always (x >= -1)", "'r1' is defined but never used"),
        ("const float limit = 1; always (x < 9)", "'limit' is defined but never used"),
        (stl.parse("r = x < 1; G x < 9 and G x > -9") & stl.always(X < 9), "'r' is defined but never used"),
        (stl.always(stl.parse("r = x < 1; x < c", c=1).bind(c=2)), "'r' is defined but never used"),
        ("r = x < 1; r = x < 9; always r", "'r' is defined twice"),
        (stl.parse("const float limit = 9; always (x < limit)", limt=1), "'limt' is given a value"),
        (stl.parse("limit = 9; always (x < limit)", limit=1), "hides the value"),
        ("always x > 0.2 -> mode <= 0", "ambiguous"),
        ("always historically[0.9,2] (x < 1)", "before the run starts"),
        ("always[0,0.2] (once[0.3,0.4] crashed -> x < 1)", "before the run starts"),
        ("prev (x < 1)", "before the run starts"),
        ("always[0,1e300] (x < 1)", "far past the horizon"),
        ("always[0,1e308] eventually[0,1e308] (x < 1)", "far past the horizon"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_slip_is_refused_with_its_remedy(rule, message):
    with pytest.raises(dpr.InputError, match=re.escape(message)) as error:
        problem(rule)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("always not crashed", -1),
        ("always (crashed == false)", -1),
        ("always[0,0.3] (True != crashed)", 1),
        ("always (crashed < 0.5)", -0.5),
        ("always true", math.inf),
        (stl.always(stl.predicate(lambda s: 1.5 - s["x"])), -0.5),
        (stl.always((-math.inf < X) & (X < 3)), 1),
        ("always[0.1,end] (abs(x - (prev x)) < 1)", 0.75),
        ("always ((once x) - (historically x) < 3)", 1),
        ("always[0,inf] historically[0.8,2] (x < 1)", 1),
        ("const float T = 0.4; p = x < 3; q = p or crashed; rule = ALWAYS[0,T] q", 2),
        (stl.parse("const float limit = 9; always[0,end] (x < limit)", limit=1, end=0.2), 0.5),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ordinary_rule_has_its_value(rule, expected):
    assert dpr.robustness(problem(rule), None, {}) == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("G p", False),
        ("G[0.1,end] p", False),
        ("G[0.1,inf] (p and p)", True),
        ("not F p", False),
        ("not F[0,inf] p", True),
        ("F[0,inf] p", False),
        ("not G[0,inf] p", False),
        ("(F[0,inf] p) -> G p", True),
        ("(G[0,inf] p) -> G p", False),
        ("p U[0,inf] p", False),
        ("not (p U[0,inf] p)", True),
        ("p W p", False),
        ("p W[0,inf] p", True),
        ("not (p W[0,inf] p)", False),
        ("p iff F[0,inf] p", True),
        ("p xor G[0,inf] p", True),
        ("F (p and X G[0,inf] p)", True),
        ("G (p -> F[0,inf] p)", False),
        ("G H[0,inf] p", False),
    ],
)
def test_only_a_written_inf_on_what_must_hold_throughout_is_all_time(rule, expected):
    built = problem(rule.replace("p", "crashed"))
    assert jax.tree.map(lambda x: x, built).is_for_all_time == expected
    assert any(map(is_for_all_time, built.clauses)) == expected
    assert built.replace(spec=str(built.spec)).is_for_all_time == expected


def _demands_for_ever(tree, is_negated=False):
    """Whether an unbounded `always` or release is left once negations are pushed inwards."""
    op, *args = tree
    if isinstance(args[0], str):
        return False
    if op in "GFHOUSW":
        window, *args = args
        if window is None and op in ("FU" if is_negated else "GW"):
            return True
    flips = {"not": [[True]], "->": [[True], [False]], "iff": [[True, False]] * 2, "xor": [[True, False]] * 2}
    sides = zip(args, flips.get(op, [[False]] * len(args)), strict=True)
    return any(_demands_for_ever(arg, is_negated != flip) for arg, each in sides for flip in each)


@given(formulas.trees)
def test_all_time_follows_polarity(tree):
    assert is_for_all_time(stl.parse(formulas.text(tree, "[0,inf]"))) == _demands_for_ever(tree)
    assert not is_for_all_time(stl.parse(stl.inf_as_end(formulas.text(tree, "[0,inf]"))))


def test_a_problem_is_checked_against_the_system_as_it_is_now():
    names = ["old"]
    system = dataclasses.replace(SYSTEM, signals=lambda x: {names[0]: x})
    first = dpr.Problem(system, dpr.Box(x=(0, 1)), "always (old < 1)")
    names[0] = "new"
    with pytest.raises(dpr.InputError, match="unknown signal 'old'"):
        first.replace()


@pytest.mark.parametrize("rows", [[(0, 1), (2, 3)], ((0, 1), (2, 3)), [[0, 1], [2, 3]], np.arange(4).reshape(2, 2)])
def test_two_rows_of_pairs_are_refused_with_both_readings(rows):
    with pytest.raises(dpr.InputError, match="ambiguous") as error:
        dpr.Box(x=rows)
    assert "x=([0, 2], [1, 3])" in str(error.value) and "x=([0, 1], [2, 3])" in str(error.value)


@pytest.mark.parametrize("kind", [list, np.array, jnp.array])
def test_lows_and_highs_of_two_components_are_accepted(kind):
    box = dpr.Box(x=(kind([0, 1]), kind([2, 3])))
    for same in (box, dpr.Box(**box.bounds), dpr.Box(x=tuple(np.transpose([(0, 2), (1, 3)])))):
        assert (same.low.tolist(), same.high.tolist()) == ([0, 1], [2, 3])


def test_pairs_that_cannot_be_ranges_are_lows_and_highs():
    assert dpr.Box(x=((1, 0), (2, 3))).low.tolist() == [1, 0]


@given(st.floats(-1e30, 1e30), st.floats(0, 1e3))
def test_a_range_is_free_or_refused(low, width):
    try:
        assert dpr.Box(t=(low, low + width)).is_free == (low + width > low)
    except dpr.InputError as error:
        assert "collapses" in str(error)
        assert np.float32(low + width) - np.float32(low) < np.finfo(np.float32).tiny


def test_a_range_that_float32_collapses_is_kept_in_float64():
    with pytest.raises(dpr.InputError, match="'t' collapses to one value in float32"):
        dpr.Box(t=([0, 1700000000, 0], [1, 1700000060, 0]))
    with jax.enable_x64(True):
        assert dpr.Box(t=(1700000000, 1700000060)).is_free


@pytest.mark.parametrize(
    "bounds",
    [
        {"x": (np.broadcast_to(0.0, (10**6, 10**6)), 1)},
        {"x": (np.zeros((10**5, 1)), np.ones(10**5))},
        {"x": (0, [[1] * 10**5] * 10**5)},
        {"x": (0, range(10**12))},
        {name: (np.broadcast_to(0.0, 600_000), 1) for name in "xy"},
    ],
)
def test_a_huge_box_is_refused_before_it_is_stored(bounds):
    with pytest.raises(dpr.InputError, match="the limit is 1,000,000"):
        dpr.Box(**bounds)


@pytest.mark.parametrize(("field", "limit"), [("horizon", 10_000_000), ("hold", 100_000)])
def test_steps_are_limited(field, limit):
    assert getattr(dataclasses.replace(SYSTEM, **{field: limit}), field) == limit
    with pytest.raises(dpr.InputError, match=f"{field} is 2,000,000,000 steps, and the limit is {limit:,}"):
        dataclasses.replace(SYSTEM, **{field: 2_000_000_000})


@pytest.mark.parametrize("kind", ["constant", "linear"])
@pytest.mark.parametrize("knots", [[0.0, 1.0, 4.0], np.array([0.0, 1.0, 4.0])], ids=["list", "numpy"])
def test_piecewise_takes_fixed_knots_at_a_traced_time(knots, kind):
    assert jax.jit(lambda time: dpr.piecewise(knots, time, 10.0, kind))(5.0) == 1


@pytest.mark.parametrize("seconds", [0, -1.0, math.inf, math.nan, "0.1", None, [0.1], np.ones(2), np.str_("1"), 1j])
def test_a_length_of_time_is_one_positive_number(seconds):
    with pytest.raises(dpr.InputError, match="duration must be a positive number of seconds"):
        dpr.piecewise([0.0, 1.0], 0.5, seconds)
    with pytest.raises(dpr.InputError, match="dt must be a positive number of seconds"):
        dataclasses.replace(SYSTEM, dt=seconds)
    with pytest.raises(dpr.InputError, match="dt must be a positive number of seconds"):
        stl.evaluate("x > 0", {"x": [1.0]}, dt=seconds)


def test_a_length_of_time_may_be_an_array_and_a_duration_may_be_traced():
    for dt in (2, np.int64(2), np.float32(2), np.array(2.0), jnp.array(2.0), jnp.bfloat16(2)):
        assert dataclasses.replace(SYSTEM, dt=dt).dt == 2
    assert jax.jit(lambda duration: dpr.piecewise([0.0, 4.0], 1.0, duration, "linear"))(2.0) == 2


@pytest.mark.parametrize("fraction", [-2, -1.001, math.nan, math.inf, "0.5", None])
def test_widen_refuses_a_fraction_that_leaves_no_box(fraction):
    with pytest.raises(dpr.InputError, match="a finite fraction of at least -1"):
        dpr.Box(x=(0, 4)).widen(fraction)


@pytest.mark.parametrize(("fraction", "low", "high"), [(-0.5, 4.5, 5.5), (-1, 5, 5), (0.5, 3.5, 6.5)])
def test_widen_moves_both_ends_alike_even_if_it_shrinks_or_is_traced(fraction, low, high):
    box = dpr.Box(x=(4, 6), y=(-6, -4))
    for wider in (box.widen(fraction), jax.jit(box.widen)(fraction)):
        assert (wider.low.tolist(), wider.high.tolist()) == ([low, -high], [high, -low])
