"""How large a repair's steps and noise are, and how much the task counts. All of it follows from what the runs show.

Axis letters: G groups, each from one condition; S runs in a group; K segments in a run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.evidence.evidence import Trial
from dpr.repair import potential
from dpr.repair.segments import Segments
from dpr.types import Array

_FIRST_STEP, _LEAST_STEP, _MOST_STEP = 0.4, 0.02, 3.0  # it starts short, since the first reward has seen few runs
_FIRST_TRUST, _LEAST_TRUST, _MOST_TRUST = 3.0, 0.5, 12.0  # at first the longest step is for a policy that always fails
_MORE_TRUST, _LESS_TRUST = 1.4, 0.6  # factors after an accepted candidate, and after one that was no safer
_RARE = 0.04  # a lower failure rate counts as this one, since the fixed sample cannot tell them apart
_STEP_RATE = 0.3  # about the most that the logarithm of the step changes in an update
_ROUNDING = 1e-3  # slopes this small are no evidence: before a round's first step they are rounding errors
_DOUBT = 0.2  # the agreement that it takes to keep the step as it is, so that mere noise shrinks it
_NOISE_RATE, _MOST_LOG_NOISE = 0.25, 1.0  # of the logarithm of the noise: its change in an update, and in all
_UNFELT, _FELT = 0.02, 0.1  # the spread of a group's costs, over their mean, at which the gain rises and falls
_GAIN_UP, _GAIN_DOWN, _MOST_LOG_GAIN = 0.5, 0.1, 12.0  # it rises quickly, since nothing is learned until then
_FIRST_TASK_WEIGHT, _LEAST_TASK_WEIGHT, _MOST_TASK_WEIGHT = 0.3, 0.1, 4.0  # safety leads, unless the return binds
_HEAVIER, _LIGHTER = 3.0, 0.7  # factors on it after a candidate that only its return stopped, and after any other
_FIRST_PATIENCE, _MOST_PATIENCE = 3, 10**6  # the limit only keeps the doubling from overflowing
_FORGETTING = 0.3  # of the usual length, in each update


class Pace(NamedTuple):
    step: Array  # a factor on the setting `step_size`
    ceiling: Array  # of that factor, in this round
    trust: Array  # the ceiling, over the root of the failure rate
    log_noise: Array  # the logarithm of one on the setting `noise`
    log_gain: Array  # and of one on both, for a policy so timid or so saturated that its own spread changes nothing
    most_log_gain: Array  # what it was when the noise was first felt, so that a hopeless start cannot drive it up
    task_weight: Array  # of the task's reward, against 1 for safety
    length: Array  # the usual number of decisions in the longest run of an update
    patience: Array  # clean updates in a row that end a round; 0 before the first round


def init(num_decisions: int) -> Pace:
    one = jnp.ones(())
    return Pace(
        step=_FIRST_STEP * one,
        ceiling=one,
        trust=_FIRST_TRUST * one,
        log_noise=0 * one,
        log_gain=0 * one,
        most_log_gain=_MOST_LOG_GAIN * one,
        task_weight=_FIRST_TASK_WEIGHT * one,
        length=num_decisions * one,
        patience=jnp.zeros((), int),
    )


def after_trial(pace: Pace, trial: Trial, failure_rate: jax.Array) -> Pace:
    """For a new round. The less that fails, the smaller its steps have to be, or they break more than they mend.

    Each round is twice as patient as the last, which evidently stopped too soon.
    """
    is_tested = (pace.patience > 0) & (trial.shortfall_after >= 0)
    is_too_costly = trial.is_safer & ~trial.is_accepted
    trust = pace.trust * jnp.select([~is_tested | is_too_costly, trial.is_accepted], [1, _MORE_TRUST], _LESS_TRUST)
    trust = trust.clip(_LEAST_TRUST, _MOST_TRUST)
    ceiling = jnp.minimum(trust * jnp.sqrt(jnp.maximum(failure_rate, _RARE)), _MOST_STEP)
    factor = jnp.select([~is_tested, is_too_costly], [1, _HEAVIER], _LIGHTER)
    return pace._replace(
        ceiling=ceiling,
        trust=trust,
        task_weight=(pace.task_weight * factor).clip(_LEAST_TASK_WEIGHT, _MOST_TASK_WEIGHT),
        patience=(2 * pace.patience).clip(_FIRST_PATIENCE, _MOST_PATIENCE),
    )


def after_update(pace: Pace, runs: Segments, slopes: jax.Array, noise_slope: jax.Array) -> Pace:
    """From an update's runs [G, S].

    `slopes` are independent terms that sum to the objective's slope along the last step. While they agree that it
    still rises, the step grows. `noise_slope` is its slope in the logarithm of the noise.
    """
    agreement = jnp.tanh(slopes.sum() / jnp.sqrt(jnp.square(slopes).sum() + _ROUNDING**2))
    costs = jax.lax.stop_gradient(jax.vmap(potential.discounted_cost)(runs))
    felt = (costs.std(1) / (costs.mean(1) + 1e-9)).max()
    is_numb = runs.is_failing.all(1).any() & (felt < _UNFELT)
    is_first = pace.most_log_gain == _MOST_LOG_GAIN
    gain = jnp.where(is_numb, _GAIN_UP, jnp.where(felt > _FELT, -_GAIN_DOWN, 0))
    return pace._replace(
        step=(pace.step * jnp.exp(_STEP_RATE * (agreement - _DOUBT))).clip(_LEAST_STEP, pace.ceiling),
        log_noise=(pace.log_noise + _NOISE_RATE * jnp.tanh(noise_slope)).clip(-_MOST_LOG_NOISE, _MOST_LOG_NOISE),
        log_gain=(pace.log_gain + gain).clip(0, pace.most_log_gain),
        most_log_gain=jnp.where((felt > _FELT) & is_first, pace.log_gain, pace.most_log_gain),
        length=pace.length + _FORGETTING * (runs.length.max() - pace.length),
    )
