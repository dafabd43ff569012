"""The only door to a simulator for the parts of a refinement. It counts every rollout that goes through it.

Axis letters: B runs, D coordinates of the unit cube, N decisions in a run.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpr.evaluate import batch, compiler, single
from dpr.evaluate.batch import Runs
from dpr.evaluate.cost import Cost, estimate
from dpr.evaluate.snapshot import PolicyLike, freeze
from dpr.guards import any_in_batch
from dpr.policy.policy import Policy
from dpr.problem import Env, Problem
from dpr.rollout import Trace, outcome, rollout
from dpr.types import Array, Flag, Params, PyTree

type Body[Value] = Callable[["Evaluator", Value], tuple["Evaluator", Value]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs a problem's simulator under any weights of its policy, and counts the rollouts.

    It is a pytree and never changes. Each method returns a new evaluator first, with the count brought up to date.
    Use that one from then on, and return it from your part's `step`.

    Attributes:
        problem: The problem, with its functions traced as they were when the evaluator was made.
        policy: The original policy, likewise.
        count: The rollouts executed so far, the repeats that fill up a chunk included.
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
        return cls(frozen.problem, frozen.policy, zero, np.True_, cost, chunk or cost.chunk, mesh)  # type: ignore[arg-type]

    def replace(self, **changes: object) -> "Evaluator":
        """An evaluator with other values in some fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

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
        runs = batch.outcomes(self.problem, self._policy(params), points, keys, chunk, self.mesh, count)
        return self._after(len(points) if count is None else count, chunk), runs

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

        results = batch.chunked(one, chunk, self.mesh)(envs, batch.key_data(keys), noise, jnp.arange(size))
        return self._after(size, chunk), results

    def replay(
        self, params: Params, env: Mapping[str, Array], key: jax.Array
    ) -> tuple["Evaluator", tuple[Runs, Trace]]:
        """One run on its own, exactly as `dpr.robustness` makes it, and its trace. In a batch, rounding can differ."""
        trace = single.simulate(self.problem, self._policy(params), env, key)
        return self.replace(count=self.count + 1), (
            _as_runs(self.problem, self.problem.box.pack(env), key, trace),
            trace,
        )

    def slopes(self, params: Params, points: Array, keys: Array) -> tuple["Evaluator", tuple[jax.Array, jax.Array]]:
        """The robustness [B] at each point, and its gradient [B, D] there.

        Forward mode works through while loops and MJX, where reverse mode does not.
        """

        def score(point: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (outcome(self.problem, self._policy(params), point, jax.random.wrap_key_data(key)).score,) * 2

        gradients, scores = jax.vmap(jax.jacfwd(score, has_aux=True))(points, batch.key_data(keys))
        return self.replace(count=self.count + len(points)), (scores, gradients)

    def when[Value](self, condition: Flag, body: Body[Value], value: Value) -> tuple["Evaluator", Value]:
        """`body(evaluator, value)` if the condition holds, and otherwise the two as they are.

        Under `vmap`, `lax.cond` would run the body every time. This runs it only if some member of the batch needs it.
        """
        if compiler.is_on_host():
            return body(self, value) if condition else (self, value)
        is_due = self.is_active & condition

        def taken(old: tuple[Array, Value]) -> tuple[Array, Value]:
            new = self._call(body, is_due, *old)
            return jax.tree.map(lambda x, y: y if x is y else jnp.where(is_due, x, y), new, old)

        count, value = jax.lax.cond(any_in_batch(is_due), taken, lambda old: old, (self.count, value))
        return self.replace(count=count), value

    def repeat[Value](
        self, condition: Callable[[Value], Flag], body: Body[Value], value: Value, limit: int | None = None
    ) -> tuple["Evaluator", Value]:
        """`body(evaluator, value)` again and again while `condition(value)` holds.

        Under `vmap`, a member of the batch that is not active keeps no loop going. With a `limit` on the number of
        passes, the loop has a reverse-mode gradient.
        """
        if compiler.is_on_host():
            count, passes = self.count, 0
            while passes != limit and condition(value):
                (count, value), passes = self._call(body, self.is_active, count, value), passes + 1
            return self.replace(count=count), value
        if limit is not None:

            def once(evaluator: Evaluator, value: Value, _: jax.Array) -> tuple[Evaluator, Value, None]:
                return *evaluator.when(condition(value), body, value), None

            return self.scan(once, value, limit)[:2]

        def is_due(carry: tuple[Array, Value]) -> Flag:
            return self.is_active & condition(carry[1])

        count, value = jax.lax.while_loop(is_due, lambda x: self._call(body, is_due(x), *x), (self.count, value))
        return self.replace(count=count), value

    def scan[Value](
        self, body: Callable[..., tuple["Evaluator", Value, PyTree]], value: Value, length: int
    ) -> tuple["Evaluator", Value, PyTree]:
        """`lax.scan` of `body(evaluator, value, index)`, which returns an evaluator, a value and an output to stack."""

        def step(carry: tuple[Array, Value], index: jax.Array) -> tuple[tuple[Array, Value], PyTree]:
            evaluator, value, output = body(self.replace(count=carry[0]), carry[1], index)
            return (evaluator.count, value), output

        (count, value), outputs = jax.lax.scan(step, (self.count, value), jnp.arange(length))
        return self.replace(count=count), value, outputs

    def _policy(self, params: Params) -> Policy:
        return self.policy and self.policy.with_params(params)

    def _after(self, size: int | Array, chunk: int) -> "Evaluator":
        return self.replace(count=self.count + (size + chunk - 1) // chunk * chunk)

    def _call[Value](self, body: Body[Value], is_active: Flag, count: Array, value: Value) -> tuple[Array, Value]:
        """The body's results, in the types of its arguments, as a branch or a loop needs them."""
        evaluator, new = body(self.replace(count=count, is_active=is_active), value)
        return jax.tree.map(_as_type_of, (evaluator.count, new), (count, value))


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

    Only the count comes back from the compiled code. The problem and the policy need not be copied.
    """

    def decorate(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        @compiler.program(*static, is_brief=is_brief)
        @functools.wraps(function)
        def counted(*args: PyTree) -> tuple[PyTree, ...]:
            return tuple(x.replace(problem=None, policy=None) if _is_evaluator(x) else x for x in function(*args))

        @functools.wraps(function)
        def call(*args: PyTree, **options: bool) -> tuple[PyTree, ...]:
            given = next(filter(_is_evaluator, args))
            return tuple(given.replace(count=x.count) if _is_evaluator(x) else x for x in counted(*args, **options))

        return call

    return decorate


def _is_evaluator(value: object) -> bool:
    return isinstance(value, Evaluator)
