"""The syntax tree of a specification, and the operators that build one in Python."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError, unknown_name

MAX_DEPTH = 128
MAX_SIZE = 20_000


class End(enum.Enum):
    """The type of `END`, which ends a window at the last sample of the run. `math.inf` means all time instead."""

    END = "end"


END = End.END
Window = tuple[float, float | End]
WHOLE_RUN: Window = (0.0, END)

FUNCTIONS: dict[str, tuple[Callable[..., jax.Array], int | None]] = {  # name: function, number of arguments
    **{name: (getattr(jnp, name), 1) for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
    "pow": (jnp.power, 2),
    "min": (lambda *xs: functools.reduce(jnp.minimum, xs), None),
    "max": (lambda *xs: functools.reduce(jnp.maximum, xs), None),
}
ARITHMETIC: dict[str, Callable[..., jax.Array]] = {
    "+": lambda *xs: functools.reduce(jnp.add, xs),
    "neg": jnp.negative,
    "*": jnp.multiply,
    "/": jnp.divide,
    **{name: function for name, (function, _) in FUNCTIONS.items()},
}
NUMERIC = {*ARITHMETIC, "signal", "literal", "truth", "constant", "function"}
COMPARISONS = {"<", "<=", ">", ">=", "==", "!="}
FUTURE = {"always", "eventually", "until", "next", "s_next"}
PAST = {"historically", "once", "since", "prev", "s_prev"}


def _binary(op: str, *, swap: bool = False) -> Callable[[Any, Any], Formula]:
    return lambda self, other: node(op, *((other, self) if swap else (self, other)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """A node of a formula. As a pytree, its leaves are the constants that can be traced.

    Combine formulas with `&`, `|`, `~` and `>>` (implies), and numbers with arithmetic and comparisons.
    """

    op: str = dataclasses.field(metadata={"static": True})
    args: tuple[Formula, ...] = ()
    value: Any = None  # a constant's value
    detail: Any = dataclasses.field(default=None, metadata={"static": True})  # name, number or window
    taken: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    """Words that the source text used as operators or definitions, so that no signal can have them."""
    slips: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    """What is wrong with the source text's definitions. A monitor can ignore these, and a `Problem` refuses them."""

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]
    __and__, __or__, __rshift__, __xor__ = _binary("and"), _binary("or"), _binary("->"), _binary("xor")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy then leaves `array < formula` to the formula

    def __sub__(self, other: Any) -> Formula:
        return self + node("neg", other)

    def __rsub__(self, other: Any) -> Formula:
        return node("+", other, -self)

    def __neg__(self) -> Formula:
        return node("neg", self)

    def __abs__(self) -> Formula:
        return node("abs", self)

    def __invert__(self) -> Formula:
        return node("not", self)

    def __getitem__(self, index: int) -> Formula:
        if self.op != "signal":
            raise InputError(f"only a signal can be indexed, not '{self}'")
        return Formula("signal", detail=(*self.detail, index))

    def __bool__(self) -> bool:
        raise InputError("a formula has no truth value: use &, | and ~, and write a < x < b as two parts")

    @functools.cached_property
    def extent(self) -> tuple[int, int]:
        """Depth and number of nodes."""
        depths, sizes = zip((0, 0), *(arg.extent for arg in self.args), strict=True)
        return 1 + max(depths), 1 + sum(sizes)

    def walk(self) -> Iterator[Formula]:
        """This node and all below it."""
        stack = [self]
        while stack:
            yield (top := stack.pop())
            stack.extend(reversed(top.args))

    def bind(self, **values: Any) -> Formula:
        """The same formula with new values, which may be traced, for its named constants."""
        known = {part.detail for part in self.walk() if part.op == "constant" and part.detail}
        for name in values.keys() - known:
            raise unknown_name("constant", name, known)

        def visit(part: Formula) -> Formula:
            if part.op == "constant":
                return dataclasses.replace(part, value=values.get(part.detail, part.value))
            return dataclasses.replace(part, args=tuple(map(visit, part.args)))

        return visit(self)

    def __str__(self) -> str:
        parts = [f"({arg})" if _needs_brackets(self, arg) else str(arg) for arg in self.args]
        match self.op:
            case "signal":
                return self.detail[0] + "".join(f"[{index}]" for index in self.detail[1:])
            case "literal":
                return _number(self.detail).replace("inf", "1e999")  # outside a window, `inf` would name a signal
            case "truth":
                return "true" if self.detail > 0 else "false"
            case "constant":
                return self.detail or str(self.value)
            case "function":
                return f"{getattr(self.detail, '__name__', 'function')}(...)"
            case "neg":
                return f"-{parts[0]}"
            case "+":
                return " + ".join(parts).replace(" + -", " - ")
            case op if op in FUNCTIONS:
                return f"{op}({', '.join(parts)})"
        word = self.op
        if self.detail not in (None, (0.0, math.inf) if self.op in PAST else WHOLE_RUN):
            word += f"[{_number(self.detail[0])},{_number(self.detail[1])}]"
        return f"{word} {parts[0]}" if len(parts) == 1 else f" {word} ".join(parts)

    def __repr__(self) -> str:
        return f"Formula({str(self)!r})"


def _number(value: float | End) -> str:
    return "end" if value is END else repr(float(value)).removesuffix(".0")


