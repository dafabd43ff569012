"""The conditions under which a system runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError, unknown_name

MAX_COORDINATES = 1_000_000  # a search holds thousands of points at once, and each is then 4 MB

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
        sides = {name: _sides(name, pair) for name, pair in bounds.items()}
        if (dim := sum(size for _, _, size in sides.values())) > MAX_COORDINATES:
            raise InputError(
                f"the box has {dim:,} coordinates, and the limit is {MAX_COORDINATES:,}; "
                "describe a long disturbance by fewer knots, with dpr.piecewise"
            )
        pairs = [_bounds(name, low, high) for name, (low, high, _) in sides.items()]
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
        return sum(math.prod(shape) for _, shape in self.shapes)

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


def _shape(value: Any) -> tuple[int, ...]:
    """The shape of an array or of nested lists, without reading or copying the entries."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _not_a_pair(name: str) -> InputError:
    return InputError(
        f"the condition '{name}' needs a pair (low, high) of numbers or of equal arrays; "
        f"for one row of (low, high) to each component, write {name}=tuple(np.transpose(rows))"
    )


def _sides(name: str, pair: Any) -> tuple[Any, Any, int]:
    """The low and the high side of a condition as given, and its number of coordinates."""
    try:
        low, high = pair
        shape = np.broadcast_shapes(_shape(low), _shape(high))
    except (TypeError, ValueError):
        raise _not_a_pair(name) from None
    if _shape(low) == _shape(high) == (2,) and _may_be_rows(pair, low, high):
        (a, b), (c, d) = low, high
        raise InputError(
            f"the condition '{name}' is ambiguous: for {name}[0] in ({a}, {b}) and {name}[1] in ({c}, {d}) write "
            f"{name}=([{a}, {c}], [{b}, {d}]); for {name}[0] in ({a}, {c}) and {name}[1] in ({b}, {d}) write "
            f"{name}=([{a}, {b}], [{c}, {d}]), a tuple of the lows and the highs"
        )
    return low, high, math.prod(shape)


def _may_be_rows(pair: Any, first: Any, second: Any) -> bool:
    """Whether two by two numbers may be two ranges. Two arrays, or a tuple of two lists, are the lows and the highs."""
    kinds = tuple if isinstance(pair, tuple) else (tuple, list)
    if isinstance(pair, Sequence) and not (isinstance(first, kinds) and isinstance(second, kinds)):
        return False
    return not any(isinstance(a, numbers.Real) and isinstance(b, numbers.Real) and a > b for a, b in (first, second))


def _bounds(name: str, low: Any, high: Any) -> tuple[Any, Any]:
    """Checked bounds of one shape, in JAX's current precision."""
    dtype = jnp.result_type(float)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((low, high)))
    try:
        if is_traced:
            low, high = jnp.broadcast_arrays(jnp.asarray(low, dtype), jnp.asarray(high, dtype))
            return low, high
        given_low, given_high = np.broadcast_arrays(np.asarray(low, np.float64), np.asarray(high, np.float64))
    except (TypeError, ValueError, OverflowError):
        raise _not_a_pair(name) from None
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = given_low.astype(dtype), given_high.astype(dtype)
        # XLA takes a subnormal number for zero, so a range that narrow is lost too.
        is_lost = (given_low < given_high) & (high - low < np.finfo(dtype).tiny)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError(f"the condition '{name}' has a bound that is not finite")
    if (low > high).any():
        raise InputError(f"the condition '{name}' has low above high: {low[low > high][0]:g} > {high[low > high][0]:g}")
    if is_lost.any():
        raise InputError(
            f"the range ({given_low[is_lost][0]}, {given_high[is_lost][0]}) of the condition '{name}' collapses to one "
            f"value in {dtype}; measure it from a nearer origin or in other units, or enable jax_enable_x64"
        )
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
