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
from dpr.types import Scalar

MAX_DEPTH = 128  # formulas are evaluated by recursion, which must fit in Python's stack
MAX_SIZE = 20_000  # definitions that use one another can expand a short text exponentially


class End(enum.Enum):
    """The type of `END`."""

    END = "end"


END = End.END
"""As the end of a window, the last sample of the run. `math.inf` means all time instead."""


class NamedBound(float):
    """A bound of a window, in seconds, that the text gave as a named constant. `Formula.bind` refuses that name."""

    name: str


type Window = tuple[float, float | End]
WHOLE_RUN: Window = (0.0, END)
type Operand = "Formula | Scalar"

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
SHIFTS = {"next": -1, "s_next": 1, "prev": -1, "s_prev": 1}  # -1 is true outside the trace, and the strong +1 false


def _binary(op: str, *, swap: bool = False) -> Callable[[Formula, Operand], Formula]:
    return lambda self, other: node(op, *((other, self) if swap else (self, other)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """A formula, as a node of its syntax tree. As a pytree, its leaves are the constants that can be traced.

    Get one from `parse`, or build one from `signal`, `constant` and `predicate`. Combine numbers with arithmetic and
    comparisons, and truth values with `&`, `|`, `~` and `>>` (implies). Their robustness is:

        ρ(l > r) = ρ(l >= r) = l − r        ρ(l == r) = −|l − r|        ρ(~p) = −ρ(p)
        ρ(p & q) = min(ρ(p), ρ(q))          ρ(p | q) = max(ρ(p), ρ(q))  ρ(p >> q) = max(−ρ(p), ρ(q))

    Attributes:
        op: The operator, such as "always", "and" or "<", or the kind of leaf, such as "signal".
        args: The operands.
        value: The value of a constant.
        detail: The static data of the node: a name, a literal number, a window or a Python function.
        reserved: Words that the parsed text used as operators or definitions. No signal may have such a name.
        mistakes: A message for each unused, repeated or hidden definition in the parsed text. `evaluate` ignores
            these, and a `Problem` refuses them.

    Example:
        >>> from dpr import stl
        >>> x = stl.signal("x")
        >>> (x > 0) & (abs(x) <= 2)
        Formula('(x > 0) and (abs(x) <= 2)')
    """

    op: str = dataclasses.field(metadata={"static": True})
    args: tuple[Formula, ...] = ()
    value: Scalar | None = None
    detail: Any = dataclasses.field(default=None, metadata={"static": True})
    reserved: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    mistakes: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]
    __and__, __or__, __rshift__, __xor__ = _binary("and"), _binary("or"), _binary("->"), _binary("xor")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy lets the formula handle `array < formula`

    def __sub__(self, other: Operand) -> Formula:
        return self + node("neg", other)

    def __rsub__(self, other: Operand) -> Formula:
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
    def _depth_and_size(self) -> tuple[int, int]:
        depths, sizes = zip((0, 0), *(arg._depth_and_size for arg in self.args), strict=True)
        return 1 + max(depths), 1 + sum(sizes)

    def walk(self) -> Iterator[Formula]:
        """Visit the whole syntax tree.

        Yields:
            This node and every node below it, parents first and from left to right.

        Example:
            >>> from dpr import stl
            >>> [part.op for part in stl.parse("always (x < 1)").walk()]
            ['always', '<', 'signal', 'literal']
        """
        stack = [self]
        while stack:
            yield (top := stack.pop())
            stack.extend(reversed(top.args))

    def bind(self, **values: Scalar) -> Formula:
        """Give new values to named constants.

        Args:
            **values: A number, which may be traced, for each constant to change.

        Returns:
            The same formula with those values.

        Raises:
            InputError: If a name is unknown, or is also the bound of a window, which is fixed when the text is parsed.

        Example:
            >>> from dpr import stl
            >>> rule = stl.parse("x < limit", limit=1.0)
            >>> stl.evaluate(rule.bind(limit=5.0), {"x": [3.0]}).tolist()
            [2.0]
        """
        for bound in (bound for part in self.walk() if part.op in FUTURE | PAST for bound in part.detail or ()):
            if isinstance(bound, NamedBound) and bound.name in values:
                raise InputError(
                    f"the constant '{bound.name}' is the bound of a window, so it cannot be bound or swept; "
                    "parse the rule again for each value, or give the window a constant of its own"
                )
        known = {part.detail for part in self.walk() if part.op == "constant" and part.detail}
        for name in values.keys() - known:
            raise unknown_name("constant", name, known)

        return substitute(self, "constant", lambda c: dataclasses.replace(c, value=values.get(c.detail, c.value)))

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


def _as_formula(value: Operand) -> Formula:
    if isinstance(value, Formula):
        return value
    if isinstance(value, bool | np.bool_):
        return truth(bool(value))
    if isinstance(value, int | float):
        return Formula("literal", detail=float(value))
    return Formula("constant", value=value)


def _seconds(bound: float) -> float:
    return bound if isinstance(bound, NamedBound) else float(bound)


def _window(op: str, window: Window) -> Window:
    try:
        start, end = window
        start, seconds = _seconds(start), math.inf if end is END else _seconds(end)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the window of '{op}' must be (start, end) in seconds; its end may be stl.END") from None
    if not 0 <= start <= seconds or math.isinf(start):
        raise InputError(f"the window [{start:g},{seconds:g}] of '{op}' must have 0 <= start <= end")
    return start, END if end is END and op in FUTURE else seconds  # the past always ends at time 0


def node(op: str, *operands: Operand, window: Window | None = None) -> Formula:
    """Apply an operator. Chains of `and`, `or` and `+` become one node, so that a long chain is not deeply nested."""
    args = tuple(map(_as_formula, operands))
    mistakes = tuple(dict.fromkeys(mistake for arg in args for mistake in arg.mistakes))
    if op == "neg" and args[0].op == "literal":
        return Formula("literal", detail=-args[0].detail)
    if op in ("and", "or", "+") and args[0].op == op:
        args = (*args[0].args, *args[1:])
    result = Formula(op, args, detail=None if window is None else _window(op, window), mistakes=mistakes)
    depth, size = result._depth_and_size
    if depth > MAX_DEPTH:
        raise InputError(f"the formula is nested more than {MAX_DEPTH} levels deep")
    if size > MAX_SIZE:
        raise InputError(f"the formula has more than {MAX_SIZE} parts once its names are expanded")
    return result


def substitute(formula: Formula, op: str, replace: Callable[[Formula], Formula]) -> Formula:
    """The formula with `replace(part)` in place of each part whose operator is `op`."""
    if formula.op == op:
        return replace(formula)
    return dataclasses.replace(formula, args=tuple(substitute(arg, op, replace) for arg in formula.args))


def truth(holds: bool) -> Formula:
    """`true` or `false`, whose robustness is infinite."""
    return Formula("truth", detail=math.inf if holds else -math.inf)


def signal(name: str) -> Formula:
    """Refer to a signal of the trace.

    Args:
        name: The signal's name. Index the result to pick one component of an array.

    Returns:
        A number-valued formula, or a truth-valued one if the signal is Boolean.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.signal("x")[1] > 1, {"x": [[0.0, 3.0]]}).tolist()
        [2.0]
    """
    return Formula("signal", detail=(name,))


def constant(name: str, value: Scalar) -> Formula:
    """Name a number, so that `Formula.bind` can replace it and JAX can trace it.

    Args:
        name: The constant's name.
        value: Its value, which may be traced.

    Returns:
        A number-valued formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.signal("x") < stl.constant("limit", 5.0), {"x": [3.0]}).tolist()
        [2.0]
    """
    return Formula("constant", value=value, detail=name)


def predicate(function: Callable[[Mapping[str, jax.Array]], jax.Array]) -> Formula:
    """Use a JAX function as a formula.

        ρ(predicate(f), t) = f(the signals at t)

    Args:
        function: Maps a dict with one sample of every signal to a number. The formula holds where that is at least 0.
            A Boolean result counts as +1 or −1.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.predicate(lambda s: 4 - s["x"]), {"x": [3.0, -1.0, 2.0]}).tolist()
        [1.0, 5.0, 2.0]
    """
    return Formula("function", detail=function)


def always(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` holds at every sample of the window.

        ρ(always[a,b] p, t) = min of ρ(p, s) over t + a ≤ s ≤ t + b

    Args:
        p: The operand.
        window: `(start, end)` in seconds from now, both included. By default, the rest of the run.
            A window that ends at `END` ends with the run, and one that ends at `math.inf` is a claim about all time.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.always(stl.signal("x") > 0, (0, 1)), {"x": [3.0, -1.0, 2.0]}).tolist()
        [-1.0, -1.0, 2.0]
    """
    return node("always", p, window=window)


def eventually(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` holds at some sample of the window.

        ρ(eventually[a,b] p, t) = max of ρ(p, s) over t + a ≤ s ≤ t + b

    Args:
        p: The operand.
        window: `(start, end)` in seconds from now, both included. By default, the rest of the run.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.eventually(stl.signal("x") > 0, (0, 1)), {"x": [3.0, -1.0, 2.0]}).tolist()
        [3.0, 2.0, 2.0]
    """
    return node("eventually", p, window=window)


def historically(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` held at every sample of a window in the past.

        ρ(historically[a,b] p, t) = min of ρ(p, s) over t − b ≤ s ≤ t − a

    Args:
        p: The operand.
        window: `(start, end)` in seconds before now, both included. By default, the whole past.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.historically(stl.signal("x") > 0), {"x": [3.0, -1.0, 2.0]}).tolist()
        [3.0, -1.0, -1.0]
    """
    return node("historically", p, window=window)


def once(p: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`p` held at some sample of a window in the past.

        ρ(once[a,b] p, t) = max of ρ(p, s) over t − b ≤ s ≤ t − a

    Args:
        p: The operand.
        window: `(start, end)` in seconds before now, both included. By default, the whole past.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.once(stl.signal("x") > 0, (0, 1)), {"x": [3.0, -1.0, 2.0]}).tolist()
        [3.0, 3.0, 2.0]
    """
    return node("once", p, window=window)


def until(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`q` holds at some sample of the window, and `p` holds at every sample from now to the one before that.

        ρ(p until[a,b] q, t) = max over t + a ≤ s ≤ t + b of min(ρ(q, s), min of ρ(p, r) over t ≤ r < s)

    Args:
        p: What must hold in the meantime.
        q: What must come to hold.
        window: `(start, end)` in seconds from now, both included. By default, the rest of the run.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> p, q = stl.signal("p") > 0, stl.signal("q") > 0
        >>> stl.evaluate(stl.until(p, q), {"p": [2.0, -1.0], "q": [-3.0, 4.0]}).tolist()
        [2.0, 4.0]
    """
    return node("until", p, q, window=window)


def since(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """`q` held at some sample of a window in the past, and `p` has held at every sample after that, up to now.

        ρ(p since[a,b] q, t) = max over t − b ≤ s ≤ t − a of min(ρ(q, s), min of ρ(p, r) over s < r ≤ t)

    Args:
        p: What must have held in the meantime.
        q: What must have held once.
        window: `(start, end)` in seconds before now, both included. By default, the whole past.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> p, q = stl.signal("p") > 0, stl.signal("q") > 0
        >>> stl.evaluate(stl.since(p, q), {"p": [-1.0, 2.0], "q": [4.0, -3.0]}).tolist()
        [4.0, 2.0]
    """
    return node("since", p, q, window=window)


def unless(p: Formula, q: Formula, window: Window = WHOLE_RUN) -> Formula:
    """The weak `until`: `q` need never hold if `p` holds to the end of the window.

        p unless[a,b] q = (always[0,b] p) or (p until[a,b] q)

    Args:
        p: What must hold in the meantime.
        q: What ends the need for `p`.
        window: `(start, end)` in seconds from now, both included. By default, the rest of the run.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> p, q = stl.signal("p") > 0, stl.signal("q") > 0
        >>> stl.evaluate(stl.unless(p, q), {"p": [2.0, 1.0], "q": [-3.0, -4.0]}).tolist()
        [1.0, 1.0]
    """
    start, end = _window("until", window)
    # Only the `always` needs to reach `inf`: once `p` has failed, a later `q` makes no difference.
    return always(p, (0.0, end)) | until(p, q, (start, END if end == math.inf else end))


def next(p: Formula, *, strong: bool = False) -> Formula:
    """`p` holds at the next sample.

        ρ(next p, t) = ρ(p, t + 1)

    Args:
        p: The operand.
        strong: Whether the formula is false at the last sample. By default it is true there.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.next(stl.signal("x") > 0), {"x": [3.0, -1.0, 2.0]}).tolist()
        [-1.0, 2.0, inf]
    """
    return node("s_next" if strong else "next", p)


def prev(p: Formula, *, strong: bool = False) -> Formula:
    """`p` held at the previous sample.

        ρ(prev p, t) = ρ(p, t − 1)

    Args:
        p: The operand.
        strong: Whether the formula is false at the first sample. By default it is true there.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.prev(stl.signal("x") > 0, strong=True), {"x": [3.0, -1.0, 2.0]}).tolist()
        [-inf, 3.0, -1.0]
    """
    return node("s_prev" if strong else "prev", p)


def rise(p: Formula) -> Formula:
    """`p` holds now and did not hold at the previous sample, if there is one.

        rise(p) = (prev not p) and p

    Args:
        p: The operand.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.rise(stl.signal("x") > 0), {"x": [3.0, -1.0, 2.0]}).tolist()
        [3.0, -3.0, 1.0]
    """
    return prev(~p) & p


def fall(p: Formula) -> Formula:
    """`p` does not hold now and held at the previous sample, if there is one.

        fall(p) = (prev p) and not p

    Args:
        p: The operand.

    Returns:
        The formula.

    Example:
        >>> from dpr import stl
        >>> stl.evaluate(stl.fall(stl.signal("x") > 0), {"x": [3.0, -1.0, 2.0]}).tolist()
        [-3.0, 1.0, -2.0]
    """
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
    """Split a formula into clauses that must all hold. `always (p and q)` gives `always p` and `always q`.

    Args:
        formula: The formula to split.

    Returns:
        The clauses, in the order written. The formula's robustness is the minimum of theirs.

    Example:
        >>> from dpr import stl
        >>> stl.conjuncts(stl.parse("always (x > 0 and x < 2)"))
        (Formula('always (x > 0)'), Formula('always (x < 2)'))
    """
    if formula.op == "and":
        return tuple(clause for arg in formula.args for clause in conjuncts(arg))
    if formula.op == "always":
        return tuple(always(clause, formula.detail) for clause in conjuncts(formula.args[0]))
    return (formula,)
