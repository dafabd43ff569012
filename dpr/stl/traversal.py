"""Computes a formula's robustness from that of its predicates. Exact, smooth and interval values all use this code.

Negation is pushed down to the predicates, so the result is monotone in them: lower bounds on the
predicates give a lower bound on the formula. Only the samples that the result needs are computed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpr.errors import InputError
from dpr.stl.algebra import Algebra, Pair
from dpr.stl.formula import COMPARISONS, END, FUTURE, NUMERIC, PAST, SHIFTS, End, Formula
from dpr.types import PyTree

type Leaf = Callable[[Formula, int], jax.Array]
"""Maps a predicate and a sign (-1 negates it) to its robustness at every sample."""

FARTHEST = 2**53  # samples; a longer finite window is shortened to this, which is longer than any trace

# +1 for an operator that takes the maximum over its window, and -1 for the minimum.
_SIGNS = {"always": -1, "historically": -1, "eventually": 1, "once": 1, "until": 1, "since": 1, **SHIFTS}


def is_predicate(formula: Formula) -> bool:
    return formula.op in COMPARISONS or formula.op in NUMERIC


def steps(formula: Formula, dt: float) -> tuple[int, float]:
    """A temporal operator's window in samples. The end may be infinite."""
    if formula.op in SHIFTS:
        return 1, 1

    def count(seconds: float | End) -> float:
        if seconds is END or seconds == math.inf:
            return math.inf
        exact = min(seconds / dt, FARTHEST)
        if abs(exact - round(exact)) > 1e-6 * exact:
            raise InputError(f"the bound {seconds:g} of '{formula.op}' is not a multiple of dt = {dt:g}")
        return round(exact)

    return int(count(formula.detail[0])), count(formula.detail[1])


def reach(formula: Formula, dt: float) -> int:
    """How many samples past the present the formula needs, for its bounded windows to fit."""
    inner = max((reach(arg, dt) for arg in formula.args), default=0)
    if formula.op in FUTURE:
        start, end = steps(formula, dt)
        return inner + (start if math.isinf(end) else int(end))
    return max(inner - steps(formula, dt)[0], 0) if formula.op in PAST else inner


