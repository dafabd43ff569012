"""What the original policy does on a fixed sample: the yardstick for every later step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr import batch, ending
from dpr.config import Config
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.repair.exploration import features, is_categorical, logit_scale
from dpr.repair.policy_step import Anchor
from dpr.repair.scales import Scales, moments, root, score_units
from dpr.rollout import Outcome, ceiling, judge, rollout

_WIDENING = 3.0  # the outer sample reaches up to this many box widths, in all, beyond the box
_STATES_PER_RUN = 8


class Cases(NamedTuple):
    """B conditions, each with the robustness that a repair should reach there."""

    points: jax.Array  # [B, D]
    keys: jax.Array  # [B, 2] raw key data
    targets: jax.Array  # [B, C]; -inf where anything will do
    original: ending.Baseline | None = None  # [B] how long runs have to last, if the system has a `done`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reference:
    """The first `Config.sample` cases are uniform on the box. As many again lie around it."""

    cases: Cases
    outcome: Outcome
    scales: Scales
    anchor: Anchor
    usual: ending.Norm | None  # how runs end, if the system has a `done`
    num_choices: int = dataclasses.field(metadata={"static": True})  # 0 for a continuous action


def targets(problem: Problem, points: jax.Array, keys: jax.Array, scales: Scales, config: Config) -> jax.Array:
    """[B, C] The margin, or less where the start leaves no room for it."""
    best = jax.vmap(lambda point, key: ceiling(problem, point, key))(points, keys)
    return jnp.minimum((config.margin * scales.score)[None], jnp.maximum(best, 0))


def measure(key: jax.Array, problem: Problem, policy: Policy, config: Config) -> Reference:
    point_key, run_key, reach_key = jax.random.split(key, 3)
    count: Any = config.sample
    chunk: Any = config.chunk
    is_inside = jnp.arange(2 * count) < count
    widening = _WIDENING * jax.random.uniform(reach_key, (2 * count,)) * ~is_inside
    points = jax.vmap(lambda point, by: problem.box.point(problem.box.widen(by).values(point)))(
        jax.random.uniform(point_key, (2 * count, problem.box.dim)), widening
    )
    keys = jax.random.split(run_key, 2 * count)

    def run(point: jax.Array, key: jax.Array, phase: jax.Array) -> tuple[Outcome, Any, Any]:
        trace = rollout(problem.system, policy, problem.box.env(point), key)
        times = ((jnp.arange(_STATES_PER_RUN) + phase) / _STATES_PER_RUN) ** 2  # early states vary most
        decisions = jax.tree.map(lambda x: x[(times * trace.is_live.sum()).astype(int)], trace.decisions)
        return judge(problem, trace), ending.of(problem, trace), decisions

    phases = jnp.arange(2 * count) * 0.618034 % 1
    outcome, endings, decisions = batch.chunked(run, chunk, config.mesh)(points, keys, phases)
    obs, raw, action = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), decisions)
    num_choices = raw.shape[-1] if is_categorical(raw, action) else 0
    is_finite, is_safe = ~jnp.isneginf(outcome.score), outcome.score > 0
    is_typical = jnp.repeat(is_inside & is_finite, _STATES_PER_RUN)
    scales = Scales(
        features=moments(jax.vmap(lambda o, a: features(o, a, num_choices))(obs, action), is_typical),
        raw=logit_scale(raw, is_typical) if num_choices else moments(raw, is_typical).spread,
        score=score_units(outcome.scores[:count]),
        total=_spread(outcome.total, is_inside & is_finite),
    )
    # Outside the box nothing has to be repaired, but what was safe should stay so.
    goals = targets(problem, points, keys, scales, config)
    kept = jnp.where(is_safe[:, None], jnp.minimum(goals, outcome.scores / 2), -jnp.inf)
    usual = endings and ending.norm(problem, jax.tree.map(lambda x: x[:count], endings))
    original = usual and ending.baseline(problem, usual, outcome.scores, endings)
    cases = Cases(points, jax.random.key_data(keys), jnp.where(is_inside[:, None], goals, kept), original)
    obs, raw = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), (obs, raw))
    weight = jnp.repeat(is_safe, _STATES_PER_RUN)
    typical = jnp.where(weight | is_typical, jnp.arange(len(weight)), jnp.argmax(is_typical))  # wild states stay out
    anchor = Anchor(jax.tree.map(lambda x: x[typical], obs), raw[typical], weight.astype(float))
    return Reference(cases, outcome, scales, anchor, usual, num_choices)


def _spread(returns: jax.Array, mask: jax.Array) -> jax.Array:
    """The standard deviation or, if every return is the same, a twentieth of its size."""
    first = returns[jnp.argmax(mask)]
    variance = (returns - first).var(where=mask)
    return root(jnp.where(variance > 0, variance, jnp.square(first / 20)))
