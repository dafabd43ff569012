"""The settings of the default refinement, all in one place."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
from jax.sharding import Mesh

from dpr.accept import Backtracking
from dpr.composition import Composition, Setting
from dpr.errors import InputError, unknown_name
from dpr.falsification import Method
from dpr.parts import choice
from dpr.repair import GuidedRepair
from dpr.repair.demonstrations import Demonstrations
from dpr.types import Scalar


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Config:
    """The short way to `dpr.refinement(StagedSearch(...), GuidedRepair(...), Backtracking(...), ...)`.

    One set of defaults serves every problem, because each is relative to the problem's own scales. Rates and weights
    are pytree leaves, so they can be swept with `vmap` and differentiated. The rest are static. A size left as None
    follows from the estimated cost of a rollout.

    Attributes:
        step_size: The RMS change of the policy's raw output in one update, over its usual spread.
        noise: The typical exploration noise, in the same unit.
        entropy: λ of Eq. 3.
        anchor: The share of the drift on runs that were safe that each update takes back.
        margin: The robustness to aim for, over that of a typical safe run.
        temperature: That of the smooth robustness which ranks noisy runs, over that of a typical safe run.
        reward_share: How far the learned reward decides which actions get the credit.
        task: A factor on the weight of the task's reward.
        return_tolerance: The most that mean return may fall, over the spread of returns.
        max_step: The most that the weights move in a round, over their norm.
        budget: The most rollouts that the call may make. Other sizes shrink to suit it.
        learned_reward: False leaves out the inverse RL of Eq. 2.
        gradient: "score" for the score function, or "simulator" to differentiate through the plant.
        search: The search method that follows each clean screen, or its name.
        reward_model: A Flax module from features to one number.
        rounds: The most rounds.
        updates: The number of updates in a round.
        groups: The number of conditions in an update.
        group_size: The number of noisy runs from each.
        sample: The size of the fixed sample of the box.
        screen: The number of clean rollouts after which a search gives up.
        chunk: The number of rollouts that run at once.
        mesh: The devices over which those are spread.

    Example:
        >>> Config(rounds=8).replace(entropy=0.1).entropy
        0.1
    """

    step_size: Scalar = GuidedRepair.step_size
    noise: Scalar = GuidedRepair.noise
    entropy: Scalar = GuidedRepair.entropy
    anchor: Scalar = GuidedRepair.anchor
    margin: Scalar = Composition.margin
    temperature: Scalar = GuidedRepair.temperature
    reward_share: Scalar = GuidedRepair.reward_share
    task: Scalar = GuidedRepair.task
    return_tolerance: Scalar = Backtracking.return_tolerance
    max_step: Scalar = Backtracking.max_step

    budget: float | None = choice(None)
    learned_reward: bool = choice(GuidedRepair.learned_reward)
    gradient: Literal["score", "simulator"] = choice(GuidedRepair.gradient)
    search: Method | str = choice("bayes")
    reward_model: nn.Module | None = choice(None)
    rounds: int = choice(Composition.rounds)
    updates: int = choice(GuidedRepair.updates)
    groups: int = choice(GuidedRepair.groups)
    group_size: int = choice(GuidedRepair.group_size)
    sample: int | None = choice(None)
    screen: int | None = choice(None)
    chunk: int | None = choice(None)
    mesh: Mesh | None = choice(None)

    def replace(self, **changes: Setting) -> "Config":
        """With other values for some settings."""
        for name in changes.keys() - vars(self).keys():
            raise unknown_name("setting", name, vars(self))
        return dataclasses.replace(self, **changes)


type Settings = Config | Composition | None


def compose(config: Settings, demonstrations: Demonstrations | None = None) -> Composition:
    """The parts and the settings that a `Config`, the result of `dpr.refinement`, or None stands for."""
    if isinstance(config, Config):
        config = Composition().replace(**vars(config))
    elif not isinstance(config := config or Composition(), Composition):
        raise InputError(f"expected a dpr.Config or the result of dpr.refinement, not a {type(config).__name__}")
    return config if demonstrations is None else config.replace(demonstrations=demonstrations)
