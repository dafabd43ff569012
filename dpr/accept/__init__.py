"""Acceptance tests. Each follows the protocol `dpr.parts.Accept`."""

from dpr.accept.always import AcceptAll
from dpr.accept.backtracking import Backtracking

__all__ = ["AcceptAll", "Backtracking"]
