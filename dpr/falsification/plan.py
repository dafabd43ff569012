"""How a search spends its budget: a screen, a gradient descent, then a guided method.

`dpr.falsify`, `dpr.verify` and the refinement loop all search by calling `Plan.advance` until something fails.
Axis letters: D coordinates of the unit cube, C clauses.
"""

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr import prng
from dpr.errors import unknown_name
from dpr.evaluate import compiler
from dpr.evaluate.batch import Runs, Scored, key_data
from dpr.evaluate.evaluator import Evaluator
from dpr.falsification import polish
from dpr.falsification.bayes import Bayes
from dpr.falsification.designs import Corners, CrossEntropy, Halton, Pulses, Screen, Uniform
from dpr.falsification.method import Method
from dpr.types import Array, Params, PyTree

METHODS: dict[str, Method] = {
    "bayes": Bayes(),
    "lcb": Bayes("lcb"),
    "thompson": Bayes("thompson"),
    "uniform": Uniform(),
    "halton": Halton(),
    "corners": Corners(),
    "cross_entropy": CrossEntropy(),
}

SMALL_BUDGET = 2048  # up to this, a search is mostly guided, four rollouts at a time
_TINY_BUDGET = 256  # and up to this, one at a time
_NUM_KEPT = 64  # of the lowest runs, from which the later stages start
_NUM_DESCENTS = 8
_GUIDED_BATCH, _GUIDED_STEPS = 32, 32  # after a large screen
_GUIDED_TURN, _PULSES_TURN = 48, 64  # rollouts, where a small search takes turns between the two


def as_method(method: Method | str) -> Method:
    """A search method from its name.

    Args:
        method: A key of `METHODS`, or a method, which is returned as it is.

    Returns:
        The method.

    Example:
        >>> as_method("halton")
        Halton()
    """
    if isinstance(method, str) and method not in METHODS:
        raise unknown_name("search method", method, METHODS)
    return METHODS[method] if isinstance(method, str) else method


class Stage(enum.IntEnum):
    SCREEN = 0
    DESCENT = 1
    GUIDED = 2


class SearchState(NamedTuple):
    start: Array  # the evaluator's count when the search began
    stage: Array  # of the last batch
    screen: PyTree  # the states of the two methods
    guide: PyTree
    kept: Scored  # the most informative runs so far: the failures, and then the lowest
    num_uniform: Array  # runs of the screen that were inside the box, and so a fair sample of it
    num_failures: Array  # among those


