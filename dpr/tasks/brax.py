"""A Brax environment as a `System`."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpr.errors import InputError, unknown_name
from dpr.problem import Env, System

_MASS = {"mjx": ("body_mass", "body_inertia"), "brax": ("link.inertia.mass", "link.inertia.i")}
_FIELDS: dict[
    str, Mapping[str, tuple[str, ...]]
] = {  # the fields that each parameter multiplies: MJX reads MuJoCo's, and the other back ends Brax's
    "mass": _MASS,
    "friction": {"mjx": ("geom_friction", "pair_friction"), "brax": ("geom_friction", "pair_friction")},
    "gravity": {"mjx": ("opt.gravity",), "brax": ("gravity",)},
    "gear": {"mjx": ("actuator_gear",), "brax": ("actuator.gear",)},
    "damping": {"mjx": ("dof_damping",), "brax": ("dof.damping",)},
}


class BraxState(NamedTuple):
    physics: Any  # the pipeline state
    obs: Any
    reward: jax.Array
    done: jax.Array
    extras: Any  # the environment's metrics and info


def from_brax(environment: Any, horizon: int, *, backend: str = "mjx", **options: Any) -> System:
    """Wrap a Brax environment, given by name or as an object. Its wrappers, and so auto-reset, are left out.

    The box may set the start with `q` and `qd`, or with a joint's name and that name plus `_velocity`; the rest
    comes from the environment's own reset. `mass`, `friction`, `gravity`, `gear` and `damping` are factors on the
    model's values. Signals are `q`, `qd`, the joints by name, and each link's `<link>_x`, `_y` and `_z`.
    """
    with contextlib.redirect_stdout(None):  # MJX prints that its optional Warp back end is missing
        import mujoco
        from brax import envs

    if isinstance(environment, str):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Brax System")  # it recommends MJX, which is the default here
                environment = envs.get_environment(environment, backend=backend, **options)
        except KeyError:
            raise InputError(f"unknown Brax environment '{environment}'") from None
    base = environment.unwrapped
    model, family = base.sys.mj_model, "mjx" if base.backend == "mjx" else "brax"
    starts: dict[str, tuple[int, Any]] = {"q": (0, slice(None)), "qd": (1, slice(None))}
    for joint in map(model.joint, range(model.njnt)):
        if joint.name and joint.type[0] in (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value):
            starts |= {joint.name: (0, int(joint.qposadr[0])), f"{joint.name}_velocity": (1, int(joint.dofadr[0]))}

    def configured(env: Env) -> Any:
        for name in env.keys() - starts.keys() - _FIELDS.keys():
            raise unknown_name("condition", name, [*starts, *_FIELDS])
        changed = copy.copy(base)
        for name in sorted(env.keys() & _FIELDS.keys()):
            if env[name].ndim:
                raise InputError(f"'{name}' is one factor on the model's values, not an array")
            for field in _FIELDS[name][family]:
                changed.sys = changed.sys.tree_replace({field: env[name] * operator.attrgetter(field)(changed.sys)})
        return changed

    def init(env: Env, key: jax.Array) -> BraxState:
        changed = configured(env)

        def pipeline_init(q: jax.Array, qd: jax.Array, *args: Any, **kwargs: Any) -> Any:
            start = [jnp.asarray(q), jnp.asarray(qd)]
            for name in (name for name in starts if name in env):
                start[starts[name][0]] = start[starts[name][0]].at[starts[name][1]].set(env[name])
            return type(base).pipeline_init(changed, *start, *args, **kwargs)

        changed.pipeline_init = pipeline_init  # so that the environment's own reset works out the observation
        return _packed(changed.reset(key))

    def step(state: BraxState, action: jax.Array, env: Env) -> BraxState:
        if jnp.size(action) != base.action_size:
            raise InputError(f"the policy has {jnp.size(action)} output(s), but the robot takes {base.action_size}")
        metrics, info = (dict(part) for part in state.extras)
        before = envs.State(state.physics, state.obs, state.reward, state.done, metrics, info)
        return _packed(configured(env).step(before, action.reshape(-1)))

    def signals(state: BraxState) -> Mapping[str, jax.Array]:
        joints, places = (state.physics.q, state.physics.qd), state.physics.x.pos
        links = {
            f"{name}_{axis}": places[i, j] for i, name in enumerate(base.sys.link_names) for j, axis in enumerate("xyz")
        }
        return links | {name: joints[part][index] for name, (part, index) in starts.items()}

    return System(
        init=init,
        step=step,
        signals=signals,
        dt=float(f"{float(base.dt):.6g}"),  # Brax keeps its time step in float32
        horizon=horizon,
        observe=lambda state: state.obs,
        reward=lambda state, action, following: following.reward,
        done=lambda state: state.done > 0,
    )


def _packed(state: Any) -> BraxState:
    reward, done = jnp.asarray(state.reward, float), jnp.asarray(state.done, float)
    return BraxState(state.pipeline_state, state.obs, reward, done, (state.metrics, state.info))