def _needs_brackets(parent: Formula, child: Formula) -> bool:
    if not child.args or child.op in FUNCTIONS or parent.op in FUNCTIONS:
        return False
    if parent.op in COMPARISONS:
        return child.op not in NUMERIC
    return not (parent.op == "+" and child.op in ("neg", "*", "/"))


def _lift(value: Any) -> Formula:
    if isinstance(value, Formula):
        return value
    if isinstance(value, bool | np.bool_):
        return truth(bool(value))
    if isinstance(value, int | float):
        return Formula("literal", detail=float(value))
    return Formula("constant", value=value)


def _window(op: str, window: Window) -> Window:
    try:
        start, end = window
        start, seconds = float(start), math.inf if end is END else float(end)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the window of '{op}' must be (start, end) in seconds; its end may be stl.END") from None
    if not 0 <= start <= seconds or math.isinf(start):
        raise InputError(f"the window [{start:g},{seconds:g}] of '{op}' must have 0 <= start <= end")
    return start, END if end is END and op in FUTURE else seconds  # the past always ends at time 0


def node(op: str, *operands: Any, window: Window | None = None) -> Formula:
    """Apply an operator. Chains of `and`, `or` and `+` stay flat, so that their length is not nesting."""
    args = tuple(map(_lift, operands))
    slips = tuple(dict.fromkeys(slip for arg in args for slip in arg.slips))
    if op == "neg" and args[0].op == "literal":
        return Formula("literal", detail=-args[0].detail)
    if op in ("and", "or", "+") and args[0].op == op:
        args = (*args[0].args, *args[1:])
    result = Formula(op, args, detail=None if window is None else _window(op, window), slips=slips)
    depth, size = result.extent
    if depth > MAX_DEPTH:
        raise InputError(f"the formula is nested more than {MAX_DEPTH} levels deep")
    if size > MAX_SIZE:
        raise InputError(f"the formula has more than {MAX_SIZE} parts once its names are expanded")
    return result


def truth(holds: bool) -> Formula:
    """`true` or `false`, whose robustness is infinite."""
    return Formula("truth", detail=math.inf if holds else -math.inf)


def signal(name: str) -> Formula:
    """The signal of this name. Index it to pick one component of an array."""
    return Formula("signal", detail=(name,))


def constant(name: str, value: Any) -> Formula:
    """A named threshold, which `Formula.bind` can replace."""
    return Formula("constant", value=value, detail=name)


def predicate(function: Callable[[Mapping[str, jax.Array]], jax.Array]) -> Formula:
    """A JAX function from one sample of all signals to a number. It holds where the number is at least 0."""
    return Formula("function", detail=function)


def always(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` holds at every sample of the window, in seconds from now.

    A window that ends at `END`, as the default does, ends with the run. One that ends at `math.inf` is all time.
    """
    return node("always", p, window=window)


def eventually(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` holds at some sample of the window."""
    return node("eventually", p, window=window)


def historically(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` held at every sample of the window, in seconds before now."""
    return node("historically", p, window=window)


def once(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` held at some sample of the window."""
    return node("once", p, window=window)


def until(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`q` holds at some sample of the window, and `p` at every sample from now to the one before."""
    return node("until", p, q, window=window)


def since(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`q` held at some sample of the window, and `p` at every sample after it up to now."""
    return node("since", p, q, window=window)


def unless(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`until`, except that `q` need not come if `p` holds to the end of the window."""
    start, end = _window("until", window)
    # Only `always` carries a claim about all time: once `p` has failed, no later `q` matters.
    return always(p, (0.0, end)) | until(p, q, (start, END if end == math.inf else end))


def next(p: Formula, *, strong: bool = False) -> Formula:
    """`p` holds at the next sample. At the last sample this is true, or false if `strong`."""
    return node("s_next" if strong else "next", p)


def prev(p: Formula, *, strong: bool = False) -> Formula:
    """`p` held at the previous sample. At the first sample this is true, or false if `strong`."""
    return node("s_prev" if strong else "prev", p)


def rise(p: Formula) -> Formula:
    """`p` holds now and did not at the previous sample."""
    return prev(~p) & p


def fall(p: Formula) -> Formula:
    """`p` held at the previous sample and does not now."""
    return prev(p) & ~p


def looks_ahead(formula: Formula) -> bool:
    """Whether the formula has a future operator."""
    return any(part.op in FUTURE for part in formula.walk())


def is_for_all_time(formula: Formula) -> bool:
    """Whether the formula demands something throughout a window that ends at `inf`, so that no finite run proves it."""

    @functools.cache
    def demands(part: Formula, sign: int) -> bool:  # `sign` is -1 where the part has to be false
        if part.op in (("always",) if sign > 0 else ("eventually", "until")) and part.detail[1] == math.inf:
            return True
        if part.op in ("iff", "xor"):
            return any(demands(arg, side) for arg in part.args for side in (1, -1))
        is_first_negated = part.op in ("not", "->")
        return any(demands(arg, -sign if is_first_negated and i == 0 else sign) for i, arg in enumerate(part.args))

    return demands(formula, 1)


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    """The clauses whose conjunction is the formula, with `always` distributed over `and`."""
    if formula.op == "and":
        return tuple(clause for arg in formula.args for clause in conjuncts(arg))
    if formula.op == "always":
        return tuple(always(clause, formula.detail) for clause in conjuncts(formula.args[0]))
    return (formula,)
