"""A user's own demonstrations."""

from typing import Any, NamedTuple


class Demonstrations(NamedTuple):
    """K runs that show good behaviour, each with one entry for each of the system's N decisions."""

    env: dict[str, Any]  # [K, ...] the conditions of each run
    observations: Any  # [K, N, ...]
    actions: Any  # [K, N, ...]
    is_live: Any = None  # [K, N] false after a run has ended; by default all true
