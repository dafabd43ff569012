"""Compares the prover's bounds on generated programs with their runs, with no tolerance.

Axis letters: C cells, P points in a cell.
"""

import collections
import traceback
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from benchmarks.differential import evaluator
from benchmarks.differential.cells import cells
from dpr.evaluate import compiler
from dpr.verification.interpreter import Opaque, enclose

FAULTS = ("unsound", "crash")
COMPILED_EVERY = 1000  # seeds, for a program whose bounds XLA computes, as it does in a proof


class Result(NamedTuple):
    outcome: str  # one of FAULTS, "refused" by name, "unrunnable" by JAX, or how much the bounds say
    detail: str = ""


class Check(NamedTuple):
    """A claim of the prover, and how to test it."""

    cells: Callable  # program -> Cells
    enclose: Callable  # as the interpreter's `enclose`
    verdict: Callable  # the bounds, the cells and the outputs [C, P, ...] -> Result


def primitives(jaxpr):
    inner = [part for eqn in jaxpr.eqns for part in core.jaxprs_in_params(eqn.params)]
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(primitives, inner))


def is_outside(pair, values):
    """Which values [C, P, ...] are outside their bounds [C, ...]. NaN is outside any finite bound."""
    low, high = (x[:, None] for x in pair)
    with np.errstate(invalid="ignore"):  # a long double holds every int64, where the platform has one
        exact = values.astype(np.longdouble if values.dtype == np.int64 else float)
    return (exact < low) | (exact > high) | np.isnan(exact) & (np.isfinite(low) | np.isfinite(high))


def unsound(name, is_wrong, pair, inputs, values):
    """A report of the first wrong value of an output."""
    at = tuple(np.argwhere(is_wrong)[0])
    low, high = (np.broadcast_to(x[:, None], values.shape)[at] for x in pair)
    parts = {"from": inputs.low[:, at[0]], "to": inputs.high[:, at[0]], "at": inputs.points[:, at[0], at[1]]}
    lines = [f"{part} (x, y) = {x.astype(float).tolist()}" for part, x in parts.items()]
    claim = f"{name}{list(map(int, at[2:]))} is {values[at].item()}, not in [{low}, {high}]"
    return Result("unsound", "\n".join([*lines, claim]))


def _verdict(found, inputs, outputs):
    for position, (pair, values) in enumerate(zip(found, outputs, strict=True)):
        if not isinstance(pair, Opaque) and (is_wrong := is_outside(pair, values)).any():
            return unsound(f"output {position}", is_wrong, pair, inputs, values)
    if isinstance(last := found[-1], Opaque):
        return Result("refused", last.reason) if last.reason else Result("crash", "refused without a reason")
    is_finite = (np.isfinite(last[0]) & np.isfinite(last[1])).reshape(len(last[0]), -1).all(1)
    return Result("finite" if is_finite.mean() > 0.5 else "loose")


BOUNDS = Check(cells, enclose, _verdict)


def compare(generated, check=BOUNDS):
    """A result for each pair of a program and its jaxpr."""
    inputs = [check.cells(program) for program, _ in generated]
    try:
        outputs = execute(generated, inputs)
    except Exception:
        if len(generated) == 1:
            return [Result("unrunnable", traceback.format_exc(-1))]
        return compare(generated[: len(generated) // 2], check) + compare(generated[len(generated) // 2 :], check)
    return [judge(*pair, *rest, check) for pair, *rest in zip(generated, inputs, outputs, strict=True)]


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
    return [[x.reshape(*own.points.shape[1:3], *x.shape[1:]) for x in outputs[i]] for i, own in enumerate(inputs)]


def _run_all(functions, points, execution):
    def each(points):
        return [function(*point) for function, point in zip(functions, points, strict=True)]

    run = jax.vmap(each) if execution in ("batched", "unoptimised") else lambda points: jax.lax.map(each, points)
    options = {} if execution == "plain" else compiler.options()
    options = options | (evaluator.QUICKLY if execution == "unoptimised" else evaluator.ONE_THREAD)
    return jax.device_get(jax.jit(run, compiler_options=options)(points))


def bounds(program, jaxpr, low, high, is_compiled, check=BOUNDS):
    """For each output, an `Opaque` or a pair of bounds [C, ...]."""

    def one(low, high):
        return check.enclose(jaxpr, low, high, names_errors=program.names_errors)

    low, high = list(low.astype(float)), list(high.astype(float))
    with jax.enable_x64(True):
        if is_compiled:
            return jax.device_get(jax.jit(jax.vmap(one), compiler_options=compiler.options())(low, high))
        cell = [jax.ShapeDtypeStruct(program.shape, float)] * 2
        traced, shapes = jax.make_jaxpr(one, return_shape=True)(cell, cell)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluator.evaluate(traced, *low, *high))


def judge(program, jaxpr, inputs, outputs, check=BOUNDS, is_compiled=False):
    """A fault counts only if the compiled prover has it too, so that none is the evaluator's own."""
    is_compiled = is_compiled or program.seed % COMPILED_EVERY == 0
    try:
        found = bounds(program, jaxpr, inputs.low, inputs.high, is_compiled, check)
    except Exception:
        result = Result("crash", traceback.format_exc(-3))
    else:
        result = check.verdict(found, inputs, outputs)
    is_in_doubt = result.outcome in FAULTS and not is_compiled
    return judge(program, jaxpr, inputs, outputs, check, True) if is_in_doubt else result
