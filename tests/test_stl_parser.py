import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpr import InputError, stl
from tests import formulas


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (
            "□[0,2] (x ≥ −1 → ◇ ¬(y ≤ 2 ∧ x ≠ 0 ∨ y > 1e−3))",
            "G[0,2] (x >= -1 -> F not ((y <= 2 and x != 0) or y > 0.001))",
        ),
        ("\ufeffalways\t(x >\u00a00 // why\r\n  && /* and\r\n why */ y < 1);\r\n", "G (x > 0 and y < 1)"),
        ("~x>0 || !(y!==1) => true", "((not (x > 0)) or (not (y != 1))) -> true"),
        ("0<x<3", "(0 < x) and (x < 3)"),
        ("x / y * z > -x^2", "((x / y) * z) > -(pow(x, 2))"),
        ("G[0,end] x", "G x"),
        ("H[0,inf] x", "H x"),
        (
            "ALWAYS x <= 1 AND Eventually[0,END] NOT ABS(x) > 2 Or TRUE Until False",
            "(G x <= 1) and (F not abs(x) > 2) or true U false",
        ),
        (
            "Always[1,INF] (x IMPLIES NEXT g Iff Once f XOR PREV u UNLESS s SINCE w)",
            "G[1,inf] (x -> X g iff O f xor Y u W s S w)",
        ),
        ("G[0,500ms] F[0, 2 s] G[500ms,end] x", "G[0,0.5] F[0,2] G[0.5,end] x"),
        ("const float end = 2; G[0,end] x", "G[0,2] x"),
        ("always (a) and always (b) or eventually c", "((G a) and (G b)) or (F c)"),
        ("eventually (a) -> eventually (b)", "(F a) -> (F b)"),
        ("G (once[0,1] a and not b -> prev x > 0)", "G (((O[0,1] a) and (not b)) -> (Y (x > 0)))"),
        ("p = always a; p -> b", "(G a) -> b"),
        ("G[500ms:2s] s > 0", "G[0.5,2] (s > 0)"),
        ("a U b W c S d & e | f", "((((a U b) W c) S d) and e) or f"),
        ("a unless b", "(G a) or (a U b)"),
        ("input float x\noutput float out\nconst int T = 2\np = x>=3\nout = G[0,T](p)", "G[0,2] (x >= 3)"),
        ("Gap > 0 and Force < 1 and input > note", "(Gap > 0) and (Force < 1) and (input > note)"),
    ],
)
def test_spellings_agree(typed, clean):
    assert str(stl.parse(typed)) == str(stl.parse(clean))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("always (x > )", "column 13"),
        ("G (x > 0\nand y $ 1)", "line 2, column 7"),
        ("G (x > 0", "'\\)' is missing"),
        ("a -> b -> c", "brackets"),
        ("x = 1", "=="),
        ("G(x = 1)", "=="),
        ("[] p", "write G"),
        ("<> p", "F for eventually"),
        ("G[2,1] x", "start <= end"),
        ("G[-1,1] x", "0 <= start"),
        ("G[0s,1] x", "both bounds"),
        ("G[1,2000ms] x", "both bounds"),
        ("G[0ms,500] x", "both bounds"),
        ("G[end,end] x", "cannot start at 'end'"),
        ("G[0,-end] x", "must be a constant"),
        ("G (x =< 1)", "<="),
        ("G (x - prev(x) < 1)", r"\(prev x\)"),
        ("F > 0", "operator"),
        ("coss(x) > 0", "did you mean 'cos'"),
        ("pow(x) > 0", "2 argument"),
        ("G(x > 0)\nG(y > 0)", "line 2.*second formula"),
        ("  // nothing", "empty"),
        ("(" * 5000 + "x" + ")" * 5000, "nested"),
        ("not " * 5000 + "x", "nested"),
        ("x" * 200_000, "longer"),
        ("a0 = x > 0\n" + "".join(f"a{i + 1} = a{i} U a{i}\n" for i in range(60)), "parts"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(stl.ParseError, match=message) as error:
        stl.parse(text)
    assert "\n" not in str(error.value)


def test_deep_and_long_formulas_evaluate():
    for text in ("not (" * 100 + "x > 0" + ")" * 100, " and ".join(["x > 0"] * 200)):
        assert stl.evaluate(text, {"x": [2.0]}) == 2


@pytest.mark.parametrize(("text", "name"), [("x = y > 0", "x"), ("F - 1 > 0", "F")])
def test_a_signal_is_never_read_as_an_operator_or_definition(text, name):
    with pytest.raises(InputError, match=f"'{name}' is a signal"):
        stl.evaluate(text, {name: [1.0], "y": [1.0]})


WORDS = [
    "G",
    "F",
    "U",
    "X",
    "not",
    "and",
    "->",
    "(",
    ")",
    "[",
    "]",
    ",",
    "0",
    "1.5",
    "1e999",
    "inf",
    "ms",
    "x",
    "y",
    "=",
    ";",
    "<",
    ">=",
    "-",
    "^",
    "/",
    "abs(",
    "rise(",
    "const",
    "float",
    "true",
    "∞",
]


@settings(max_examples=1500)
@given(st.one_of(st.text(max_size=30), st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)))
def test_any_text_gives_a_formula_or_a_located_error(text):
    try:
        assert isinstance(stl.parse(text), stl.Formula)
    except stl.ParseError as error:
        assert error.line >= 1 and error.column >= 1


