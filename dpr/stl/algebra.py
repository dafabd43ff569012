"""The minimum and maximum that give `and` and `or` their robustness, in an exact and a smooth form."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, Protocol

import jax
import jax.numpy as jnp

from dpr.errors import unknown_name
from dpr.types import PyTree, Scalar

type SmoothingMode = Literal["lower", "logsumexp"]
type Pair = Callable[[int, PyTree, PyTree], PyTree]  # has the arguments of `Algebra.pair`
type _Indexed = tuple[jax.Array, jax.Array]  # values, and the index of the sample that each one came from


class Algebra(Protocol):
    """The maximum of two arrays (`pair`), or along the first axis of one (`reduce`). `sign=-1` gives the minimum."""

    def pair(self, sign: int, a: jax.Array, b: jax.Array) -> jax.Array: ...

    def reduce(self, sign: int, xs: jax.Array) -> jax.Array: ...

    def windows(self, passes: Callable[..., PyTree], *operands: jax.Array) -> jax.Array:
        """Compute a sliding window as `passes(pair, *operands)`, which may only slice arrays and pair the slices."""
        return passes(self.pair, *operands)


class Exact(Algebra):
    """Minimum and maximum. NaN propagates."""

    def pair(self, sign: int, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.maximum(a, b) if sign > 0 else jnp.minimum(a, b)

    def reduce(self, sign: int, xs: jax.Array) -> jax.Array:
        # XLA's CPU reductions drop NaN on large arrays, so it is looked for explicitly.
        return jnp.where(jnp.isnan(xs).any(0), jnp.nan, xs.max(0) if sign > 0 else xs.min(0))

    def windows(self, passes: Callable[..., PyTree], *operands: jax.Array) -> jax.Array:
        """Compute a sliding window with a cheap derivative.

        Each result equals one sample of an operand, so its derivative is that sample's. Tracking the sample's index
        makes the derivative a single gather, however many passes there are.
        """

        def winner(sign: int, a: _Indexed, b: _Indexed) -> _Indexed:
            return self.pair(sign, a[0], b[0]), jnp.where(a[0] >= b[0] if sign > 0 else a[0] <= b[0], a[1], b[1])

        def derivative(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
            indices = [jnp.arange(len(x)) + sum(map(len, primals[:i])) for i, x in enumerate(primals)]
            values, index = passes(winner, *zip(primals, indices, strict=True))
            return values, jnp.concatenate(tangents)[index]

        function = jax.custom_jvp(lambda *xs: passes(self.pair, *xs))
        function.defjvp(derivative)
        return function(*operands)


@dataclasses.dataclass(frozen=True)
class Smooth(Algebra):
    """Log-sum-exp at a temperature.

    Plain log-sum-exp lies below a minimum but above a maximum, and can call a violated formula
    satisfied. In the mode "lower" a maximum is a log-mean-exp, so the result never exceeds the exact one.
    """

    temperature: Scalar
    mode: SmoothingMode = "lower"

    def __post_init__(self) -> None:
        if self.mode not in ("lower", "logsumexp"):
            raise unknown_name("smoothing mode", self.mode, ("lower", "logsumexp"))

    def _offset(self, sign: int, count: int) -> float:
        return math.log(count) if sign > 0 and self.mode == "lower" else 0.0

    def _weight(self, sign: int, x: jax.Array, top: jax.Array) -> jax.Array:
        is_finite = jnp.isfinite(x) & jnp.isfinite(top)
        return jnp.where(is_finite, jnp.exp(jnp.where(is_finite, sign * (x - top), 0) / self.temperature), 0)

    def _finish(self, sign: int, top: jax.Array, total: jax.Array, count: int) -> jax.Array:
        return top + sign * self.temperature * (jnp.log(jnp.where(total > 0, total, 1)) - self._offset(sign, count))

    def pair(self, sign: int, a: jax.Array, b: jax.Array) -> jax.Array:
        top = jax.lax.stop_gradient(Exact().pair(sign, a, b))
        return self._finish(sign, top, self._weight(sign, a, top) + self._weight(sign, b, top), 2)

    def reduce(self, sign: int, xs: jax.Array) -> jax.Array:
        top = jax.lax.stop_gradient(Exact().reduce(sign, xs))
        return self._finish(sign, top, self._weight(sign, xs, top).sum(0), len(xs))


class SmoothingError(Algebra):
    """Adds up the largest gap between `Smooth` at temperature 1 and `Exact`. Give every predicate the value 0."""

    def pair(self, sign: int, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.reduce(sign, jnp.stack([a, b]))

    def reduce(self, sign: int, xs: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(xs), xs, 0).max(0) + math.log(len(xs))
