"""What can be used of a checkpoint that is not known to be about the present problem.

That is one of format 1, whose digest of the problem left out some constants; one that other versions of dpr or JAX
wrote; or one whose simulator calls back into Python. Its policies, cases and history are kept, and its scores are not.
"""

from typing import NamedTuple

import jax
import numpy as np

from dpr.errors import InputError
from dpr.evidence.cases import NUM_RETAINED
from dpr.evidence.state import Round
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.guided import GuidedState
from dpr.types import Params, PyTree
from dpr.workflows.checkpoint import Saved


class Remains(NamedTuple):
    best: tuple[int, Params]  # with the round in which it was searched
    incumbent: tuple[int, Params]
    cases: tuple[np.ndarray, np.ndarray]  # points and keys of the retained cases
    first: tuple[np.ndarray, np.ndarray]  # and of those after the first search
    rounds: Round
    reward: list[np.ndarray]  # the leaves of the learned reward and of its optimiser
    archive: list[np.ndarray]  # and of the runs from which a reward is learned


def read(saved: Saved, problem: Problem, policy: Policy) -> Remains:
    """Refuses a checkpoint that started from other weights, or whose cases do not fit the box."""
    names = (
        _format_1_names(saved, policy) if saved.note("format") == 1 else {name: name for name in saved.note("names")}
    )

    def group(*prefixes: str) -> list[np.ndarray]:
        return [saved.array(key) for name, key in names.items() if f"{name}.".startswith(prefixes)]

    def one(name: str) -> np.ndarray:
        return saved.array(names.get(name, name))

    def retained(prefix: str) -> tuple[np.ndarray, np.ndarray]:
        points, keys = (one(f"{prefix}.{name}")[-NUM_RETAINED:] for name in ("points", "keys"))
        is_in_box = ((points >= 0) & (points <= 1)).all(1)  # a small budget retains fewer, and the rest are samples
        return points[is_in_box], keys[is_in_box]

    if one("state.first_cases.points").shape[1:] != (problem.box.dim,):
        raise InputError(f"cannot resume from '{saved.folder}': it was made with another problem (another box)")
    originals, structure = jax.tree.flatten(jax.device_get(policy.params))
    iterates = group("rounds.params.")
    places = _match(originals, [stack[0] for stack in iterates])
    if places is None:
        raise InputError(f"cannot resume from '{saved.folder}': it was made with another policy")

    def weights(stored: list[np.ndarray], leading: tuple[int, ...] = ()) -> Params:
        leaves = (
            np.broadcast_to(leaf, leading + leaf.shape) if place is None else stored[place].astype(leaf.dtype)
            for leaf, place in zip(originals, places, strict=True)
        )
        return jax.tree.unflatten(structure, leaves)

    columns: PyTree = {name: one(f"rounds.{name}") for name in Round._fields if name != "params"}
    return Remains(
        best=(int(one("state.best.round")), weights(group("state.best.params."))),
        incumbent=(
            len(columns["is_run"]) * bool(columns["is_accepted"].any()),
            weights(group("state.evidence.params.")),
        ),
        cases=retained("state.evidence.cases"),
        first=retained("state.first_cases"),
        rounds=Round(**columns, params=weights(iterates, columns["is_run"].shape)),
        reward=group("state.repair.reward."),
        archive=group("state.repair.archive."),
    )


def with_reward(state: PyTree, remains: Remains) -> PyTree:
    """A repair's state with what the stored one had learned, unless that is of another model or kind of repair."""
    if not isinstance(state, GuidedState):
        return state

    def restored(tree: PyTree, stored: list[np.ndarray]) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        if [x.shape for x in leaves] != [x.shape for x in stored]:
            return tree
        return jax.tree.unflatten(structure, [x.astype(like.dtype) for x, like in zip(stored, leaves, strict=True)])

    return state._replace(
        reward=restored(state.reward, remains.reward), archive=restored(state.archive, remains.archive)
    )


def _match(originals: list[np.ndarray], stored: list[np.ndarray]) -> list[int | None] | None:
    """Where each of the policy's weights is among those that the stored run began with, or None for another policy.

    They are found by value, because a later dpr may hold more of a file's tensors fixed, or fewer.
    """
    places: list[int | None] = []
    for leaf in originals:
        places.append(next((i for i, x in enumerate(stored) if i not in places and np.array_equal(x, leaf)), None))
    count = len(places) - places.count(None)
    return places if count == min(sum(leaf.size > 0 for leaf in originals), len(stored)) else None


def _format_1_names(saved: Saved, policy: Policy) -> dict[str, str]:
    """The key of each array by its name today. Format 1 numbered the leaves of the state as it was laid out then."""
    count = 1 + max(map(int, saved.arrays), default=0)
    flags = [int(key) for key, array in saved.arrays.items() if array.dtype == bool and array.ndim == 1]
    if len(flags) < 2:  # the last two are the history's `is_run` and `is_accepted`, with the weights between them
        raise saved.damaged("arrays are missing")
    is_run, is_accepted = sorted(flags)[-2:]
    num_weights = is_accepted - is_run - 5

    def leaves(prefix: str, number: int = num_weights) -> list[str]:
        return [f"{prefix}.{i}" for i in range(number)]

    def fields(prefix: str, names: str) -> list[str]:
        return [f"{prefix}.{name}" for name in names.split()]

    head = [
        *fields("state", "status round num_rollouts"),
        *leaves("state.reference", 12 + len(jax.tree.leaves(policy.example))),
        *fields("state.evidence.cases", "points keys targets"),
        *leaves("state.evidence.params"),
        *fields("state", "scores is_searched"),
        *leaves("state.repair.params"),
        *leaves("state.repair.momentum"),
        "state.repair.log_noise",
    ]
    tail = [
        *fields("state", "repair.task_weight urgency rejections pace allowance"),
        *leaves("state.best.params"),
        *fields("state.best", "failures failure_rate round lowest"),
        *fields("rounds", "is_run num_rollouts failure_rate robustness"),
        *leaves("rounds.params"),
        *fields("rounds", "mean_return is_accepted shortfall_before shortfall_after robustness_after"),
        *fields("state.first_cases", "points keys targets"),
    ]
    names = [*head, *leaves("state.repair.reward", count - len(head) - len(tail)), *tail]
    if names.index("rounds.is_run") != is_run:
        raise saved.damaged("arrays are missing")
    # Empty arrays were not stored. Any other gap is damage.
    empty = [i for i, leaf in enumerate(jax.tree.leaves(policy.params)) if not leaf.size]
    is_empty = tuple(f".{kind}.{i}" for kind in ("params", "momentum") for i in empty)
    keys = {name: str(index) for index, name in enumerate(names) if not name.endswith(is_empty)}
    for key in keys.values():
        saved.array(key)
    return keys
