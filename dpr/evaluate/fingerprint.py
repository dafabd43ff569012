"""Digests of traced programs and of arrays. One fingerprint serves compiled code, checkpoints and run folders."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from dpr.types import PyTree

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Fingerprint(NamedTuple):
    """`operations` and `constants` are the same in every process. The other two mean something in this one only."""

    operations: str  # a digest of the primitives, their parameters and types, and how they are connected
    constants: str  # a digest of every number in the program, at any depth
    derivatives: tuple[str, ...]  # where each custom derivative rule is written
    unseen: tuple[object, ...]  # what the program uses but a trace cannot look into, such as a Python callback


def of_program(jaxpr: core.ClosedJaxpr, interface: str) -> Fingerprint:
    """`interface` describes the arguments and results, whose names are not in the jaxpr."""
    reader = _Reader()
    reader.words.append(interface)
    reader.read(jaxpr)
    operations = hashlib.sha256("\n".join(reader.words).encode()).hexdigest()
    return Fingerprint(operations, reader.numbers.hexdigest(), tuple(reader.derivatives), tuple(reader.unseen))


def of_arrays(tree: PyTree) -> str:
    """A digest of a pytree's numbers, with their shapes and types."""
    reader = _Reader()
    for leaf in jax.tree.leaves(tree):
        reader.read_constant(leaf)
    return reader.numbers.hexdigest()


def describe(tree: PyTree) -> str:
    """The name, type and shape of each leaf of a pytree."""
    return ", ".join(f"{jax.tree_util.keystr(path)}: {_type(leaf)}" for path, leaf in jax.tree.leaves_with_path(tree))


def _type(value: PyTree) -> str:
    return f"{getattr(value, 'dtype', '')}{getattr(value, 'shape', '')}"


class _Reader:
    """Walks a jaxpr. The printed form would not do: it leaves out nested constants and has addresses in it."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self.numbers = hashlib.sha256()
        self.derivatives: list[str] = []
        self.unseen: list[object] = []

    def read(self, value: PyTree, is_call: bool = False) -> None:
        """A jaxpr, or a parameter of an equation. `is_call` if a jaxpr beside it shows what the equation computes."""
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            for constant in getattr(value, "consts", ()):
                self.read_constant(constant)
            self._read_equations(value.jaxpr if isinstance(value, core.ClosedJaxpr) else value)
        elif isinstance(value, tuple | list | Mapping):
            self.words.append("(")
            for item in value.items() if isinstance(value, Mapping) else value:
                self.read(item, is_call)
            self.words.append(")")
        elif isinstance(value, np.ndarray | jax.Array):
            self.read_constant(value)
        elif is_call and hasattr(value, "debug_info"):  # a derivative rule, which JAX traces only when it is needed
            self.derivatives.append(value.debug_info.func_src_info)
        elif hasattr(value, "callback_func"):
            self.unseen += _ingredients(value.callback_func)
        elif getattr(value, "__name__", "") == "_flat_callback":  # JAX's wrapper for `jax.debug.callback`
            self.unseen += _ingredients(inspect.getclosurevars(value).nonlocals.get("callback"))
        else:
            text, count = ADDRESS.subn("", repr(value))
            self.words.append(text)
            if count and not is_call and not getattr(value, "__module__", "").startswith("jax."):
                self.unseen += _ingredients(value)

    def read_constant(self, value: PyTree) -> None:
        if isinstance(value, jax.core.Tracer | jax.Ref):
            self.unseen.append(value)
            return
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self.numbers.update(_type(array).encode() + array.tobytes())

    def _read_equations(self, jaxpr: core.Jaxpr) -> None:
        positions: dict[core.Var, int] = {}

        def name(var: core.Var | core.Literal) -> str:
            if isinstance(var, core.Literal):
                self.read_constant(var.val)
                return _type(var.aval)
            return f"{positions.setdefault(var, len(positions))}:{_type(var.aval)}"

        self.words += ["{", *map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for eqn in jaxpr.eqns:
            self.words += [eqn.primitive.name, *map(name, eqn.invars), "->", *map(name, eqn.outvars)]
            is_call = any(True for _ in core.jaxprs_in_params(eqn.params))
            # Renaming a function changes nothing.
            self.read([item for item in sorted(eqn.params.items()) if item[0] != "name" or not is_call], is_call)
        self.words += ["}", *map(name, jaxpr.outvars)]


def _ingredients(function: object) -> Iterator[object]:
    """What a callback is made of. A lambda or a bound method is a new object each time, but its parts are not."""
    if inspect.ismethod(function):
        yield from (function.__self__, function.__func__)
    elif inspect.isfunction(function):
        yield from (function.__code__, function.__globals__, *(function.__defaults__ or ()))
        yield from (*(function.__kwdefaults__ or {}).values(), *inspect.getclosurevars(function).nonlocals.values())
    else:
        yield function
