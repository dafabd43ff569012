"""A simulator."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax

from dpr.errors import InputError
from dpr.problem.conditions import Env

MAX_HORIZON = 10_000_000  # steps; a run's whole trace is kept, and each signal of one run is then 40 MB
MAX_HOLD = 100_000  # steps; a minute and a half between decisions, at a step of 1 ms


@dataclasses.dataclass(frozen=True)
class System:
    """A simulator, as pure JAX functions of one run. A trace has `horizon + 1` samples, `dt` seconds apart."""

    init: Callable[[Env, jax.Array], Any]  # (env, key) -> state; a noisy simulator keeps its key in the state
    step: Callable[[Any, Any, Env], Any]  # (state, action, env) -> state
    signals: Callable[[Any], Mapping[str, Any]]  # state -> what a specification can talk about
    dt: float
    horizon: int
    observe: Callable[[Any], Any] | None = None  # state -> observation; by default the state itself
    reward: Callable[[Any, Any, Any], Any] | None = None  # (state, action, next_state) -> the task to preserve
    done: Callable[[Any], Any] | None = None  # state -> bool; the state then freezes and reward stops
    hold: int = 1  # steps for which each action is held

    def __post_init__(self) -> None:
        for name, limit in (("horizon", MAX_HORIZON), ("hold", MAX_HOLD)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 1:
                raise InputError(f"{name} counts steps and must be a positive integer, not {value!r}")
            if int(value) > limit:
                raise InputError(f"{name} is {value:,} steps, and the limit is {limit:,}; shorten it, or lengthen dt")
        if not 0 < self.dt < math.inf:
            raise InputError(f"dt must be a positive number of seconds, not {self.dt!r}")
        object.__setattr__(self, "dt", float(self.dt))

    @property
    def num_decisions(self) -> int:
        return -(-self.horizon // self.hold)
