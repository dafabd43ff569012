"""The pieces of the default repair, against answers that can be worked out exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dpr
from dpr.evidence.scales import Moments
from dpr.repair import archive, irl, potential, segments
from dpr.rollout import ceiling_after
from tests import toys

KEY, STEPS, EDGE = jax.random.key(0), 8, 3
DISCOUNT = np.exp(-potential.DISCOUNT_RATE / STEPS)


def walks(count):
    """A fair walk from -2 to 2, which fails if it reaches the edge."""
    rng = np.random.default_rng(0)
    moves = rng.choice([-1.0, 1.0], (count, STEPS))
    places = rng.integers(-2, 3, (count, 1)) + np.cumsum(moves, 1) - moves
    is_open = np.maximum.accumulate(places, 1) < EDGE
    fails = (places + moves).max(1) >= EDGE
    times, zeros = np.tile(np.linspace(0, 1, STEPS + 1), (count, 1)), 0 * moves
    runs = segments.Segments(
        places, moves, places[..., None], times, zeros, is_open, is_open, zeros, 1.0 * fails, fails, zeros[:, 0]
    )
    return jax.tree.map(jnp.asarray, runs)


def danger(place, step):
    """The discounted chance of failing, by dynamic programming."""
    if step == STEPS:
        return 0.0
    return np.mean([1.0 if after == EDGE else DISCOUNT * danger(after, step + 1) for after in (place - 1, place + 1)])


def test_the_learned_reward_is_the_change_in_the_chance_of_failing():
    runs = walks(4096)
    first = irl.init(KEY, Moments(np.zeros(2, "f"), np.ones(2, "f")), 0).reward
    reward = archive.reward(archive.Archive(runs, None), first, False)
    places, steps = np.array([(place, step) for place in range(-1, EDGE) for step in (0, 3, 6)]).T
    exact = np.array(list(map(danger, places, steps)))
    np.testing.assert_allclose(jax.jit(jax.vmap(reward.danger))(1.0 * places, steps / STEPS), exact, atol=0.07)
    towards, away = (jax.jit(jax.vmap(reward, (0, None, 0)))(1.0 * places, move, steps / STEPS) for move in (1.0, -1.0))
    gaps = [1.0 if p == EDGE - 1 else DISCOUNT * danger(p + 1, t + 1) for p, t in zip(places, steps, strict=True)]
    gaps -= DISCOUNT * np.array(list(map(danger, places - 1, steps + 1)))
    assert np.corrcoef(away - towards, gaps)[0, 1] > 0.95 and exact.max() > 0.5


def test_the_archive_keeps_a_fair_sample_of_each_kind():
    runs = walks(16 * 400)
    runs = runs._replace(length=jnp.arange(len(runs.cost)) / len(runs.cost))

    def offer(kept, batch):
        return archive.offer(batch[0], kept, batch[1]), None

    batches = jax.random.split(KEY, 400), jax.tree.map(lambda x: x.reshape(400, 16, *x.shape[1:]), runs)
    kept, counts = jax.lax.scan(offer, archive.init(jax.tree.map(lambda x: x[0], runs)), batches)[0]
    assert counts.tolist() == np.bincount(runs.is_failing).tolist()
    assert np.asarray(kept.is_failing).tolist() == [False] * 128 + [True] * 128
    assert stats.kstest(kept.length, "uniform").pvalue > 0.01 and len(np.unique(kept.length)) == 256
    np.testing.assert_array_equal(kept.obs, np.asarray(runs.obs)[np.round(kept.length * len(runs.cost)).astype(int)])


@given(st.sampled_from([1, 2, 31, 33, 1000]), st.floats(0, 1), st.integers(0, 99))
@settings(max_examples=50)
def test_segments_cover_a_run_and_none_is_empty(count, share, seed):
    starts = np.asarray(BOUNDARIES(jax.random.key(seed), count, share * count))
    assert (starts[0], starts[-1], len(starts)) == (0, count, min(count, 32) + 1) and (np.diff(starts) > 0).all()


BOUNDARIES = jax.jit(segments.boundaries, static_argnums=1)


def test_the_ceiling_of_a_run_falls_as_its_outcome_is_decided():
    problem, policy = toys.cart()
    problem = problem.replace(spec="(always (x <= 1)) and eventually[0,1] (x >= 2)")
    trace = dpr.simulate(problem, policy, {"x": 0.5, "v": 1.5})
    ceilings = jax.jit(jax.vmap(lambda sample: ceiling_after(problem, trace, sample)))(np.arange(21))
    x = np.asarray(trace.signals["x"])
    np.testing.assert_allclose(ceilings[:, 0], 1 - np.maximum.accumulate(x), atol=1e-6)
    assert np.asarray(ceilings[:, 1]).tolist() == [np.inf] * 10 + [pytest.approx(x[:11].max() - 2)] * 11
