"""What the user brings: a box of conditions, a simulator and a specification."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from dpr import stl
from dpr.errors import InputError, one_line, unknown_name
from dpr.stl.formula import FUTURE
from dpr.stl.predicates import check_names, nested, predicates
from dpr.stl.traversal import reach

Env = dict[str, jax.Array]


@jax.tree_util.register_pytree_node_class
class Box:
    """Named conditions, each between two bounds: `Box(theta=(-3.14, 3.14), wind=(-np.ones(20), 1.0))`.

    Bounds may be arrays, and equal bounds fix a value. Searches work on *points* of the unit cube, with
    one coordinate for each number in the box. As a pytree, the leaves are the flat `low` and `high`.
    """

    def __init__(self, /, **bounds: Any) -> None:
        if not bounds:
            raise InputError("a Box needs at least one condition, as in Box(mass=(0.8, 1.2))")
        pairs = [_bounds(name, pair) for name, pair in bounds.items()]
        self.shapes = tuple((name, low.shape) for name, (low, _) in zip(bounds, pairs, strict=True))
        xp: Any = np if all(isinstance(low, np.ndarray) for low, _ in pairs) else jnp
        self.low, self.high = (xp.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))

    def tree_flatten(self) -> tuple[tuple[Any, Any], Any]:
        return (self.low, self.high), self.shapes

    @classmethod
    def tree_unflatten(cls, shapes: Any, bounds: Any) -> Box:
        box = object.__new__(cls)
        box.shapes, (box.low, box.high) = shapes, bounds
        return box

    @property
    def dim(self) -> int:
        return len(self.labels)

    @property
    def labels(self) -> list[str]:
        """A name for each coordinate, such as `mass` and `wind[3]`."""
        return [name + "".join(f"[{i}]" for i in at) for name, shape in self.shapes for at in np.ndindex(shape)]

    @property
    def is_free(self) -> Any:
        return self.high > self.low

    @property
    def bounds(self) -> dict[str, tuple[Any, Any]]:
        low, high = self.unpack(self.low), self.unpack(self.high)
        return {name: (low[name], high[name]) for name in low}

    def unpack(self, values: Any) -> Env:
        """Split the last axis of flat values into named conditions."""
        env, start = {}, 0
        for name, shape in self.shapes:
            env[name] = values[..., start : start + math.prod(shape)].reshape(values.shape[:-1] + shape)
            start += math.prod(shape)
        return env

    def pack(self, env: Mapping[str, Any]) -> jax.Array:
        """The flat values of one set of conditions. Names that the box fixes may be left out."""
        bounds = self.bounds
        for name in env.keys() - bounds.keys():
            raise unknown_name("condition", name, bounds)
        parts = []
        for name, (low, high) in bounds.items():
            if name not in env and (isinstance(low, jax.core.Tracer) or np.any(low != high)):
                raise InputError(f"env has no value for the condition '{name}'")
            parts.append(jnp.asarray(env.get(name, low), low.dtype).ravel())
            if parts[-1].size != low.size:
                raise InputError(f"the condition '{name}' has shape {low.shape}, not {jnp.shape(env[name])}")
        return jnp.concatenate(parts)

    def values(self, point: jax.Array) -> jax.Array:
        """The flat values at one point. Corners are exact, and a point outside the cube is outside the box."""
        values = self.low * (1 - point) + self.high * point
        values = jnp.where((values < self.low) & (point >= 0) | ~self.is_free, self.low, values)
        return jnp.where((values > self.high) & (point <= 1), self.high, values)

    def point(self, values: jax.Array) -> jax.Array:
        """The inverse of `values`."""
        return (values - self.low) / jnp.where(self.is_free, self.high - self.low, 1)

    def env(self, point: jax.Array) -> Env:
        """The conditions at one point of the unit cube."""
        return self.unpack(self.values(point))

    def sample(self, key: jax.Array, count: int) -> Env:
        """Uniform conditions, with a leading axis of length `count`."""
        return jax.vmap(self.env)(jax.random.uniform(key, (count, self.dim)))

    def widen(self, fraction: Any) -> Box:
        """Each range grown by this fraction about its centre. A positive range, such as a mass, stays positive."""
        step = fraction * (self.high - self.low) / 2
        low = jnp.where(self.low > 0, jnp.maximum(self.low - step, self.low / (1 + fraction)), self.low - step)
        high = jnp.where(self.high < 0, jnp.minimum(self.high + step, self.high / (1 + fraction)), self.high + step)
        return Box.tree_unflatten(self.shapes, (low, high))

    def __repr__(self) -> str:
        return f"Box({', '.join(f'{name}=({low!s}, {high!s})' for name, (low, high) in self.bounds.items())})"


def _bounds(name: str, pair: Any) -> tuple[Any, Any]:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(pair))
    xp: Any = jnp if is_traced else np
    try:
        with np.errstate(over="ignore"):
            low, high = xp.broadcast_arrays(*(xp.asarray(side, jnp.result_type(float)) for side in pair))
    except (TypeError, ValueError):
        raise InputError(f"the condition '{name}' needs a pair (low, high) of numbers or of equal arrays") from None
    if not is_traced and not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError(f"the condition '{name}' has a bound that is not finite")
    if not is_traced and (low > high).any():
        raise InputError(f"the condition '{name}' has low above high: {low[low > high][0]:g} > {high[low > high][0]:g}")
    return low, high


def piecewise(knots: jax.Array, time: Any, duration: float, kind: Literal["constant", "linear"] = "constant") -> Any:
    """A disturbance at `time`, from values spread evenly over `duration`. Put the knots in the `Box`.

    >>> piecewise(jnp.array([0.0, 1.0, 4.0]), 7.5, 10.0, "linear").item()
    2.5
    """
    if kind not in ("constant", "linear"):
        raise unknown_name("kind of signal", kind, ("constant", "linear"))
    last = len(knots) - 1
    if kind == "constant":  # the small offset keeps a time that is on a boundary, to rounding, in the later piece
        return knots[jnp.clip(jnp.floor(time * (len(knots) / duration) * (1 + 1e-6)).astype(int), 0, last)]
    weights = jnp.maximum(1 - jnp.abs(jnp.clip(time * (last / duration), 0, last) - jnp.arange(last + 1)), 0)
    return jnp.tensordot(weights, knots, 1)


@dataclasses.dataclass(frozen=True)
class System:
    """A simulator, as pure JAX functions of one run. A trace has `horizon + 1` samples, `dt` seconds apart."""

    init: Callable[[Env, jax.Array], Any]  # (env, key) -> state; a noisy simulator keeps its key in the state
    step: Callable[[Any, Any, Env], Any]  # (state, action, env) -> state
    signals: Callable[[Any], Mapping[str, Any]]  # state -> what a specification can talk about
    dt: float
    horizon: int
    observe: Callable[[Any], Any] | None = None  # state -> observation; by default the state itself
    reward: Callable[[Any, Any, Any], Any] | None = None  # (state, action, next_state) -> the task to preserve
    done: Callable[[Any], Any] | None = None  # state -> bool; the state then freezes and reward stops
    hold: int = 1  # steps for which each action is held

    def __post_init__(self) -> None:
        for name in ("horizon", "hold"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 1:
                raise InputError(f"{name} counts steps and must be a positive integer, not {value!r}")
        if not 0 < self.dt < math.inf:
            raise InputError(f"dt must be a positive number of seconds, not {self.dt!r}")
        object.__setattr__(self, "dt", float(self.dt))

    @property
    def num_decisions(self) -> int:
        return -(-self.horizon // self.hold)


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

    def replace(self, **changes: Any) -> Problem:
        """A problem with another `system`, `box` or `spec`."""
        return Problem(**{"system": self.system, "box": self.box, "spec": self.spec, **changes})

    def _check(self) -> None:
        system, spec = self.system, self.spec
        try:
            signals = _first_signals.eval_shape(system, self.box)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"init or signals fails on the box {self.box.labels}: {one_line(error)}") from error
        if not isinstance(signals, Mapping):
            raise InputError(f"signals must return a dict of named arrays, not a {type(signals).__name__}")
        named = {part.detail[0] for part in spec.walk() if part.op == "signal"} - signals.keys()
        if named & {"reward", "return"} and system.reward is None:
            raise InputError("the specification names the reward or the return, but the system has no reward")
        check_names(spec, {**signals, **dict.fromkeys(["action", "reward", "return"])})
        if (needed := reach(spec, system.dt)) > system.horizon:
            raise InputError(
                f"the specification's windows reach {needed * system.dt:g} s, past the horizon of "
                f"{system.horizon * system.dt:g} s ({system.horizon} steps of {system.dt:g} s)"
            )
        if any(_looks_ahead(part) for predicate in predicates(spec) for part in nested(predicate)):
            raise InputError("a future operator inside arithmetic has no value at the end of a run; use prev")
        for clause in self.clauses:
            if _looks_ahead(clause):
                continue
            if "return" in named and any(p.op == "signal" and p.detail[0] == "return" for p in clause.walk()):
                end = system.horizon * system.dt
                raise InputError(
                    f"'{clause}' is about time 0, when the return is 0; "
                    f"for the whole run's return write always[{end:g},{end:g}] ({clause})"
                )
            warnings.warn(f"'{clause}' is checked at time 0 only; did you mean always ({clause})?", stacklevel=3)

    def __repr__(self) -> str:
        return f"Problem({str(self.spec)!r}, {self.box}, {self.system.horizon} steps of {self.system.dt:g} s)"


@functools.partial(jax.jit, static_argnums=0)
def _first_signals(system: System, box: Box) -> Any:
    return system.signals(system.init(box.unpack(box.low), jax.random.key(0)))


def _looks_ahead(formula: stl.Formula) -> bool:
    return any(part.op in FUTURE for part in formula.walk())
