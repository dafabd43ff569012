"""The only door to a simulator for the parts of a refinement. It counts every rollout that goes through it.

Axis letters: B runs, D coordinates of the unit cube, N decisions in a run.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpr.evaluate import batch, compiler, shares, single
from dpr.evaluate.batch import Runs
from dpr.evaluate.cost import Cost, estimate
from dpr.evaluate.snapshot import PolicyLike, freeze
from dpr.guards import any_in_batch
from dpr.policy.policy import Policy
from dpr.problem import Env, Problem
from dpr.rollout import Trace, outcome, rollout
from dpr.types import Array, Flag, Params, PyTree

type Body[Value] = Callable[["Evaluator", Value], tuple["Evaluator", Value]]
type _Tally = tuple[Array, Array | None]  # an evaluator's count and limit, which are all that a rollout changes

_NO_LIMIT = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a problem's simulator under any weights of its policy, and counts the rollouts.

    It is a pytree and never changes. Each method returns a new evaluator first, with the count brought up to date.
    Use that one from then on, and return it from your part's `step`.

    A batch that would take the count past the `limit` is refused, and so is every later one. Its results are zeros,
    but for its scores, which are inf.

    Attributes:
        problem: The problem, with its functions traced as they were when the evaluator was made.
        policy: The original policy, likewise.
        count: The rollouts executed so far, the repeats that fill up a chunk included.
        limit: The count that may not be passed, or None. It is -1 once a batch has been refused.
        is_active: Under `vmap`, whether this member of the batch needs what is being computed.
        cost: The estimated cost of one rollout.
        chunk: How many rollouts run at once.
        mesh: The devices over which a chunk is spread, or None.

    Example:
        >>> import dpr
        >>> evaluator = dpr.Evaluator.of(*dpr.tasks.load("cruise"))
        >>> points, keys = np.full((256, 5), 0.5), np.zeros((256, 2), np.uint32)
        >>> evaluator, runs = evaluator.run(evaluator.policy.params, points, keys)
        >>> int(evaluator.count), runs.scores.shape
        (256, (256, 1))
    """

    problem: Problem
    policy: Policy
    count: Array
    limit: Array | None
    is_active: Flag
    cost: Cost = dataclasses.field(metadata={"static": True})
    chunk: int = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, problem: Problem, policy: PolicyLike, chunk: int | None = None, mesh: Mesh | None = None
    ) -> "Evaluator":
        """An evaluator of the problem and the policy as they are now, with a count of 0."""
        frozen = freeze(problem, policy)
        cost, zero = estimate(*frozen), compiler.constant(0, int)
        return cls(frozen.problem, frozen.policy, zero, None, np.True_, cost, chunk or cost.chunk, mesh)  # type: ignore[arg-type]

    def replace(self, **changes: object) -> "Evaluator":
        """An evaluator with other values in some fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def with_budget(self, budget: float | None) -> "Evaluator":
        """An evaluator that makes at most this many rollouts, and whose `cost` gives sizes that suit them."""
        if budget is None or budget == math.inf:
            return self
        cost = self.cost._replace(budget=budget)
        chunk = cost.within_budget(self.chunk, shares.CHUNK)
        return self.replace(limit=compiler.constant(budget, int), cost=cost, chunk=chunk)

    def keeping(self, reserve: int | Array) -> "Evaluator":
        """An evaluator whose limit, if there is one, leaves this many rollouts for later."""
        if self.limit is None:
            return self
        return self.replace(limit=_as_type_of(compiler.numpy().maximum(self.limit - reserve, 0), self.limit))

    @property
    def room(self) -> Array:
        """How many more rollouts may be made."""
        if self.limit is None:
            return compiler.constant(_NO_LIMIT, int)
        return compiler.numpy().maximum(self.limit - self.count, 0)

    @property
    def has_refused(self) -> Flag:
        """Whether a batch has been refused for lack of room."""
        return np.False_ if self.limit is None else self.limit < 0

    def filled(self, size: int) -> int:
        """The most that a batch of this size counts, with the repeats that fill up its last chunk."""
        return int(_filled(size, self.chunk))

    def counted_as(self, other: "Evaluator") -> "Evaluator":
        """This evaluator with the count and the limit of another."""
        return self._with(other._tally)

    def is_brief(self, num_rollouts: int) -> bool:
        """Whether a program that makes this many rollouts is too short to be worth optimising."""
        return num_rollouts * self.cost.seconds < compiler.BRIEF_SECONDS

    def run(self, params: Params, points: Array, keys: Array, count: Array | None = None) -> tuple["Evaluator", Runs]:
        """Simulate and judge a run at each of the `points` [B, D], with the simulator's `keys` [B].

        With a `count`, which may be traced, only the chunks that hold that many of the first rows are run.
        """
        chunk = self.chunk
        if jax.default_backend() != "cpu":  # a CPU's chunk is small, and worth filling up to share compiled code
            chunk = min(chunk, 2 ** (len(points) - 1).bit_length())
        after, runs = self._spend(
            _filled(len(points) if count is None else count, chunk),
            lambda: batch.outcomes(self.problem, self._policy(params), points, keys, chunk, self.mesh, count),
        )
        return after, after._unless_refused(runs)

    def simulate(
        self,
        params: Params,
        envs: Env,
        keys: Array,
        noise: jax.Array | None = None,
        keep: Callable[[Trace, jax.Array], PyTree] | None = None,
    ) -> tuple["Evaluator", PyTree]:
        """The trace of a run in each of the conditions `envs` [B]. `noise` [B, N, ...] is added to the raw outputs.

        To save memory, `keep` maps one trace and its position in the batch to what is wanted of it.
        """
        size, policy = len(keys), self._policy(params)
        chunk = min(self.chunk, size) if keep else size

        def one(env: Env, key: jax.Array, noise: jax.Array | None, position: jax.Array) -> PyTree:
            trace = rollout(self.problem.system, policy, env, jax.random.wrap_key_data(key), noise)
            return keep(trace, position) if keep else trace

        return self._spend(
            _filled(size, chunk),
            lambda: batch.chunked(one, chunk, self.mesh)(envs, batch.key_data(keys), noise, jnp.arange(size)),
        )

    def replay(
        self, params: Params, env: Mapping[str, Array], key: jax.Array
    ) -> tuple["Evaluator", tuple[Runs, Trace]]:
        """One run on its own, exactly as `dpr.robustness` makes it, and its trace. In a batch, rounding can differ."""
        after, trace = self._spend(1, lambda: single.simulate(self.problem, self._policy(params), env, key))
        return after, (after._unless_refused(_as_runs(self.problem, self.problem.box.pack(env), key, trace)), trace)

    def slopes(self, params: Params, points: Array, keys: Array) -> tuple["Evaluator", tuple[Array, Array]]:
        """The robustness [B] at each point, and its gradient [B, D] there.

        Forward mode works through while loops and MJX, where reverse mode does not.
        """

        def score(point: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (outcome(self.problem, self._policy(params), point, jax.random.wrap_key_data(key)).score,) * 2

        slope = jax.vmap(jax.jacfwd(score, has_aux=True))
        after, (gradients, scores) = self._spend(len(points), lambda: slope(points, batch.key_data(keys)))
        return after, (after._inf_if_refused(scores), gradients)

    def when[Value](self, condition: Flag, body: Body[Value], value: Value) -> tuple["Evaluator", Value]:
        """`body(evaluator, value)` if the condition holds, and otherwise the two as they are.

        Under `vmap`, `lax.cond` would run the body every time. This runs it only if some member of the batch needs it.
        """
        if compiler.is_on_host():
            return body(self, value) if condition else (self, value)
        is_due = self.is_active & condition

        def taken(old: tuple[_Tally, Value]) -> tuple[_Tally, Value]:
            new = self._call(body, is_due, *old)
            return jax.tree.map(lambda x, y: y if x is y else jnp.where(is_due, x, y), new, old)

        tally, value = jax.lax.cond(any_in_batch(is_due), taken, lambda old: old, (self._tally, value))
        return self._with(tally), value

    def repeat[Value](
        self, condition: Callable[[Value], Flag], body: Body[Value], value: Value, limit: int | None = None
    ) -> tuple["Evaluator", Value]:
        """`body(evaluator, value)` again and again while `condition(value)` holds.

        Under `vmap`, a member of the batch that is not active keeps no loop going. With a `limit` on the number of
        passes, the loop has a reverse-mode gradient.
        """
        if compiler.is_on_host():
            tally, passes = self._tally, 0
            while passes != limit and condition(value):
                (tally, value), passes = self._call(body, self.is_active, tally, value), passes + 1
            return self._with(tally), value
        if limit is not None:

            def once(evaluator: Evaluator, value: Value, _: jax.Array) -> tuple[Evaluator, Value, None]:
                return *evaluator.when(condition(value), body, value), None

            return self.scan(once, value, limit)[:2]

        def is_due(carry: tuple[_Tally, Value]) -> Flag:
            return self.is_active & condition(carry[1])

        tally, value = jax.lax.while_loop(is_due, lambda x: self._call(body, is_due(x), *x), (self._tally, value))
        return self._with(tally), value

    def scan[Value](
        self, body: Callable[..., tuple["Evaluator", Value, PyTree]], value: Value, length: int
    ) -> tuple["Evaluator", Value, PyTree]:
        """`lax.scan` of `body(evaluator, value, index)`, which returns an evaluator, a value and an output to stack."""

        def step(carry: tuple[_Tally, Value], index: jax.Array) -> tuple[tuple[_Tally, Value], PyTree]:
            evaluator, value, output = body(self._with(carry[0]), carry[1], index)
            return (evaluator._tally, value), output

        (tally, value), outputs = jax.lax.scan(step, (self._tally, value), jnp.arange(length))
        return self._with(tally), value, outputs

    @property
    def _tally(self) -> _Tally:
        return self.count, self.limit

    def _with(self, tally: _Tally) -> "Evaluator":
        return self.replace(count=tally[0], limit=tally[1])

    def _policy(self, params: Params) -> Policy:
        return self.policy and self.policy.with_params(params)

    def _spend(self, size: int | Array, simulate: Callable[[], PyTree]) -> tuple["Evaluator", PyTree]:
        """The results of `simulate`, which makes `size` rollouts, or zeros like them if there is no room for those."""
        if self.limit is None:
            return self.replace(count=self.count + size), simulate()
        fits, xp = self.count + size <= self.limit, compiler.numpy()
        tally = jax.tree.map(_as_type_of, (self.count + size * fits, xp.where(fits, self.limit, -1)), self._tally)
        if compiler.is_on_host() and fits:
            return self._with(tally), simulate()
        simulate = jax.jit(simulate)  # so that it is traced once
        zeros = jax.tree.map(lambda x: xp.zeros(x.shape, x.dtype), jax.eval_shape(simulate))
        return self._with(tally), self.when(fits, lambda evaluator, _: (evaluator, simulate()), zeros)[1]

    def _unless_refused(self, runs: Runs) -> Runs:
        return runs._replace(scores=self._inf_if_refused(runs.scores))

    def _inf_if_refused(self, scores: Array) -> Array:
        return scores if self.limit is None else compiler.numpy().where(self.has_refused, np.inf, scores)

    def _call[Value](self, body: Body[Value], is_active: Flag, tally: _Tally, value: Value) -> tuple[_Tally, Value]:
        """The body's results, in the types of its arguments, as a branch or a loop needs them."""
        evaluator, new = body(self._with(tally).replace(is_active=is_active), value)
        return jax.tree.map(_as_type_of, (evaluator._tally, new), (tally, value))


