"""Turning each kind of function in a problem into a `Program`."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from dpr.evaluate.program import Program
from dpr.evaluate.purity import Traced
from dpr.problem import Problem
from dpr.stl.formula import Formula
from dpr.types import Function, PyTree

# For each problem's functions that have no loop: the function, its last trace with `inline`, and the plain one.
_recent: weakref.WeakKeyDictionary[Problem, dict[str, tuple[Function, Program, Program]]] = weakref.WeakKeyDictionary()


class Tracer:
    """Traces the functions of one problem and its policy, and lists them for `purity.check`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.recent = problem, _recent.setdefault(problem, {})
        self.traces: list[Traced] = []

    def system(self, name: str, function: Function, *examples: PyTree) -> Program:
        """`function` calls the system's function of this name."""
        return self.function(name, getattr(self.problem.system, name), function, *examples)

    def function(self, name: str, source: Function, function: Function, *examples: PyTree) -> Program:
        """`function` calls the user's `source`.

        JAX keeps some 30 kB for ever from each plain trace, which adds up when `dpr.robustness` is called in a loop.
        An inlined trace is quicker and leaves nothing behind, so it serves to see that nothing has changed.
        """
        trace = functools.partial(Program, function, *examples)
        known, inlined, program = self.recent.pop(name, (None, None, None))
        if program is None or known is not source or _inlined(trace) != inlined:
            program = trace()
            inlined = None if program.has_loop or program.fingerprint.unseen else _inlined(trace)
        if inlined is not None:
            self.recent[name] = source, inlined, program
        self.traces.append(Traced(name, source, program, trace))
        return program

    def formula(self, formula: Formula, sample: Mapping[str, PyTree]) -> Formula:
        """The formula with each `stl.predicate` traced on one sample of the signals."""
        if formula.op != "function":
            return dataclasses.replace(formula, args=tuple(self.formula(arg, sample) for arg in formula.args))
        trace = functools.partial(_Predicate, formula.detail, sample)
        self.traces.append(Traced(f"the predicate {formula}", formula.detail, trace(), trace))
        return dataclasses.replace(formula, detail=self.traces[-1].program)


def _inlined(trace: Callable[..., Program]) -> Program | None:
    with contextlib.suppress(Exception):  # without `jit`, a function may be given a NumPy array that it cannot use
        return trace(inline=True)
    return None


class _Predicate(Program):
    """Like the user's function, it needs only the signals that it reads."""

    def __init__(self, function: Function, sample: Mapping[str, PyTree]) -> None:
        super().__init__(function, sample)
        jaxpr = self.jaxpr.jaxpr
        used = {id(var) for var in (*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars))}
        self.inputs = [
            (name, sample[name], id(var) in used) for name, var in zip(sorted(sample), jaxpr.invars, strict=True)
        ]

    def __call__(self, *args: PyTree) -> jax.Array:
        (sample,) = args
        return super().__call__(
            [sample[name] if is_used else jnp.zeros_like(like) for name, like, is_used in self.inputs]
        )