@given(formulas.trees, st.sampled_from(["", "[0,inf]", "[1,inf]", "[1,end]"]))
def test_a_printed_formula_parses_back(tree, unbounded):
    formula = stl.parse(formulas.text(tree, unbounded))
    again = stl.parse(str(formula))
    assert [(p.op, p.detail) for p in again.walk()] == [(p.op, p.detail) for p in formula.walk()]


@pytest.mark.parametrize(
    ("text", "wide", "narrow"),
    [
        ("always a -> b", "always (a -> b)", "(always a) -> b"),
        ("G[0,1] (a) => F b", "always[0,1] (a -> (eventually b))", "(always[0,1] a) -> (eventually b)"),
        ("c and not always a -> b", "always (a -> b)", "(always a) -> b"),
        ("F G a -> F b", "always (a -> (eventually b))", "(always a) -> (eventually b)"),
        ("always (a) and b", "always (a and b)", "(always a) and b"),
        ("G c and G a or b", "always (a or b)", "(always a) or b"),
        ("G (c -> F a and b)", "eventually (a and b)", "(eventually a) and b"),
        ("always a until[0,1] b", "always (a until[0,1] b)", "(always a) until[0,1] b"),
        ("G (prev(x) <= x + 1)", "(prev x)", "prev (x <= x + 1)"),
        ("G (abs(prev x - x) < 1)", "(prev x)", "prev (x - x)"),
    ],
)
def test_an_ambiguous_reach_is_refused_with_both_readings(text, wide, narrow):
    with pytest.raises(stl.ParseError, match="ambiguous") as error:
        stl.parse(text)
    assert wide in str(error.value) and narrow in str(error.value)


def test_the_monitor_reads_ambiguous_text_as_rtamt_does():
    assert stl.evaluate("always a -> b", {"a": [3.0, -2.0], "b": [-1.0, -5.0]})[0] == 2


def test_python_windows_tell_all_time_from_the_end():
    p = stl.signal("p")
    built = [stl.always(p, *window) for window in ([], [(0, stl.END)], [(0, math.inf)], [(1, stl.END)])]
    assert list(map(str, built)) == ["always p", "always p", "always[0,inf] p", "always[1,end] p"]
    assert jax.tree.structure(built[0]) != jax.tree.structure(built[2])


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        ("G[0.1, inf ] F[1s:∞] x // [0,inf]", "G[0.1, end ] F[1s:end] x // [0,inf]"),
        ("a W[0,inf] (info U[0,2] H[1,inf] b)", "a W[0,end] (info U[0,2] H[1,inf] b)"),
        ("const int end = 2; G[end,inf] a -> b", "const int end = 2; G[end,END] a -> b"),
    ],
)
def test_a_stored_rule_keeps_its_meaning(stored, today):
    assert stl.inf_as_end(stored) == today


def test_python_operators_build_the_same_formula():
    x, y = stl.signal("x"), stl.signal("y")
    built = stl.always((abs(x[1]) - 1 < 2 * y) >> stl.until(~(y >= 0), (1 / y != 2) | (y**2 <= 3), (0, 1)))
    assert str(built) == str(stl.parse("G(abs(x[1]) - 1 < 2 * y -> (not y >= 0) U[0,1] (1 / y != 2 or y^2 <= 3))"))
    assert stl.evaluate(np.float32(1) < y, {"y": [3.0]}) == 2
    with pytest.raises(InputError, match="truth value"):
        _ = 0 < x < 1
