"""The parts of a jaxpr that the prover reads. `affine.py` defines `Operand`, and `values.py` `Value`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core

type DType = np.dtype
type Aval = jax.core.ShapedArray  # JAX's abstract value: a shape and a dtype
type Program = core.Jaxpr | core.ClosedJaxpr
type Bounds = tuple[jax.Array, jax.Array]  # the lowest and the highest value of each element


class Variable(Protocol):
    aval: Aval


class Equation(Protocol):
    """One operation of a jaxpr. JAX's own `JaxprEqn` does not declare that its variables have shapes."""

    primitive: core.Primitive
    params: dict[str, Any]
    invars: Sequence[Variable]
    outvars: Sequence[Variable]


def operand_type(eqn: Equation) -> DType:
    return eqn.invars[0].aval.dtype


def result_type(eqn: Equation) -> DType:
    return eqn.outvars[0].aval.dtype


def as_function(eqn: Equation, **changes: object) -> Callable[..., jax.Array]:
    """The equation's primitive as a function of arrays, with some of its parameters changed."""
    return functools.partial(eqn.primitive.bind, **eqn.params | changes)
