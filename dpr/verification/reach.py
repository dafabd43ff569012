"""A lower bound on robustness over a cell of the box: the closed loop, run on affine forms.

It interprets the same `start`, `decide`, `move` and `sample` that the rollout is made of.

The forms follow the runs that are still going. A run that is `done` repeats one sample until the horizon, so if there
is a `done`, each step also bounds that sample. The result is the least over the steps at which a run may end.

Axis letters: T steps, D coordinates of the box, P predicates.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import guards, rollout
from dpr.errors import InputError, one_line
from dpr.evaluate.cost import num_operations
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.rollout import Run
from dpr.stl.formula import Formula
from dpr.stl.predicates import margin, nested
from dpr.types import PyTree, State
from dpr.verification import affine, intervals
from dpr.verification.affine import Form
from dpr.verification.facts import Facts, without_sign_marks
from dpr.verification.interpreter import Interpreter
from dpr.verification.loops import advance_where, scan, stored
from dpr.verification.reduction import reduce
from dpr.verification.types import Bounds
from dpr.verification.values import RANDOM, Value, bounds, choose, is_value, leaves, map_forms

MAX_EQUATIONS = 5000  # in a control step; compiling takes about a minute for each 2,000
_LARGE_PLANT = 150  # equations in a step, above which the state's limits are dropped to save compile time
_GOING: Any = np.array(False)  # `is_done` of the runs that the forms follow; a NumPy value is known while tracing


class Traced:
    """A function of pytrees, traced in the user's precision."""

    def __init__(self, function: Callable[..., PyTree], *examples: PyTree) -> None:
        with jax.default_matmul_precision("highest"):  # as in the rollout
            self.jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)

    def __call__(self, interpreter: Interpreter, *args: PyTree) -> PyTree:
        results = interpreter(self.jaxpr, *leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)


def _innermost(spec: Formula) -> list[Formula]:
    """The predicates that have no formula inside, and so depend on one sample only."""
    return [predicate for predicate in intervals.all_predicates(spec) if not nested(predicate)]


def _is_finite(tree: PyTree) -> jax.Array:
    """Whether every value is surely finite."""
    checks = [bounds(x) for x in leaves(tree)]
    return jnp.stack([jnp.isfinite(high - low).all() for low, high in checks] or [True]).all()


class Sample(NamedTuple):
    """What is known of the runs at one sample."""

    margins: Bounds  # [P] of the innermost predicates
    signals: dict[str, Bounds]  # for the other predicates, if there are any
    is_finite: jax.Array


class Ending(NamedTuple):
    """Whether the runs that reach a sample may end there or may go on, and the sample that they repeat if they end."""

    may_end: jax.Array
    may_go_on: jax.Array
    sample: Sample