def slide(combine: Callable[[PyTree, PyTree], PyTree], xs: PyTree, width: int, count: int) -> PyTree:
    """`out[t] = combine(xs[t], ..., xs[t + width - 1])` for `t < count`, in O(log width) passes.

    Blocks double in length and never overlap, so `combine` has to be associative but not idempotent.
    """

    def cut(tree: PyTree, start: int, stop: int | None) -> PyTree:
        return jax.tree.map(lambda x: x[start:stop], tree)

    out, covered = None, 0
    for size in (1 << bit for bit in range(width.bit_length())):
        if size > 1:
            xs = combine(cut(xs, 0, -size // 2), cut(xs, size // 2, None))
        if width & size:
            block = cut(xs, covered, covered + count)
            out, covered = block if out is None else combine(out, block), covered + size
    return out


@dataclasses.dataclass
class Traversal:
    """Robustness on a trace of `length` samples.

    By default windows are cut to the trace. With `is_closed`, the end of the trace satisfies nothing: a window that
    does not fit cannot satisfy an unbounded `eventually`, and is not yet a violation of an unbounded `always`.
    """

    leaf: Leaf
    algebra: Algebra
    length: int
    dt: float
    is_closed: bool = False
    dtype: jax.typing.DTypeLike = float
    _cache: dict[tuple[int, ...], tuple[Formula, jax.Array]] = dataclasses.field(default_factory=dict)

    def __call__(self, formula: Formula, lo: int, hi: int, sign: int = 1, beyond: int = 0) -> jax.Array:
        """Samples `lo` to `hi - 1` of the formula, or of its negation if `sign` is -1.

        `beyond` is +1 if samples after the end of the trace count as true, -1 if as false, and 0 if windows are cut.
        """
        key = (id(formula), lo, hi, sign, beyond)
        if key not in self._cache:
            self._cache[key] = formula, self._visit(formula, lo, hi, sign, beyond)
        return self._cache[key][1]

    def _visit(self, formula: Formula, lo: int, hi: int, sign: int, beyond: int) -> jax.Array:
        def operand(index: int, polarity: int = 1) -> jax.Array:
            return self(formula.args[index], lo, hi, sign * polarity, beyond)

        pair = self.algebra.pair
        match formula.op:
            case "not":
                return operand(0, -1)
            case "and" | "or":
                side = sign if formula.op == "or" else -sign
                return functools.reduce(functools.partial(pair, side), map(operand, range(len(formula.args))))
            case "->":
                return pair(sign, operand(0, -1), operand(1))
            case "iff" | "xor":
                side = sign if formula.op == "iff" else -sign
                p, not_p, q, not_q = (self(arg, lo, hi, s, beyond) for arg in formula.args for s in (side, -side))
                return pair(-side, pair(side, not_p, q), pair(side, p, not_q))
        if is_predicate(formula):
            return self.leaf(formula, sign)[lo:hi]
        return self._temporal(formula, lo, hi, sign, beyond)

    def quantifier(self, formula: Formula, sign: int, beyond: int) -> tuple[int, int]:
        """+1 if a temporal operator needs one sample to hold or -1 if it needs all, and `beyond` for its operands."""
        side = sign * _SIGNS[formula.op]
        return side, -side if self._is_unbounded_on_closed_trace(formula) else beyond

    def _is_unbounded_on_closed_trace(self, formula: Formula) -> bool:
        return self.is_closed and formula.op in FUTURE and math.isinf(steps(formula, self.dt)[1])

    def _temporal(self, formula: Formula, lo: int, hi: int, sign: int, beyond: int) -> jax.Array:
        side, inner_beyond = self.quantifier(formula, sign, beyond)
        is_future = formula.op in FUTURE
        start, stop = steps(formula, self.dt)
        is_strong = formula.op == "s_next" and sign > 0
        fill = inner_beyond if inner_beyond and is_future and not is_strong else -side
        # All samples outside the trace have the same value, so the window needs at most one of them.
        room = self.length - lo if is_future else hi
        start, last, count = min(start, room), int(min(stop, room - (fill == -side))), hi - lo
        last = max(last, start)

        def fetch(index: int, first: int, final: int, outside: int) -> jax.Array:
            """The operand at offsets `first` to `final`, ordered away from the present."""
            span = (lo + first, hi + final) if is_future else (lo - final, hi - first)
            values = self._padded(formula.args[index], *span, sign, inner_beyond, outside)
            return values if is_future else values[::-1]

        width = last - start + 1
        values = fetch(-1, start, last, fill)
        if len(formula.args) == 1:
            values = self._window(side, values, width, count)
        else:
            held = fetch(0, 0, last, side)
            values = self._until(side, held[start:], values, width, count)
            if start:
                values = self.algebra.pair(-side, self._window(-side, held, start, count), values)
        if self._is_unbounded_on_closed_trace(formula) and beyond == side:
            # Where the inner windows do not fit, the enclosing operator sets the value.
            fits = jnp.arange(lo, hi) < max(self.length - reach(formula, self.dt), 0)
            values = jnp.where(fits, values, beyond * jnp.inf)
        return values if is_future else values[::-1]

    def _padded(self, formula: Formula, lo: int, hi: int, sign: int, beyond: int, outside: int) -> jax.Array:
        first, stop = max(lo, 0), min(hi, self.length)
        if first >= stop:
            return jnp.full(hi - lo, outside * jnp.inf, self.dtype)
        values = self(formula, first, stop, sign, beyond)
        return jnp.pad(values, (first - lo, hi - stop), constant_values=outside * jnp.inf)

    def _window(self, side: int, values: jax.Array, width: int, count: int) -> jax.Array:
        if count == 1:
            return self.algebra.reduce(side, values[:width])[None]
        return self.algebra.windows(lambda pair, xs: slide(functools.partial(pair, side), xs, width, count), values)

    def _until(self, side: int, held: jax.Array, goal: jax.Array, width: int, count: int) -> jax.Array:
        def passes(pair: Pair, *operands: PyTree) -> PyTree:
            def combine(a: PyTree, b: PyTree) -> PyTree:  # (held throughout the block, goal reached within it)
                return pair(-side, a[0], b[0]), pair(side, a[1], pair(-side, a[0], b[1]))

            return slide(combine, operands, width, count)[1]

        return self.algebra.windows(passes, held, goal)
