"""A lower bound on robustness over a cell of the box: the closed loop, run on affine forms.

It interprets the same `start`, `decide`, `move` and `sample` that the rollout is made of.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr import rollout
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.stl.predicates import margin, nested
from dpr.verification import affine, intervals
from dpr.verification.affine import Form
from dpr.verification.interpreter import Interpreter
from dpr.verification.loops import scan, stored
from dpr.verification.reduction import reduce
from dpr.verification.values import RANDOM, choose, is_value, map_forms

MAX_EQUATIONS = 5000  # in a control step; compiling takes about a minute for each 2,000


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
            return signals, {i: margin(part, signals, {}) for i, part in enumerate(parts) if not nested(part)}

        self.observe = Traced(observe, problem.spec, run, run)
        self.needs_signals = any(map(nested, intervals.all_predicates(problem.spec)))
        self.num_equations = sum(_size(part.jaxpr.jaxpr) for part in (self.decide, self.move, self.observe))
        self.is_large = _size(self.move.jaxpr.jaxpr) > 150
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(run.state) if jnp.issubdtype(x.dtype, jnp.floating))
        self.num_rows = len(free) + 8 + max(min(8 * size, 256), 2 * size)

    def __call__(self, problem: Problem, policy: Policy | None, low: jax.Array, high: jax.Array) -> tuple[Any, Any]:
        """For the cell between two points of the unit cube: a lower bound on the score, and [D] blame for its slack.

        The bound is -inf if a run may not be finite.
        """
        system, count = self.system, self.num_rows
        if self.num_equations > MAX_EQUATIONS:
            raise NotImplementedError(
                f"a step has {self.num_equations:,} operations; the prover's limit is {MAX_EQUATIONS:,}"
            )
        values = self._conditions(problem, low, high)
        first = self.start(Interpreter(count), policy, values, RANDOM)
        first = self._reduced(map_forms(lambda x: affine.widen(x, count), first))
        is_due = np.arange(system.num_decisions * system.hold).reshape(-1, system.hold) < system.horizon

        def period(run: rollout.Run, is_due: jax.Array) -> tuple[rollout.Run, Any]:
            decision = self.decide(Interpreter(count, names_errors=True), policy, run.state)
            action, rows = decision.action, count
            if isinstance(action, Form):  # one symbol for each action, shared by all the steps that hold it
                action = affine.name_errors(
                    affine.forget(affine.widen(action, max(count, len(action.rows))), count), count
                )
                rows = len(action.rows)

            def step(now: rollout.Run, is_due: Any) -> tuple[rollout.Run, Any]:
                interpreter = Interpreter(rows)
                bare = now._replace(state=self._without_limits(now.state)) if self.is_large else now
                following = self.move(interpreter, bare, action, affine.without_limits(values))
                if system.horizon % system.hold:
                    following = self._unless(is_due, following, now)
                samples = self._sample(interpreter, problem, now, following)
                return following if system.horizon == 1 else stored(following, now), samples

            if system.hold == 1:
                following, samples = step(run, True)
                samples = jax.tree.map(lambda x: x[None], samples)
            else:
                following, samples = scan(step, run, is_due, system.hold, rows)
            return self._reduced(following), (
                samples,
                _is_finite(decision),
                jnp.stack([self._blame(following.state), self._blame(decision.raw)]),
            )

        last, (samples, is_decided, blame) = scan(period, first, is_due, len(is_due), count)
        final = self._sample(Interpreter(count), problem, last, last)
        known, signals, is_finite, late = jax.tree.map(
            lambda xs, x: jnp.concatenate([xs.reshape(-1, *x.shape)[: system.horizon], x[None]]), samples, final
        )
        known = {i: (known[0][:, k], known[1][:, k]) for k, i in enumerate(sorted(self.observe.shapes[1]))}
        lower = intervals.traversal(problem.spec, known, signals, self.observe.shapes[0], system.dt, True, self.is_x64)
        score = lower(problem.spec, 0, 1)[0]
        parts = [*blame.sum(0), late.sum(0)]  # the state, the policy and the predicates have an equal say
        blame = jnp.zeros(len(low)).at[np.array(self.free, int)].set(sum(x / (x.sum() + 1e-300) for x in parts))
        return jnp.where(is_finite.all() & is_decided.all() & ~jnp.isnan(score), score, -jnp.inf), blame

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

    def _sample(self, interpreter: Interpreter, problem: Problem, now: rollout.Run, following: rollout.Run) -> Any:
        signals, margins = self.observe(interpreter, problem.spec, now, following)
        values = [margins[i] for i in sorted(margins)]
        bounds = tuple(jnp.stack(side) for side in zip(*map(intervals.bounds, values), strict=True))
        numbers = jax.tree.map(
            lambda shape, x: x if jnp.issubdtype(shape.dtype, jnp.inexact) else None, self.start.shapes, now
        )
        kept = {name: intervals.bounds(x) for name, x in signals.items()} if self.needs_signals else {}
        return bounds, kept, _is_finite((numbers, signals)), self._blame(values)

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
