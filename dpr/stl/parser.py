"""Parses the text of a specification into a formula. The grammar is in grammar.lark."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import lark

from dpr.errors import InputError, unknown_name
from dpr.stl import formula as f
from dpr.stl.ambiguity import Scopes
from dpr.stl.formula import END, End, Formula, Window
from dpr.types import Scalar

MAX_LENGTH = 100_000  # characters

type _Bound = tuple[float | End, lark.Token | None]  # one end of a window in seconds, and its unit as written
type _Statement = tuple[Formula, lark.Token | lark.tree.Meta]  # a formula, with its name or else its position
type _Piece = Any  # of a sequence in which operands (`Formula`) alternate with operators (`lark.Token`)

_SPELLINGS = {
    "always": "G □ ◻ ☐", "eventually": "F ◇ ◊ ⋄ ♢", "historically": "H", "once": "O",
    "next": "X ○", "prev": "Y", "s_next": "sX", "s_prev": "sY", "until": "U", "unless": "W", "since": "S",
    "not": "! ~ ¬", "and": "& && ∧", "or": "| || ∨", "->": "implies => → ⇒ ⟹", "iff": "<-> <=> ↔ ⇔",
    "xor": "⊕", "<=": "≤ ⩽", ">=": "≥ ⩾", "!=": "!== ≠", "pow": "^ **", "*": "× · ⋅", "true": "⊤",
}  # fmt: skip
_OPERATORS = {spelling: op for op, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_WORD_TOKENS = {"XOR", "IFF", "SINCE", "UNLESS", "UNTIL", "STEP", "WINDOWED", "TRUTH"}
_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_INFINITY = ("inf", "infinity", "∞")
_EDGES = {"rise": f.rise, "fall": f.fall}


class ParseError(InputError):
    """The `InputError` for text that is not a formula.

    Args:
        message: What is wrong.
        line: The line of the error, counted from 1. It is kept as an attribute.
        column: The column of the error, counted from 1. It is kept as an attribute.

    Example:
        >>> from dpr import stl
        >>> try:
        ...     stl.parse("x =< 1")
        ... except stl.ParseError as error:
        ...     print(error.line, error.column)
        1 4
    """

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        place = f"column {column}" if line == 1 else f"line {line}, column {column}"
        super().__init__(f"syntax error at {place}: {message}")
        self.line, self.column = line, column


class Reading(NamedTuple):
    """The formula that a text gives under RTAMT's operator precedence."""

    formula: Formula
    ambiguities: list[ParseError]  # the places where the writer may have meant other brackets


def parse(text: str, **constants: Scalar) -> Formula:
    """Parse a specification. The language is described in docs/specifications.md.

    Args:
        text: A formula, which may follow definitions of constants and of named parts.
        **constants: Values, which may be traced, for names in the text.

    Returns:
        The formula of the last statement.

    Raises:
        ParseError: If the text is not a formula, or needs brackets to make its meaning clear.

    Example:
        >>> from dpr import stl
        >>> stl.parse("G[0,2] (x - 1 <= limit)", limit=3.0)
        Formula('always[0,2] (x - 1 <= limit)')
    """
    formula, ambiguities = read(text, constants)
    if ambiguities:
        raise ambiguities[0]
    return formula


def read(text: str, constants: dict[str, Scalar] | None = None) -> Reading:
    """`parse`, but with ambiguities returned instead of raised."""
    tree, tokens = _syntax(text)
    builder = _Builder(constants or {})
    try:
        formula = builder.transform(tree)
    except lark.exceptions.VisitError as error:
        if not isinstance(error.orig_exc, InputError) or isinstance(error.orig_exc, ParseError):
            raise error.orig_exc from None
        raise _at(error.obj.meta, str(error.orig_exc)) from None  # type: ignore[union-attr]
    words = {str(token) for token in tokens if token.type in _WORD_TOKENS}
    reserved, mistakes = frozenset(words | builder.names.keys()), tuple(builder.mistakes)
    return Reading(dataclasses.replace(formula, reserved=reserved, mistakes=mistakes), builder.ambiguities)


def inf_as_end(text: str) -> str:
    """Update a rule that was written for dpr 0.1, in which a window to `inf` ended with the run.

    Args:
        text: The rule as it was written.

    Returns:
        The same text with `end` for `inf` in each future window, which keeps the old meaning.

    Example:
        >>> from dpr import stl
        >>> stl.inf_as_end("always[0.1,inf] (x < 1)")
        'always[0.1,end] (x < 1)'
    """
    tree, tokens = _syntax(text)
    word = "END" if "end" in tokens else "end"  # the text may have a constant called `end`
    bounds: list[Any] = [
        window.children[1]
        for operator in tree.iter_subtrees()
        for token, window in zip(operator.children, operator.children[1:], strict=False)
        if isinstance(window, lark.Tree) and window.data == "window" and _op(str(token)) not in f.PAST
    ]
    for bound in sorted(bounds, key=lambda bound: -bound.meta.start_pos):
        if bound.children[1] in _INFINITY:
            text = text[: bound.meta.start_pos] + word + text[bound.meta.end_pos :]
    return text


