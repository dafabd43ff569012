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
    """One failing clause, as `explain` reports it. Times are in seconds, and refer to the part that fails.

    Attributes:
        clause: The text of the clause.
        robustness: The clause's robustness at time 0.
        time: The time of the worst sample or, under `eventually`, of the nearest miss.
        interval: The first and last time of the unbroken stretch of failing samples around `time`.
        horizon: The end of the run, if an unbounded `eventually` or `until` was still unmet then. Otherwise None.

    Example:
        >>> from dpr import stl
        >>> print(stl.Violation("always (x < 2)", robustness=-0.5, time=2.0, interval=(1.0, 3.0)))
        'always (x < 2)' fails by 0.5 at t = 2 s (failing from 1 to 3 s)
    """

    clause: str
    robustness: float
    time: float
    interval: tuple[float, float]
    horizon: float | None = None

    def __str__(self) -> str:
        amount = "on a tie" if self.robustness == 0 else f"by {-self.robustness:.4g}"
        start, end = self.interval
        text = f"'{self.clause}' fails {amount} at t = {self.time:g} s (failing from {start:g} to {end:g} s)"
        if self.horizon is None:
            return text
        return f"{text}: what must eventually hold needs its witness within the horizon of {self.horizon:g} s"


def explain(formula: Formula | str, signals: Signals, dt: float = 1.0, *, is_closed: bool = False) -> list[Violation]:
    """Find which clauses of a formula fail on a trace, when, and by how much.

    Args:
        formula: A formula or its text.
        signals: An array for each name, with time on the first axis.
        dt: The seconds between samples.
        is_closed: Whether to treat the end of the trace as a `Problem` does, so that a window that does not fit
            cannot satisfy an `eventually`. By default windows are cut to the trace, as in `evaluate`.

    Returns:
        A `Violation` for each failing clause, worst first.

    Example:
        >>> from dpr import stl
        >>> print(stl.explain("always (x < 2)", {"x": [1.0, 3.0, 4.0, 1.0]})[0])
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
    """A part of a clause, with the `sign` and `beyond` with which the traversal reads it."""

    formula: Formula
    sign: int = 1
    beyond: int = 0

    def values(self, traversal: Traversal, first: int, last: int) -> np.ndarray:
        return np.asarray(traversal(self.formula, first, last + 1, self.sign, self.beyond))


class _Place(NamedTuple):
    """A failing sample, and the unbroken stretch of failing samples around it."""

    sample: int
    first: int
    last: int
    is_waiting: bool = False  # whether the run ended before an unbounded window had a witness


def _locate(traversal: Traversal, part: _Part, place: _Place) -> _Place:
    """Follow a failure at `place` down to the operand that causes it."""
    formula, sign, beyond = part
    if not _is_temporal(formula):
        return place
    if formula.op in FUTURE | PAST:
        return _locate_in_window(traversal, part, place)
    if formula.op == "not":
        return _locate(traversal, _Part(formula.args[0], -sign, beyond), place)

    def value(operand: _Part) -> float:
        return np.nan_to_num(operand.values(traversal, place.sample, place.sample)[0], nan=-np.inf)

    operands = [_Part(arg, sign, beyond) for arg in formula.args]
    if formula.op in ("iff", "xor"):  # take each operand with the sign that makes it fail
        operands = [min(_Part(arg, 1, beyond), _Part(arg, -1, beyond), key=value) for arg in formula.args]
        operands = [operand for operand in operands if operand.sign > 0] or operands
    elif formula.op == "->" and sign > 0:
        operands = operands[1:]
    elif formula.op == "->":
        operands = [min(_Part(formula.args[0], 1, beyond), operands[1], key=value)]
    elif (formula.op == "and") == (sign > 0):
        operands = [min(operands, key=value)]
    else:  # `p unless q` is `(always p) or (p until q)`. Follow the `until`, which checks `p` only up to `q`.
        held = {arg.args[0] for arg in formula.args if arg.op == "until"}
        operands = [p for p in operands if not (p.formula.op == "always" and p.formula.args[0] in held)]
    # A disjunction has failed once all its alternatives have, so report the one that fails last.
    places = [_locate(traversal, operand, place) for operand in operands]
    return max(places)._replace(is_waiting=any(each.is_waiting for each in places))


def _locate_in_window(traversal: Traversal, part: _Part, place: _Place) -> _Place:
    formula, sign, beyond = part
    side, inner_beyond = traversal.quantifier(formula, sign, beyond)
    start, stop = steps(formula, traversal.dt)
    if formula.op in PAST and (formula.op == "since" or (side > 0 and start != stop)):
        return place  # the failure is the lack of a witness now, so no earlier sample is reported

    def scan(arg: Formula, near: int, far: float) -> tuple[_Part, int, np.ndarray, np.ndarray]:
        """Evaluate an operand over the windows of all the samples in `place`.

        The results are the operand, the first sample, the values, and the indices that fail in `place.sample`'s window.
        """
        before, after = (near, far) if formula.op in FUTURE else (-far, -near)
        operand = _Part(arg, sign, inner_beyond)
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
