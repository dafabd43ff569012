"""Which of a Brax environment's wrappers are part of a run."""

import copy
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from brax.envs import Env as Environment
from brax.envs import PipelineEnv, State, Wrapper
from brax.envs.wrappers.training import (
    AutoResetWrapper,
    DomainRandomizationVmapWrapper,
    EpisodeWrapper,
    EvalWrapper,
    VmapWrapper,
)

from dpr.errors import InputError
from dpr.types import PyTree

# `EvalWrapper` only collects metrics, and an `EpisodeWrapper` matters only for its `action_repeat`.
_FOR_TRAINING = (AutoResetWrapper, EpisodeWrapper, EvalWrapper, VmapWrapper)


class Stack(NamedTuple):
    """An environment split into its robot and its wrappers."""

    robot: PipelineEnv
    wrappers: tuple[Wrapper, ...]  # those that are kept, innermost first
    hold: int  # the `action_repeat` outside the kept wrappers

    @property
    def stride(self) -> int:
        """The robot's steps in one step of the kept wrappers: the `action_repeat` inside them."""
        return math.prod(layer.action_repeat for layer in self.wrappers if type(layer) is EpisodeWrapper)

    def around(self, robot: PipelineEnv) -> Environment:
        """Copies of the kept wrappers, around another robot."""
        environment: Environment = robot
        for layer in map(copy.copy, self.wrappers):
            layer.env = environment
            environment = _Endless(layer) if type(layer) is EpisodeWrapper else _Checked(layer)
        return environment


def unwrap(environment: Environment) -> Stack:
    """Keep the user's own wrappers and `action_repeat`, drop Brax's other training wrappers, and refuse the rest."""
    kept: list[Wrapper] = []
    hold = 1
    while isinstance(environment, Wrapper):
        kind = type(environment)
        if isinstance(environment, DomainRandomizationVmapWrapper):
            raise _refusal(environment, "it is a batch of different robots; put the factors in the Box instead")
        if isinstance(environment, _FOR_TRAINING) and kind not in _FOR_TRAINING:
            raise _refusal(environment, "it alters one of Brax's training wrappers; pass the environment without it")
        if kind is VmapWrapper and kept:
            raise _refusal(kept[0], "it wraps a batch of environments; wrap a single one with it")
        if kind is EpisodeWrapper and not kept:
            hold *= environment.action_repeat
        elif kind is EpisodeWrapper or kind not in _FOR_TRAINING:
            kept.append(environment)
        environment = environment.env
    if not isinstance(environment, PipelineEnv):
        raise InputError(f"from_brax needs a PipelineEnv, or Wrappers around one, not a {type(environment).__name__}")
    return Stack(environment, tuple(reversed(kept)), hold)


def _refusal(wrapper: Wrapper, reason: str) -> InputError:
    return InputError(f"the wrapper {type(wrapper).__name__} cannot be kept: {reason}")


class _Endless(Wrapper):
    """An `EpisodeWrapper` without its limit on the episode's length."""

    def step(self, state: State, action: jax.Array) -> State:
        state = self.env.step(state, action)
        truncation = state.info["truncation"]
        info = state.info | {"truncation": jnp.zeros_like(truncation)}
        return state.replace(done=jnp.where(truncation > 0, jnp.zeros_like(state.done), state.done), info=info)


class _Checked(Wrapper):
    """Checks that a user's wrapper steps the given robot once, and returns the physics state that results.

    A wrapper that does not could hide a fall by resetting, advance by more than `dt`, or step a robot that lacks the
    box's factors.
    """

    def reset(self, rng: jax.Array) -> State:
        wrapper, inner = self._recorded()
        state = wrapper.reset(rng)
        if not inner.num_resets:
            raise _refusal(wrapper, "its reset does not call self.env.reset, through which the box sets the start")
        return state

    def step(self, state: State, action: jax.Array) -> State:
        wrapper, inner = self._recorded()
        model = self.unwrapped.sys
        state = wrapper.step(state, action)
        if any(used is not model for used in inner.models):
            raise _refusal(wrapper, "it swaps the robot's model; put the factors in the Box instead")
        if [_identities(physics) for physics in inner.results] != [_identities(state.pipeline_state)]:
            raise _refusal(
                wrapper,
                "its step must call self.env.step once and return that pipeline_state; "
                "use action_repeat to skip frames, and leave out resets",
            )
        return state

    def _recorded(self) -> tuple[Wrapper, "_Recorder"]:
        wrapper = copy.copy(self.env)
        wrapper.env = _Recorder(wrapper.env)
        return wrapper, wrapper.env


class _Recorder(Wrapper):
    """Records the resets and steps of an environment while one call is traced."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self.num_resets = 0
        self.models: list[PyTree] = []
        self.results: list[PyTree] = []

    def reset(self, rng: jax.Array) -> State:
        self.num_resets += 1
        return self.env.reset(rng)

    def step(self, state: State, action: jax.Array) -> State:
        self.models.append(self.unwrapped.sys)
        state = self.env.step(state, action)
        self.results.append(state.pipeline_state)
        return state


def _identities(tree: PyTree) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(tree)]