def _syntax(text: str) -> tuple[lark.Tree, list[lark.Token]]:
    if len(text) > MAX_LENGTH:
        raise ParseError(f"the specification is longer than {MAX_LENGTH} characters")
    parser = _grammar().parse_interactive(text)
    tokens: list[lark.Token] = []
    try:
        depth = 0
        for token in parser.iter_parse():
            tokens.append(token)
            depth += (token == "(") - (token == ")")
            if depth > 2 * f.MAX_DEPTH:
                raise _at(token, f"brackets are nested more than {2 * f.MAX_DEPTH} levels deep")
        tree = parser.feed_eof(tokens[-1] if tokens else None)
    except lark.UnexpectedInput as error:
        raise _explain(error, text, tokens) from None
    return tree, tokens


@functools.cache
def _grammar() -> lark.Lark:
    return lark.Lark.open_from_package(__package__, "grammar.lark", parser="lalr", propagate_positions=True)


def _at(place: lark.Token | lark.tree.Meta, message: str) -> ParseError:
    return ParseError(message, place.line or 1, place.column or 1)


def _explain(error: lark.UnexpectedInput, text: str, tokens: list[lark.Token]) -> ParseError:
    """An error that says what the parser found, and what the writer probably meant."""
    found = getattr(error, "token", None)
    if found is not None and found.type == "$END":
        if not tokens:
            return ParseError("the specification is empty")
        unclosed = tokens.count("(") > tokens.count(")")  # type: ignore[arg-type]
        message = "a ')' is missing" if unclosed else f"the formula ends too early, after '{tokens[-1]}'"
        return ParseError(message, tokens[-1].end_line or 1, tokens[-1].end_column or 1)
    position = error.pos_in_stream or 0
    word = str(found) if found is not None else text[position]
    before = [token for token in tokens if (token.start_pos or 0) < position][-1:]
    nearby = text[max(position - 1, 0) : position + 2]
    hint = ""
    if "[]" in nearby or "<>" in nearby:
        hint = "; write G for always and F for eventually"
    elif "=<" in nearby:
        hint = "; write <= to compare"
    elif word == "=":
        hint = "; write == to compare"
    elif before and before[0].type in _WORD_TOKENS:
        hint = f"; '{before[0]}' is an operator and cannot name a signal"
    return ParseError(f"unexpected {word!r}{hint}", error.line, error.column)


def _op(token: str) -> str:
    word = token if token in _OPERATORS else token.lower()
    return _OPERATORS.get(word, word)


