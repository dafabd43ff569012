"""Three parts with the settings of the loop around them, and how a setting is changed or checked by name."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpr import parts
from dpr.accept import Backtracking
from dpr.errors import InputError, unknown_name
from dpr.evaluate import shares
from dpr.evaluate.cost import Cost
from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.evidence import Evidence
from dpr.falsification import StagedSearch
from dpr.falsification.staged import screen_size
from dpr.repair import GuidedRepair
from dpr.types import Flag, Scalar

ROLES = ("search", "repair", "accept")
_LEAST_SAMPLE = 16  # runs from which the scales of a problem can still be measured
_SAMPLE = 64  # by default; every trial of a candidate runs it, and rare failures are the search's job
_CPU_CHUNK = 64  # the loop's batches are small, and a CPU runs this many nearly as fast as any more

Setting = Any  # a number, a name, a module or a part: whatever the field holds


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Composition:
    """A search, a repair and an acceptance test. `dpr.refinement` describes the other fields."""

    search: parts.Search = StagedSearch()
    repair: parts.Repair = GuidedRepair()
    accept: parts.Accept = Backtracking()
    margin: Scalar = parts.rate(0.3)
    budget: float | None = parts.choice(None)
    rounds: int = parts.size(64, 1, 10**5)
    sample: int | None = parts.size(None, _LEAST_SAMPLE, 10**6)
    chunk: int | None = parts.size(None, 32, 10**7)
    mesh: Mesh | None = parts.choice(None)

    def __post_init__(self) -> None:
        budget, least, most = self.budget, shares.LEAST_BUDGET, shares.MOST_BUDGET
        if not (budget is None or isinstance(budget, numbers.Real) and (least <= budget <= most or budget == math.inf)):
            raise InputError(f"budget must be a plain number from {least} to the limit of {most:,}, not {budget!r}")
        for owner, field in self._fields():
            value, limits, names = getattr(owner, field.name), field.metadata.get("range"), field.metadata.get("names")
            if limits and value is not None and not (isinstance(value, int) and limits[0] <= value <= limits[1]):
                least, most = limits
                raise InputError(
                    f"{field.name} must be an integer from {least} to the limit of {most:,}, not {value!r}"
                )
            if names and value not in names:
                raise unknown_name(field.name, value, names)

    @property
    def settings(self) -> dict[str, Setting]:
        """Every setting by name: the parts themselves, the loop's own, and those of each part."""
        return {name: getattr(owner, name) for owner in (*self.parts, self) for name in _names(owner)}

    @property
    def parts(self) -> tuple[parts.Search, parts.Repair, parts.Accept]:
        """The search, the repair and the acceptance test."""
        return self.search, self.repair, self.accept

    def replace(self, **changes: Setting) -> Self:
        """With other parts or settings. A setting goes to every part that has one of that name.

        `search` may also be a search method or its name, which then follows the default search's screen.
        """
        if isinstance(method := changes.get("search"), str) or hasattr(method, "ask"):
            staged = self.search if isinstance(self.search, StagedSearch) else StagedSearch()
            changes["search"] = dataclasses.replace(staged, method=changes["search"])
        chosen = {role: changes.pop(role, getattr(self, role)) for role in ROLES}
        for role, part in chosen.items():
            if isinstance(part, type) or not callable(getattr(part, "step", None)):
                raise InputError(f"{role} must be an object with a step method (see dpr.parts), not {part!r}")
        names = {name for owner in (self, *chosen.values()) for name in _names(owner)}
        for name in changes.keys() - names:
            raise unknown_name("setting", name, names)
        return _replace(self, changes | {role: _replace(part, changes) for role, part in chosen.items()})

    def checked(self) -> Self:
        """With its traced settings as floats of one type, so that 0 and 0.0 compile alike. They have to be concrete."""

        def convert[Part](owner: Part) -> Part:
            rates = [field for other, field in self._fields() if other is owner and "above_zero" in field.metadata]
            return _replace(owner, {field.name: _as_rate(field, getattr(owner, field.name)) for field in rates})

        return convert(self).map_parts(convert)

    def map_parts(self, function: Callable[[Any], object]) -> Self:
        """With a function applied to each part."""
        return _replace(self, {role: function(getattr(self, role)) for role in ROLES})

    def fit(self, evaluator: Evaluator) -> Evaluator:
        """A new evaluator with the settings `chunk`, `mesh` and `budget`."""
        chunk = self.chunk or (min(evaluator.chunk, _CPU_CHUNK) if jax.default_backend() == "cpu" else evaluator.chunk)
        return evaluator.replace(chunk=chunk, mesh=self.mesh).with_budget(self.budget)

    def for_loop(self, evaluator: Evaluator) -> Evaluator:
        """The same with only the loop's share of the budget."""
        return self.fit(evaluator).keeping(self.share(shares.OUTSIDE_LOOP))

    def sample_size(self, cost: Cost) -> int:
        """The setting `sample`, or less under a small budget."""
        return cost.within_budget(self.sample or _SAMPLE, shares.CASES, _LEAST_SAMPLE)

    def reserves(self, evaluator: Evaluator, evidence: Evidence) -> tuple[int, int]:
        """The rollouts that a repair, and then an acceptance test, have to leave for what follows them."""
        search = self.share(shares.CLOSING_SEARCH) + evaluator.filled(evidence.cost_of_including)
        return search + evaluator.filled(len(evidence.scores)), search

    def is_spent(self, evaluator: Evaluator, evidence: Evidence) -> Flag:
        """Whether no more rounds may start. With no budget, that is after two minutes' worth or four screens."""
        cost = evaluator.cost
        if self.budget is None:
            return evaluator.count >= max(min(130 / cost.seconds, 2e7), 4.0 * screen_size(self.search, cost), 6e4)
        return evaluator.room <= self.reserves(evaluator, evidence)[0]

    def share(self, share: float) -> int:
        """The rollouts in a share of the budget, or 0 if there is no cap."""
        return 0 if self.budget in (None, math.inf) else math.ceil(share * self.budget)  # type: ignore[operator]

    def _fields(self) -> Iterator[tuple[object, dataclasses.Field[Setting]]]:
        owners = filter(dataclasses.is_dataclass, (self, *self.parts))
        return ((owner, field) for owner in owners for field in dataclasses.fields(owner))


def _names(owner: object) -> tuple[str, ...]:
    if dataclasses.is_dataclass(owner):
        return tuple(field.name for field in dataclasses.fields(owner))
    return getattr(owner, "_fields", ())


def _replace(owner: Any, changes: dict[str, Setting]) -> Any:
    """A dataclass or a named tuple with those of the changes that it has fields for."""
    if not (own := {name: changes[name] for name in _names(owner) if name in changes}):
        return owner
    return owner._replace(**own) if hasattr(owner, "_replace") else dataclasses.replace(owner, **own)


def _as_rate(field: dataclasses.Field[Setting], value: Setting) -> np.ndarray:
    is_number, above_zero = not np.ndim(value) and np.asarray(value).dtype.kind in "biuf", field.metadata["above_zero"]
    if not (is_number and (value > 0 if above_zero else value >= 0)):
        raise InputError(f"{field.name} must be a number {'above' if above_zero else 'of at least'} 0, not {value!r}")
    return np.asarray(value, jnp.result_type(float))
