"""What every host function needs besides rollouts: a progress bar, random numbers and a mesh."""

import sys
from collections.abc import Sequence

import jax
import numpy as np
from tqdm import tqdm


def progress_bar(shown: bool | None, label: str, total: float, unit: str) -> tqdm:
    """By default, a bar shows on a terminal or in a notebook, once a second has passed."""
    is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules if shown is None else shown
    return tqdm(desc=label, total=total, unit=unit, disable=not is_shown, leave=False, delay=0 if shown else 1)


def generator(key: jax.Array, purpose: str) -> np.random.Generator:
    """Host-side randomness, which needs nothing compiled. One key gives independent samples for each purpose."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)), *purpose.encode()])


def mesh(devices: Sequence[jax.Device] | None) -> jax.sharding.Mesh | None:  # type: ignore[valid-type]
    """A one-axis mesh over a list of devices, such as `jax.devices()`, which may span several hosts."""
    return None if devices is None else jax.sharding.Mesh(np.array(devices), ("runs",))
