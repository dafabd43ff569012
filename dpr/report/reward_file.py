"""A learned reward as named arrays in an `.npz` file."""

from pathlib import Path

import flax.linen as nn
import numpy as np
from flax import traverse_util

from dpr.evidence.scales import Moments
from dpr.repair import irl, potential
from dpr.types import Json


def save(reward: irl.Reward, file: Path) -> None:
    def named(network: irl.Reward | potential.Potential) -> Json:
        return {"weights": dict(network.params), "inputs": network.inputs._asdict()}

    tree = {"reward": named(reward), "num_choices": reward.num_choices, "is_default": reward.model == irl.DEFAULT_MODEL}
    tree |= {} if reward.potential is None else {"potential": named(reward.potential), "visited": reward.visited}
    np.savez(file, **traverse_util.flatten_dict(tree, sep="/"))


def load(file: Path, model: nn.Module | None) -> irl.Reward | None:
    """The reward, or None if it was learned with a `reward_model` and none is given."""
    with open(file, "rb") as stream, np.load(stream, allow_pickle=False) as saved:
        tree = traverse_util.unflatten_dict(dict(saved), sep="/")
    models = (irl.DEFAULT_MODEL, potential.DEFAULT_MODEL) if tree["is_default"] else (model, model)
    if models[0] is None or models[1] is None:
        return None
    own, stored = tree["reward"], tree.get("potential")
    danger = stored and potential.Potential(stored["weights"], Moments(**stored["inputs"]), models[1])
    return irl.Reward(
        own["weights"], Moments(**own["inputs"]), models[0], int(tree["num_choices"]), danger, tree.get("visited")
    )
