"""The learned reward of the default repair (Eq. 2): r = P(next) - P(now), for a potential P of the state and the time.

-P is the *danger*: the shortfall that a run is expected to end with, discounted by how far off that end is. So r is
high for what leads away from the counterexamples, and low for what leads to them.

Axis letters: B runs, K segments in a run, F features.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dpr.evidence.scales import Moments, root
from dpr.policy.networks import MLP, first_params
from dpr.repair.segments import Segments
from dpr.types import Params, Scalar

DISCOUNT_RATE = 1.0  # over the whole horizon; it makes a late failure better than an early one
_FIT_TRACE, _CREDIT_TRACE = 0.7, 0.4  # λ of TD(λ), for the fit's targets and for a segment's advantage
_BATCH = 128  # segments in a step of the fit
_FARTHEST = 5.0  # standard deviations: a feature is squashed into this range
_OPTIMISER = optax.chain(optax.zero_nans(), optax.adam(5e-3, eps_root=1e-16))


def _smooth_relu(x: jax.Array) -> jax.Array:
    return (x + jnp.sqrt(x * x + 1) - 1) / 2


DEFAULT_MODEL = MLP((64, 64, 1), _smooth_relu, output_scale=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Potential:
    """P(features, time), where time is the share of the horizon gone by."""

    params: Params
    inputs: Moments
    model: nn.Module = dataclasses.field(metadata={"static": True})

    def __call__(self, features: jax.Array, time: Scalar) -> jax.Array:
        return self.of_inputs(self.params, self.encode(features, time))

    def encode(self, features: jax.Array, time: Scalar) -> jax.Array:
        """[F + 1] What the model is given."""
        seen = self.inputs.standardise(features)
        return jnp.append(seen / jnp.sqrt(1 + jnp.square(seen / _FARTHEST)), 4 * time - 2)

    def of_inputs(self, params: Params, inputs: jax.Array) -> jax.Array:
        return jnp.reshape(self.model.apply(params, inputs), ())  # type: ignore[arg-type]

    def along(self, runs: Segments) -> jax.Array:
        """[B, K] At the start of each segment that is still open, and otherwise 0."""
        return jax.vmap(jax.vmap(self))(runs.features, runs.times[:, :-1]) * runs.is_open


class Fit(NamedTuple):
    """A potential that is being learned."""

    potential: Potential
    optimiser: optax.OptState


def init(key: jax.Array, num_features: int, model: nn.Module | None = None) -> Fit:
    model, ones = model or DEFAULT_MODEL, jnp.ones(num_features)
    params = first_params(key, model, num_features + 1)
    return Fit(Potential(params, Moments(0 * ones, ones), model), _OPTIMISER.init(params))


def improve(key: jax.Array, fit: Fit, runs: Segments, num_steps: int) -> Fit:
    """Some steps of TD(λ) on the open segments of these runs, whose features also set the scale of the inputs."""
    is_open = runs.is_open[..., None]
    count = jnp.maximum(is_open.sum(), 1)
    mean = runs.features.sum((0, 1), where=is_open) / count
    variance = jnp.square(runs.features - mean[None, None]).sum((0, 1), where=is_open) / count
    potential = dataclasses.replace(fit.potential, inputs=Moments(mean, root(variance + 1e-4 * mean**2)))
    values = potential.along(runs)
    targets = (values + _returns(runs, values, _FIT_TRACE)).ravel()
    rows = draw(key, runs.is_open.ravel(), (num_steps, _BATCH))
    inputs = jax.vmap(jax.vmap(potential.encode))(runs.features, runs.times[:, :-1]).reshape(len(targets), -1)

    def descend(carry: tuple[Params, optax.OptState], rows: jax.Array) -> tuple[tuple[Params, optax.OptState], None]:
        def loss(params: Params) -> jax.Array:
            return jnp.square(jax.vmap(potential.of_inputs, (None, 0))(params, inputs[rows]) - targets[rows]).mean()

        change, optimiser = _OPTIMISER.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], change), optimiser), None

    params, optimiser = jax.lax.scan(descend, (potential.params, fit.optimiser), rows)[0]
    return Fit(dataclasses.replace(potential, params=params), optimiser)


def rewards(runs: Segments, values: jax.Array) -> jax.Array:
    """[B, K] r from the potential's `values` along the runs. Where a run's outcome is settled, P is minus its cost."""
    following = jnp.where(_next(runs.is_open), _discounts(runs) * _next(values), -runs.cost[:, None])
    return (following - values) * runs.is_open


def advantages(potential: Potential, runs: Segments) -> jax.Array:
    """[B, K] The learned reward of each segment, and less and less of the rewards that follow."""
    return _returns(runs, potential.along(runs), _CREDIT_TRACE)


def discounted_cost(runs: Segments) -> jax.Array:
    """[B] What each run shows of the danger at its start."""
    end = jnp.take_along_axis(runs.times, runs.is_open.sum(1, keepdims=True), 1)[:, 0]
    return runs.cost * jnp.exp(-DISCOUNT_RATE * end)


def draw(key: jax.Array, is_wanted: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random positions among those that a vector of flags marks."""
    places = jnp.flatnonzero(is_wanted, size=len(is_wanted))
    return places[(jax.random.uniform(key, shape) * is_wanted.sum()).astype(int)]


def _returns(runs: Segments, values: jax.Array, trace: float) -> jax.Array:
    def add(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (now[0] + now[1] * later,) * 2

    terms = rewards(runs, values).T, trace * _discounts(runs).T
    return jax.lax.scan(add, jnp.zeros(len(values)), terms, reverse=True)[1].T


def _discounts(runs: Segments) -> jax.Array:
    return jnp.exp(-DISCOUNT_RATE * jnp.diff(runs.times, axis=1))


def _next(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[:, 1:], jnp.zeros_like(x[:, :1])], 1)
