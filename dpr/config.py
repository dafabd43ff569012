"""The settings of a refinement."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax

from dpr.batch import Cost
from dpr.errors import InputError, unknown_name

_MAX_BUDGET = 10**9  # the loop counts rollouts in 32 bits
_SIZES = {  # the least that works, and a most that is far beyond real use and refuses a slip before it fills the memory
    "rounds": (1, 10**5),
    "updates": (1, 10**5),
    "groups": (1, 10**6),
    "group_size": (2, 10**6),
    "sample": (16, 10**6),
    "screen": (1, _MAX_BUDGET),
    "chunk": (32, 10**7),
}


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Config:
    """One set of defaults serves every problem, because each is relative to the problem's own scales.

    Rates and weights are pytree leaves, so they can be swept with `vmap` and differentiated. Sizes and
    parts are static. A size left as None follows from the estimated cost of a rollout.
    """

    step_size: Any = 0.05  # RMS change of the policy's raw output in one update, over its usual spread
    noise: Any = 0.3  # typical exploration noise, in the same unit
    entropy: Any = 0.01  # λ of Eq. 3
    anchor: Any = 0.02  # share of the drift on already-safe runs that each update takes back
    margin: Any = 0.2  # robustness to aim for, over the typical robustness of a safe run
    temperature: Any = 0.05  # of the smooth robustness that ranks runs, in the same unit
    reward_share: Any = 1.0  # how far the learned reward decides which actions get the credit
    task: Any = 1.0  # multiplies the weight of the task's reward
    return_tolerance: Any = 0.32  # the most that mean return may fall, over the spread of returns
    max_step: Any = 0.5  # the most that the weights may move in a round, over their norm
    budget: Any = None  # rollouts after which no new round starts

    learned_reward: bool = _static(True)
    gradient: Literal["score", "simulator"] = _static("score")
    search: Any = _static("bayes")  # follows each screen: a name in `falsification.METHODS`, or a method
    reward_model: Any = _static(None)  # a Flax module from features to one number
    rounds: int = _static(64)
    updates: int = _static(8)  # in a round
    groups: int | None = _static(None)  # conditions in an update
    group_size: int = _static(8)  # noisy runs from each
    sample: int | None = _static(None)  # fixed conditions in the acceptance test
    screen: int | None = _static(None)  # clean rollouts after which a search gives up
    chunk: int | None = _static(None)  # rollouts run at once
    mesh: Any = _static(None)  # a `jax.sharding.Mesh` over which to spread the rollouts

    def replace(self, **changes: Any) -> "Config":
        names = {field.name for field in dataclasses.fields(self)}
        for name in changes.keys() - names:
            raise unknown_name("setting", name, names)
        return dataclasses.replace(self, **changes)

    def sized(self, cost: Cost) -> "Config":
        """With every size filled in."""
        if self.gradient not in ("score", "simulator"):
            raise unknown_name("gradient", self.gradient, ("score", "simulator"))
        screen = cost.affordable(100, 4096, 2**18)
        sizes = {
            "groups": cost.affordable(0.5, 64, 256) // 8,
            "sample": cost.affordable(2, 256, 512),
            "screen": screen,
            "chunk": min(cost.affordable(1, 128, 4 * cost.chunk), 4096),
            "budget": max(int(min(130 / cost.seconds, 2e7)), 4 * screen, 60_000),
        }
        config = self.replace(**{name: size for name, size in sizes.items() if getattr(self, name) is None})
        config.check_sizes()
        return config

    def check_sizes(self) -> None:
        """Refuse a size that is given and out of range. This needs no problem, so it is quick."""
        for name, (least, most) in _SIZES.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{name} must be an integer from {least} to the limit of {most:,}, not {value!r}")
        if isinstance(self.budget, numbers.Real) and _MAX_BUDGET < float(self.budget) < math.inf:
            raise InputError(f"budget is {self.budget:,}, above the limit of {_MAX_BUDGET:,}")
