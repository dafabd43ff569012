"""Checkpoints of Brax's PPO trainer. Brax is imported only when one is read or written."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import cast

import jax
import numpy as np

from dpr import guards
from dpr.errors import InputError, as_input_error
from dpr.policy.policy import Policy
from dpr.types import Observation, Params, PyTree

_CONFIG = "ppo_network_config.json"


@dataclasses.dataclass(frozen=True)
class Network:
    """The deterministic action of the network that a checkpoint's configuration file describes."""

    config: str

    @functools.cached_property
    def sizes(self) -> PyTree:
        """Observation size, or one for each key of a dict observation."""

        def read(size: PyTree) -> PyTree:
            if not isinstance(size, dict):
                return int(np.ravel(size)[-1])
            return read(size["shape"]) if "shape" in size else {key: read(value) for key, value in size.items()}

        return read(json.loads(self.config)["observation_size"])

    def __call__(self, frozen: dict[str, PyTree], params: Params, obs: Observation) -> jax.Array:
        from brax.training import networks, types
        from brax.training.acme import running_statistics
        from brax.training.agents.ppo.networks import make_ppo_networks

        config = json.loads(self.config)
        # Brax's own loader fails on the stored initialisers. Inference does not need them.
        options = {key: value for key, value in config["network_factory_kwargs"].items() if "_init_" not in key}
        options["activation"] = networks.ACTIVATION[options.get("activation", "swish")]
        is_normalised = config["normalize_observations"]
        preprocess = running_statistics.normalize if is_normalised else types.identity_observation_preprocessor
        network = make_ppo_networks(self.sizes, config["action_size"], preprocess, **options)
        outputs = network.policy_network.apply(frozen["normaliser"], guards.hidden(params), obs)
        return network.parametric_action_distribution.mode(outputs)


def load(path: Path) -> Policy:
    """Read one step's folder, or the latest step in a folder of them."""
    steps = [path] if (path / _CONFIG).exists() else [file.parent for file in path.glob(f"*/{_CONFIG}")]
    if not steps:
        raise InputError(f"'{path}' is not a Brax PPO checkpoint: it has no {_CONFIG}")
    latest = max(steps, key=lambda step: (len(step.name), step.name))  # in numerical order, padded with zeros or not
    with contextlib.redirect_stdout(None):  # MJX prints that its optional Warp back end is missing
        from brax.training.agents.ppo import checkpoint

    with as_input_error(f"the Brax checkpoint '{latest}' is damaged", Exception):  # Orbax raises plain `Exception`
        normaliser, params, *rest = checkpoint.load(latest.resolve())
        network = Network((latest / _CONFIG).read_text(encoding="utf-8"))
        example = jax.tree.map(lambda size: np.zeros(size, np.float32), network.sizes)
    apply = jax.tree_util.Partial(network, {"normaliser": normaliser, "rest": rest})
    return Policy(apply, params, example=example)


def save(policy: Policy, path: Path) -> None:
    """Write one step's folder, with the original normaliser and value network."""
    import orbax.checkpoint as ocp

    if path.exists():
        raise InputError(f"'{path}' exists, and a checkpoint is never overwritten")
    network = cast(Network, policy.apply.func)
    (frozen,) = policy.apply.args
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path.resolve(), jax.device_get((frozen["normaliser"], policy.params, *frozen["rest"])))
    config = json.loads(network.config)
    options = config["network_factory_kwargs"]  # without the nulls, Brax's own load_policy can read it
    config["network_factory_kwargs"] = {key: value for key, value in options.items() if value is not None}
    config["observation_size"] = network.sizes
    (path / _CONFIG).write_text(json.dumps(config), encoding="utf-8")
