"""Search methods with no model: uniform, Halton, corners, pulses and cross-entropy."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr.types import PyTree


class DesignState(NamedTuple):
    is_free: jax.Array  # [D]
    offset: jax.Array  # [D] a random point that shifts the whole design
    position: jax.Array  # points proposed so far


class _Design:
    """A method that ignores results."""

    def init(self, key: jax.Array, is_free: jax.Array, num_clauses: int) -> DesignState:
        return DesignState(is_free, jax.random.uniform(key, is_free.shape), jnp.zeros((), int))

    def ask(self, key: jax.Array, state: DesignState, count: int) -> tuple[DesignState, jax.Array]:
        return state._replace(position=state.position + count), self.points(
            key, state, state.position + jnp.arange(count)
        )

    def tell(self, state: DesignState, points: jax.Array, scores: jax.Array) -> DesignState:
        return state

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Uniform(_Design):
    """Independent uniform points.

    Example:
        >>> method, key = Uniform(), jax.random.key(0)
        >>> method.ask(key, method.init(key, jnp.ones(3, bool), 1), 4)[1].shape
        (4, 3)
    """

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (len(indices), len(state.offset)))


@dataclasses.dataclass(frozen=True)
class Halton(_Design):
    """The Halton sequence, with permuted digits and a random shift, so that each point is uniform.

    Example:
        >>> method, key = Halton(), jax.random.key(0)
        >>> method.ask(key, method.init(key, jnp.ones(3, bool), 1), 4)[1].shape
        (4, 3)
    """

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        primes = (n for n in itertools.count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
        bases = np.fromiter(primes, np.int32, len(state.offset))
        multipliers = np.random.default_rng(0).integers(1, bases).astype(np.int32)
        rank = jnp.maximum(jnp.cumsum(state.is_free) - 1, 0)  # free coordinates get the smallest bases
        base, multiplier = jnp.asarray(bases)[rank][:, None], jnp.asarray(multipliers)[rank][:, None]

        def add_digit(carry: PyTree) -> PyTree:
            rest, weight, total = carry
            higher = jax.lax.div(rest, base)  # integer division takes most of the time, so there is only this one
            permuted = (rest - higher * base) * (multiplier / base)
            return higher, weight / base, total + (permuted - jnp.floor(permuted)) * weight

        rest = jnp.broadcast_to(indices.astype(jnp.int32), (len(bases), len(indices)))
        start = (rest, jnp.ones(base.shape), jnp.zeros(rest.shape))
        total = jax.lax.while_loop(lambda carry: carry[0].any(), add_digit, start)[2]
        return (total.T + state.offset[None]) % 1


@dataclasses.dataclass(frozen=True)
class Corners(_Design):
    """Random corners of the box. None comes twice until all have come, for up to 20 free coordinates.

    Example:
        >>> method, key = Corners(), jax.random.key(0)
        >>> method.ask(key, method.init(key, jnp.ones(3, bool), 1), 4)[1].shape
        (4, 3)
    """

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        rank = jnp.maximum(jnp.cumsum(state.is_free) - 1, 0)[None]
        code = indices[:, None].astype(jnp.uint32) * np.uint32(0x9E3779B1)  # odd, so it permutes the low bits
        listed = (code >> jnp.minimum(rank, 31).astype(jnp.uint32) & 1) != (state.offset[None] > 0.5)
        drawn = jax.random.bernoulli(key, shape=listed.shape)
        return jnp.where(state.is_free.sum() <= 20, listed, drawn).astype(float)


@dataclasses.dataclass(frozen=True)
class Pulses(_Design):
    """Each array of the box rests at one of its bounds, but for a few entries, which are uniform.

    A disturbance of many pieces averages out under uniform or corner sampling. Failures often need it sustained.

    Attributes:
        sizes: The number of coordinates in each array of the box, in order.

    Example:
        >>> method, key = Pulses((3,)), jax.random.key(0)
        >>> method.ask(key, method.init(key, jnp.ones(3, bool), 1), 4)[1].shape
        (4, 3)
    """

    sizes: tuple[int, ...]

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
        value, chance, side, density = jax.random.uniform(key, (4, len(indices), len(owner)))
        is_moved = chance < np.array(self.sizes, np.float32)[owner][None] ** -density[:, owner] / 2
        return jnp.where(is_moved, value, side[:, owner] < 0.5)


@dataclasses.dataclass(frozen=True)
class Screen(_Design):
    """The Halton sequence, with corners and pulses in place of some of its blocks."""

    block: int  # points; every other block has corners, until they run out
    num_corners: int
    pulses: Pulses | None
    pulse_period: int  # the last of each so many blocks has pulses

    def points(self, key: jax.Array, state: DesignState, indices: jax.Array) -> jax.Array:
        corner_key, pulse_key = jax.random.split(key)
        points, blocks = Halton().points(key, state, indices), indices // self.block
        if self.pulses is not None:
            is_pulse = (blocks + 1) % self.pulse_period == 0
            points = jnp.where(is_pulse[:, None], self.pulses.points(pulse_key, state, indices), points)
        corners = indices - blocks // 2 * self.block
        is_corner = (blocks % 2 == 0) & (corners < jnp.minimum(1 << state.is_free.sum().clip(max=30), self.num_corners))
        return jnp.where(is_corner[:, None], Corners().points(corner_key, state, corners), points)


class CrossEntropyState(NamedTuple):
    mean: jax.Array  # [D]
    spread: jax.Array  # [D]
    points: jax.Array  # [population, D] the latest results
    scores: jax.Array  # [population]
    pending: jax.Array  # results since the last refit


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """A clipped Gaussian, refitted to the worst runs of each generation.

    Attributes:
        population: The number of runs in a generation.
        elites: How many of them the Gaussian is fitted to.
        smoothing: The share of the way that it moves towards that fit.

    Example:
        >>> method, key = CrossEntropy(), jax.random.key(0)
        >>> method.ask(key, method.init(key, jnp.ones(3, bool), 1), 4)[1].shape
        (4, 3)
    """

    population: int = 48
    elites: int = 8
    smoothing: float = 0.7

    def init(self, key: jax.Array, is_free: jax.Array, num_clauses: int) -> CrossEntropyState:
        centre = jnp.full(is_free.shape, 0.5, float)
        points, scores = jnp.tile(centre, (self.population, 1)), jnp.full(self.population, jnp.inf, float)
        return CrossEntropyState(centre, centre, points, scores, jnp.zeros((), int))

    def ask(self, key: jax.Array, state: CrossEntropyState, count: int) -> tuple[CrossEntropyState, jax.Array]:
        noise = jax.random.normal(key, (count, len(state.mean)))
        return state, jnp.clip(state.mean[None] + state.spread[None] * noise, 0, 1)

    def tell(self, state: CrossEntropyState, points: jax.Array, scores: jax.Array) -> CrossEntropyState:
        pending = state.pending + len(points)
        points = jnp.concatenate([points, state.points])[: max(self.population, len(points))]
        scores = jnp.concatenate([scores.min(1), state.scores])[: len(points)]
        elites = points[jax.lax.top_k(-scores, self.elites)[1]]
        rate = self.smoothing * (pending >= self.population)
        mean = state.mean + rate * (elites.mean(0) - state.mean)
        spread = jnp.maximum(state.spread + rate * (elites.std(0) - state.spread), 0.02)
        pending = jnp.where(rate > 0, 0, pending)
        return CrossEntropyState(mean, spread, points[: self.population], scores[: self.population], pending)
