"""Refusing a function whose result depends on more than its arguments and constants.

A trace calls the function once. A number drawn from NumPy, or a count of calls, would keep that one value at every
step of every run, so dpr would judge another simulator than the user's.
"""

import gc
import random
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dpr.errors import InputError
from dpr.evaluate.program import Program

Generator = np.random.Generator | np.random.RandomState | random.Random

_REMEDY = (
    "JAX traces it only once, so every step of every run would get the same value. Keep what changes in the state. "
    "For noise, keep the key that init(env, key) gets there, and draw with jax.random.split and jax.random.normal"
)
_CONFIRMATIONS = 3  # traces in a row in which a generator has to move, since another thread may be what moves it
_PAUSE = 0.02  # seconds without tracing, in which it must not move

_generators: list[Generator] = []  # all that there were when a program was last checked
_checked: set[tuple[str, str, object]] = set()


class Traced(NamedTuple):
    name: str  # for messages
    function: Callable[..., object]  # the user's
    program: Program
    again: Callable[[], Program]  # traces it once more


class Watch:
    """Notes the state of random generators, by default all that are known, to tell later which were drawn from."""

    def __init__(self, generators: Iterable[Generator] | None = None) -> None:
        self.states = [(rng, _state(rng)) for rng in (_generators if generators is None else generators)]

    def moved(self) -> list[Generator]:
        return [rng for rng, state in self.states if _state(rng) != state]


def check(traces: list[Traced], watch: Watch) -> None:
    """Trace again whatever is new, or everything if a generator has moved since `watch` began.

    Comparing two traces is not enough: `if np.random.rand() < 0.01` nearly always takes the same branch.
    """
    suspects = traces if watch.moved() else [traced for traced in traces if _key(traced) not in _checked]
    if suspects:
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        found = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        _generators[:] = [rng for rng in found if not isinstance(rng, random.SystemRandom)]  # which has no state
    for traced in suspects:
        watch = Watch()
        is_repeatable = traced.again().fingerprint[:2] == traced.program.fingerprint[:2]
        if drawn := _drawn_by(traced, watch.moved()):
            library = "Python" if isinstance(drawn[0], random.Random) else "NumPy"
            raise InputError(f"{traced.name} draws from {library}'s random generator. {_REMEDY}")
        if not is_repeatable:
            raise InputError(f"{traced.name} differs from call to call, by hidden randomness or state. {_REMEDY}")
        _checked.add(_key(traced))


def _drawn_by(traced: Traced, generators: list[Generator]) -> list[Generator]:
    """Those of the generators that move whenever the function is traced, and only then."""
    for _ in range(_CONFIRMATIONS):
        if not generators:
            break
        idle = Watch(generators)
        time.sleep(_PAUSE)
        busy = Watch(rng for rng in generators if rng not in idle.moved())
        traced.again()
        generators = busy.moved()
    return generators


def _key(traced: Traced) -> tuple[str, str, object]:
    fingerprint = traced.program.fingerprint
    return fingerprint.operations, fingerprint.constants, getattr(traced.function, "__code__", None)


def _state(rng: Generator) -> object:
    if isinstance(rng, random.Random):
        return rng.getstate()
    state = rng.bit_generator.state if isinstance(rng, np.random.Generator) else rng.get_state(legacy=False)
    return _comparable(state)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
