"""Names for the kinds of value that recur throughout dpr. JAX has no static type for a pytree, so several are `Any`."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any  # arrays in any nesting of tuples, lists, dicts and registered classes
Params: TypeAlias = PyTree  # a policy's weights
State: TypeAlias = PyTree  # a simulator's state
Observation: TypeAlias = PyTree  # what a policy sees of a state
Action: TypeAlias = Any  # what a policy returns: one array, or None if there is no policy

Json: TypeAlias = dict[str, Any]  # an object as `json` reads and writes it
Function: TypeAlias = Callable[..., PyTree]  # one of the user's, from pytrees to a pytree

Array: TypeAlias = jax.Array | np.ndarray  # JAX's in compiled code, NumPy's on the host
Scalar: TypeAlias = float | jax.Array | np.ndarray  # one number, which may be traced
Flag: TypeAlias = bool | np.bool_ | jax.Array | np.ndarray  # one truth value, which may be traced
Seed: TypeAlias = int | jax.Array | np.ndarray  # an integer or a JAX random key
PathLike: TypeAlias = str | os.PathLike[str]
