"""What the original policy does on a fixed sample: the yardstick for every later step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr import ending
from dpr.evaluate import compiler, shares
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evidence import cases as known
from dpr.evidence.cases import NUM_ADDED, NUM_RETAINED, Cases, Kind
from dpr.evidence.scales import Scales, features, is_categorical, logit_scale, moments, root, score_units
from dpr.problem import Problem
from dpr.rollout import Decision, Outcome, Trace, judge
from dpr.types import Array, Observation, Scalar

_WIDENING = 3.0  # the sample around the box reaches up to this many box widths, in all, beyond it
_LEAST_SPREAD = 1 / 20  # of the mean return; the default tolerance is then 1.6% of it
_STATES_PER_RUN = 8  # from which the scales and the anchor are taken
_GOLDEN_RATIO = 0.618034  # its multiples stagger those states evenly from run to run


class Anchor(NamedTuple):
    """A states from the original policy's runs, with what it did there."""

    obs: Observation  # [A, ...]
    raw: jax.Array  # [A, ...]
    weight: jax.Array  # [A] 1 where the run was safe, else 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reference:
    """What stays the same throughout a refinement."""

    scales: Scales
    margins: Array  # [C] the robustness to aim for in each clause
    returns: Array  # [K] the original policy's, on the cases of the fixed sample
    anchor: Anchor
    usual: ending.Norm | None  # how runs end, if the system has a `done`
    num_choices: int = dataclasses.field(metadata={"static": True})  # 0 for a continuous action


class _Observed(NamedTuple):
    points: jax.Array  # [2 * size, D] in the box, and then around it
    keys: jax.Array
    outcome: Outcome
    endings: ending.Ending | None
    decisions: Decision  # [2 * size, _STATES_PER_RUN, ...]


def measure(
    key: jax.Array, evaluator: Evaluator, size: int, margin: Scalar
) -> tuple[Evaluator, Reference, Cases, Array]:
    """Run the original policy from `size` points of the box and as many around it.

    Returns the evaluator, the reference, those points as the first cases, and the policy's scores on them.
    """
    evaluator, observed = _observe(key, evaluator, size, is_brief=evaluator.is_brief(2 * size))
    num_retained = evaluator.cost.within_budget(NUM_RETAINED, shares.CASES, NUM_ADDED)
    return evaluator, *_summarise(evaluator.problem, observed, margin, num_retained)


@counting_program("size")
def _observe(key: jax.Array, evaluator: Evaluator, size: int) -> tuple[Evaluator, _Observed]:
    point_key, run_key, reach_key = jax.random.split(key, 3)
    problem, box = evaluator.problem, evaluator.problem.box
    widening = _WIDENING * jax.random.uniform(reach_key, (2 * size,)) * (jnp.arange(2 * size) >= size)
    points = jax.vmap(lambda point, by: box.point(box.widen(by).values(point)))(
        jax.random.uniform(point_key, (2 * size, box.dim)), widening
    )
    keys = jax.random.bits(run_key, (2 * size, 2), jnp.uint32)

    def keep(trace: Trace, position: jax.Array) -> tuple[Outcome, ending.Ending | None, Decision]:
        shares = (jnp.arange(_STATES_PER_RUN) + position * _GOLDEN_RATIO % 1) / _STATES_PER_RUN
        times = (shares**2 * trace.is_live.sum()).astype(int)  # early states vary most
        return judge(problem, trace), ending.of(problem, trace), jax.tree.map(lambda x: x[times], trace.decisions)

    evaluator, kept = evaluator.simulate(evaluator.policy.params, jax.vmap(box.env)(points), keys, keep=keep)
    return evaluator, _Observed(points, keys, *kept)


@compiler.program("num_retained", is_brief=True)
def _summarise(
    problem: Problem, observed: _Observed, margin: Scalar, num_retained: int
) -> tuple[Reference, Cases, jax.Array]:
    points, keys, outcome, endings, decisions = observed
    size = len(points) // 2
    obs, raw, action = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), decisions)
    num_choices = raw.shape[-1] if is_categorical(raw, action) else 0
    is_inside, is_safe = jnp.arange(2 * size) < size, outcome.score > 0
    is_usable = is_inside & ~jnp.isneginf(outcome.score)
    is_typical = jnp.repeat(is_usable, _STATES_PER_RUN)
    scales = Scales(
        features=moments(jax.vmap(lambda o, a: features(o, a, num_choices))(obs, action), is_typical),
        raw=logit_scale(raw, is_typical) if num_choices else moments(raw, is_typical).spread,
        score=score_units(outcome.scores[:size]),
        total=_spread(outcome.total, is_usable),
    )
    obs, raw = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), (obs, raw))
    weight = jnp.repeat(is_safe, _STATES_PER_RUN)
    rows = jnp.where(weight | is_typical, jnp.arange(len(weight)), jnp.argmax(is_typical))  # wild states stay out
    anchor = Anchor(jax.tree.map(lambda x: x[rows], obs), raw[rows], weight.astype(float))

    usual = endings and ending.norm(problem, jax.tree.map(lambda x: x[:size], endings))
    kinds = jnp.where(is_inside, Kind.SAMPLE, jnp.where(is_safe, Kind.OUTSIDE_SAFE, Kind.OUTSIDE_FAILING))
    due = ending.baseline(problem, usual, outcome.scores, endings) if usual and endings else None
    cases = known.at(problem, points, keys, kinds, due)
    # Outside the box nothing has to be repaired, but what was safe should keep half of its robustness.
    ceilings = jnp.where(is_inside[:, None], cases.ceilings, jnp.minimum(cases.ceilings, outcome.scores / 2))

    def extend(x: Array, fill: float = 0) -> jax.Array:
        return jnp.concatenate([x, jnp.full((num_retained, *x.shape[1:]), fill, x.dtype)])

    cases = Cases(
        extend(points, 0.5),
        extend(keys),
        extend(cases.kinds, Kind.EMPTY),
        extend(ceilings),
        jax.tree.map(extend, cases.due),
    )
    margins = margin * scales.score
    if endings is not None:  # a run that ends at its goal passes it by a fraction of a step, which no policy controls
        ends_at_goal = (endings.is_at_goal & (endings.length < problem.system.horizon))[:size].any()
        margins *= ~(ending.goals(problem) & ends_at_goal)
    reference = Reference(scales, margins, extend(outcome.total), anchor, usual, num_choices)
    return reference, cases, extend(outcome.scores, jnp.inf)


def _spread(returns: jax.Array, mask: jax.Array) -> jax.Array:
    """The standard deviation, or a share of the mean's size if that is more: returns may all be nearly the same."""
    first = returns[jnp.argmax(mask)]
    return root(jnp.maximum((returns - first).var(where=mask), jnp.square(_LEAST_SPREAD * returns.mean(where=mask))))
