"""A lower bound on robustness over a cell of the box: the closed loop, run on affine forms.

It interprets the same `start`, `decide`, `move` and `sample` that the rollout is made of.

The forms follow the runs that are still going. If there is a `done`, each step also bounds the sample that a run
repeats for ever if it ends there. The bound is the least over the steps at which a run of the cell may end.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr import guards, rollout
from dpr.errors import InputError, one_line
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.stl.predicates import margin, nested
from dpr.verification import affine, intervals
from dpr.verification.affine import Bounds, Form
from dpr.verification.facts import Facts
from dpr.verification.interpreter import Interpreter
from dpr.verification.loops import scan, stored
from dpr.verification.reduction import reduce
from dpr.verification.values import RANDOM, choose, is_value, map_forms

MAX_EQUATIONS = 5000  # in a control step; compiling takes about a minute for each 2,000
_GOING: Any = np.array(False)  # `is_done` of the runs that the forms follow; a NumPy value is known while tracing


class Traced:
    """A function of pytrees, traced in the user's precision."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        with jax.default_matmul_precision("highest"):  # as in the rollout
            self.jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)

    def __call__(self, interpreter: Interpreter, *args: Any) -> Any:
        results = interpreter(self.jaxpr, *jax.tree.leaves(args, is_leaf=is_value))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)


