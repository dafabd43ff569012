"""The conditions under which a system runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from dpr.errors import InputError, unknown_name
from dpr.stl.semantics import check_seconds, is_real
from dpr.types import Array, Scalar

MAX_COORDINATES = 1_000_000  # a search holds thousands of points at once, and each is then 4 MB

type Env = dict[str, jax.Array]  # one value for each condition, by name
type Numbers = Any  # as a user gives them: a number, an array, or nested lists or tuples of these
type _Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # the name and shape of each condition


@jax.tree_util.register_pytree_node_class
class Box:
    """The conditions under which a system must be safe: named values, each between two bounds.

    Searches work on *points* of the unit cube, which has one coordinate for each number in the box. As a pytree, a
    box's leaves are `low` and `high`.

    Args:
        **bounds: A pair `(low, high)` for each condition. Bounds may be arrays, and equal bounds fix a value.

    Attributes:
        low (Array): The lower bounds of all coordinates, as one flat array.
        high (Array): The upper bounds, in the same order.

    Example:
        >>> import dpr
        >>> dpr.Box(mass=(0.8, 1.2), wind=([-1, -2], [1, 2])).labels
        ['mass', 'wind[0]', 'wind[1]']
    """

    def __init__(self, /, **bounds: Numbers) -> None:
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
        xp: ModuleType = np if all(isinstance(low, np.ndarray) for low, _ in pairs) else jnp
        self.low, self.high = (xp.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))

    def tree_flatten(self) -> tuple[tuple[Array, Array], _Shapes]:
        return (self.low, self.high), self.shapes

    @classmethod
    def tree_unflatten(cls, shapes: _Shapes, bounds: Sequence[Array]) -> Box:
        box = object.__new__(cls)
        box.shapes, (box.low, box.high) = shapes, bounds
        return box

    @property
    def dim(self) -> int:
        """The number of coordinates, fixed ones included."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    @property
    def labels(self) -> list[str]:
        """A name for each coordinate, such as `mass` and `wind[3]`."""
        return [name + "".join(f"[{i}]" for i in at) for name, shape in self.shapes for at in np.ndindex(shape)]

    @property
    def is_free(self) -> jax.Array:
        """For each coordinate, whether it can vary, which it cannot if its bounds are equal."""
        return self.high > self.low

    @property
    def bounds(self) -> dict[str, tuple[jax.Array, jax.Array]]:
        """The pair `(low, high)` of each condition, by name."""
        low, high = self.unpack(self.low), self.unpack(self.high)
        return {name: (low[name], high[name]) for name in low}

    def unpack(self, values: Numbers) -> Env:
        """Split flat values into named conditions.

        Args:
            values: An array whose last axis has length `dim`.

        Returns:
            An array for each condition, with the same leading axes.

        Example:
            >>> import dpr, numpy as np
            >>> dpr.Box(x=(0, 4), y=(1, 3)).unpack(np.array([2.0, 3.0]))["y"].item()
            3.0
        """
        env, start = {}, 0
        for name, shape in self.shapes:
            env[name] = values[..., start : start + math.prod(shape)].reshape(values.shape[:-1] + shape)
            start += math.prod(shape)
        return env

    def pack(self, env: Mapping[str, Numbers]) -> jax.Array:
        """Join named conditions into flat values. This is the inverse of `unpack`, for one set of conditions.

        Args:
            env: A value for each condition. Those that the box fixes may be left out.

        Returns:
            An array of length `dim`.

        Example:
            >>> import dpr
            >>> dpr.Box(x=(0, 4), y=(1, 1)).pack({"x": 2.0}).tolist()
            [2.0, 1.0]
        """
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

    def values(self, point: Array) -> jax.Array:
        """Map a point of the unit cube to flat values: `low * (1 - point) + high * point`.

        Corners map exactly to the bounds, and a point outside the cube maps to values outside the box.

        Args:
            point: An array of length `dim`.

        Returns:
            An array of length `dim`.

        Example:
            >>> import dpr, numpy as np
            >>> dpr.Box(x=(0, 4), y=(1, 3)).values(np.array([0.5, 1.0])).tolist()
            [2.0, 3.0]
        """
        values = self.low * (1 - point) + self.high * point
        values = jnp.where((values < self.low) & (point >= 0) | ~self.is_free, self.low, values)
        return jnp.where((values > self.high) & (point <= 1), self.high, values)

    def point(self, values: Array) -> jax.Array:
        """Map flat values to a point of the unit cube. This is the inverse of `values`.

        Args:
            values: An array of length `dim`.

        Returns:
            An array of length `dim`, which is 0 where a fixed coordinate has its value.

        Example:
            >>> import dpr, numpy as np
            >>> dpr.Box(x=(0, 4), y=(1, 3)).point(np.array([2.0, 3.0])).tolist()
            [0.5, 1.0]
        """
        return (values - self.low) / jnp.where(self.is_free, self.high - self.low, 1)

    def env(self, point: Array) -> Env:
        """Map a point of the unit cube to named conditions.

        Args:
            point: An array of length `dim`.

        Returns:
            An array for each condition, as a `System` gets them.

        Example:
            >>> import dpr, numpy as np
            >>> dpr.Box(x=(0, 4), y=(1, 3)).env(np.array([0.5, 1.0]))["x"].item()
            2.0
        """
        return self.unpack(self.values(point))

    def sample(self, key: jax.Array, count: int) -> Env:
        """Draw conditions uniformly from the box.

        Args:
            key: A JAX random key.
            count: How many sets of conditions to draw.

        Returns:
            An array for each condition, with a leading axis of length `count`.

        Example:
            >>> import dpr, jax
            >>> dpr.Box(x=(0, 4), y=(1, 3)).sample(jax.random.key(0), 5)["x"].shape
            (5,)
        """
        return jax.vmap(self.env)(jax.random.uniform(key, (count, self.dim)))

    def widen(self, fraction: Scalar) -> Box:
        """Grow each range about its centre.

        A positive range, such as a mass, stays positive: its lower bound is at least `low / (1 + fraction)`. A negative
        range stays negative in the same way.

        Args:
            fraction: How much to add, relative to the width of the range. It may be traced. A negative one, down to -1,
                shrinks the range.

        Returns:
            The wider box.

        Raises:
            InputError: If the fraction is below -1 or is not a finite number.

        Example:
            >>> import dpr
            >>> dpr.Box(x=(0, 4)).widen(0.5)
            Box(x=(-1.0, 5.0))
        """
        if not isinstance(fraction, jax.core.Tracer):
            given = np.asarray(fraction) if is_real(fraction) else np.nan
            if not np.all((given >= -1) & (given < np.inf)):
                raise InputError(
                    f"widen takes a finite fraction of at least -1, which leaves only the centre, not {fraction!r}"
                )
        step, growth = fraction * (self.high - self.low) / 2, 1 + jnp.maximum(fraction, 0)
        low = jnp.where(self.low > 0, jnp.maximum(self.low - step, self.low / growth), self.low - step)
        high = jnp.where(self.high < 0, jnp.minimum(self.high + step, self.high / growth), self.high + step)
        return Box.tree_unflatten(self.shapes, (jnp.minimum(low, high), high))  # rounding may cross them at -1

    def __repr__(self) -> str:
        return f"Box({', '.join(f'{name}=({low!s}, {high!s})' for name, (low, high) in self.bounds.items())})"


