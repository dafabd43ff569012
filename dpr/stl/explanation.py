"""Which clause of a formula fails, when, and by how much."""

import dataclasses

import numpy as np

from dpr.stl.algebra import Exact
from dpr.stl.formula import Formula, conjuncts
from dpr.stl.predicates import Signals, restore_ties
from dpr.stl.semantics import monitor, prepare
from dpr.stl.traversal import steps


@dataclasses.dataclass(frozen=True)
class Violation:
    """One failing clause. Times are in seconds."""

    clause: str
    robustness: float
    time: float  # of the worst sample; under `eventually`, of the nearest miss
    interval: tuple[float, float]  # the unbroken stretch of failing samples around `time`

    def __str__(self) -> str:
        amount = "on a tie" if self.robustness == 0 else f"by {-self.robustness:.4g}"
        start, end = self.interval
        return f"'{self.clause}' fails {amount} at t = {self.time:g} s (failing from {start:g} to {end:g} s)"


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
        worst = first = last = 0
        start, stop = steps(clause, dt) if clause.op in ("always", "eventually") else (traversal.length, 0)
        if start < traversal.length:
            side = 1 if clause.op == "eventually" else -1
            end = -side if is_closed and np.isinf(stop) else 0
            body = np.asarray(traversal(clause.args[0], start, int(min(stop + 1, traversal.length)), 1, end))
            index = int(np.argmax(side * body))
            holding = np.flatnonzero(body > 0)
            worst = start + index
            first = start + holding[holding < index].max(initial=-1) + 1
            last = start + holding[holding > index].min(initial=len(body)) - 1
        interval = (float(first * dt), float(last * dt))
        violations.append(Violation(str(clause), float(restore_ties(value)), worst * dt, interval))
    return sorted(violations, key=lambda violation: violation.robustness)
