"""Running a user's own part from the host."""

import functools

import jax

from dpr import parts
from dpr.evaluate import compiler, evaluator


@jax.tree_util.register_static
class Compiled:
    """A part whose `init` and `step` are each compiled whole, with its settings as constants.

    Each host call makes a new one, so that a part which has been edited since is traced as it is now.
    """

    def __init__(self, part: parts.Search | parts.Repair | parts.Accept) -> None:
        self.part = part
        self.init = compiler.program(is_brief=True)(functools.partial(parts.first_state, part))
        self.step = evaluator.counting_program()(functools.partial(parts.step, part))

    def __getattr__(self, name: str) -> object:
        return getattr(self.part, name)

    def __repr__(self) -> str:
        return describe(self.part)


def prepared(part: parts.Search | parts.Repair | parts.Accept) -> object:
    """The part, ready to be called from the host. dpr's own compile their pieces themselves."""
    return part if type(part).__module__.startswith("dpr.") else Compiled(part)


def describe(value: object) -> str:
    """Like `repr`, but an object of a plain class is given by its attributes, not by its address."""
    if type(value).__repr__ is not object.__repr__:
        return repr(value)
    return f"{type(value).__name__}({', '.join(f'{name}={x!r}' for name, x in getattr(value, '__dict__', {}).items())})"
