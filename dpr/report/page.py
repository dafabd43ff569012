"""report.html: one file, with its pictures inside."""

import base64
import functools
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
from matplotlib.figure import Figure

from dpr.report import plot
from dpr.report.record import Result
from dpr.types import Json
from dpr.workflows.falsify import Falsification
from dpr.workflows.result import Refinement


def render(result: Result, data: Json) -> str:
    """`data` is the result's record. Everything in it is escaped."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("dpr.report", "."), autoescape=True, trim_blocks=True)
    environment.filters["number"] = _number
    pictures = [(caption, _png(draw)) for caption, draw in _pictures(result)]
    harm = result.harm.rows() if isinstance(result, Refinement) else []
    unresolved = result.unresolved if isinstance(result, Refinement) else ()
    return environment.get_template("report.html").render(run=data, pictures=pictures, harm=harm, unresolved=unresolved)


def _pictures(result: Result) -> Iterator[tuple[str, Callable[..., object]]]:
    problem, bind = result.problem, functools.partial
    first: Any
    if isinstance(result, Refinement):
        examples, verdict, first = result.counterexamples, result.verdict, result.original
        yield "Robustness by round", bind(plot.history, result)
        if problem.system.reward is not None:
            yield "Return by round", bind(plot.history, result, "return")
    elif isinstance(result, Falsification):
        examples, verdict, first = result.counterexamples, None, result.policy
        yield "The search's model of robustness, and the runs that it saw", bind(plot.posterior, result)
    else:
        examples, verdict, first = tuple(filter(None, [result.counterexample])), result, result.policy
    second = None if result.policy is first else result.policy
    where = " on a plane through the worst counterexample; crosses are all of them, projected" if examples else ""
    yield f"Robustness{' before' if second else ''}{where}", bind(plot.landscape, problem, first, None, None, examples)
    if second:
        yield "Robustness after, on the same plane", bind(plot.landscape, problem, second, None, None, examples)
    if examples:
        yield "The worst counterexample", bind(plot.signals, problem, examples[0], first, second)
    if second and isinstance(result, Refinement) and result.learned is not None:
        if result.learned.potential is not None:
            yield "The learned danger, in states that the repair visited", bind(plot.danger, result)
        yield "The learned reward", bind(plot.reward, result)
    if verdict is not None and verdict.proof.run_seconds:
        yield "The prover's cells, projected", bind(plot.cells, verdict)


def _png(draw: Callable[..., object]) -> str:
    figure, buffer = Figure(figsize=(5.2, 3.6), layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _number(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_number, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else "not available" if value == "nan" else str(value)
