"""Which clause of a formula fails, when, and by how much."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from dpr.stl.algebra import Exact
from dpr.stl.formula import FUTURE, PAST, Formula, conjuncts
from dpr.stl.predicates import Signals, restore_ties
from dpr.stl.semantics import monitor, prepare
from dpr.stl.traversal import Traversal, is_predicate, steps


@dataclasses.dataclass(frozen=True)
class Violation:
    """One failing clause. Times are in seconds, and are those of the part of the clause that fails."""

    clause: str
    robustness: float
    time: float  # of the worst sample; under `eventually`, of the nearest miss
    interval: tuple[float, float]  # the unbroken stretch of failing samples around `time`
    horizon: float | None = None  # the end of the run, if an unbounded `eventually` or `until` was still waiting then

    def __str__(self) -> str:
        amount = "on a tie" if self.robustness == 0 else f"by {-self.robustness:.4g}"
        start, end = self.interval
        text = f"'{self.clause}' fails {amount} at t = {self.time:g} s (failing from {start:g} to {end:g} s)"
        if self.horizon is None:
            return text
        return f"{text}: what must eventually hold needs its witness within the horizon of {self.horizon:g} s"


def explain(formula: Formula | str, signals: Signals, dt: float = 1.0, *, is_closed: bool = False) -> list[Violation]:
    """The clauses that fail on this trace, worst first. `is_closed` treats its end as a `Problem` does.

    >>> print(explain("always (x < 2 and x > 0)", {"x": [1.0, 3.0, 4.0, 1.0]})[0])
    'always (x < 2)' fails by 2 at t = 2 s (failing from 1 to 2 s)
    """
    formula, signals = prepare(formula, signals, dt)
    traversal = monitor(signals, dt, Exact(), is_closed=is_closed, ties=True)
    violations = []
    for clause in conjuncts(formula):
        value = traversal(clause, 0, 1)[0]
        if value > 0:
            continue
        place = _locate(traversal, _Part(clause), _Place(0, 0, 0))
        interval = (float(place.first * dt), float(place.last * dt))
        horizon = (traversal.length - 1) * dt if place.is_waiting else None
        violations.append(Violation(str(clause), float(restore_ties(value)), place.sample * dt, interval, horizon))
    return sorted(violations, key=lambda violation: violation.robustness)


class _Part(NamedTuple):
    """A part of a clause, with the `sign` and `end` under which the traversal reads it."""

    formula: Formula
    sign: int = 1
    end: int = 0

    def values(self, traversal: Traversal, first: int, last: int) -> np.ndarray:
        return np.asarray(traversal(self.formula, first, last + 1, self.sign, self.end))


class _Place(NamedTuple):
    """A failing sample, and the unbroken stretch of failing samples around it."""

    sample: int
    first: int
    last: int
    is_waiting: bool = False  # whether the run ended before an unbounded window had a witness


def _locate(traversal: Traversal, part: _Part, place: _Place) -> _Place:
    """Follow a failure at `place` down to the operand that causes it."""
    formula, sign, end = part
    if not _is_temporal(formula):
        return place
    if formula.op in FUTURE | PAST:
        return _locate_in_window(traversal, part, place)
    if formula.op == "not":
        return _locate(traversal, _Part(formula.args[0], -sign, end), place)

    def value(operand: _Part) -> float:
        return np.nan_to_num(operand.values(traversal, place.sample, place.sample)[0], nan=-np.inf)

    operands = [_Part(arg, sign, end) for arg in formula.args]
    if formula.op in ("iff", "xor"):  # each side is to blame for the value that it has
        operands = [min(_Part(arg, 1, end), _Part(arg, -1, end), key=value) for arg in formula.args]
        operands = [operand for operand in operands if operand.sign > 0] or operands
    elif formula.op == "->" and sign > 0:
        operands = operands[1:]
    elif formula.op == "->":
        operands = [min(_Part(formula.args[0], 1, end), operands[1], key=value)]
    elif (formula.op == "and") == (sign > 0):
        operands = [min(operands, key=value)]
    else:  # `p unless q` is `(always p) or (p until q)`, and it is the `until` that knows when `p` was still needed
        held = {arg.args[0] for arg in formula.args if arg.op == "until"}
        operands = [p for p in operands if not (p.formula.op == "always" and p.formula.args[0] in held)]
    # Of alternatives that all fail, the last to do so settles the matter.
    places = [_locate(traversal, operand, place) for operand in operands]
    return max(places)._replace(is_waiting=any(each.is_waiting for each in places))


def _locate_in_window(traversal: Traversal, part: _Part, place: _Place) -> _Place:
    formula, sign, end = part
    side, inner_end = traversal.quantifier(formula, sign, end)
    start, stop = steps(formula, traversal.dt)
    if formula.op in PAST and (formula.op == "since" or (side > 0 and start != stop)):
        return place  # no earlier sample is at fault: it is now that a witness is needed

    def scan(arg: Formula, near: int, far: float) -> tuple[_Part, int, np.ndarray, np.ndarray]:
        """An operand, its values from the stretch's first window to its last, and which are in the sample's own."""
        before, after = (near, far) if formula.op in FUTURE else (-far, -near)
        operand = _Part(arg, sign, inner_end)
        first, last = int(max(place.first + before, 0)), int(min(place.last + after, traversal.length - 1))
        values = operand.values(traversal, first, last) if first <= last else np.zeros(0)
        offsets = first + np.arange(len(values)) - place.sample
        return operand, first, values, np.flatnonzero((offsets >= before) & (offsets <= after) & ~(values > 0))

    operand, first, values, failing = scan(formula.args[-1], start, stop)
    is_waiting = formula.op in FUTURE and side > 0 and math.isinf(stop)
    if formula.op == "until" and side < 0:
        failing = failing[:1]  # the first witness breaks a negated `until`
    elif formula.op == "until":
        held, origin, held_values, breaks = scan(formula.args[0], 0, stop - 1)
        if len(breaks):
            operand, first, values, failing, is_waiting = held, origin, held_values, breaks[:1], False
    place = place._replace(is_waiting=place.is_waiting or is_waiting)
    if not len(failing):  # the window leaves the trace
        return place
    index = int(failing[np.argmax(side * values[failing])])
    holding = np.flatnonzero(values > 0)
    low, high = holding[holding < index].max(initial=-1) + 1, holding[holding > index].min(initial=len(values)) - 1
    return _locate(traversal, operand, _Place(first + index, first + int(low), first + int(high), place.is_waiting))


def _is_temporal(formula: Formula) -> bool:
    """Whether there is a temporal operator outside the predicates."""
    return not is_predicate(formula) and (formula.op in FUTURE | PAST or any(map(_is_temporal, formula.args)))
