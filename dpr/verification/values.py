"""What the interpreter computes with: exact arrays, forms, and `Opaque` for what cannot be bounded."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from dpr.types import Array, PyTree
from dpr.verification import affine, arithmetic, primitives
from dpr.verification.affine import Form, Operand, is_float
from dpr.verification.types import Aval, Bounds, DType


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Opaque:
    """A value that cannot be bounded. That matters only if something that is checked depends on it."""

    reason: str


type Value = Form | Array | Opaque

RANDOM = Opaque("the simulator draws random numbers")


def is_value(node: object) -> bool:
    """Whether a node of a pytree is a form or opaque. Pass it as `is_leaf` to keep such nodes whole."""
    return isinstance(node, Form | Opaque)


def is_concrete(value: object) -> TypeGuard[Array]:
    """Whether it is an exact array that is known while tracing."""
    return not is_value(value) and not isinstance(value, jax.core.Tracer)


def bounds(value: Value) -> Bounds:
    """Raises NotImplementedError, with the reason, if the value is opaque."""
    if isinstance(value, Opaque):
        raise NotImplementedError(value.reason)
    return arithmetic.ends(value)


def first_opaque(values: Sequence[Value]) -> Opaque | None:
    return next((value for value in values if isinstance(value, Opaque)), None)


leaves = functools.partial(jax.tree.leaves, is_leaf=is_value)
map_values = functools.partial(jax.tree.map, is_leaf=is_value)


def map_forms(function: Callable[[Form], Value], tree: PyTree) -> PyTree:
    return map_values(lambda x: function(x) if isinstance(x, Form) else x, tree)


def admit(value: Value, aval: Aval) -> Value:
    """Check the type of an input or a constant. A subnormal number becomes an interval, as it may be read as 0."""
    if isinstance(value, Form | Opaque):
        return value
    if not primitives.is_supported(aval):
        is_key = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
        return RANDOM if is_key else Opaque(f"the prover does not support the type {aval.str_short()}")
    if is_concrete(value) and is_float(aval.dtype):
        wide, tiny = np.asarray(value).astype(np.float64), affine.flush_limit(aval.dtype)
        if (is_small := (wide != 0) & (np.abs(wide) < tiny)).any():
            low, high = (np.where(is_small, side(np.sign(wide) * tiny, 0), wide) for side in (np.minimum, np.maximum))
            return affine.interval(jnp.asarray(low), jnp.asarray(high))
    return value


def choose(index: Value, cases: Sequence[Value], aval: Aval) -> Value:
    """The case that `index` picks, or a value that covers all those that it may pick."""
    if opaque := first_opaque([index, *cases]):
        return opaque
    if any(isinstance(value, Form) for value in (index, *cases)):
        return _select(aval.dtype, index, *cases)
    return jax.lax.select_n(index, *cases)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
def _select(dtype: DType, index: Operand, *cases: Operand) -> Form:
    return affine.fit_to_type(arithmetic.select(index, *cases), dtype)
