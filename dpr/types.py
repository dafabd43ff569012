"""Names for the kinds of value that recur throughout dpr. JAX has no static type for a pytree, so several are `Any`."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

type PyTree = Any  # arrays in any nesting of tuples, lists, dicts and registered classes
type Params = PyTree  # a policy's weights
type State = PyTree  # a simulator's state
type Observation = PyTree  # what a policy sees of a state
type Action = Any  # what a policy returns: one array, or None if there is no policy

type Json = dict[str, Any]  # an object as `json` reads and writes it
type Function = Callable[..., PyTree]  # one of the user's, from pytrees to a pytree

type Array = jax.Array | np.ndarray  # JAX's in compiled code, NumPy's on the host
type Scalar = float | jax.Array | np.ndarray  # one number, which may be traced
type Flag = bool | np.bool_ | jax.Array | np.ndarray  # one truth value, which may be traced
type Seed = int | jax.Array | np.ndarray  # an integer or a JAX random key
type PathLike = str | os.PathLike[str]
