"""A simulator."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping

import jax

from dpr.errors import InputError
from dpr.problem.conditions import Env
from dpr.stl.semantics import check_seconds
from dpr.types import Action, Observation, Scalar, State

MAX_HORIZON = 10_000_000  # steps; a run's whole trace is kept, and each signal of one run is then 40 MB
MAX_HOLD = 100_000  # steps; a minute and a half between decisions, at a step of 1 ms


def check_steps(name: str, count: int) -> None:
    """Refuse a number of steps that is not a positive integer."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"{name} counts steps and must be a positive integer, not {count!r}")


@dataclasses.dataclass(frozen=True)
class System:
    """A simulator, as pure JAX functions of one run. dpr batches them.

    Attributes:
        init: `(env, key) -> state`. `env` has an array for each condition in the box, and the state is any pytree of
            arrays. A noisy simulator keeps the random key in its state.
        step: `(state, action, env) -> state`, with the same shapes and types.
        signals: `state -> dict` of the arrays that a specification can name.
        dt: The seconds in one step.
        horizon: The number of steps in a run. A trace has `horizon + 1` samples.
        observe: `state -> observation`, which is what the policy sees. By default it sees the state.
        reward: `(state, action, next_state) -> number`, for the task that a repair must preserve.
        done: `state -> bool`. Once it is true, the state and the action are frozen and the reward stops.
        hold: The number of steps for which each action is held.

    Example:
        >>> import dpr
        >>> system = dpr.System(
        ...     init=lambda env, key: env["x"],
        ...     step=lambda x, action, env: x + 0.1 * action,
        ...     signals=lambda x: {"x": x},
        ...     dt=0.1,
        ...     horizon=30,
        ...     hold=4,
        ... )
        >>> system.num_decisions
        8
    """

    init: Callable[[Env, jax.Array], State]
    step: Callable[[State, Action, Env], State]
    signals: Callable[[State], Mapping[str, Scalar]]
    dt: float
    horizon: int
    observe: Callable[[State], Observation] | None = None
    reward: Callable[[State, Action, State], Scalar] | None = None
    done: Callable[[State], Scalar] | None = None
    hold: int = 1

    def __post_init__(self) -> None:
        for name, limit in (("horizon", MAX_HORIZON), ("hold", MAX_HOLD)):
            check_steps(name, value := getattr(self, name))
            if value > limit:
                raise InputError(f"{name} is {value:,} steps, and the limit is {limit:,}; shorten it, or lengthen dt")
        check_seconds("dt", self.dt)
        object.__setattr__(self, "dt", float(self.dt))

    @property
    def num_decisions(self) -> int:
        """How many times the policy acts in a run: `horizon / hold`, rounded up."""
        return -(-self.horizon // self.hold)
