"""Cells of inputs, and the points in them at which a program is run.

Axis letters: C cells, P points in a cell, A the two arguments.
"""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

NUM_CELLS, NUM_POINTS = 32, 12
TIES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, -2.0, 2.5, 3.0, -3.0, 4.0, np.pi / 2, -np.pi, 127.0, 128.0, 256.0]
# Each cell's width, as a share of its scale. "Ulps" stands for a few of the type's steps.
ULPS = -1.0
WIDTHS = np.resize([0, 0, ULPS, 1e-4, 1e-2, 0.1, 0.5, 2], NUM_CELLS)
NUM_EXTREME = 8  # the last cells are at tiny and huge scales


class Cells(NamedTuple):
    low: np.ndarray  # [A, C, ...] in the program's type, like the rest
    high: np.ndarray  # [A, C, ...]
    points: np.ndarray  # [A, C, P, ...]


def cells(program):
    """Most cells have an end, or a point inside, at a tie: a round number, or a constant of the program."""
    rng, dtype = np.random.default_rng(program.seed), jnp.dtype(program.dtype)
    info, shape = jnp.finfo(dtype), (2, NUM_CELLS, 1, *program.shape)
    constants = [float(x) for x in re.findall(r"(?<![\w.])-?\d+\.?\d*(?:e[-+]?\d+)?", program.source)] or TIES

    def each_cell(values):
        return np.reshape(values, (NUM_CELLS, 1, *[1] * len(program.shape)))

    def stored(values):
        return np.clip(values, -float(info.max), float(info.max)).astype(dtype)

    def pick(options, size):
        return np.choose(rng.integers(len(options), size=size), options)

    scale = rng.choice([0.1, 1, 1, 1, 3, 10], NUM_CELLS)
    least, most = np.log2(float(info.smallest_subnormal)), np.log2(float(info.max)) - 3
    exponents = [rng.uniform(least, info.minexp), info.minexp + 1, most, most / 2 + 1, *rng.uniform(least, most, 2)]
    scale[-NUM_EXTREME:] = 2.0 ** rng.permutation([*exponents, *rng.uniform(-12, 12, NUM_EXTREME - len(exponents))])
    scale, width = each_cell(scale), each_cell(WIDTHS)
    with np.errstate(all="ignore"):
        plain = rng.normal(size=shape) * scale
        anchor = pick([plain, plain, np.abs(plain), rng.choice(TIES, shape), rng.choice(constants, shape)], shape)
        anchor = stored(np.where(rng.random(shape) < 0.1, anchor[::-1], anchor)).astype(float)  # x may tie with y
        reach = np.where(width == ULPS, 3 * float(info.eps) * np.abs(anchor), width * scale)
        low, high = (stored(anchor + side * reach * pick([0, 1, rng.random(shape)], shape)) for side in (-1, 1))
        size, anchor = (2, NUM_CELLS, NUM_POINTS, *program.shape), stored(anchor)
        share = rng.random(size)
        inner = stored(low.astype(float) * (1 - share) + high.astype(float) * share)
        halves = stored(np.round(2 * inner.astype(float)) / 2)
        neighbours = [np.nextafter(anchor, end) for end in (low, high)]
        options = [low, high, low, high, inner, inner, inner, halves, anchor, *neighbours]
        points = pick([x.astype(float) for x in options], size)
        points[:, :, :2] = np.concatenate([low, high], 2)
        points[:, :, 2:4] = pick([low.astype(float), high.astype(float)], points[:, :, 2:4].shape)
        points = np.clip(points, low.astype(float), high.astype(float)).astype(dtype)
    return Cells(low[:, :, 0], high[:, :, 0], points)