def _least_over_endings(score: Callable[[Sample], jax.Array], going: Sample, endings: Ending) -> jax.Array:
    """The least score over the samples at which a run may end, and over not ending at all.

    A trace that ends at sample t follows `going` [T + 1] before t, and repeats entry t of `endings` [T + 1] after.
    """
    times = jnp.arange(len(endings.may_end))
    is_reached = jnp.concatenate([jnp.array([True]), jnp.cumsum(~endings.may_go_on) == 0])

    def visit(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        is_left, least = loop
        end = is_left.argmax()

        def splice(before: jax.Array, after: jax.Array) -> jax.Array:
            return jax.vmap(jnp.where, (0, 0, None))(times < end, before, after[jnp.minimum(end, times[-1])])

        return is_left.at[end].set(False), jnp.minimum(least, score(jax.tree.map(splice, going, endings.sample)))

    start = is_reached & jnp.append(endings.may_end, True), jnp.array(jnp.inf)
    is_left, least = jax.lax.while_loop(lambda loop: loop[0].any() & (loop[1] > 0), visit, start)
    return jnp.where(is_left.any(), -jnp.inf, least)  # the loop stops at the first ending that is not proved


@contextlib.contextmanager
def _as_unknown() -> Iterator[None]:
    """Turn an exception inside the prover into the reason for an `unknown` verdict."""
    try:
        yield
    except (NotImplementedError, InputError):
        raise
    except Exception as error:
        raise NotImplementedError(f"the prover failed with {type(error).__name__}: {one_line(error)}") from error


class Reach:
    """Bounds any cell, for any problem and policy with the same structure as these.

    `free` lists the coordinates that vary. Build it in the user's precision, and call it under `jax.enable_x64`.
    A call raises NotImplementedError, with the reason, if the loop cannot be bounded.
    """

    def __init__(self, problem: Problem, policy: Policy | None, free: tuple[int, ...]) -> None:
        system = self.system = problem.system
        self.free, values = free, problem.box.low
        unpack, self.is_x64 = problem.box.unpack, jax.config.read("jax_enable_x64")
        key = jax.random.key(0)
        self.start = Traced(lambda p, v, key: rollout.start(system, p, unpack(v), key), policy, values, key)
        run = self.start.shapes
        self.decide = Traced(lambda p, state: rollout.decide(system, p, state), policy, run.state)
        action = self.decide.shapes.action
        self.move = Traced(lambda r, a, v: rollout.move(system, r, a, unpack(v)), run, action, values)

        def observe(spec: Formula, now: Run, following: Run) -> PyTree:
            """The signals, and the margins of the innermost predicates."""
            signals = rollout.sample(system, now, following)
            # The rollout gathers the signals in an array before it takes margins, unless XLA inlines its only step.
            read = jax.tree.map(guards.in_memory.bind, signals) if system.horizon > 1 else signals
            return signals, [margin(p, read, {}).astype(intervals.margin_type(signals)) for p in _innermost(spec)]

        self.observe = Traced(observe, problem.spec, run, run)
        self.needs_signals = any(map(nested, intervals.all_predicates(problem.spec)))
        self.num_equations = sum(num_operations(part.jaxpr.jaxpr) for part in (self.decide, self.move, self.observe))
        self.is_large = num_operations(self.move.jaxpr.jaxpr) > _LARGE_PLANT
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(run.state) if jnp.issubdtype(x.dtype, jnp.floating))
        # Keep 16 symbols for each element of the state and at most 256, but never fewer than 2 for each.
        self.num_rows = len(free) + 8 + max(min(16 * size, 256), 2 * size)

    @_as_unknown()
    def __call__(
        self, problem: Problem, policy: Policy | None, low: jax.Array, high: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A lower bound on the score over the cell between two points of the unit cube, and where to cut that cell.

        The bound is -inf if a run may not be finite. The second result [D] is the `influence` for `Cells.split`.
        """
        system, count = self.system, self.num_rows
        if (size := self.num_equations) > MAX_EQUATIONS:
            raise NotImplementedError(f"a step has {size:,} operations; the prover's limit is {MAX_EQUATIONS:,}")
        values, interpreter = self._conditions(problem, low, high), Interpreter(count)
        first = self.start(interpreter, policy, values, RANDOM)
        first, at_start = self._split_at_done(interpreter, problem, first, [values], np.array(False))
        first = self._reduced(map_forms(lambda x: affine.widen(x, count), first))
        times = np.arange(system.num_decisions * system.hold).reshape(-1, system.hold)

        def period(run: Run, times: jax.Array) -> tuple[Run, PyTree]:
            decision = self.decide(Interpreter(count, names_errors=True), policy, run.state)
            action, rows, is_decision_finite = decision.action, count, _is_finite(decision)
            if isinstance(action, Form):  # one symbol for each action, shared by all the steps that hold it
                action = affine.name_errors(affine.absorb_symbols(action, count), count)
                rows = len(action.rows)

            def step(now: Run, time: jax.Array) -> tuple[Run, PyTree]:
                interpreter, now = Interpreter(rows), now._replace(is_done=_GOING)
                bare = now._replace(state=self._without_limits(now.state)) if self.is_large else now
                inputs = bare, action, affine.without_limits(values)
                following = self.move(interpreter, *inputs)
                signals, margins = self.observe(interpreter, problem.spec, now, following)
                sample = self._sample(now, signals, margins)
                is_last = time == system.horizon - 1
                following, ending = self._split_at_done(interpreter, problem, following, inputs, is_last)
                if system.horizon % system.hold:  # the last action is held for fewer steps
                    following = advance_where(time < system.horizon, now, following, self.start.shapes)
                sample = sample._replace(is_finite=sample.is_finite & is_decision_finite)
                return stored(following, now), (sample, ending, self._influence(margins))

            if system.hold == 1:
                following, samples = step(run, times[0])
                samples = jax.tree.map(lambda x: x[None], samples)
            else:
                following, samples = scan(step, run, times, system.hold, rows)
            influence = jnp.stack([self._influence(following.state), self._influence(decision.raw)])
            return self._reduced(following), (samples, influence)

        last, (samples, influence) = scan(period, first, times, len(times), count)
        going, endings, on_margins = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[: system.horizon], samples)
        signals, margins = self.observe(Interpreter(count), problem.spec, last, last)
        final = self._sample(last, signals, margins), self._influence(margins)
        going, on_margins = jax.tree.map(lambda xs, x: jnp.concatenate([xs, x[None]]), (going, on_margins), final)
        if system.done is None:
            score = self._score(problem, going)
        else:
            endings = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), at_start, endings)
            score = _least_over_endings(lambda trace: self._score(problem, trace), going, endings)
            is_reached = jnp.cumsum(~endings.may_go_on) == 0  # samples after the end of every run do not count
            on_margins, influence = on_margins * is_reached[:, None], influence * is_reached[times[:, 0], None, None]
        parts = [*influence.sum(0), on_margins.sum(0)]  # the state, the policy and the predicates are weighted equally
        return score, jnp.zeros(len(low)).at[np.array(self.free, int)].set(sum(x / (x.sum() + 1e-300) for x in parts))

    def _score(self, problem: Problem, trace: Sample) -> jax.Array:
        """A lower bound on the robustness of a trace [T + 1]. The smallest normal float64 marks a tie that holds."""
        (low, high), (example, _) = trace.margins, self.observe.shapes
        known = {predicate: (low[:, i], high[:, i]) for i, predicate in enumerate(_innermost(problem.spec))}
        lower = intervals.traversal(problem.spec, known, trace.signals, example, self.system.dt, self.is_x64)
        score = dataclasses.replace(lower, is_closed=True)(problem.spec, 0, 1)[0]
        is_sign_only = (score > 0) & (score <= np.finfo(np.float32).tiny)
        score = jnp.where(is_sign_only, np.finfo(np.float64).tiny, score)
        return jnp.where(trace.is_finite.all() & ~jnp.isnan(score), score, -jnp.inf)

    def _split_at_done(
        self, interpreter: Interpreter, problem: Problem, run: Run, inputs: PyTree, is_last: Value
    ) -> tuple[Run, Ending | None]:
        """The runs that go on, and those that end here. The interpreter has just computed `run` from `inputs`."""
        if self.system.done is None:
            return run._replace(is_done=_GOING), None
        # The last sample shows the last reward. Any other sample of a run that has ended shows none.
        shape = self.start.shapes.reward
        reward: Any = choose(is_last, [np.zeros((), shape.dtype), run.reward], shape)
        seen = self.observe(interpreter, problem.spec, run, run._replace(reward=reward))
        facts = Facts(interpreter.tape.values(), leaves(inputs))
        low, high = bounds(run.is_done)
        ending = Ending(~(high < 1), ~(low > 0), self._sample(run, *facts.assuming(run.is_done, True, seen)))
        going = facts.assuming(run.is_done, False, run)._replace(is_done=_GOING)
        return jax.tree.map(lambda shape, x: without_sign_marks(x, shape.dtype), self.start.shapes, going), ending

    def _conditions(self, problem: Problem, low: jax.Array, high: jax.Array) -> Form:
        """The conditions in a cell of the unit cube, with one symbol for each free coordinate."""
        start, end = (jnp.asarray(x).astype(jnp.float64) for x in (problem.box.low, problem.box.high))
        width = end - start
        generators = jnp.diag(width * (high - low) / 2)[np.array(self.free, int)]
        rows = jnp.concatenate([(start + width * (low + high) / 2)[None], generators])
        radius = 2.0**-50 * (jnp.abs(start) + jnp.abs(end))  # for the rounding of the three lines above
        return affine.fit_to_type(Form(rows, radius, (start, end)), problem.box.low.dtype)

    def _without_limits(self, state: State) -> State:
        """The forms' limits add a third to the compile time, so a large plant goes without them."""

        def strip(shape: jax.ShapeDtypeStruct, x: Value) -> Value:
            return affine.without_limits(x) if isinstance(x, Form) and affine.is_float(shape.dtype) else x

        return jax.tree.map(strip, self.start.shapes.state, state)

    def _sample(self, now: Run, signals: dict[str, Value], margins: list[Value]) -> Sample:
        low, high = map(jnp.array, zip(*map(bounds, margins), strict=True))
        shapes = jax.tree.leaves(self.start.shapes)
        numbers = [x for shape, x in zip(shapes, leaves(now), strict=True) if jnp.issubdtype(shape.dtype, jnp.inexact)]
        kept = {name: bounds(x) for name, x in signals.items()} if self.needs_signals else {}
        return Sample((low, high), kept, _is_finite((numbers, signals)))

    def _influence(self, tree: PyTree) -> jax.Array:
        """Each free coordinate's share of the spread of these values, times the share that is approximation error.

        The product is largest for values whose error matters but has not yet swamped the linear part.
        """
        count, total = 1 + len(self.free), jnp.zeros(len(self.free))
        for x in leaves(tree):
            if isinstance(x, Form) and len(x.rows) >= count:
                shares = jnp.abs(x.rows[1:count] / x.spread[None]).reshape(count - 1, x.radius.size)
                total += jnp.nan_to_num(shares * jnp.abs(1 - shares.sum(0))[None]).sum(1)
        return total

    def _reduced(self, run: Run) -> Run:
        """The run with `num_rows` rows again. The leaves of its state come first."""
        values, structure = jax.tree.flatten(run, is_leaf=is_value)
        shapes = jax.tree.leaves(self.start.shapes.state)
        forms = [i for i, x in enumerate(values) if isinstance(x, Form)]
        states = [i for i in forms if i < len(shapes) and jnp.issubdtype(shapes[i].dtype, jnp.floating)]
        others = [i for i in forms if i not in states]
        if not states:
            return map_forms(lambda x: affine.absorb_symbols(x, 1 + len(self.free)), run)
        parts = reduce([values[i] for i in states], [values[i] for i in others], len(self.free), self.num_rows)
        new = dict(zip(states + others, parts[0] + parts[1], strict=True))
        return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(values)])
