"""`budget` is a hard cap on the rollouts that the simulator really makes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from benchmarks.loop import counting
from dpr.evaluate import shares
from tests import toys

KEY = jax.random.key(0)
FRUGAL = dpr.Config(budget=2000)
GRID = np.meshgrid(np.linspace(0, 0.5, 99), np.linspace(0, 1.5, 99))


def run(evaluator, params, count):
    return evaluator.run(params, jnp.full((count, evaluator.problem.box.dim), 0.5), jnp.zeros((count, 2), jnp.uint32))


@dataclasses.dataclass(frozen=True)
class Greedy:
    """A repair that takes no notice of the budget."""

    def step(self, key, state, evaluator, evidence):
        evaluator = evaluator.scan(lambda e, *_: (run(e, evidence.params, 100)[0], None, None), None, 4)[0]
        return state, evaluator, jax.tree.map(lambda w: 1.1 * w, evidence.params)


@dataclasses.dataclass(frozen=True)
class Oversized:
    def step(self, key, state, evaluator, evidence):
        evaluator, runs = run(evaluator, evidence.params, 4096)
        return state, evaluator, dpr.parts.Findings(runs)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_an_evaluator_refuses_the_batch_that_passes_its_limit_and_every_later_one(transform):
    (problem, policy), calls = toys.cart(), []

    @transform
    def batches(evaluator):
        scores = []
        for count in (200, 101, 1):
            evaluator, runs = run(evaluator, policy.params, count)
            scores.append(runs.score.min())
        return evaluator, scores

    evaluator, scores = batches(dpr.Evaluator.of(counting(problem, calls), policy).with_budget(300))
    jax.effects_barrier()
    assert scores == [pytest.approx(1 - toys.cart_peak(policy, 0.25, 0.75), abs=1e-5), np.inf, np.inf]
    assert evaluator.has_refused and evaluator.count == sum(calls) == 200


@pytest.mark.parametrize("budget", [255, -1, np.nan, "2000", [2000]], ids=repr)
def test_a_budget_that_cannot_work_is_refused(budget):
    with pytest.raises(dpr.InputError, match="budget must be a plain number from 256"):
        dpr.refine(0, *toys.cart(), budget=budget)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "limit", "prove"), [(2000, 1.0, False), (2000, 0.55, False), (shares.LEAST_BUDGET, 0.55, True)]
)
def test_a_call_keeps_to_its_budget_and_says_what_that_supports(budget, limit, prove):
    (problem, policy), calls = toys.cart(limit=limit), []
    result = dpr.refine(0, counting(problem, calls), policy, budget=budget, prove=prove)
    jax.effects_barrier()
    assert budget / 2 < sum(calls) == result.num_rollouts <= budget and result.counterexamples
    assert f"{result.harm.failure_bound:.2g}" in repr(result)
    if limit == 1:
        assert result.status == "repaired" and toys.cart_peak(result.policy, *GRID).max() <= 1
        assert result.harm.failure_bound == pytest.approx(1 - 0.01 ** (1 / result.harm.box.samples))
    else:  # the first step cannot be steered
        assert not result.status.is_clean and result.remaining and "raise budget" in repr(result)


@pytest.mark.slow
def test_a_part_cannot_overspend_under_jit_and_vmap():
    problem, policy = toys.cart(limit=0.55)
    ending = problem.replace(system=dataclasses.replace(problem.system, done=lambda state: state["x"] > 0.9))
    algorithm = dpr.refinement(repair=Greedy(), method="halton", budget=3000, rounds=16)
    states, _ = jax.jit(jax.vmap(lambda key: algorithm.run(key, ending, policy)))(jax.random.split(KEY, 2))
    assert (states.round < 16).all() and (states.num_rollouts > 2000).all()
    assert (states.num_rollouts <= 3000 * (1 - shares.OUTSIDE_LOOP)).all()


@pytest.mark.slow
def test_a_search_that_was_refused_is_not_a_clean_one():
    result = dpr.refine(0, *toys.cart(limit=2.0), search=Oversized(), budget=2000)
    assert result.status == "not repaired" and result.num_rollouts <= 2000 and "raise budget" in repr(result)


def test_near_misses_do_not_displace_a_known_failure_from_a_small_set_of_cases():
    problem, policy = toys.cart(limit=1.17)  # only a corner fails
    evaluator, evidence = dpr.Evaluator.of(problem, policy), dpr.loop.init(KEY, problem, policy, FRUGAL).evidence
    assert evidence.lowest > 0
    for points in (np.ones((4, 6)), np.random.default_rng(0).uniform(0, 0.5, (64, 6))):
        runs = evaluator.run(policy.params, points, np.zeros((len(points), 2), np.uint32))[1]
        evidence = evidence.including(evaluator, runs)[1]
        assert evidence.lowest < 0 and (evidence.scores[evidence.cases.is_in_box] < 0).sum() == 1
