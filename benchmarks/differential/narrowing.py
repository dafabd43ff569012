"""Compares the bounds that `Facts.assuming` narrows with the runs in which the assumption holds, with no tolerance.

Axis letters: C cells, P points in a cell.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from benchmarks.differential import compare
from benchmarks.differential.cells import Cells, cells
from dpr.verification.affine import is_float, lift
from dpr.verification.facts import Facts
from dpr.verification.interpreter import Interpreter, Opaque, input_forms

NUM_HULLS = 7  # sets of wider cells, which cost next to nothing beside tracing the prover


def straddling_cells(program):
    """The usual cells, and hulls of pairs of them. Nothing is narrowed unless a cell has runs on both sides."""
    rng = np.random.default_rng(program.seed)
    drawn = [cells(dataclasses.replace(program, seed=program.seed * 2 + i)) for i in range(2)]
    parts = [drawn[0]]
    for _ in range(NUM_HULLS):
        order = rng.permutation(drawn[1].low.shape[1])
        first, second = drawn[0], Cells(*(x[:, order] for x in drawn[1]))
        points = np.where(rng.random(first.points.shape) < 0.5, first.points, second.points)
        parts.append(Cells(np.minimum(first.low, second.low), np.maximum(first.high, second.high), points))
    return Cells(*(np.concatenate(x, 1) for x in zip(*parts, strict=True)))


def _enclose(jaxpr, lows, highs, names_errors):
    """Bounds on the outputs if the first is true, and then bounds on them if it is false."""
    args, num_rows = input_forms(jaxpr, lows, highs)
    interpreter = Interpreter(num_rows, names_errors)
    outputs = interpreter(jaxpr, *args)
    facts = Facts(interpreter.tape.values(), args)
    narrowed = [x for truth in (True, False) for x in facts.assuming(outputs[0], truth, outputs)]
    return [x if isinstance(x, Opaque) else lift(x).bounds for x in narrowed]


def _may_be_read_as_zero(values):
    """A CPU keeps a subnormal number in memory, but reads it as 0. It widens a float16 first, which makes it normal."""
    if not is_float(values.dtype) or values.dtype == np.float16:
        return np.zeros(values.shape, bool)
    return np.abs(values.astype(float)) < float(jnp.finfo(values.dtype).tiny)


def _verdict(found, inputs, outputs):
    if_true, if_false = found[: len(outputs)], found[len(outputs) :]
    for truth, narrowed in ((True, if_true), (False, if_false)):
        for position, (pair, values) in enumerate(zip(narrowed, outputs, strict=True)):
            if isinstance(pair, Opaque):
                continue
            is_assumed = (outputs[0] == truth).reshape(*outputs[0].shape, *[1] * (values.ndim - 2))
            is_excused = _may_be_read_as_zero(values) & ~compare.is_outside(pair, np.zeros(values.shape))
            if (is_wrong := compare.is_outside(pair, values) & is_assumed & ~is_excused).any():
                return compare.unsound(f"if output 0 is {truth}, output {position}", is_wrong, pair, inputs, values)
    if isinstance(found[0], Opaque):
        return compare.Result("refused", found[0].reason)
    pairs = [pair for pair in zip(if_true, if_false, outputs, strict=True) if not isinstance(pair[0], Opaque)]
    is_narrowed = any(not np.array_equal(a, b, equal_nan=True) for a, b, values in pairs if values.dtype != bool)
    return compare.Result("narrowed" if is_narrowed else "unchanged")


CHECK = compare.Check(straddling_cells, _enclose, _verdict)
