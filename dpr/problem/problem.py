"""A system, a box of conditions and a specification, checked against one another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dpr import stl
from dpr.errors import InputError, as_input_error
from dpr.problem.conditions import Box
from dpr.problem.rule import check_rule, warn_about_time_0
from dpr.problem.system import System
from dpr.stl.formula import is_for_all_time


@jax.tree_util.register_pytree_node_class
class Problem:
    """The claim to test: from every condition in `box`, a run of `system` satisfies `spec`.

    The arguments are kept as attributes, with `spec` as a formula. As a pytree, a problem's leaves are the bounds of
    the box and the formula's named constants.

    Args:
        system: The simulator.
        box: The conditions.
        spec: The rule, as text or as a formula. Besides the system's signals it can name `action`, `reward` and
            `return`, which is the reward so far.

    Raises:
        InputError: If the system cannot start from the box, or the rule does not fit the system or cannot fail.

    Example:
        >>> import dpr
        >>> system = dpr.System(
        ...     init=lambda env, key: env["x"],
        ...     step=lambda x, action, env: x + 0.1 * action,
        ...     signals=lambda x: {"x": x},
        ...     dt=0.1,
        ...     horizon=30,
        ... )
        >>> dpr.Problem(system, dpr.Box(x=(0, 1)), "always (x <= 2)")
        Problem('always (x <= 2)', Box(x=(0.0, 1.0)), 30 steps of 0.1 s)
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
    def tree_unflatten(cls, system: System, children: tuple[Box, stl.Formula]) -> Problem:
        problem = object.__new__(cls)
        problem.system, (problem.box, problem.spec) = system, children
        return problem

    @property
    def clauses(self) -> tuple[stl.Formula, ...]:
        """The parts of the rule that must all hold, as `stl.conjuncts` gives them."""
        return stl.conjuncts(self.spec)

    @property
    def is_for_all_time(self) -> bool:
        """Whether the rule must hold throughout a window to `inf`. A run can break such a rule, but cannot prove it."""
        return is_for_all_time(self.spec)

    def replace(self, **changes: Any) -> Problem:
        """Change a part of the problem.

        Args:
            **changes: A new `system`, `box` or `spec`.

        Returns:
            A new problem, checked like any other.

        Example:
            >>> import dpr
            >>> dpr.tasks.load("cruise").problem.replace(spec="always (gap >= 8)").spec
            Formula('always (gap >= 8)')
        """
        return Problem(**{"system": self.system, "box": self.box, "spec": self.spec, **changes})

    def _check(self) -> None:
        system = self.system

        def first_signals(box: Box) -> dict[str, jax.Array]:  # a new function each time, so that JAX traces it afresh
            signals = system.signals(system.init(box.unpack(box.low), jax.random.key(0)))
            if not isinstance(signals, Mapping):
                raise InputError(f"signals must return a dict of named arrays, not a {type(signals).__name__}")
            return {name: jnp.asarray(value) for name, value in signals.items()}

        with as_input_error(f"init or signals fails on the box {[name for name, _ in self.box.shapes]}", Exception):
            signals = jax.eval_shape(first_signals, self.box)
        check_rule(self.spec, system, signals)
        warn_about_time_0(self.spec)

    def __repr__(self) -> str:
        return f"Problem({str(self.spec)!r}, {self.box}, {self.system.horizon} steps of {self.system.dt:g} s)"