@lark.v_args(inline=True)
class _Builder(lark.visitors.Transformer_NonRecursive):
    """Turns the parse tree into a formula. Statements are visited in order, so names are defined first."""

    def __init__(self, constants: dict[str, Scalar]) -> None:
        super().__init__()
        self.given = constants
        self.names = {name: f.constant(name, value) for name, value in constants.items()}
        self.defined: set[str] = set()
        self.unused = set(constants)
        self.mistakes: list[str] = []
        self.scopes = Scopes()
        self.ambiguities: list[ParseError] = []

    def _define(self, name: str, value: Formula) -> None:
        if name in self.defined:
            self.mistakes.append(f"'{name}' is defined twice; give each definition its own name")
        self.names[name] = value
        self.defined.add(name)
        self.unused.add(name)

    def _prefix(self, op: lark.Token, result: Formula) -> Formula:
        """Record any ambiguity in the scope of the prefix operator that `result` starts with."""
        if ambiguity := self.scopes.prefix(result):
            self.ambiguities.append(_at(op, ambiguity))
        return result

    def _infix(self, result: Formula, *parts: _Piece, window: Window | None = None) -> Formula:
        """Record any ambiguity among the operands and operators of `result`, which are in the order written."""
        for left, op, right in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            if ambiguity := self.scopes.infix(left, _op(op), right, window):
                self.ambiguities.append(_at(op, ambiguity))
        self.scopes.ends_with(result, parts[-1])
        return result

    def start(self, *statements: _Statement | None) -> Formula:
        formulas = [statement for statement in statements if statement]
        if not formulas:
            raise InputError("there are declarations but no formula")
        for (_, earlier), (_, place) in itertools.pairwise(formulas):
            if not isinstance(earlier, lark.Token):
                message = "a second formula starts here; join the two with 'and', or name the first"
                raise _at(place, message)
        formula, place = formulas[-1]
        if isinstance(place, lark.Token) and formula.op in ("literal", "truth"):
            raise _at(place, f"'=' defines the name '{place}'; write == to compare")
        for name in sorted(self.unused - {place}):  # the last statement's own name needs no use
            if name in self.defined:
                self.mistakes.append(
                    f"'{name}' is defined but never used, and only the last statement is checked; "
                    "use it there, as with 'and', or delete it"
                )
            else:
                self.mistakes.append(f"'{name}' is given a value but never used; check its spelling, or leave it out")
        return formula

    def declaration(self, _: lark.Token) -> None:
        return None

    def constant(self, _: lark.Token, name: lark.Token, value: Formula) -> None:
        if value.op != "literal":
            raise _at(name, f"the constant '{name}' must be a number")
        self._define(str(name), f.constant(str(name), self.given.get(name, value.detail)))

    def definition(self, name: lark.Token, value: Formula) -> _Statement:
        if name in self.given:
            self.mistakes.append(f"the definition of '{name}' hides the value given for it; write const float {name} =")
        self._define(str(name), self.group(value))
        return value, name

    def group(self, value: Formula) -> Formula:
        self.scopes.close(value)
        return value

    @lark.v_args(inline=True, meta=True)
    def result(self, meta: lark.tree.Meta, value: Formula) -> _Statement:
        return value, meta

    def binary(self, left: Formula, op: lark.Token, right: Formula) -> Formula:
        return self._infix(f.node(_op(op), left, right), left, op, right)

    def chain(self, *parts: _Piece) -> Formula:
        return self._infix(f.node(_op(parts[1]), *parts[::2]), *parts)

    def implication(self, *parts: _Piece) -> Formula:
        if len(parts) > 3:
            raise _at(parts[3], "a -> b -> c is ambiguous; add brackets")
        return self.binary(*parts)

    def temporal(self, left: Formula, op: lark.Token, window: Window | None, right: Formula) -> Formula:
        result = getattr(f, _op(op))(left, right, window or f.WHOLE_RUN)
        return self._infix(result, left, op, right, window=window)

    def unary(self, op: lark.Token, operand: Formula) -> Formula:
        return self._prefix(op, f.node(_op(op), operand))

    def windowed(self, op: lark.Token, window: Window | None, operand: Formula) -> Formula:
        return self._prefix(op, f.node(_op(op), operand, window=window or f.WHOLE_RUN))

    def comparison(self, *parts: _Piece) -> Formula:
        links = [self.binary(*parts[i : i + 3]) for i in range(0, len(parts) - 1, 2)]
        return f.node("and", *links) if len(links) > 1 else links[0]

    def sum(self, first: Formula, *rest: _Piece) -> Formula:
        return f.node("+", first, *map(self.sign, rest[::2], rest[1::2]))

    def sign(self, op: lark.Token, operand: Formula) -> Formula:
        return operand if op == "+" else -operand

    def number(self, token: lark.Token) -> Formula:
        return Formula("literal", detail=float(token.replace("−", "-")))

    def truth(self, token: lark.Token) -> Formula:
        return f.truth(_op(token) == "true")

    def name(self, token: lark.Token, *indices: lark.Token) -> Formula:
        self.unused.discard(str(token))
        named = self.names.get(str(token), f.signal(str(token)))
        return functools.reduce(Formula.__getitem__, map(int, indices), named)

    def call(self, token: lark.Token, *args: Formula) -> Formula:
        name = token.lower()
        if name in ("prev", "next"):
            raise InputError(f"inside arithmetic '{name}' needs brackets around it, as in ({name} {args[0]})")
        if name not in f.FUNCTIONS and name not in _EDGES:
            raise unknown_name("function", str(token), [*f.FUNCTIONS, *_EDGES, "always", "eventually"])
        build: Callable[..., Formula] = _EDGES.get(name, functools.partial(f.node, name))
        arity = 1 if name in _EDGES else f.FUNCTIONS[name][1]
        if arity not in (None, len(args)):
            raise InputError(f"'{name}' takes {arity} argument(s), not {len(args)}")
        return build(*args)

    def bound(self, minus: lark.Token | None, token: lark.Token, unit: lark.Token | None) -> _Bound:
        if unit is not None and unit.lower() not in _UNITS:
            raise unknown_name("unit", unit, _UNITS)
        named = None
        if token.type == "NUMBER":
            value = self.number(token).detail
        elif token in self.names:
            named = self.name(token)
            value = named.detail if named.op == "literal" else named.value
        else:
            value = END if token.lower() == "end" else math.inf if token.lower() in _INFINITY else None
        if value is END and not minus:
            return END, unit
        if not isinstance(value, numbers.Real):
            raise InputError(f"the bound '{token}' must be a constant, 'end' or 'inf', and cannot be traced")
        seconds = (-1 if minus else 1) * float(value) / _UNITS[(unit or "s").lower()]
        if named is not None and named.op == "constant":
            seconds = f.NamedBound(seconds)
            seconds.name = named.detail
        return seconds, unit

    def window(self, first: _Bound, last: _Bound) -> Window:
        (start, start_unit), (end, end_unit) = first, last
        if start is END:
            raise InputError("a window cannot start at 'end'; write the time of the last sample, in seconds")
        is_start_bare = start_unit is None and start != 0  # zero is the same in every unit
        is_end_bare = end_unit is None and end not in (END, math.inf)
        if (is_start_bare and end_unit) or (is_end_bare and start_unit):
            raise InputError("put units on both bounds or on neither")
        return start, end