def _size(jaxpr: Any) -> int:
    return sum(1 + sum(map(_size, core.jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def _is_finite(tree: Any) -> jax.Array:
    """Whether every value is surely finite."""
    checks = [intervals.bounds(x) for x in jax.tree.leaves(tree, is_leaf=is_value)]
    return jnp.stack([jnp.isfinite(high - low).all() for low, high in checks] or [True]).all()


class Sample(NamedTuple):
    """What is known of the runs at one sample."""

    margins: Bounds  # [P] of the predicates that have no formula inside
    signals: dict[str, Bounds]  # for the other predicates, if there are any
    is_finite: jax.Array


class Ending(NamedTuple):
    """Whether runs that were still going may be done at a sample, or may go on, and the sample if they are done."""

    may_end: jax.Array
    may_go_on: jax.Array
    sample: Sample


def _least_over_endings(score: Callable[[Sample], jax.Array], going: Sample, endings: Ending) -> jax.Array:
    """The least score of a trace that follows `going` [T + 1] and repeats an ending [T + 1] from there on, or none."""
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
    return jnp.where(is_left.any(), -jnp.inf, least)  # one ending that is not proved settles the matter


@contextlib.contextmanager
def _as_unknown() -> Iterator[None]:
    """A fault of the prover's own leaves the verdict unknown, and is named."""
    try:
        yield
    except (NotImplementedError, InputError):
        raise
    except Exception as error:
        raise NotImplementedError(f"the prover failed with {type(error).__name__}: {one_line(error)}") from error


class Reach:
    """Bounds for any cell, for problems and policies shaped like these. `free` lists the coordinates that vary.

    It is built in the user's precision and called under `jax.enable_x64`. A call raises NotImplementedError,
    with the reason, if the loop cannot be bounded.
    """

    def __init__(self, problem: Problem, policy: Policy | None, free: tuple[int, ...]) -> None:
        system = self.system = problem.system
        self.free, values = free, problem.box.low
        unpack, self.is_x64 = problem.box.unpack, jax.config.read("jax_enable_x64")
        self.start = Traced(
            lambda p, v, key: rollout.start(system, p, unpack(v), key), policy, values, jax.random.key(0)
        )
        run = self.start.shapes
        self.decide = Traced(lambda p, state: rollout.decide(system, p, state), policy, run.state)
        self.move = Traced(
            lambda r, a, v: rollout.move(system, r, a, unpack(v)), run, self.decide.shapes.action, values
        )

        def observe(spec: Any, now: rollout.Run, following: rollout.Run) -> Any:
            signals, parts = rollout.sample(system, now, following), intervals.all_predicates(spec)
            # The rollout gathers the signals in an array before it takes margins, unless XLA inlines its only step.
            read = jax.tree.map(guards.in_memory.bind, signals) if system.horizon > 1 else signals
            dtype = intervals.margin_type(signals)
            return signals, {
                i: margin(part, read, {}).astype(dtype) for i, part in enumerate(parts) if not nested(part)
            }

        self.observe = Traced(observe, problem.spec, run, run)
        self.needs_signals = any(map(nested, intervals.all_predicates(problem.spec)))
        self.num_equations = sum(_size(part.jaxpr.jaxpr) for part in (self.decide, self.move, self.observe))
        self.is_large = _size(self.move.jaxpr.jaxpr) > 150
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(run.state) if jnp.issubdtype(x.dtype, jnp.floating))
        self.num_rows = len(free) + 8 + max(min(16 * size, 256), 2 * size)

    @_as_unknown()
    def __call__(self, problem: Problem, policy: Policy | None, low: jax.Array, high: jax.Array) -> tuple[Any, Any]:
        """For the cell between two points of the unit cube: a lower bound on the score, and [D] blame for its slack.

        The bound is -inf if a run may not be finite.
        """
        system, count = self.system, self.num_rows
        if self.num_equations > MAX_EQUATIONS:
            raise NotImplementedError(
                f"a step has {self.num_equations:,} operations; the prover's limit is {MAX_EQUATIONS:,}"
            )
        values, interpreter = self._conditions(problem, low, high), Interpreter(count)
        first = self.start(interpreter, policy, values, RANDOM)
        first, at_start = self._fork(interpreter, problem, first, [values], False)
        first = self._reduced(map_forms(lambda x: affine.widen(x, count), first))
        times = np.arange(system.num_decisions * system.hold).reshape(-1, system.hold)

        def period(run: rollout.Run, times: jax.Array) -> tuple[rollout.Run, Any]:
            decision = self.decide(Interpreter(count, names_errors=True), policy, run.state)
            action, rows, is_decided = decision.action, count, _is_finite(decision)
            if isinstance(action, Form):  # one symbol for each action, shared by all the steps that hold it
                action = affine.name_errors(affine.forget(action, count), count)
                rows = len(action.rows)

            def step(now: rollout.Run, time: Any) -> tuple[rollout.Run, Any]:
                interpreter, now = Interpreter(rows), now._replace(is_done=_GOING)
                bare = now._replace(state=self._without_limits(now.state)) if self.is_large else now
                inputs = bare, action, affine.without_limits(values)
                following = self.move(interpreter, *inputs)
                signals, margins = self.observe(interpreter, problem.spec, now, following)
                sample = self._sample(now, signals, margins)
                following, ending = self._fork(interpreter, problem, following, inputs, time == system.horizon - 1)
                if system.horizon % system.hold:
                    following = self._unless(time < system.horizon, following, now)
                sample = sample._replace(is_finite=sample.is_finite & is_decided)
                return stored(following, now), (sample, ending, self._blame(margins))

            if system.hold == 1:
                following, samples = step(run, times[0])
                samples = jax.tree.map(lambda x: x[None], samples)
            else:
                following, samples = scan(step, run, times, system.hold, rows)
            blame = jnp.stack([self._blame(following.state), self._blame(decision.raw)])
            return self._reduced(following), (samples, blame)

        last, (samples, blame) = scan(period, first, times, len(times), count)
        going, endings, late = jax.tree.map(lambda x: x.reshape(times.size, *x.shape[2:])[: system.horizon], samples)
        signals, margins = self.observe(Interpreter(count), problem.spec, last, last)
        final = self._sample(last, signals, margins), self._blame(margins)
        going, late = jax.tree.map(lambda xs, x: jnp.concatenate([xs, x[None]]), (going, late), final)
        if system.done is None:
            score = self._score(problem, going)
        else:
            endings = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), at_start, endings)
            score = _least_over_endings(lambda trace: self._score(problem, trace), going, endings)
            is_reached = jnp.cumsum(~endings.may_go_on) == 0  # what follows the end of every run is not to blame
            late, blame = late * is_reached[:, None], blame * is_reached[times[:, 0], None, None]
        parts = [*blame.sum(0), late.sum(0)]  # the state, the policy and the predicates have an equal say
        return score, jnp.zeros(len(low)).at[np.array(self.free, int)].set(sum(x / (x.sum() + 1e-300) for x in parts))

    def _score(self, problem: Problem, trace: Sample) -> jax.Array:
        (low, high), (example, positions) = trace.margins, self.observe.shapes
        known = {i: (low[:, k], high[:, k]) for k, i in enumerate(sorted(positions))}
        lower = intervals.traversal(problem.spec, known, trace.signals, example, self.system.dt, True, self.is_x64)
        score = lower(problem.spec, 0, 1)[0]
        is_sign_only = (score > 0) & (score <= np.finfo(np.float32).tiny)
        score = jnp.where(is_sign_only, np.finfo(np.float64).tiny, score)
        return jnp.where(trace.is_finite.all() & ~jnp.isnan(score), score, -jnp.inf)

    def _fork(
        self, interpreter: Interpreter, problem: Problem, run: rollout.Run, inputs: Any, is_last: Any
    ) -> tuple[rollout.Run, Ending | None]:
        """The runs that go on, and those that end here. The interpreter has just computed `run` from `inputs`."""
        if self.system.done is None:
            return run._replace(is_done=_GOING), None
        # The last sample shows the last reward. Any other sample of a run that has ended shows none.
        shape = self.start.shapes.reward
        frozen = run._replace(reward=choose(is_last, [np.zeros((), shape.dtype), run.reward], shape))
        seen = self.observe(interpreter, problem.spec, run, frozen)
        facts = Facts(interpreter.tape.values(), jax.tree.leaves(inputs, is_leaf=is_value))
        low, high = intervals.bounds(run.is_done)
        ending = Ending(~(high < 1), ~(low > 0), self._sample(run, *facts.assuming(run.is_done, True, seen)))
        return facts.assuming(run.is_done, False, run)._replace(is_done=_GOING), ending

    def _conditions(self, problem: Problem, low: jax.Array, high: jax.Array) -> Form:
        start, end = (jnp.asarray(x).astype(jnp.float64) for x in (problem.box.low, problem.box.high))
        width = end - start
        generators = jnp.diag(width * (high - low) / 2)[np.array(self.free, int)]
        rows = jnp.concatenate([(start + width * (low + high) / 2)[None], generators])
        radius = 2.0**-50 * (jnp.abs(start) + jnp.abs(end))
        return affine.within(Form(rows, radius, (start, end)), problem.box.low.dtype)

    def _without_limits(self, state: Any) -> Any:
        """Intervals beside the forms add a third to the compile time, so a large plant goes without them."""

        def strip(shape: Any, x: Any) -> Any:
            return affine.without_limits(x) if isinstance(x, Form) and affine.is_float(shape.dtype) else x

        return jax.tree.map(strip, self.start.shapes.state, state)

    def _unless(self, is_due: Any, new: rollout.Run, old: rollout.Run) -> rollout.Run:
        return jax.tree.map(lambda shape, *cases: choose(is_due, cases, shape), self.start.shapes, old, new)

    def _sample(self, now: rollout.Run, signals: dict[str, Any], margins: dict[int, Any]) -> Sample:
        ends = [intervals.bounds(margins[i]) for i in sorted(margins)]
        low, high = (jnp.array([pair[side] for pair in ends]) for side in (0, 1))
        numbers = jax.tree.map(
            lambda shape, x: x if jnp.issubdtype(shape.dtype, jnp.inexact) else None, self.start.shapes, now
        )
        kept = {name: intervals.bounds(x) for name, x in signals.items()} if self.needs_signals else {}
        return Sample((low, high), kept, _is_finite((numbers, signals)))

    def _blame(self, tree: Any) -> jax.Array:
        """Each input's part in these values, counted most while their error is neither small nor all there is."""
        count, total = 1 + len(self.free), jnp.zeros(len(self.free))
        for x in jax.tree.leaves(tree, is_leaf=is_value):
            if isinstance(x, Form) and len(x.rows) >= count:
                shares = jnp.abs(x.rows[1:count] / x.spread[None]).reshape(count - 1, x.radius.size)
                total += jnp.nan_to_num(shares * jnp.abs(1 - shares.sum(0))[None]).sum(1)
        return total

    def _reduced(self, run: rollout.Run) -> rollout.Run:
        leaves, structure = jax.tree.flatten(run, is_leaf=is_value)
        shapes = jax.tree.leaves(self.start.shapes.state)
        forms = [i for i, x in enumerate(leaves) if isinstance(x, Form)]
        states = [i for i in forms if i < len(shapes) and jnp.issubdtype(shapes[i].dtype, jnp.floating)]
        others = [i for i in forms if i not in states]
        if not states:
            return map_forms(lambda x: affine.forget(x, 1 + len(self.free)), run)
        parts = reduce([leaves[i] for i in states], [leaves[i] for i in others], len(self.free), self.num_rows)
        new = dict(zip(states + others, parts[0] + parts[1], strict=True))
        return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(leaves)])
