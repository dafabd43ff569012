"""What the interpreter computes with: exact arrays, forms, and `Opaque` for what cannot be bounded."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpr.verification import affine, arithmetic, primitives
from dpr.verification.affine import Form, is_float


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Opaque:
    """A value that cannot be bounded. That matters only if something that is checked depends on it."""

    reason: str


RANDOM = Opaque("the simulator draws random numbers")


def is_value(node: Any) -> bool:
    return isinstance(node, Form | Opaque)


def is_concrete(value: Any) -> bool:
    """Whether it is an exact array that is known while tracing."""
    return not is_value(value) and not isinstance(value, jax.core.Tracer)


def first_opaque(values: Sequence[Any]) -> Opaque | None:
    return next((value for value in values if isinstance(value, Opaque)), None)


def map_forms(function: Callable[[Form], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if isinstance(x, Form) else x, tree, is_leaf=is_value)


def admit(value: Any, aval: Any) -> Any:
    """An input or a constant as a value. A subnormal number is not exact, since it may be read as 0."""
    if is_value(value):
        return value
    if not primitives.is_supported(aval):
        is_key = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
        return RANDOM if is_key else Opaque(f"the prover does not support the type {aval.str_short()}")
    if is_concrete(value) and is_float(aval.dtype):
        wide, tiny = np.asarray(value).astype(np.float64), affine.floor_of(aval.dtype)
        if (is_small := (wide != 0) & (np.abs(wide) < tiny)).any():
            low, high = (np.where(is_small, side(np.sign(wide) * tiny, 0), wide) for side in (np.minimum, np.maximum))
            return affine.interval(jnp.asarray(low), jnp.asarray(high))
    return value


def choose(index: Any, cases: Sequence[Any], aval: Any) -> Any:
    """The case that `index` picks, or a value that covers all those that it may pick."""
    if opaque := first_opaque([index, *cases]):
        return opaque
    if any(isinstance(value, Form) for value in (index, *cases)):
        return _select(aval.dtype, index, *cases)
    return jax.lax.select_n(index, *cases)


@functools.partial(jax.jit, static_argnums=0)
def _select(dtype: Any, index: Any, *cases: Any) -> Form:
    return affine.within(arithmetic.select(index, *cases), dtype)
