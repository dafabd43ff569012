"""Checks a `Problem`'s rule: that it fits the system, and has no mistake that would leave it unable to fail."""

import operator
from collections.abc import Mapping

import jax
import numpy as np

from dpr.errors import InputError, warn
from dpr.problem.system import System
from dpr.stl.formula import COMPARISONS, FUTURE, NUMERIC, PAST, Formula, conjuncts, looks_ahead
from dpr.stl.predicates import check_names, is_flag, is_flag_test
from dpr.stl.traversal import FARTHEST, reach, steps

Shapes = Mapping[str, jax.ShapeDtypeStruct]

_FROM_THE_ROLLOUT = dict.fromkeys(["action", "reward", "return"], jax.ShapeDtypeStruct((), np.float32))
_COMPARE = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


def check_rule(rule: Formula, system: System, signals: Shapes) -> None:
    """Raise an `InputError` for the first fault of the rule. `signals` are the system's own, at one sample."""
    if (_signal_names(rule) - signals.keys()) & {"reward", "return"} and system.reward is None:
        raise InputError("the specification names the reward or the return, but the system has no reward")
    known = {**_FROM_THE_ROLLOUT, **signals}
    check_names(rule, known)
    if rule.mistakes:
        raise InputError(rule.mistakes[0])
    _check_truth(rule, rule, known)
    end = system.horizon * system.dt
    if (needed := reach(rule, system.dt)) > system.horizon:
        distance = f"{needed * system.dt:g} s," if needed < FARTHEST else "far"
        raise InputError(
            f"the specification's windows reach {distance} past the horizon of {end:g} s "
            f"({system.horizon} steps of {system.dt:g} s)"
        )
    _check_past_windows(rule, 0, system)
    for clause in _clauses_about_time_0(rule):
        if "return" in _signal_names(clause) - signals.keys():
            raise InputError(
                f"'{clause}' is about time 0, when the return is 0; "
                f"for the whole run's return write always[{end:g},{end:g}] ({clause})"
            )


def warn_about_time_0(rule: Formula) -> None:
    """Warn of each clause that has no future operator, since its writer may have meant it to hold throughout."""
    for clause in _clauses_about_time_0(rule):
        warn(f"'{clause}' is checked at time 0 only; did you mean always ({clause})?")


def _clauses_about_time_0(rule: Formula) -> list[Formula]:
    return [clause for clause in conjuncts(rule) if not looks_ahead(clause)]


def _signal_names(formula: Formula) -> set[str]:
    return {part.detail[0] for part in formula.walk() if part.op == "signal"}


def _check_truth(part: Formula, whole: Formula, signals: Shapes) -> None:
    """Check a part of `whole` that must be a truth value."""
    if part.op in ("truth", "function") or is_flag(part, signals) or is_flag_test(part, signals):
        return
    if part.op in NUMERIC:
        raise InputError(f"in '{whole}', '{part}' is a number, not a truth value; {_as_comparison(part, whole)}")
    for arg in part.args:
        (_check_number if part.op in COMPARISONS else _check_truth)(arg, part, signals)
    if part.op in COMPARISONS:
        _check_can_vary(part, signals)


def _as_comparison(number: Formula, whole: Formula) -> str:
    """Suggest the comparison that was probably meant, where a number was written in place of a truth value."""
    first = whole.args[0] if whole.args else whole
    if whole.op in ("->", "iff") and all(arg.op in NUMERIC for arg in whole.args):
        return f"to compare, write {first} {'>=' if whole.op == '->' else '=='} {whole.args[1]}"
    if number.op == "literal" and first.op in COMPARISONS:
        return f"write each comparison in full, as in {first} {whole.op} {first.args[0]} {first.op} {number}"
    if number.op == "signal":
        return f"compare it, as in {number} > 0, or make the signal Boolean"
    return f"compare it, as in {number} > 0" if _signal_names(number) else "write a comparison, or true or false"


def _check_number(part: Formula, comparison: Formula, signals: Shapes) -> None:
    """Check a part of one side of a comparison. A past operator on a number, such as `prev x`, is a number."""
    if part.op in FUTURE:
        raise InputError("a future operator inside arithmetic has no value at the end of a run; use prev")
    is_past_number = part.op in PAST and len(part.args) == 1 and not is_flag(part.args[0], signals)
    if part.op == "truth" or not (part.op in NUMERIC or is_past_number):
        raise InputError(
            f"in '{comparison}', '{part}' is a truth value, not a number; "
            "check the brackets, and join truth values with and, or, iff and xor"
        )
    for arg in part.args:
        _check_number(arg, comparison, signals)


def _check_can_vary(comparison: Formula, signals: Shapes) -> None:
    """Refuse a comparison that plainly has one outcome, whatever the run."""
    left, right = comparison.args
    if left.op == right.op == "literal" or (left.op == right.op == "signal" and left.detail == right.detail):
        raise InputError(f"'{comparison}' is the same in every run; compare a signal with something else")
    for flag, other in ((left, right), (right, left)):
        limit = other.detail if other.op == "literal" else other.value
        if not is_flag(flag, signals) or limit is None or isinstance(limit, jax.core.Tracer):
            continue
        sides = (np.array([0, 1]), np.ravel(limit)[:1])
        when_false, when_true = _COMPARE[comparison.op](*(sides if flag is left else sides[::-1]))
        if when_false == when_true:
            raise InputError(
                f"'{comparison}' is always {str(when_true).lower()}, because the Boolean '{flag}' counts as 0 or 1; "
                f"write '{flag}' or 'not {flag}'"
            )


def _check_past_windows(part: Formula, latest: float, system: System) -> None:
    """Refuse a window that lies before time 0 even from `latest`, the last sample at which `part` is read."""
    reached = [latest] * len(part.args)
    if part.op in FUTURE:
        reached = [min(latest + steps(part, system.dt)[1], system.horizon)] * len(part.args)
    elif part.op in PAST:
        reached[-1] = latest - steps(part, system.dt)[0]
        if reached[-1] < 0:
            raise InputError(
                f"'{part}' looks only at times before the run starts, since it is checked no later than "
                f"{latest * system.dt:g} s; check it at later times, as under always, or look less far back"
            )
    for arg, sample in zip(part.args, reached, strict=True):
        _check_past_windows(arg, sample, system)
