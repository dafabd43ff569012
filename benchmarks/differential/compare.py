"""Compares the prover's bounds on generated programs with their runs, with no tolerance.

Axis letters: C cells, P points in a cell.
"""

import collections
import traceback
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from benchmarks.differential import evaluator
from benchmarks.differential.cells import NUM_CELLS, NUM_POINTS, cells
from dpr.evaluate import compiler
from dpr.verification.interpreter import Opaque, enclose

FAULTS = ("unsound", "crash")
COMPILED_EVERY = 1000  # seeds, for a program whose bounds XLA computes, as it does in a proof


class Result(NamedTuple):
    outcome: str  # one of FAULTS, "refused" by name, "finite" on most cells, "loose", or "unrunnable" by JAX
    detail: str = ""


def primitives(jaxpr):
    inner = [part for eqn in jaxpr.eqns for part in core.jaxprs_in_params(eqn.params)]
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitives, inner))


def compare(generated):
    """A result for each pair of a program and its jaxpr."""
    inputs = [cells(program) for program, _ in generated]
    try:
        outputs = execute(generated, inputs)
    except Exception:
        if len(generated) == 1:
            return [Result("unrunnable", traceback.format_exc(-1))]
        return compare(generated[: len(generated) // 2]) + compare(generated[len(generated) // 2 :])
    return [judge(*pair, *rest) for pair, *rest in zip(generated, inputs, outputs, strict=True)]


def execute(generated, inputs):
    """Each program's outputs [C, P, ...]. Many share one XLA module, with separate inputs, which halves the cost."""
    groups, outputs = collections.defaultdict(list), {}
    for i, (program, _) in enumerate(generated):
        groups[program.is_x64, program.execution].append(i)
    for (is_x64, execution), members in groups.items():
        functions = [core.jaxpr_as_fun(generated[i][1]) for i in members]
        points = [tuple(inputs[i].points.reshape(2, -1, *generated[i][0].shape)) for i in members]
        with jax.enable_x64(is_x64):
            outputs.update(zip(members, _run_all(functions, points, execution), strict=True))
    return [[x.reshape(NUM_CELLS, NUM_POINTS, *x.shape[1:]) for x in outputs[i]] for i in range(len(generated))]


def _run_all(functions, points, execution):
    def each(points):
        return [function(*point) for function, point in zip(functions, points, strict=True)]

    run = jax.vmap(each) if execution in ("batched", "unoptimised") else lambda points: jax.lax.map(each, points)
    options = {} if execution == "plain" else compiler.options()
    options = options | (evaluator.QUICKLY if execution == "unoptimised" else evaluator.ONE_THREAD)
    return jax.device_get(jax.jit(run, compiler_options=options)(points))


def bounds(program, jaxpr, low, high, is_compiled):
    """For each output, an `Opaque` or a pair of bounds [C, ...]."""

    def one(low, high):
        return enclose(jaxpr, low, high, names_errors=program.names_errors)

    low, high = list(low.astype(float)), list(high.astype(float))
    with jax.enable_x64(True):
        if is_compiled:
            return jax.device_get(jax.jit(jax.vmap(one), compiler_options=compiler.options())(low, high))
        cell = [jax.ShapeDtypeStruct(program.shape, float)] * 2
        traced, shapes = jax.make_jaxpr(one, return_shape=True)(cell, cell)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluator.evaluate(traced, *low, *high))


def judge(program, jaxpr, inputs, outputs, is_compiled=False):
    """A fault counts only if the compiled prover has it too, so that none is the evaluator's own."""
    is_compiled = is_compiled or program.seed % COMPILED_EVERY == 0
    try:
        found = bounds(program, jaxpr, inputs.low, inputs.high, is_compiled)
    except Exception:
        result = Result("crash", traceback.format_exc(-3))
    else:
        result = _verdict(found, inputs, outputs)
    return judge(program, jaxpr, inputs, outputs, True) if result.outcome in FAULTS and not is_compiled else result


def _verdict(found, inputs, outputs):
    for position, (pair, values) in enumerate(zip(found, outputs, strict=True)):
        if isinstance(pair, Opaque):
            continue
        low, high = (np.broadcast_to(x[:, None], values.shape) for x in pair)
        with np.errstate(invalid="ignore"):  # a long double holds every int64, where the platform has one
            exact = values.astype(np.longdouble if values.dtype == np.int64 else float)
        is_wrong = (exact < low) | (exact > high) | np.isnan(exact) & (np.isfinite(low) | np.isfinite(high))
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0])
            parts = {"from": inputs.low[:, at[0]], "to": inputs.high[:, at[0]], "at": inputs.points[:, at[0], at[1]]}
            lines = [f"{name} (x, y) = {x.astype(float).tolist()}" for name, x in parts.items()]
            claim = f"output {position}{list(map(int, at[2:]))} is {exact[at]}, not in [{low[at]}, {high[at]}]"
            return Result("unsound", "\n".join([*lines, claim]))
    if isinstance(last := found[-1], Opaque):
        return Result("refused", last.reason) if last.reason else Result("crash", "refused without a reason")
    is_finite = (np.isfinite(last[0]) & np.isfinite(last[1])).reshape(NUM_CELLS, -1).all(1)
    return Result("finite" if is_finite.mean() > 0.5 else "loose")
