"""Finds text in which it is unclear how much of a formula a prefix operator, such as `always`, applies to."""

import dataclasses

from dpr.stl.formula import COMPARISONS, FUNCTIONS, FUTURE, NUMERIC, SHIFTS, Formula, Window


class Scopes:
    """Tracks which parts of a text are in brackets, while its formula is built from the inside out.

    `prefix` and `infix` return an error message that gives both readings, or None if there is only one reading.
    """

    def __init__(self) -> None:
        self._open: dict[Formula, Formula] = {}  # for a part, the unbracketed `always` or `eventually` at its end
        self._closed: set[Formula] = set()

    def close(self, part: Formula) -> None:
        """Record that the part is in brackets or has a name, so that its scope is clear."""
        self._open.pop(part, None)
        self._closed.add(part)

    def ends_with(self, whole: Formula, last: Formula) -> None:
        """Record that the text of `whole` ends with the text of `last`."""
        if last in self._open:
            self._open[whole] = self._open[last]

    def prefix(self, part: Formula) -> str | None:
        """Check a prefix operator. `prev x <= x` parses as `prev (x <= x)`, but probably means `(prev x) <= x`."""
        (operand,) = part.args
        self.ends_with(part, operand)
        if part.op == "always" or (part.op == "eventually" and part not in self._open):
            self._open[part] = part
        is_bare_arithmetic = operand.op in (COMPARISONS | NUMERIC) - FUNCTIONS.keys() and operand not in self._closed
        if part.op not in SHIFTS or not is_bare_arithmetic:
            return None
        names = [str(leaf) for leaf in operand.walk() if leaf.op == "signal"]
        if len(set(names)) == len(names):
            return None
        return f"the reach of '{part.op}' is ambiguous; write ({part.op} {names[0]}) to shift one value, or '{part}'"

    def infix(self, left: Formula, op: str, right: Formula, window: Window | None) -> str | None:
        """Check an infix operator. `always a and b` parses as `(always a) and b`, which checks `b` at one sample only.

        The text is clear if `b` has a future operator of its own. The exception is `always a -> eventually b`, which
        is a common mistake for `always (a -> eventually b)`.
        """
        prefix = self._open.get(left)
        if prefix is None or not (_reads_one_sample(right) or (prefix.op, op) == ("always", "->")):
            return None
        wide = dataclasses.replace(prefix, args=(Formula(op, (prefix.args[0], right), detail=window),))
        narrow = Formula(op, (prefix, right), detail=window)
        return f"the reach of '{prefix.op}' is ambiguous; write '{wide}' or '{narrow}'"


def _reads_one_sample(part: Formula) -> bool:
    """Whether some predicate lies outside every future operator."""
    if part.op in FUTURE:
        return False
    return not part.args or any(map(_reads_one_sample, part.args))
