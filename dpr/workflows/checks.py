"""Turning what a user passes into what the pure layer takes, or into a clear error."""

import dataclasses
import functools
import numbers
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpr import loop
from dpr.config import Config
from dpr.errors import InputError, one_line
from dpr.falsification import as_method
from dpr.policy.files import load_policy
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem, System
from dpr.repair.demonstrations import Demonstrations
from dpr.rollout import decide, judge, rollout


def as_key(key: Any) -> jax.Array:
    """A typed key from a typed key, a raw one or a seed."""
    if isinstance(key, numbers.Integral):
        return jax.random.key(int(key))
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or shape:
        raise InputError(f"the first argument must be one JAX random key or a seed, not a {type(key).__name__}")
    return key


def positive(name: str, value: Any, kind: type = numbers.Integral) -> None:
    if not isinstance(value, kind) or not value > 0:  # type: ignore[operator]
        raise InputError(f"{name} must be a positive {'integer' if kind is numbers.Integral else 'number'}: {value!r}")


def as_policy(problem: Problem, policy: Any) -> Policy | None:
    """Check that the policy and the problem fit each other. Nothing is simulated."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a dpr.Problem, not a {type(problem).__name__}")
    if isinstance(policy, str | os.PathLike):
        policy = load_policy(policy)
    elif any(base.__module__.startswith("flax.") for base in type(policy).__mro__):
        policy = Policy.from_flax(policy)
    elif callable(policy) and not isinstance(policy, Policy):
        policy = Policy(_Fixed(policy), ())
    elif not isinstance(policy, Policy | None):
        raise InputError(f"expected a dpr.Policy, not a {type(policy).__name__}; wrap it as Policy(apply, params)")
    doing = "the policy does not fit the observation"
    try:
        decision = _first_decision.eval_shape(problem, policy)
        doing = "the system fails with no policy"
        if policy is not None:
            doing = f"the system fails on the policy's action of shape {decision.action.shape}"
            _check_action(problem.system, jax.tree.structure(problem.box), decision.action.shape, decision.action.dtype)
        _judged.eval_shape(problem, policy)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{doing}: {one_line(error)}") from error
    return policy and Policy(policy.apply, policy.params, policy.discrete, decision.obs)


def as_trainable(problem: Problem, policy: Any) -> Policy:
    checked = as_policy(problem, policy)
    if checked is None or not jax.tree.leaves(checked.params):
        raise InputError("there are no weights to change: pass a Policy(apply, params), a Flax module or a file")
    if not jnp.issubdtype(_first_decision.eval_shape(problem, checked).raw.dtype, jnp.floating):
        raise InputError("the policy has no real-valued output to explore around; return logits, with discrete=True")
    return checked


def as_config(problem: Problem, policy: Policy, config: Config | None, settings: dict[str, Any]) -> Config:
    """With its sizes filled in, and its traced fields as checked floats, so that 0 and 0.0 compile alike."""
    config = loop.sized(problem, policy, (config or Config()).replace(**settings))
    as_method(config.search)
    floats = {}
    for name in (field.name for field in dataclasses.fields(config) if not field.metadata.get("static")):
        value, is_scale = getattr(config, name), name in ("noise", "temperature", "max_step", "budget")
        if np.ndim(value) or isinstance(value, str) or not (value > 0 if is_scale else value >= 0):
            raise InputError(f"{name} must be a number {'above' if is_scale else 'of at least'} 0, not {value!r}")
        floats[name] = np.asarray(value, jnp.result_type(float))
    if config.gradient == "simulator":
        if not jnp.issubdtype(_first_decision.eval_shape(problem, policy).action.dtype, jnp.floating):
            raise InputError("gradient='simulator' needs a continuous action")
        try:
            jax.eval_shape(jax.grad(lambda params: _judged(problem, policy.with_params(params)).score), policy.params)
        except Exception as error:
            raise InputError(f"gradient='simulator' needs a reverse-mode gradient: {one_line(error)}") from error
    return config.replace(**floats)


def as_demonstrations(problem: Problem, policy: Policy, given: Demonstrations | None) -> Demonstrations | None:
    if given is None:
        return None
    first, leading = _first_decision.eval_shape(problem, policy), (len(given.actions), problem.system.num_decisions)

    def convert(like: Any, value: Any) -> jax.Array:
        if np.shape(value) != (*leading, *like.shape) or not np.isfinite(value).all():
            raise InputError(
                f"demonstrations need finite arrays of shape {(*leading, *like.shape)}, not {np.shape(value)}"
            )
        return jnp.asarray(value, like.dtype)

    is_live = np.ones(leading, bool) if given.is_live is None else given.is_live
    likes = (first.obs, first.action, jax.ShapeDtypeStruct((), bool))
    values = jnp.stack([problem.box.pack({name: x[i] for name, x in given.env.items()}) for i in range(leading[0])])
    arrays = jax.tree.map(convert, likes, (given.observations, given.actions, is_live))
    return Demonstrations(problem.box.unpack(values), *arrays)


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A function of the observation alone, as a policy with no weights."""

    function: Any

    def __call__(self, params: Any, obs: Any) -> Any:
        return self.function(obs)


@jax.jit
def _first_decision(problem: Problem, policy: Policy | None) -> Any:
    return decide(problem.system, policy, problem.system.init(problem.box.unpack(problem.box.low), jax.random.key(0)))


@jax.jit
def _judged(problem: Problem, policy: Policy | None) -> Any:
    return judge(problem, rollout(problem.system, policy, problem.box.unpack(problem.box.low), jax.random.key(0)))


@functools.lru_cache(64)
def _check_action(system: System, box_structure: Any, shape: tuple[int, ...], dtype: Any) -> None:
    """Refuse an action of another size than the plant reads.

    JAX clamps an index that is out of range, so the plant would run on. Instead it is traced with spare
    entries in the action, to see which of them it picks.
    """
    if len(shape) != 1:
        return
    size, box = shape[0], jax.tree.unflatten(box_structure, [None, None])
    box.low = box.high = np.zeros(box.dim, jnp.result_type(float))

    def step(box: Box, action: jax.Array) -> Any:
        env = box.unpack(box.low)
        return system.step(system.init(env, jax.random.key(0)), action, env)

    try:
        jaxpr = jax.make_jaxpr(step)(box, jax.ShapeDtypeStruct((size + 64,), dtype)).jaxpr
    except Exception:  # the plant uses the action whole, so a wrong size fails by itself
        return
    uses = [eqn for eqn in jaxpr.eqns if any(var is jaxpr.invars[-1] for var in eqn.invars)]
    stops = [eqn.params["limit_indices"][0] for eqn in uses if eqn.primitive.name == "slice"]
    needed = max((stop for stop in stops if stop < size + 32), default=size)
    if needed > size or (needed < size and len(stops) == len(uses) and max(stops) == needed):
        hint = "; if the outputs are logits, pass discrete=True" if needed == 1 else ""
        raise InputError(f"the policy has {size} output(s), but the system reads {needed}{hint}")
