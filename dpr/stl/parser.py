"""Text to formula."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import lark

from dpr.errors import InputError, unknown_name
from dpr.stl import formula as f
from dpr.stl.formula import Formula, Window

MAX_LENGTH = 100_000

_SPELLINGS = {
    "always": "G □ ◻ ☐", "eventually": "F ◇ ◊ ⋄ ♢", "historically": "H", "once": "O",
    "next": "X ○", "prev": "Y", "s_next": "sX", "s_prev": "sY", "until": "U", "unless": "W", "since": "S",
    "not": "! ~ ¬", "and": "& && ∧", "or": "| || ∨", "->": "implies => → ⇒ ⟹", "iff": "<-> <=> ↔ ⇔",
    "xor": "⊕", "<=": "≤ ⩽", ">=": "≥ ⩾", "!=": "!== ≠", "pow": "^ **", "*": "× · ⋅", "true": "⊤",
}  # fmt: skip
_OPERATORS = {spelling: op for op, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_WORD_TOKENS = {"XOR", "IFF", "SINCE", "UNLESS", "UNTIL", "STEP", "WINDOWED", "TRUTH"}
_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_EDGES = {"rise": f.rise, "fall": f.fall}


class ParseError(InputError):
    """Text that is not a formula. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        place = f"column {column}" if line == 1 else f"line {line}, column {column}"
        super().__init__(f"syntax error at {place}: {message}")
        self.line, self.column = line, column


def parse(text: str, **constants: Any) -> Formula:
    """Parse a specification. Keywords give values, which may be traced, to names in the text.

    >>> str(parse("G[0,2] (x - 1 <= limit)", limit=3.0))
    'always[0,2] (x - 1 <= limit)'
    """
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
    builder = _Builder(constants)
    try:
        formula = builder.transform(tree)
    except lark.exceptions.VisitError as error:
        if not isinstance(error.orig_exc, InputError) or isinstance(error.orig_exc, ParseError):
            raise error.orig_exc from None
        meta = error.obj.meta  # type: ignore[union-attr]
        raise ParseError(str(error.orig_exc), meta.line, meta.column) from None
    words = {str(token) for token in tokens if token.type in _WORD_TOKENS}
    return dataclasses.replace(formula, taken=frozenset(words | builder.names.keys()))


@functools.cache
def _grammar() -> lark.Lark:
    return lark.Lark.open_from_package(__package__, "grammar.lark", parser="lalr", propagate_positions=True)


def _at(token: lark.Token, message: str) -> ParseError:
    return ParseError(message, token.line or 1, token.column or 1)


def _explain(error: lark.UnexpectedInput, text: str, tokens: list[lark.Token]) -> ParseError:
    """Say what was found, and what the writer probably meant."""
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
    elif word == "=":
        hint = "; write == to compare"
    elif before and before[0].type in _WORD_TOKENS:
        hint = f"; '{before[0]}' is an operator and cannot name a signal"
    return ParseError(f"unexpected {word!r}{hint}", error.line, error.column)


def _op(token: lark.Token) -> str:
    return _OPERATORS.get(token, str(token))


