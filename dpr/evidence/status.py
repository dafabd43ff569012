"""How a refinement stands."""

import enum

import numpy as np

from dpr.evaluate import compiler
from dpr.types import Array, Flag


class Status(enum.StrEnum):
    """How a refinement ended. In compiled code it is the member's position, `Status.code`.

    Attributes:
        RUNNING: It has not ended.
        ALREADY_SAFE: The search finds no violation by the original policy. That is not a proof.
        REPAIRED: The search finds no violation any more. That is not a proof either.
        IMPROVED: The result is better than the original, but violations remain.
        NOT_REPAIRED: Nothing was better than the original.
        VIOLATED_AT_START: Some start breaks the rule whatever the policy does.
        DIVERGED: Runs that are not finite remain.

    Example:
        >>> Status.of(Status.REPAIRED.code) == "repaired"
        True
    """

    RUNNING = "running"
    ALREADY_SAFE = "already safe"
    REPAIRED = "repaired"
    IMPROVED = "improved"
    NOT_REPAIRED = "not repaired"
    VIOLATED_AT_START = "violated at time 0"
    DIVERGED = "simulator diverged"

    @property
    def code(self) -> int:
        """The number that stands for this status in compiled code."""
        return list(Status).index(self)

    @property
    def is_clean(self) -> bool:
        """Whether no violation is known."""
        return self in (Status.ALREADY_SAFE, Status.REPAIRED)

    @classmethod
    def of(cls, code: int | Array) -> "Status":
        """The status that a number stands for."""
        return list(cls)[int(code)]


def decide(lowest: Array, is_changed: Flag, is_violated_at_start: Flag) -> Array:
    """The code of the status for a result with this lowest known score. Nothing else decides a status."""
    rules = {
        Status.VIOLATED_AT_START: is_violated_at_start,
        Status.REPAIRED: (lowest > 0) & is_changed,
        Status.ALREADY_SAFE: lowest > 0,
        Status.DIVERGED: lowest == -np.inf,
        Status.IMPROVED: is_changed,
    }
    select = compiler.numpy().select
    return select(list(rules.values()), [status.code for status in rules], Status.NOT_REPAIRED.code)
