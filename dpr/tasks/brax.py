"""A Brax environment as a `System`."""

import contextlib
import copy
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr.errors import InputError, as_input_error, unknown_name
from dpr.problem import Env, System
from dpr.problem.system import check_steps
from dpr.types import Observation, PyTree

if TYPE_CHECKING:
    from brax import envs


class BraxState(NamedTuple):
    physics: PyTree  # the pipeline state
    obs: Observation
    reward: jax.Array
    done: jax.Array
    extras: PyTree  # the environment's metrics and info
    phase: jax.Array  # for how many steps the action has been repeated; 0 when a decision is due


def from_brax(
    environment: "str | envs.Env", horizon: int, *, backend: str = "mjx", action_repeat: int = 1, **options: Any
) -> System:
    """Wrap a Brax environment as a `System`.

    `action_repeat` and the user's own wrappers are kept. Auto-reset, batching and episode limits are left out.

    The box may set the start with `q` and `qd`, or with a joint's name and that name plus `_velocity`. The rest of the
    start comes from the environment's own reset. The conditions `mass`, `friction`, `gravity`, `gear` and `damping` are
    factors on the model's values.

    Args:
        environment: The name of a Brax environment, or an environment object.
        horizon: The number of steps of the unwrapped environment, as in Brax's `episode_length`.
        backend: Brax's physics back end, for an environment given by name.
        action_repeat: The number of steps for which each action is held, on top of any repeat in the environment.
        **options: Further arguments of the constructor, for an environment given by name.

    Returns:
        A system whose signals are `q`, `qd`, the joints by name, and each link's `<link>_x`, `_y` and `_z`.

    Raises:
        InputError: If the name is unknown, or a wrapper cannot be kept.

    Example:
        >>> import dpr
        >>> robot = dpr.from_brax("inverted_pendulum", horizon=250, action_repeat=2)
        >>> robot.dt, robot.num_decisions
        (0.04, 125)
    """
    with contextlib.redirect_stdout(None):  # MJX prints that its optional Warp back end is missing
        import mujoco
        from brax import envs

        from dpr.tasks.brax_model import FACTORS, fit_mass_series, scaled
        from dpr.tasks.brax_wrappers import unwrap

    check_steps("horizon", horizon)
    check_steps("action_repeat", action_repeat)
    if isinstance(environment, str):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Brax System")  # it recommends MJX, which is the default here
                environment = envs.get_environment(environment, backend=backend, **options)
        except KeyError:
            raise InputError(f"unknown Brax environment '{environment}'") from None
    elif options:
        raise InputError(f"{', '.join(options)} cannot change an environment object; pass it to the constructor")
    stack = unwrap(environment)
    base, model, hold = stack.robot, stack.robot.sys.mj_model, stack.hold * action_repeat
    num_actions = environment.action_size  # type: ignore[union-attr]
    # For each name that can set the start: 0 for positions or 1 for velocities, and its index in that array.
    starts: dict[str, tuple[int, int | slice]] = {"q": (0, slice(None)), "qd": (1, slice(None))}
    for joint in map(model.joint, range(model.njnt)):
        if joint.name and joint.type[0] in (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value):
            starts |= {joint.name: (0, int(joint.qposadr[0])), f"{joint.name}_velocity": (1, int(joint.dofadr[0]))}

    series = fit_mass_series(model)

    def configured(env: Env) -> envs.PipelineEnv:
        """A copy of the robot, with the box's factors."""
        for name in env.keys() - starts.keys() - FACTORS.keys():
            raise unknown_name("condition", name, [*starts, *FACTORS])
        changed = copy.copy(base)
        changed.sys = scaled(base.sys, series, {name: env[name] for name in env.keys() & FACTORS.keys()})
        return changed

    def init(env: Env, key: jax.Array) -> BraxState:
        changed = configured(env)

        def pipeline_init(q: jax.Array, qd: jax.Array, *args: PyTree, **kwargs: PyTree) -> PyTree:
            start = [jnp.asarray(q), jnp.asarray(qd)]
            for name in (name for name in starts if name in env):
                start[starts[name][0]] = start[starts[name][0]].at[starts[name][1]].set(env[name])
            return type(base).pipeline_init(changed, *start, *args, **kwargs)

        changed.pipeline_init = pipeline_init  # so that the environment's own reset works out the observation
        return _packed(stack.around(changed).reset(key), jnp.zeros((), int))

    def step(state: BraxState, action: jax.Array, env: Env) -> BraxState:
        if jnp.size(action) != num_actions:
            raise InputError(f"the policy has {jnp.size(action)} output(s), but the robot takes {num_actions}")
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
        names = ", ".join(type(layer).__name__ for layer in stack.wrappers)
        with as_input_error(f"a step through the wrappers {names} fails", Exception):
            jax.eval_shape(lambda: step(init({}, jax.random.key(0)), jnp.zeros(num_actions), {}))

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


def _packed(state: "envs.State", phase: jax.Array) -> BraxState:
    reward, done = jnp.asarray(state.reward, float), jnp.asarray(state.done, float)
    return BraxState(state.pipeline_state, state.obs, reward, done, (state.metrics, state.info), phase)