def _shape(value: Numbers) -> tuple[int, ...]:
    """The shape of an array or of nested lists, without reading or copying the entries."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _not_a_pair(name: str) -> InputError:
    return InputError(
        f"the condition '{name}' needs a pair (low, high) of numbers or of equal arrays; "
        f"for one row of (low, high) to each component, write {name}=tuple(np.transpose(rows))"
    )


def _sides(name: str, pair: Numbers) -> tuple[Numbers, Numbers, int]:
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


def _may_be_rows(pair: Numbers, first: Numbers, second: Numbers) -> bool:
    """Whether a 2 × 2 input might be meant as one (low, high) range in each row.

    Two arrays, or a tuple of two lists, always mean the lows and the highs. So does a row that runs backwards.
    """
    kinds = tuple if isinstance(pair, tuple) else (tuple, list)
    if isinstance(pair, Sequence) and not (isinstance(first, kinds) and isinstance(second, kinds)):
        return False
    return not any(isinstance(a, numbers.Real) and isinstance(b, numbers.Real) and a > b for a, b in (first, second))


def _bounds(name: str, low: Numbers, high: Numbers) -> tuple[Array, Array]:
    """Check the bounds of one condition, and return them with equal shapes and in JAX's current precision."""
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
        # XLA rounds subnormal numbers to zero, so a range that narrow collapses too.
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


def piecewise(
    knots: Array, time: Scalar, duration: float, kind: Literal["constant", "linear"] = "constant"
) -> jax.Array:
    """Read a disturbance that varies in time from a few values, its knots. Put the knots in the `Box` to search them.

    Args:
        knots: The values, along the first axis. They are spread evenly over `duration`.
        time: The time in seconds, which may be traced. Outside the duration, the nearest knot applies.
        duration: The seconds that the knots cover.
        kind: "constant" holds each knot for an equal share of the duration. "linear" interpolates, with the first knot
            at time 0 and the last at `duration`.

    Returns:
        The disturbance at `time`, in the shape of one knot.

    Example:
        >>> import dpr, numpy as np
        >>> dpr.piecewise(np.array([0.0, 1.0, 4.0]), 7.5, 10.0, "linear").item()
        2.5
    """
    if kind not in ("constant", "linear"):
        raise unknown_name("kind of signal", kind, ("constant", "linear"))
    if not isinstance(duration, jax.core.Tracer):
        check_seconds("duration", duration)
    knots, last = jnp.asarray(knots), len(knots) - 1
    if kind == "constant":  # the factor 1 + 1e-6 puts a time on a boundary in the later piece, despite rounding
        return knots[jnp.clip(jnp.floor(time * (len(knots) / duration) * (1 + 1e-6)).astype(int), 0, last)]
    weights = jnp.maximum(1 - jnp.abs(jnp.clip(time * (last / duration), 0, last) - jnp.arange(last + 1)), 0)
    return jnp.tensordot(weights, knots, 1)
