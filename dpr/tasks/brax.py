"""A Brax environment as a `System`."""

import contextlib
import copy
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr.errors import InputError, one_line, unknown_name
from dpr.problem import Env, System


class BraxState(NamedTuple):
    physics: Any  # the pipeline state
    obs: Any
    reward: jax.Array
    done: jax.Array
    extras: Any  # the environment's metrics and info
    phase: jax.Array  # for how many steps the action has been repeated; 0 when a decision is due


def from_brax(
    environment: Any, horizon: int, *, backend: str = "mjx", action_repeat: int = 1, **options: Any
) -> System:
    """Wrap a Brax environment, given by name or as an object.

    `action_repeat` and the user's own wrappers are kept; auto-reset, batching and episode limits are left out.
    `horizon` counts steps of the unwrapped environment, as Brax's `episode_length` does.

    The box may set the start with `q` and `qd`, or with a joint's name and that name plus `_velocity`; the rest
    comes from the environment's own reset. `mass`, `friction`, `gravity`, `gear` and `damping` are factors on the
    model's values. Signals are `q`, `qd`, the joints by name, and each link's `<link>_x`, `_y` and `_z`.
    """
    with contextlib.redirect_stdout(None):  # MJX prints that its optional Warp back end is missing
        import mujoco
        from brax import envs

        from dpr.tasks.brax_model import FACTORS, fit_mass_series, scaled
        from dpr.tasks.brax_wrappers import take_apart

    for name, count in (("horizon", horizon), ("action_repeat", action_repeat)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise InputError(f"{name} counts steps and must be a positive integer, not {count!r}")
    if isinstance(environment, str):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Brax System")  # it recommends MJX, which is the default here
                environment = envs.get_environment(environment, backend=backend, **options)
        except KeyError:
            raise InputError(f"unknown Brax environment '{environment}'") from None
    elif options:
        raise InputError(f"{', '.join(options)} cannot change an environment object; pass it to the constructor")
    stack = take_apart(environment)
    base, model, hold = stack.robot, stack.robot.sys.mj_model, stack.hold * action_repeat
    starts: dict[str, tuple[int, Any]] = {"q": (0, slice(None)), "qd": (1, slice(None))}
    for joint in map(model.joint, range(model.njnt)):
        if joint.name and joint.type[0] in (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value):
            starts |= {joint.name: (0, int(joint.qposadr[0])), f"{joint.name}_velocity": (1, int(joint.dofadr[0]))}

    series = fit_mass_series(model)

    def configured(env: Env) -> Any:
        """A copy of the robot, with the box's factors."""
        for name in env.keys() - starts.keys() - FACTORS.keys():
            raise unknown_name("condition", name, [*starts, *FACTORS])
        changed = copy.copy(base)
        changed.sys = scaled(base.sys, series, {name: env[name] for name in env.keys() & FACTORS.keys()})
        return changed

    def init(env: Env, key: jax.Array) -> BraxState:
        changed = configured(env)

        def pipeline_init(q: jax.Array, qd: jax.Array, *args: Any, **kwargs: Any) -> Any:
            start = [jnp.asarray(q), jnp.asarray(qd)]
            for name in (name for name in starts if name in env):
                start[starts[name][0]] = start[starts[name][0]].at[starts[name][1]].set(env[name])
            return type(base).pipeline_init(changed, *start, *args, **kwargs)

        changed.pipeline_init = pipeline_init  # so that the environment's own reset works out the observation
        return _packed(stack.around(changed).reset(key), jnp.zeros((), int))

    def step(state: BraxState, action: jax.Array, env: Env) -> BraxState:
        if jnp.size(action) != (size := environment.action_size):
            raise InputError(f"the policy has {jnp.size(action)} output(s), but the robot takes {size}")
        state = jax.tree.map(lambda leaf: leaf, state)  # new containers, because Brax updates its dicts in place
        before = envs.State(state.physics, state.obs, state.reward, state.done, *state.extras)
        return _packed(stack.around(configured(env)).step(before, action.reshape(-1)), (state.phase + 1) % hold)

    def signals(state: BraxState) -> Mapping[str, jax.Array]:
        joints, places = (state.physics.q, state.physics.qd), state.physics.x.pos
        links = {
            f"{name}_{axis}": places[i, j] for i, name in enumerate(base.sys.link_names) for j, axis in enumerate("xyz")
        }
        return links | {name: joints[part][index] for name, (part, index) in starts.items()}

    if stack.wrappers:  # trace one step, so that a wrapper that cannot be kept is refused now
        try:
            jax.eval_shape(lambda: step(init({}, jax.random.key(0)), jnp.zeros(environment.action_size), {}))
        except InputError:
            raise
        except Exception as error:
            names = ", ".join(type(layer).__name__ for layer in stack.wrappers)
            raise InputError(f"a step through the wrappers {names} fails: {one_line(error)}") from error

    return System(
        init=init,
        step=step,
        signals=signals,
        dt=stack.stride * float(f"{float(base.dt):.6g}"),  # Brax keeps its time step in float32
        horizon=-(-horizon // stack.stride),
        observe=lambda state: state.obs,
        reward=lambda state, action, following: following.reward,
        done=lambda state: (state.done > 0) & (state.phase == 0),  # Brax reads `done` after the last repeat
        hold=hold,
    )


def _packed(state: Any, phase: jax.Array) -> BraxState:
    reward, done = jnp.asarray(state.reward, float), jnp.asarray(state.done, float)
    return BraxState(state.pipeline_state, state.obs, reward, done, (state.metrics, state.info), phase)
