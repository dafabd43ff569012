"""`refinement`: an algorithm from three parts."""

import dataclasses

import jax

from dpr import loop, parts
from dpr.composition import Composition, Setting
from dpr.evaluate.snapshot import PolicyLike
from dpr.problem import Problem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Algorithm(Composition):
    """A composition with the pure functions of `dpr.loop` as its methods."""

    def init(self, key: jax.Array, problem: Problem, policy: PolicyLike) -> loop.LoopState:
        """The state before the first round. See `dpr.loop.init`."""
        return loop.init(key, problem, policy, self)

    def step(
        self, key: jax.Array, problem: Problem, policy: PolicyLike, state: loop.LoopState
    ) -> tuple[loop.LoopState, loop.Round]:
        """The state after one more round, and what the round did. See `dpr.loop.step`."""
        return loop.step(key, problem, policy, state, self)

    def run(self, key: jax.Array, problem: Problem, policy: PolicyLike) -> tuple[loop.LoopState, loop.Round]:
        """The last state, and every round. See `dpr.loop.run`."""
        return loop.run(key, problem, policy, self)


def refinement(
    search: parts.Search | None = None,
    repair: parts.Repair | None = None,
    accept: parts.Accept | None = None,
    **settings: Setting,
) -> Algorithm:
    """A refinement algorithm: in each round it searches (Eq. 1), repairs (Eqs. 2 and 3) and accepts or rejects (Eq. 4).

    Args:
        search: A `dpr.parts.Search`. The default is `dpr.falsification.StagedSearch()`.
        repair: A `dpr.parts.Repair`. The default is `dpr.repair.GuidedRepair()`.
        accept: A `dpr.parts.Accept`. The default is `dpr.accept.Backtracking()`.
        **settings: Any setting of those parts, or one of the loop's own. `margin` is the robustness to aim for, over
            that of a typical safe run. `rounds` is the most rounds, and `budget` the most rollouts.
            `sample` is the size of the fixed sample of the box. `chunk` rollouts run at once, spread over the devices
            of `mesh`.

    Returns:
        The algorithm, with pure `init`, `step` and `run`. It can be passed wherever a `dpr.Config` can.

    Example:
        >>> import dpr
        >>> algorithm = refinement(accept=dpr.accept.AcceptAll(), step_size=0.1)
        >>> key, (problem, policy) = jax.random.key(0), dpr.tasks.load("cruise")
        >>> state, info = algorithm.step(key, problem, policy, algorithm.init(key, problem, policy))
        >>> bool(info.is_accepted)
        True
    """
    given = {"search": search, "repair": repair, "accept": accept}
    return Algorithm().replace(**{role: part for role, part in given.items() if part is not None}, **settings)
