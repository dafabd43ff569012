"""The exceptions and warnings that dpr raises, and help with their messages."""

import contextlib
import difflib
import os
import warnings
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """A problem, formula, policy or file that cannot be used. The message is one line and names the cause.

    Example:
        >>> import dpr
        >>> try:
        ...     dpr.Box(mass=(2, 1))
        ... except dpr.InputError as error:
        ...     print(error)
        the condition 'mass' has low above high: 2 > 1
    """


class InstallError(RuntimeError):
    """An installed package is known to give wrong results. The message is one line and says what to install."""


def warn(message: str) -> None:
    """A warning that points to the user's own line, however deep in dpr or in one of its decorators it arises."""
    decorators = contextlib.__file__.removesuffix(".py")  # Python does not match a prefix that is the whole name
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__) + os.sep, decorators))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, suggesting the nearest one that does."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return InputError(f"unknown {kind} '{name}': {hint}(known: {', '.join(names) or 'none'})")


def one_line(error: BaseException) -> str:
    """The type of an exception and the first line of its message, for quoting in one of dpr's own."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextlib.contextmanager
def as_input_error(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn exceptions of these kinds into an `InputError` that quotes them. An `InputError` passes through."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{message} ({one_line(error)})") from error
