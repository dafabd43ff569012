"""No acceptance test at all, as in plain fine-tuning."""

import dataclasses

import jax

from dpr.evaluate.evaluator import Evaluator
from dpr.evidence.evidence import Evidence, Trial
from dpr.types import Params


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AcceptAll:
    """Accepts every candidate without running it, so that only the search judges it.

    Example:
        >>> import dpr
        >>> algorithm = dpr.refinement(accept=AcceptAll())
    """

    def step(
        self, key: jax.Array, state: None, evaluator: Evaluator, evidence: Evidence, candidate: Params
    ) -> tuple[None, Evaluator, Trial]:
        """See `dpr.parts.Accept`."""
        return state, evaluator, evidence.untested(candidate)._replace(is_accepted=True)
