"""The claim to test."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dpr import stl
from dpr.errors import InputError, one_line
from dpr.problem.conditions import Box
from dpr.problem.rule import check_rule, warn_about_time_0
from dpr.problem.system import System
from dpr.stl.formula import is_for_all_time


@jax.tree_util.register_pytree_node_class
class Problem:
    """The claim to test: from every condition in `box`, a run of `system` satisfies `spec`.

    Besides the system's signals, `spec` can name `action`, `reward` and `return`, the reward so far.
    """

    def __init__(self, system: System, box: Box, spec: str | stl.Formula) -> None:
        if not (isinstance(system, System) and isinstance(box, Box) and isinstance(spec, str | stl.Formula)):
            raise InputError("a Problem takes a System, a Box and a specification, in that order")
        self.system, self.box = system, box
        self.spec = stl.parse(spec) if isinstance(spec, str) else spec
        self._check()

    def tree_flatten(self) -> tuple[tuple[Box, stl.Formula], System]:
        return (self.box, self.spec), self.system

    @classmethod
    def tree_unflatten(cls, system: System, children: Any) -> Problem:
        problem = object.__new__(cls)
        problem.system, (problem.box, problem.spec) = system, children
        return problem

    @property
    def clauses(self) -> tuple[stl.Formula, ...]:
        return stl.conjuncts(self.spec)

    @property
    def is_for_all_time(self) -> bool:
        """Whether the rule must hold throughout a window to `inf`. A run can break it, but no horizon can prove it."""
        return is_for_all_time(self.spec)

    def replace(self, **changes: Any) -> Problem:
        """A problem with another `system`, `box` or `spec`."""
        return Problem(**{"system": self.system, "box": self.box, "spec": self.spec, **changes})

    def _check(self) -> None:
        system = self.system

        def first_signals(box: Box) -> dict[str, jax.Array]:  # a new function each time, so that JAX traces it afresh
            signals = system.signals(system.init(box.unpack(box.low), jax.random.key(0)))
            if not isinstance(signals, Mapping):
                raise InputError(f"signals must return a dict of named arrays, not a {type(signals).__name__}")
            return {name: jnp.asarray(value) for name, value in signals.items()}

        try:
            signals = jax.eval_shape(first_signals, self.box)
        except InputError:
            raise
        except Exception as error:
            names = [name for name, _ in self.box.shapes]
            raise InputError(f"init or signals fails on the box {names}: {one_line(error)}") from error
        check_rule(self.spec, system, signals)
        warn_about_time_0(self.spec)

    def __repr__(self) -> str:
        return f"Problem({str(self.spec)!r}, {self.box}, {self.system.horizon} steps of {self.system.dt:g} s)"