def _filled(size: int | Array, chunk: int) -> int | Array:
    return (size + chunk - 1) // chunk * chunk


@compiler.program(is_brief=True)
def _as_runs(problem: Problem, values: jax.Array, key: jax.Array, trace: Trace) -> Runs:
    row = batch.summarise(problem, problem.box.point(values), values, batch.key_data(key), trace)
    return jax.tree.map(lambda x: x[None], row)


def _as_type_of(new: Array, old: Array) -> Array:
    dtype = old.dtype if hasattr(old, "dtype") else jnp.result_type(old)
    if getattr(new, "dtype", None) == dtype:
        return new
    return compiler.numpy().asarray(new, dtype)


def counting_program(*static: str, is_brief: bool = False) -> Callable[[Callable[..., PyTree]], Callable[..., PyTree]]:
    """`compiler.program`, for a function that takes an evaluator and returns it in a tuple with other results.

    Only the count and the limit come back from the compiled code. The problem and the policy need not be copied.
    """

    def decorate(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        @compiler.program(*static, is_brief=is_brief)
        @functools.wraps(function)
        def counted(*args: PyTree) -> tuple[PyTree, ...]:
            return tuple(x.replace(problem=None, policy=None) if _is_evaluator(x) else x for x in function(*args))

        @functools.wraps(function)
        def call(*args: PyTree, **options: bool) -> tuple[PyTree, ...]:
            given = next(filter(_is_evaluator, args))
            return tuple(given.counted_as(x) if _is_evaluator(x) else x for x in counted(*args, **options))

        return call

    return decorate


def _is_evaluator(value: object) -> bool:
    return isinstance(value, Evaluator)
