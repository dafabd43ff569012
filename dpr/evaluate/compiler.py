"""Compiling: the releases of JAX that can be trusted to do it, and the options that dpr asks for."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib

from dpr.errors import InstallError

_FAULTY = ("0.10.2", "0.11.0")  # jax issues 39103 and 39257; pyproject.toml excludes them too


def check_version() -> None:
    for package in (jax, jaxlib):
        if package.__version__ in _FAULTY:
            raise InstallError(
                f"{package.__name__} {package.__version__} miscompiles some matrix products, so a verdict could be "
                'wrong. Install another release: pip install "jax>=0.10.1,!=0.10.2,!=0.11.0,<0.12"'
            )


def options() -> dict[str, Any]:
    """On a CPU: use its widest vectors, and JAX 0.10's older code generator, which compiles a third faster."""
    if jax.default_backend() != "cpu":
        return {}
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_cpu_prefer_vector_width": 512, **older}


@functools.cache
def jit(function: Callable[..., Any], static_argnums: int | tuple[int, ...] = ()) -> Any:
    """`jax.jit` with dpr's options. Call it where the function is used: importing dpr must start no back end."""
    return jax.jit(function, static_argnums=static_argnums, compiler_options=options())
