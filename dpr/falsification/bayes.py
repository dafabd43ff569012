"""Bayesian optimisation of robustness (Eq. 1), with one model for each clause and a trust region."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpr.errors import unknown_name
from dpr.falsification import acquisition as acq
from dpr.falsification import gp
from dpr.types import PyTree

_ACQUISITIONS = {"log_ei": acq.log_expected_improvement, "lcb": acq.lower_confidence_bound, "thompson": None}
_FIT = optax.chain(optax.zero_nans(), optax.adam(0.1, b1=0.7, b2=0.95))
_CANDIDATES, _STARTS = 384, 8
_WIDEST, _NARROWEST = 1.0, 2.0**-5  # half-widths of the trust region


class BayesState(NamedTuple):
    is_free: jax.Array  # [D]
    points: jax.Array  # [M, D] the lowest-scoring results and the latest
    scores: jax.Array  # [M, C]
    order: jax.Array  # [M] when each row came; 0 marks an unused row
    hyper: gp.Hyper  # [C, ...]
    fit: optax.OptState  # [C, ...] the optimiser's state
    clause: jax.Array  # the one that the last batch aimed at
    radius: jax.Array
    misses: jax.Array  # points since the last improvement


@dataclasses.dataclass(frozen=True)
class Bayes:
    """Each batch aims at one clause, most often the one nearest to failing, through that clause's own GP.

    Attributes:
        acquisition: Log expected improvement, the lower confidence bound, or Thompson sampling.
        trust_region: Whether to search near the lowest point only. By default it does in more than 8 dimensions.
        capacity: How many results the models keep: the lowest and the latest.
        fit_steps: The number of warm-started steps up the likelihood for each batch.

    Example:
        >>> state = Bayes("lcb", capacity=32).init(jax.random.key(0), jnp.ones(3, bool), num_clauses=1)
        >>> state.points.shape
        (32, 3)
    """

    acquisition: Literal["log_ei", "lcb", "thompson"] = "log_ei"
    trust_region: bool | None = None
    capacity: int = 128
    fit_steps: int = 2

    def __post_init__(self) -> None:
        if self.acquisition not in _ACQUISITIONS:
            raise unknown_name("acquisition", self.acquisition, _ACQUISITIONS)

    def init(self, key: jax.Array, is_free: jax.Array, num_clauses: int) -> BayesState:
        hyper, fit = jax.vmap(lambda _: (prior := gp.prior(is_free), _FIT.init(prior)))(jnp.arange(num_clauses))
        points, scores = jnp.zeros((self.capacity, len(is_free))), jnp.zeros((self.capacity, num_clauses))
        order, zero = jnp.zeros(self.capacity, int), jnp.zeros((), int)
        return BayesState(is_free, points, scores, order, hyper, fit, zero, jnp.full((), _WIDEST, float), zero)

    def _is_local(self, state: BayesState) -> jax.Array | bool:
        return state.is_free.sum() > 8 if self.trust_region is None else self.trust_region

    def tell(self, state: BayesState, points: jax.Array, scores: jax.Array) -> BayesState:
        count, mask = len(points), state.order > 0
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        aimed = state.scores[:, state.clause]
        gain = jnp.min(aimed, where=mask, initial=jnp.inf) - scores[:, state.clause].min()
        is_better = gain > 1e-3 * jnp.abs(scores[:, state.clause].min())
        misses = jnp.where(is_better, 0, state.misses + count)
        is_stuck = misses >= jnp.maximum(state.is_free.sum() // 2, 8)
        radius = jnp.minimum(state.radius * jnp.where(is_better, 1.5, jnp.where(is_stuck, 0.5, 1)), _WIDEST)
        is_spent = radius < _NARROWEST  # a local search that has converged starts afresh

        order = jnp.concatenate([state.order, state.order.max() + 1 + jnp.arange(count)])
        points = jnp.concatenate([state.points, jnp.where(state.is_free[None], points, 0)])
        scores = jnp.concatenate([state.scores, scores])
        ranked = jnp.where(order[:, None] > 0, -scores, -jnp.inf).T
        lowest = jax.lax.top_k(ranked, max(self.capacity // (2 * len(ranked)), 1))[1]
        priority = order.at[lowest].set(jnp.where(order[lowest] > 0, order.max() + 1, 0))
        keep = jax.lax.top_k(priority.astype(float), self.capacity)[1]
        return state._replace(
            points=points[keep],
            scores=scores[keep],
            order=jnp.where(is_spent & self._is_local(state), 0, order[keep]),
            radius=jnp.where(is_spent, _WIDEST, radius),
            misses=jnp.where(is_stuck, 0, misses),
        )

    def model(self, state: BayesState, clause: jax.Array | int, values: jax.Array) -> tuple[BayesState, gp.Posterior]:
        """Improve one clause's kernel settings for its standardised `values`, and condition on them."""
        mask, prior = state.order > 0, gp.prior(state.is_free)

        def improve(carry: PyTree, _: None) -> tuple[PyTree, gp.Posterior]:
            hyper, fit = carry
            posterior = gp.condition(hyper, state.points, values, mask)
            pull = gp.Hyper(hyper.length - prior.length, hyper.amplitude, (hyper.noise - prior.noise) / 4)
            update, fit = _FIT.update(jax.tree.map(jnp.subtract, pull, gp.likelihood_gradient(posterior, mask)), fit)
            hyper = optax.apply_updates(hyper, update)
            noise = hyper.noise + 2 * ~jnp.isfinite(posterior.log_likelihood)  # the factorisation failed
            return (gp.Hyper(hyper.length.clip(-4, 3), hyper.amplitude.clip(-2, 2), noise.clip(-12, 0)), fit), posterior

        models = (state.hyper, state.fit)
        fitted, posteriors = jax.lax.scan(improve, jax.tree.map(lambda x: x[clause], models), length=self.fit_steps)
        hyper, fit = jax.tree.map(lambda x, new: x.at[clause].set(new), models, fitted)
        return state._replace(hyper=hyper, fit=fit), jax.tree.map(lambda x: x[-1], posteriors)

    def ask(self, key: jax.Array, state: BayesState, count: int) -> tuple[BayesState, jax.Array]:
        draw_key, choice_key = jax.random.split(key)
        mask, size = state.order > 0, max(_CANDIDATES, 4 * count)
        draws = jax.random.uniform(draw_key, (size + 1, 2 * len(state.is_free) + 2))
        values, zeros = jax.vmap(gp.standardise, (1, None))(state.scores, mask)
        distance = jnp.min(values, 1, where=mask[None], initial=0) - zeros
        odds = jnp.cumsum(jnp.nan_to_num(1 / (1 + jnp.maximum(distance, 0)) ** 2) + 1e-9)
        clause = jnp.argmax(odds >= draws[0, 0] * odds[-1])
        with jax.default_matmul_precision("highest"):
            state, posterior = self.model(state, clause, values[clause])
            leader = jnp.argmin(jnp.where(mask, values[clause], jnp.inf))
            centre, best = state.points[leader][None], values[clause, leader]
            radius = jnp.where(self._is_local(state), state.radius, 1)
            low, high = (jnp.clip(centre + side * radius, 0, 1) * state.is_free[None] for side in (-1, 1))
            candidates, scattered = _candidates(draws[1:], centre, low, high)

            function = _ACQUISITIONS[self.acquisition]

            def value(points: jax.Array) -> jax.Array:
                return (function or acq.lower_confidence_bound)(*gp.predict(posterior, points), best)

            pool = candidates[jax.lax.top_k(value(candidates), max(_STARTS, 2 * count) if function else size // 2)[1]]
            climbed = [acq.climb(value, pool, low, high)] if function else []
            pool = jnp.concatenate([*climbed, pool, scattered[:count]])
            nearest = jnp.min(jnp.abs(pool[:, None] - state.points[None]).max(2), 1, where=mask[None], initial=1)
            points = acq.choose(choice_key, function, posterior, pool, nearest > 1e-4, best, count)
        return state._replace(clause=clause), jnp.where(mask.sum() < 8, scattered[:count], points)


def _candidates(draws: jax.Array, centre: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Points all over the region, and moves of a few coordinates from the centre, near and far.

    Moves overshoot and are clipped, because failures are often on the faces of the box.
    """
    dim = centre.shape[1]
    place, chance, reach, share = jnp.split(draws, [dim, 2 * dim, 2 * dim + 1], axis=1)
    scattered = jnp.clip(low + (1.2 * place - 0.1) * (high - low), low, high)
    moves = (2 * place - 1) * (high - low) * 2 * 0.005**reach
    nearby = jnp.clip(centre + moves * (chance < (1.5 / dim) ** share), low, high)
    return jnp.where(jnp.arange(len(draws))[:, None] < len(draws) // 2, scattered, nearby), scattered
