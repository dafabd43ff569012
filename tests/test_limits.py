"""Sizes far beyond real use are refused before any work is done."""

import dataclasses
import itertools

import pytest

import dpr
from tests import toys

HUGE = 10**12
CALLS = {
    "budget of a search": lambda *cart: dpr.falsify(0, *cart, HUGE),
    "budget of a repair": lambda *cart: dpr.refine(0, *cart, budget=HUGE),
    "samples of a verdict": lambda *cart: dpr.verify(0, *cart, samples=HUGE),
    "samples of a repair": lambda *cart: dpr.refine(0, *cart, samples=HUGE),
    "samples of a sweep": lambda *cart: dpr.sweep(*cart, samples=HUGE),
    "seeds": lambda *cart: dpr.sweep(*cart, HUGE),
    "endless seeds": lambda *cart: dpr.sweep(*cart, itertools.count()),
    "settings": lambda *cart: dpr.sweep(*cart, entropy=range(HUGE)),
    "updates": lambda problem, policy: dpr.train(0, problem.system, problem.box, policy, HUGE),
    "traces": lambda problem, policy: dpr.refine(
        0, problem.replace(system=dataclasses.replace(problem.system, horizon=10**7)), policy, chunk=10**5
    ),
    **{
        name: lambda *cart, name=name: dpr.refine(0, *cart, **{name: HUGE})
        for name in ("rounds", "groups", "group_size", "sample", "screen", "chunk")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_an_absurd_size_is_refused_with_its_limit(name):
    with pytest.raises(dpr.InputError, match="limit of [0-9]"):
        CALLS[name](*toys.cart())
