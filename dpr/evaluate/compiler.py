"""Compiling: the releases of JAX that can be trusted to do it, and the options that dpr asks for.

The same pure functions serve two callers. Under a user's `jit` they are traced into one program. Called from the host,
each function marked with `program` is compiled by itself when it is first needed, and is shared by every later call.
"""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.extend import core

from dpr.errors import InstallError
from dpr.types import PyTree

_FAULTY = ("0.10.2", "0.11.0")  # jax issues 39103 and 39257; pyproject.toml excludes them too
BRIEF_SECONDS = 0.02  # a program that runs for less than this is not worth the time that optimising it takes

_is_dry_run = contextvars.ContextVar("is_dry_run", default=False)
with jax.core.eval_context():
    _OUTSIDE_ANY_TRACE = core.get_opaque_trace_state()


def check_version() -> None:
    for package in (jax, jaxlib):
        if package.__version__ in _FAULTY:
            raise InstallError(
                f"{package.__name__} {package.__version__} miscompiles some matrix products, so a verdict could be "
                'wrong. Install another release: pip install "jax>=0.11.2,<0.12"'
            )


def options(is_brief: bool = False) -> dict[str, Any]:
    """XLA's options. A brief program is not optimised: it compiles sooner, and runs several times slower."""
    if jax.default_backend() != "cpu":
        return {}
    return {
        "xla_backend_optimization_level": 0 if is_brief else 1,  # as fast as level 3, and a third quicker to compile
        "xla_cpu_prefer_vector_width": 256,  # with 512 bits, jax 0.11.2 gets most arctangents wrong
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # see `guards`
    }


def is_on_host() -> bool:
    """Whether the caller runs outside any `jit`, `vmap` or `grad`, so that its arrays are concrete."""
    return bool(core.get_opaque_trace_state() == _OUTSIDE_ANY_TRACE)


def numpy() -> types.ModuleType:
    """NumPy on the host, where each operation of JAX's would be compiled, and `jax.numpy` in a trace."""
    return np if is_on_host() else jax.numpy


def program[Result](*static: str, is_brief: bool = False) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """A decorator like `jax.jit`, for a function whose `static` arguments are hashable.

    From the host the function is compiled with dpr's options and returns NumPy arrays, so that arithmetic on its
    results compiles nothing. A call may override `is_brief` by keyword.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.cache  # and not before the first call, since importing dpr must start no back end
        def jitted(is_outermost: bool, is_brief: bool) -> jax.stages.Wrapped:
            return jax.jit(
                function, static_argnames=static, compiler_options=options(is_brief) if is_outermost else None
            )

        @functools.wraps(function)
        def call(*args: PyTree, is_brief: bool = is_brief) -> Result:
            if not is_on_host():
                return jitted(False, False)(*args)
            if _is_dry_run.get():
                shapes = jitted(True, is_brief).lower(*args).compile().out_info
                return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            return to_numpy(jitted(True, is_brief)(*args))

        return call

    return decorate


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """In this block and thread, each `program` is only compiled. It simulates nothing, and returns zeros."""
    token = _is_dry_run.set(True)
    try:
        yield
    finally:
        _is_dry_run.reset(token)


def to_numpy(tree: PyTree) -> PyTree:
    """Every array but the random keys, which NumPy has no type for."""
    if jax.default_backend() != "cpu":
        jax.copy_to_host_async(tree)  # so that the transfers overlap
    return jax.tree.map(lambda x: x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x), tree)


def without_gradient(tree: PyTree) -> PyTree:
    """`lax.stop_gradient`, for a pytree that may hold other things than arrays."""
    if is_on_host():
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


def constant(value: float, kind: type) -> np.ndarray:
    """A number in JAX's present precision for its `kind`. Unlike `jnp.asarray`, this compiles nothing."""
    return np.asarray(value, jax.dtypes.canonicalize_dtype(kind))
