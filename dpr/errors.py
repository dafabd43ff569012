"""The exceptions that dpr raises, and help with their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A problem, formula, policy or file that cannot be used. The message is one line and names the cause."""


class InstallError(RuntimeError):
    """The installed packages cannot be trusted. The message is one line and says what to install."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, suggesting the nearest one that does."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return InputError(f"unknown {kind} '{name}': {hint}(known: {', '.join(names) or 'none'})")


def one_line(error: BaseException) -> str:
    """The type and first line of somebody else's exception."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
