"""Pictures. Each function draws on the matplotlib axes `ax`, or on new ones, and returns them.

Coordinates of the box are named as in `Box.labels`. Red means a violation and blue means safe.
"""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from dpr import stl
from dpr.errors import InputError, unknown_name
from dpr.evaluate import compiler
from dpr.evaluate.evaluator import Evaluator
from dpr.evaluate.single import simulate
from dpr.falsification import Bayes, gp
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem
from dpr.stl.predicates import margin, nested, predicates
from dpr.workflows.falsify import Falsification
from dpr.workflows.result import Refinement
from dpr.workflows.runs import Counterexample
from dpr.workflows.verify import Verdict

RED, BLUE, GREY, AMBER = "#b2182b", "#2166ac", "#666666", "#f1b44c"
_NUM_QUANTILES = 8


def history(result: Refinement, quantity: str = "robustness", ax: Axes | None = None) -> Axes:
    """The progress of a refinement, round by round.

    Args:
        result: What `dpr.refine` returned.
        quantity: "robustness" for the lowest known, or "return" for the candidates' mean.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> history(result).get_xlabel()
        'round'
    """
    ax, rows = _axes(ax), result.history
    if quantity == "robustness":
        ax.plot(rows["round"], rows["robustness"], "o-", color=BLUE)
        ax.axhline(0, color=RED, linewidth=1)
        ax.set_ylabel("lowest known robustness")
    elif quantity == "return":
        kept = rows["is_accepted"]
        ax.plot(
            [0, *rows["round"][kept] + 1],
            [result.first_return, *rows["mean_return"][kept]],
            "o-",
            color=BLUE,
            label="accepted",
        )
        ax.plot(rows["round"][~kept] + 1, rows["mean_return"][~kept], "x", color=GREY, label="rejected")
        ax.set_ylabel("mean return")
        ax.legend()
    else:
        raise unknown_name("quantity", quantity, ("robustness", "return"))
    ax.set_xlabel("round")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def landscape(
    problem: Problem,
    policy: Policy | None,
    x: str | None = None,
    y: str | None = None,
    counterexamples: Sequence[Counterexample] = (),
    ax: Axes | None = None,
) -> Axes:
    """Robustness over two coordinates. The others are at the first counterexample, or else at the centre.

    Counterexamples are projected onto the plane. A box with one free coordinate gives a curve.

    Args:
        problem: The simulator, the box and the rule.
        policy: A `Policy`, or None.
        x: The coordinate along the horizontal axis. By default it is one that matters most.
        y: The same for the vertical axis.
        counterexamples: Runs to mark with crosses.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> landscape(*dpr.tasks.load("cruise"), "gap", "braking").get_ylabel()
        'braking'
    """
    evaluator = Evaluator.of(problem, policy)
    ax, box, cost, policy = _axes(ax), evaluator.problem.box, evaluator.cost, evaluator.policy
    marks = np.array([np.asarray(box.pack(example.env)) for example in counterexamples]).reshape(-1, box.dim)
    places = (marks - box.low) / np.where(box.is_free, box.high - box.low, 1)
    plane = _plane(box, x, y, -places.std(0) if len(places) > 1 else None)
    grid = _grid(plane, places[0] if len(marks) else np.full(box.dim, 0.5), int(cost.affordable(0.5, 100, 4096) ** 0.5))
    key = jax.random.key_data(counterexamples[0].key) if len(marks) else np.zeros(2, np.uint32)
    points = grid.reshape(-1, box.dim)
    seen = evaluator.run(policy and policy.params, points, np.tile(key, (len(points), 1)))[1]
    _field(ax, box, plane, grid, np.asarray(seen.score), "robustness")
    if len(marks):
        heights = marks[:, plane[1]] if len(plane) > 1 else [example.robustness for example in counterexamples]
        ax.scatter(marks[:, plane[0]], heights, marker="x", color="black", s=25, linewidths=1, clip_on=False, zorder=3)
    return ax