@dataclasses.dataclass(frozen=True)
class Plan:
    """Sizes are in rollouts. After the screen and the descents, the guide and the screen take turns."""

    guide: Method
    chunk: int
    guided_batch: int
    screen: Screen | None = None
    screen_batch: int = 0  # the largest; they start small, in case failures are common
    num_screened: int = 0
    num_descents: int = 0
    screen_turn: int = 0

    @classmethod
    def alone(cls, evaluator: Evaluator, budget: int, method: Method) -> "Plan":
        """The whole budget goes to one method."""
        chunk = chunk_size(evaluator, budget)
        return cls(method, chunk, chunk)

    @classmethod
    def staged(cls, evaluator: Evaluator, budget: int, guide: Method, guided_steps: int = _GUIDED_STEPS) -> "Plan":
        """A small budget goes mostly to the guide. A large one goes mostly to the screen, whose points cost nothing."""
        box, chunk = evaluator.problem.box, chunk_size(evaluator, budget)
        sizes = tuple(math.prod(shape) for _, shape in box.shapes)
        pulses = Pulses(sizes) if box.dim > 16 and max(sizes) >= 8 else None  # long arrays, as of a disturbance in time
        if budget <= SMALL_BUDGET:
            corners = min(2**box.dim, max(budget // 16, min(budget // 3, 8), 1), 32)
            screened = corners + min(budget // 16, 16)
            screen = Screen(corners, corners, pulses, 1)
            return cls(guide, chunk, chunk, screen, chunk, screened, 0, _PULSES_TURN if pulses else 0)
        # A descent has to be compiled, which for a large simulator takes longer than all the rest of the search.
        descents = min(_NUM_DESCENTS, chunk) if guided_steps and budget > evaluator.cost.operations else 0
        screened = budget - min(budget // 4, guided_steps * chunk) - descents * polish.STEPS - chunk * (descents > 0)
        batch = chunk * min(max(budget // (32 * chunk), 1), 32, max(2**16 // chunk, 1))
        screen = Screen(max(min(batch, 2 * chunk) // 2, 1), budget // 8, pulses, 4)
        return cls(guide, chunk, min(chunk, _GUIDED_BATCH), screen, batch, screened, descents)

    def init(self, key: jax.Array, evaluator: Evaluator) -> SearchState:
        """The state of a search that begins now."""
        return _init(self, key, evaluator.count, evaluator.problem.box.is_free, len(evaluator.problem.clauses))

    def advance(
        self,
        key: jax.Array,
        evaluator: Evaluator,
        params: Params,
        state: SearchState,
        room: Array,
        observe: Callable[[Runs], None] = lambda runs: None,
    ) -> tuple[Evaluator, SearchState]:
        """One batch, of at most `room` rollouts if that is a chunk or more. On the host, `observe` sees its runs."""
        spent, given = evaluator.count - state.start, evaluator
        has_screened = spent >= self.num_screened
        is_descent = has_screened & (state.stage == int(Stage.SCREEN)) & (self.num_descents > 0)
        is_descent &= room >= self.num_descents * polish.STEPS + self.chunk
        is_guided = has_screened & ~is_descent
        is_guided &= (spent - self.num_screened) % (_GUIDED_TURN + self.screen_turn) < _GUIDED_TURN

        def run(evaluator: Evaluator, points: Array, keys: Array, count: Array | None = None) -> tuple[Evaluator, Runs]:
            evaluator, runs = evaluator.run(params, points, keys, count)
            observe(runs if count is None or not compiler.is_on_host() else runs.take(slice(count)))
            return evaluator, runs

        def screen(evaluator: Evaluator, state: SearchState) -> tuple[Evaluator, SearchState]:
            limit = room if self.screen_turn else (self.num_screened - spent + self.chunk - 1).clip(max=room)
            count = spent.clip(min=evaluator.count // 16).clip(min=self.chunk).clip(max=self.screen_batch)
            count = count.clip(max=limit).clip(min=self.chunk) // self.chunk * self.chunk
            _, points, keys = _ask(self.screen, self.screen_batch, key, evaluator.count, state.screen)
            evaluator, runs = run(evaluator, points, keys, count)
            return evaluator, _after_screen(state, runs, count)

        def descend(evaluator: Evaluator, state: SearchState) -> tuple[Evaluator, SearchState]:
            evaluator, runs = run(*self._descend(evaluator, params, state))
            return evaluator, _record(state, runs, Stage.DESCENT)

        def guide(evaluator: Evaluator, state: SearchState) -> tuple[Evaluator, SearchState]:
            state, points, keys = self._propose(key, evaluator, state)
            evaluator, runs = run(evaluator, points, keys)
            return evaluator, _after_guide(self.guide, state, runs, is_brief=self._is_brief)

        evaluator = evaluator.replace(chunk=self.chunk)
        if self.screen:
            evaluator, state = evaluator.when(~is_descent & ~is_guided, screen, state)
        if self.num_descents:
            evaluator, state = evaluator.when(is_descent, descend, state)
        evaluator, state = evaluator.when(is_guided, guide, state)
        return given.counted_as(evaluator), state

    def compile_later_stages(self, key: jax.Array, evaluator: Evaluator, params: Params) -> None:
        """Compile what follows the screen, without simulating anything."""
        state, screened = self.init(key, evaluator), evaluator.replace(count=evaluator.count + self.num_screened)
        with compiler.dry_run():
            for stage in (Stage.DESCENT, Stage.SCREEN):  # the guide follows the one, and the descents the other
                self.advance(key, screened, params, state._replace(stage=0 * state.stage + int(stage)), screened.count)

    @property
    def _is_brief(self) -> bool:
        """After a large screen the guide takes only a few steps."""
        return self.num_screened > _TINY_BUDGET

    def _descend(self, evaluator: Evaluator, params: Params, state: SearchState) -> tuple[Evaluator, Array, Array]:
        points, keys = state.kept.points[: self.num_descents], state.kept.keys[: self.num_descents]
        is_brief = evaluator.is_brief(points.size * polish.STEPS)
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # the simulator has no gradient
            evaluator, points = polish.polish(evaluator, params, points, keys, is_brief=is_brief)
        return evaluator, points, keys

    def _propose(self, key: jax.Array, evaluator: Evaluator, state: SearchState) -> tuple[SearchState, Array, Array]:
        """The guide's next points and their keys. When its turn begins, it is told what the other stages found."""
        guide = state.guide
        if count := min(self.num_screened, _NUM_KEPT):
            tell = functools.partial(_tell, self.guide, is_brief=self._is_brief)
            kept = state.kept.points[:count], state.kept.scores[:count]
            guide = evaluator.when(state.stage != int(Stage.GUIDED), lambda e, g: (e, tell(g, *kept)), guide)[1]
        guide, points, keys = _ask(self.guide, self.guided_batch, key, evaluator.count, guide, is_brief=self._is_brief)
        return state._replace(guide=guide), points, keys


def chunk_size(evaluator: Evaluator, budget: int) -> int:
    """How many rollouts a search with this budget runs at once."""
    if budget <= SMALL_BUDGET:
        return 1 if budget <= _TINY_BUDGET else 4
    return min(evaluator.chunk, 2 ** int(math.log2(budget / _GUIDED_STEPS)))


@compiler.program("plan", "num_clauses", is_brief=True)
def _init(plan: Plan, key: jax.Array, count: jax.Array, is_free: jax.Array, num_clauses: int) -> SearchState:
    keys, zero = jax.random.split(prng.derive(key, count)), jnp.zeros((), int)
    screen, guide = (
        method and method.init(k, is_free, num_clauses)
        for method, k in zip((plan.screen, plan.guide), keys, strict=True)
    )
    points, scores = jnp.full((_NUM_KEPT, len(is_free)), 0.5, float), jnp.full((_NUM_KEPT, num_clauses), jnp.inf, float)
    kept = Scored(points, jnp.zeros((_NUM_KEPT, 2), jnp.uint32), scores)
    return SearchState(count, zero + Stage.SCREEN, screen, guide, kept, zero, zero)


@compiler.program("method", "size")
def _ask(method: Method, size: int, key: jax.Array, count: jax.Array, state: PyTree) -> tuple[PyTree, Array, Array]:
    ask_key, run_key = jax.random.split(prng.derive(key, count))
    return *method.ask(ask_key, state, size), key_data(jax.random.split(run_key, size))


@compiler.program("method")
def _tell(method: Method, state: PyTree, points: jax.Array, scores: jax.Array) -> PyTree:
    return method.tell(state, points, scores)


@compiler.program("stage", is_brief=True)
def _record(state: SearchState, runs: Runs, stage: Stage) -> SearchState:
    """Keep the most informative of the old and the new runs."""
    kept = state.kept
    if stage == Stage.SCREEN:  # the guide is not to be told its own runs again
        kept = kept._replace(scores=jnp.where(state.stage == Stage.GUIDED, jnp.inf, kept.scores))
    seen = jax.tree.map(lambda *xs: jnp.concatenate(xs), kept, Scored.of(runs))
    units = jnp.abs(seen.scores).mean(0, where=jnp.isfinite(seen.scores))  # so that no clause masks another
    lowest = (seen.scores / jnp.where(units > 0, units, 1)[None]).min(1)
    # Failures are kept as they come, not by depth, so that they stay spread over the failing set.
    priority = jnp.where((seen.scores < 0).any(1), 1.0 + (lowest == lowest.min()), -lowest)
    rows = jax.lax.top_k(priority, _NUM_KEPT)[1]
    return state._replace(kept=jax.tree.map(lambda x: x[rows], seen), stage=jnp.full_like(state.stage, stage))


@compiler.program()
def _after_screen(state: SearchState, runs: Runs, count: jax.Array) -> SearchState:
    is_inside = ((runs.points > 0) & (runs.points < 1)).all(1) & (jnp.arange(len(runs.points)) < count)
    return _record(state, runs, Stage.SCREEN)._replace(
        screen=state.screen._replace(position=state.screen.position + count),
        num_uniform=state.num_uniform + is_inside.sum(),
        num_failures=state.num_failures + (is_inside & (runs.score < 0)).sum(),
    )


@compiler.program("method")
def _after_guide(method: Method, state: SearchState, runs: Runs) -> SearchState:
    return _record(state, runs, Stage.GUIDED)._replace(guide=_tell(method, state.guide, runs.points, runs.scores))