@lark.v_args(inline=True)
class _Builder(lark.visitors.Transformer_NonRecursive):
    """Turns the parse tree into a formula. Statements are visited in order, so names are defined first."""

    def __init__(self, constants: dict[str, Any]) -> None:
        super().__init__()
        self.given = constants
        self.names = {name: f.constant(name, value) for name, value in constants.items()}

    def start(self, *statements: tuple[Formula, Any, bool] | None) -> Formula:
        formulas = [statement for statement in statements if statement]
        if not formulas:
            raise InputError("there are declarations but no formula")
        for (_, _, is_named), (_, place, _) in zip(formulas, formulas[1:], strict=False):
            if not is_named:
                message = "a second formula starts here; join the two with 'and', or name the first"
                raise ParseError(message, place.line, place.column)
        formula, place, is_named = formulas[-1]
        if is_named and formula.op == "literal":
            raise _at(place, f"'=' defines the name '{place}'; write == to compare")
        return formula

    def declaration(self, _: lark.Token) -> None:
        return None

    def constant(self, _: lark.Token, name: lark.Token, value: Formula) -> None:
        if value.op != "literal":
            raise _at(name, f"the constant '{name}' must be a number")
        self.names[str(name)] = f.constant(str(name), self.given.get(name, value.detail))

    def definition(self, name: lark.Token, value: Formula) -> tuple[Formula, Any, bool]:
        self.names[str(name)] = value
        return value, name, True

    @lark.v_args(inline=True, meta=True)
    def result(self, meta: lark.tree.Meta, value: Formula) -> tuple[Formula, Any, bool]:
        return value, meta, False

    def binary(self, left: Formula, op: lark.Token, right: Formula) -> Formula:
        return f.node(_op(op), left, right)

    def chain(self, *parts: Any) -> Formula:
        return f.node(_op(parts[1]), *parts[::2])

    def implication(self, *parts: Any) -> Formula:
        if len(parts) > 3:
            raise _at(parts[3], "a -> b -> c is ambiguous; add brackets")
        return self.binary(*parts)

    def temporal(self, left: Formula, op: lark.Token, window: Window | None, right: Formula) -> Formula:
        return getattr(f, _op(op))(left, right, window or f.UNBOUNDED)

    def unary(self, op: lark.Token, operand: Formula) -> Formula:
        return f.node(_op(op), operand)

    def windowed(self, op: lark.Token, window: Window | None, operand: Formula) -> Formula:
        return f.node(_op(op), operand, window=window or f.UNBOUNDED)

    def comparison(self, *parts: Any) -> Formula:
        links = [self.binary(*parts[i : i + 3]) for i in range(0, len(parts) - 1, 2)]
        return f.node("and", *links) if len(links) > 1 else links[0]

    def sum(self, first: Formula, *rest: Any) -> Formula:
        return f.node("+", first, *map(self.sign, rest[::2], rest[1::2]))

    def sign(self, op: lark.Token, operand: Formula) -> Formula:
        return operand if op == "+" else -operand

    def number(self, token: lark.Token) -> Formula:
        return Formula("literal", detail=float(token.replace("−", "-")))

    def truth(self, token: lark.Token) -> Formula:
        return Formula("literal", detail=math.inf if _op(token) == "true" else -math.inf)

    def name(self, token: lark.Token, *indices: lark.Token) -> Formula:
        named = self.names.get(str(token), f.signal(str(token)))
        return functools.reduce(Formula.__getitem__, map(int, indices), named)

    def call(self, name: lark.Token, *args: Formula) -> Formula:
        if name not in f.FUNCTIONS and name not in _EDGES:
            raise unknown_name("function", name, [*f.FUNCTIONS, *_EDGES, "always", "eventually"])
        build: Callable[..., Formula] = _EDGES.get(name, functools.partial(f.node, str(name)))
        arity = 1 if name in _EDGES else f.FUNCTIONS[name][1]
        if arity not in (None, len(args)):
            raise InputError(f"'{name}' takes {arity} argument(s), not {len(args)}")
        return build(*args)

    def bound(self, minus: lark.Token | None, token: lark.Token, unit: lark.Token | None) -> tuple[float, Any]:
        if unit is not None and unit not in _UNITS:
            raise unknown_name("unit", unit, _UNITS)
        if token.type == "NUMBER":
            value = self.number(token).detail
        elif token in ("inf", "∞"):
            value = math.inf
        else:
            named = self.name(token)
            value = named.detail if named.op == "literal" else named.value
            if not isinstance(value, int | float):
                raise InputError(f"the bound '{token}' must be a constant, and cannot be traced")
        return (-value if minus else value) / _UNITS[unit or "s"], unit

    def window(self, start: tuple[float, Any], end: tuple[float, Any]) -> Window:
        if (start[1] is None) != (end[1] is None) and math.isfinite(end[0]):
            raise InputError("put units on both bounds or on neither")
        return start[0], end[0]