def signals(
    problem: Problem,
    example: Counterexample,
    before: Policy | None,
    after: Policy | None = None,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A counterexample's run under one policy or two, with the interval in which the first fails shaded.

    Args:
        problem: The simulator, the box and the rule.
        example: A counterexample.
        before: The policy that it breaks.
        after: Another policy to run in the same conditions.
        name: A signal or any expression. The default is the first signal of the clause that fails worst.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> signals(result.problem, result.counterexamples[0], result.original, result.policy).get_ylabel()
        'gap'
    """
    ax, dt = _axes(ax), problem.system.dt
    traces = [simulate(problem, policy, example.env, example.key) for policy in [before, *filter(None, [after])]]
    violations = stl.explain(problem.spec, traces[0].signals, dt, is_closed=True)
    clause = next((c for c in problem.clauses if violations and str(c) == violations[0].clause), problem.spec)
    shown = stl.parse(name) if name else _subject(clause)
    for trace, label, colour in zip(traces, ("before", "after"), (RED, BLUE), strict=False):
        values = np.asarray(stl.evaluate(shown, trace.signals, dt))
        ax.plot(dt * np.arange(len(values)), values, color=colour, label=label if after else "run")
    test = predicates(clause)[0]
    if not name and len(test.args) == 2 and len(predicates(clause)) == 1 and not nested(test):
        for limit in (side for side in test.args if side.op in ("literal", "constant")):
            ax.axhline(float(margin(limit, {}, {})), color=GREY, linestyle="--", linewidth=1, label="limit")
    if violations:
        start, end = violations[0].interval
        ax.axvspan(start - dt / 2, end + dt / 2, color=RED, alpha=0.12, linewidth=0, label="violated")
    ax.set(xlabel="time (s)", ylabel=_plain(str(shown)))
    ax.legend()
    return ax


def posterior(found: Falsification, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """The mean of a GP fitted to a search's runs, on a plane through the worst. Dots are the runs that it saw.

    Args:
        found: What `dpr.falsify` returned.
        x: The coordinate along the horizontal axis. By default it is one that matters most.
        y: The same for the vertical axis.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> posterior(dpr.falsify(0, *dpr.tasks.load("cruise"), budget=200), "gap").get_xlabel()
        'gap'
    """
    ax, box, method = _axes(ax), found.problem.box, Bayes(trust_region=False, fit_steps=40)
    seen, order = compiler.to_numpy(found.runs), np.argsort(found.runs.score)
    rows = np.unique([*order[:32], *np.linspace(0, len(order) - 1, method.capacity - 32).astype(int)])
    plane = _plane(box, x, y, -seen.points[order[:16]].std(0))
    grid = _grid(plane, seen.points[order[0]], 48)
    finite = seen.score[rows][np.isfinite(seen.score[rows])]
    scores = np.nan_to_num(seen.score[rows], neginf=finite.min(initial=0), posinf=finite.max(initial=0))
    centre, spread = scores.mean(), scores.std() or 1

    @jax.jit
    def predict(points: jax.Array, values: jax.Array, places: jax.Array) -> jax.Array:
        state = method.tell(method.init(jax.random.key(0), box.is_free, 1), points, values[:, None])
        return gp.predict(method.model(state, 0, state.scores[:, 0])[1], places)[0]

    places = grid.reshape(-1, box.dim) * np.asarray(box.is_free)
    mean = centre + spread * np.asarray(predict(seen.points[rows], (scores - centre) / spread, places))
    _field(ax, box, plane, grid, mean, "posterior mean of robustness")
    heights = seen.values[rows, plane[1]] if len(plane) > 1 else scores
    ax.scatter(seen.values[rows, plane[0]], heights, s=6, color="black", clip_on=False, zorder=3)
    return ax


def danger(result: Refinement, x: int | None = None, y: int | None = None, ax: Axes | None = None) -> Axes:
    """The learned danger in states that the repair's runs visited, over two entries of the observation.

    Args:
        result: What `dpr.refine` returned.
        x: The entry of the flat observation along the horizontal axis. By default the two are those that tell most
            about the danger.
        y: That along the vertical axis. If the observation is one number, that axis is the time.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> danger(result, 0, 1).get_xlabel()
        'observation[0]'
    """
    learned, visited, ax = result.reward.require_potential(), np.asarray(result.reward.visited), _axes(ax)
    dangers, size = -np.asarray(jax.jit(jax.vmap(learned))(visited[:, :-1], visited[:, -1])), visited.shape[1] - 1
    if not all(0 <= index < size for index in (x, y) if index is not None) or (x is not None and x == y):
        raise InputError(f"x and y must be two different entries of the observation, from 0 to {size - 1}")
    # An entry tells much if the mean danger differs between its quantiles.
    told = dangers[np.argsort(visited[:, :-1], 0)].reshape(_NUM_QUANTILES, -1, size).mean(1).var(0)
    ranked = [*(index for index in np.argsort(-told) if index not in (x, y)), size]
    plane, order = [ranked.pop(0) if index is None else index for index in (x, y)], np.argsort(dangers)
    across, up = visited[order][:, plane].T
    dots = ax.scatter(across, up, c=dangers[order], s=8, cmap="coolwarm", vmin=0, linewidths=0)
    ax.figure.colorbar(dots, ax=ax, label="learned danger")
    labels = [f"observation[{index}]" if index < size else "share of the horizon" for index in plane]
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def reward(result: Refinement, x: int = 0, y: int | None = None, time: float = 0.25, ax: Axes | None = None) -> Axes:
    """The learned reward over two of its inputs, with the others at their means.

    Args:
        result: What `dpr.refine` returned.
        x: The input along the horizontal axis. Inputs are numbered through the flat observation and then the action.
        y: The input along the vertical axis. The default is the action.
        time: The share of the horizon gone by.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> result = dpr.refine(0, *dpr.tasks.load("cruise"))
        >>> reward(result).get_ylabel()
        'action[0]'
    """
    learned, ax = result.reward, _axes(ax)
    mean, spread = map(np.asarray, learned.inputs)
    size = sum(int(np.prod(leaf.shape)) for leaf in jax.tree.leaves(result.original.example))
    plane = [x, size if y is None else y]
    if not all(0 <= index < len(mean) for index in plane) or plane[0] == plane[1]:
        raise InputError(f"x and y must be two different inputs from 0 to {len(mean) - 1}")
    grid = 4 * _grid(plane, np.full(len(mean), 0.5), 48) - 2
    values = jax.jit(jax.vmap(jax.vmap(lambda seen: learned.of_standardised(seen, time))))(grid)
    sides = [mean[index] + spread[index] * grid[..., index] for index in plane]
    ax.figure.colorbar(ax.pcolormesh(*sides, values, cmap="viridis", shading="gouraud"), ax=ax, label="learned reward")
    labels = [f"observation[{index}]" if index < size else f"action[{index - size}]" for index in plane]
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def cells(verdict: Verdict, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """The prover's cells, projected onto two coordinates, with the undecided ones on top.

    Args:
        verdict: What `dpr.verify` returned.
        x: The coordinate along the horizontal axis. By default it is one that matters most.
        y: The same for the vertical axis.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The axes.

    Example:
        >>> import dpr
        >>> cells(dpr.verify(0, *dpr.tasks.load("cruise")), "gap").get_xlabel()
        'gap'
    """
    ax, box, proof = _axes(ax), verdict.problem.box, verdict.proof
    widths = np.concatenate([part.high - part.low for part in (proof.proved, proof.undecided)])
    plane = _plane(box, x, y, -np.log(widths).mean(0))
    handles = []
    for part, colour, label in ((proof.proved, "#a9cbe6", "proved"), (proof.undecided, AMBER, "undecided")):
        low, high = ((box.low + side[:20_000] * (box.high - box.low))[:, plane] for side in part)
        if len(plane) == 1:
            low, high = np.insert(low, 1, 0, axis=1), np.insert(high, 1, 1, axis=1)
        corners = np.where(np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool), high[:, None], low[:, None])
        edges = [colour if label == "undecided" else BLUE]
        ax.add_collection(PolyCollection(list(corners), facecolors=colour, edgecolors=edges, linewidths=0.4))
        handles.append(Patch(color=colour, label=f"{label} ({len(part.low):,})"))
    ax.margins(0)
    ax.autoscale_view()
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    _label(ax, box, plane, "")
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics


def _subject(clause: stl.Formula) -> stl.Formula:
    """What a clause is about: the side of its first comparison that is not a constant."""
    test = predicates(clause)[0]
    sides = [side for side in test.args if side.op not in ("literal", "constant")]
    return sides[0] if len(test.args) == 2 and len(sides) == 1 else test


def _plane(box: Box, x: str | None, y: str | None, interest: np.ndarray | None) -> list[int]:
    """The named coordinates, and in place of a missing one the free coordinate of most interest."""
    for name in {x, y} - {None, *box.labels}:
        raise unknown_name("coordinate", str(name), box.labels)
    ranked = np.argsort(-(np.zeros(box.dim) if interest is None else interest), kind="stable")
    spare = sorted([int(i) for i in ranked if box.is_free[i] and box.labels[i] not in (x, y)][: [x, y].count(None)])
    plane = [box.labels.index(name) if name else spare.pop(0) for name in (x, y) if name or spare]
    return plane or [0]


def _grid(plane: list[int], through: np.ndarray, size: int) -> np.ndarray:
    """[size, size, D] points of the unit cube, or [size², D] along a line."""
    sides = np.meshgrid(*[np.linspace(0, 1, size if len(plane) > 1 else min(size**2, 512))] * len(plane))
    grid = np.tile(through.astype(np.float32), (*sides[0].shape, 1))
    grid[..., plane] = np.stack(sides, -1)
    return grid


def _field(ax: Axes, box: Box, plane: list[int], grid: np.ndarray, values: np.ndarray, label: str) -> None:
    sides = [box.low[i] + grid[..., i] * (box.high[i] - box.low[i]) for i in plane]
    values = np.ma.masked_invalid(values.reshape(grid.shape[:-1]))
    if len(plane) == 1:
        ax.plot(sides[0], values, color=BLUE)
        ax.axhline(0, color=RED, linewidth=1)
    else:
        low, high = float(values.filled(0).min()), float(values.filled(0).max())
        least = 0.05 * max(-low, high) or 1
        norm = colors.TwoSlopeNorm(0, min(low, -least), max(high, least))
        mesh = ax.pcolormesh(*sides, values, cmap="RdBu", norm=norm, shading="nearest")
        ax.figure.colorbar(mesh, ax=ax, label=label)
        ax.set_facecolor("black")  # shows through where a run is not finite
        if (values < 0).any() and (values >= 0).any():
            ax.contour(*sides, values, [0], colors=RED, linewidths=1)
    _label(ax, box, plane, label)


def _label(ax: Axes, box: Box, plane: list[int], otherwise: str) -> None:
    labels: list[str] = [_plain(box.labels[index]) for index in plane] + [otherwise]
    ax.set(xlabel=labels[0], ylabel=labels[1])
