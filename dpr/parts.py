"""The three parts of a refinement: what each is given, and what it returns.

A part is any object with a pure `step`. It may also have an `init`, for a state that it carries from round to round.
Without one its state is None. Its settings are its own attributes. If it is a dataclass or a named tuple, `dpr.refine`
and `dpr.sweep` can set them by keyword.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from dpr import prng
from dpr.errors import InputError
from dpr.evaluate import compiler
from dpr.evaluate.batch import Runs, Scored
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.cases import Kind
from dpr.evidence.evidence import Evidence, Trial
from dpr.types import Array, Params, PyTree

__all__ = ["Accept", "Evidence", "Findings", "Kind", "Repair", "Search", "Trial"]


class Findings(NamedTuple):
    """What a search has found out about the incumbent.

    Attributes:
        runs: Runs of the incumbent, from `Evaluator.run`. The loop keeps the 32 most varied failures and near misses.
        failure_rate: An estimate for the history, which also ranks policies that seldom fail. NaN if there is none.
        is_finished: False asks the loop to call `step` again, and to ignore the rest for now. Under `vmap`, a
            long search that comes in short steps does not hold up the other runs.

    Example:
        >>> Findings(runs=None).is_finished
        True
    """

    runs: Runs | Scored
    failure_rate: Array | float = np.nan
    is_finished: Array | bool = True


class Search(Protocol):
    """Looks for conditions in which the incumbent fails (Eq. 1). The run ends when none is found or known.

    Example:
        >>> class Uniform:
        ...     def step(self, key, state, evaluator, evidence):
        ...         points = jax.random.uniform(key, (1024, evaluator.problem.box.dim))
        ...         evaluator, runs = evaluator.run(evidence.params, points, jax.random.split(key, 1024))
        ...         return state, evaluator, Findings(runs)
    """

    def step(
        self, key: jax.Array, state: PyTree, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[PyTree, Evaluator, Findings]:
        """Search the policy `evidence.params`. Returns the part's next state, the evaluator and the findings."""


class Repair(Protocol):
    """Proposes better weights (Eqs. 2 and 3). `evidence.trial` tells it how its last candidate did.

    Example:
        >>> class Shrink:
        ...     def step(self, key, state, evaluator, evidence):
        ...         return state, evaluator, jax.tree.map(lambda w: 0.9 * w, evidence.params)
    """

    def step(
        self, key: jax.Array, state: PyTree, evaluator: Evaluator, evidence: Evidence
    ) -> tuple[PyTree, Evaluator, Params]:
        """Returns the part's next state, the evaluator and a candidate's weights."""


class Accept(Protocol):
    """Decides whether a candidate replaces the incumbent (Eqs. 4 to 6). It may shorten the step first.

    Example:
        >>> class IfSafer:
        ...     def step(self, key, state, evaluator, evidence, candidate):
        ...         evaluator, trial = evidence.test(evaluator, candidate)
        ...         return state, evaluator, trial._replace(is_accepted=trial.shortfall_after < trial.shortfall_before)
    """

    def step(
        self, key: jax.Array, state: PyTree, evaluator: Evaluator, evidence: Evidence, candidate: Params
    ) -> tuple[PyTree, Evaluator, Trial]:
        """Returns the part's next state, the evaluator and the candidate's trial, with `is_accepted` set."""


def first_state(part: object, key: jax.Array, evaluator: Evaluator, evidence: Evidence) -> PyTree:
    """What the part's `init(key, evaluator, evidence)` returns, or None if it has none."""
    return part.init(key, evaluator, evidence) if hasattr(part, "init") else None


def step(part: Search | Repair | Accept, key: jax.Array, *args: PyTree) -> tuple[PyTree, Evaluator, PyTree]:
    """What the part's `step` returns, once that is seen to have the right form."""
    result: PyTree = part.step(key, *args)
    if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], Evaluator)):
        raise InputError(
            f"{type(part).__name__}.step must return its state, the evaluator and its result, in that order"
        )
    return result


def keys(key: jax.Array, number: int | Array) -> tuple[jax.Array, ...]:
    """Four keys for each number: one for the loop itself, and one for each part."""
    return _keys(jax.random.key_data(key), compiler.constant(number, int) if isinstance(number, int) else number)


@compiler.program(is_brief=True)
def _keys(words: jax.Array, number: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(prng.derive(words, number), 4))


def rate(default: float, *, above_zero: bool = False) -> Any:
    """A field for a traced setting: a number of at least 0 that can be swept with `vmap` and differentiated."""
    return dataclasses.field(default=default, metadata={"above_zero": above_zero})


def size(default: int | None, least: int, most: int) -> Any:
    """A field for a static size. The `most` is far beyond real use, and refuses a slip before it fills the memory."""
    return dataclasses.field(default=default, metadata={"static": True, "range": (least, most)})


def choice(default: object, *names: str) -> Any:
    """A field for any other static setting, which may be limited to some names."""
    return dataclasses.field(default=default, metadata={"static": True, "names": names})
