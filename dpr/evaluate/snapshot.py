"""A problem and a policy as they are now, in a form that later changes in the user's code cannot reach."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpr import rollout
from dpr.errors import InputError, as_input_error
from dpr.evaluate import compiler, purity
from dpr.evaluate.program import Program
from dpr.evaluate.tracer import Tracer
from dpr.policy import brax_checkpoint
from dpr.policy.files import load_policy
from dpr.policy.onnx_graph import Graph
from dpr.policy.policy import Policy
from dpr.problem import Box, Env, Problem, System
from dpr.problem.rule import check_rule
from dpr.types import Action, Observation, Params, PathLike, PyTree, State

type PolicyLike = Policy | PathLike | Callable[[Observation], Action] | None  # or a Flax module, which is callable

_SEALED = (Program, Graph, brax_checkpoint.Network)  # functions that read nothing which could change
_SPARE_ENTRIES = 64  # added to an action, to see which of its entries a plant reads

_fitting: set[str] = set()  # steps that are known to read the whole action


class Snapshot(NamedTuple):
    """Every function in it is a `Program` or comes from a file, so it can key compiled code."""

    problem: Problem
    policy: Policy | None


def thawed(frozen: Policy | None, given: Policy | None) -> Any:
    """A frozen policy's weights with the user's own function, `given.apply`, to hand back in a result."""
    return given and frozen and Policy(given.apply, frozen.params, given.discrete, frozen.example)


def as_policy(policy: PolicyLike) -> Policy | None:
    """A `Policy` from a file's path, a Flax module or a function of the observation."""
    if isinstance(policy, Policy | None):
        return policy
    if isinstance(policy, str | os.PathLike):
        return load_policy(policy)
    if any(base.__module__.startswith("flax.") for base in type(policy).__mro__):
        return Policy.from_flax(policy)  # type: ignore[arg-type]
    if not callable(policy):
        raise InputError(f"expected a dpr.Policy, not a {type(policy).__name__}; wrap it as Policy(apply, params)")
    return Policy(_Fixed(policy), ())


def functions(problem: Problem, policy: Policy | None = None) -> dict[str, Callable[..., PyTree]]:
    """Every function that a run depends on, by a name to show."""
    names = ("init", "step", "signals", "observe", "reward", "done")
    found = {f"the simulator's {name}": getattr(problem.system, name) for name in names}
    predicates = (part.detail for part in problem.spec.walk() if part.op == "function")
    found |= {f"the rule's predicate {number}": function for number, function in enumerate(predicates, 1)}
    found["the policy"] = policy and policy.apply.func
    return {name: function for name, function in found.items() if function is not None}


def freeze(problem: Problem, policy: PolicyLike) -> Snapshot:
    """Trace the user's functions, and check that they are pure and fit each other. Nothing is simulated or compiled."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a dpr.Problem, not a {type(problem).__name__}")
    policy = as_policy(policy)
    if all(isinstance(function, _SEALED) for function in functions(problem, policy).values()):
        return Snapshot(problem, policy)
    compiler.check_version()
    watch, tracer, system = purity.Watch(), Tracer(problem), problem.system
    box, spec = jax.tree.map(_copy, (problem.box, problem.spec))
    env = {name: jax.ShapeDtypeStruct(shape, jnp.result_type(box.low)) for name, shape in box.shapes}

    def init(
        sorted_env: Env, key: jax.Array
    ) -> State:  # tracing sorts a dict, but the user's code sees the box's order
        return system.init({name: sorted_env[name] for name in env}, key)

    def step(state: State, action: Action, sorted_env: Env) -> State:
        return system.step(state, action, {name: sorted_env[name] for name in env})

    with as_input_error(f"init or signals fails on the box {list(env)}", Exception):
        programs = {"init": tracer.system("init", init, env, jax.eval_shape(jax.random.key, 0))}
        state = _strong(programs["init"].shapes)
        programs["signals"] = tracer.system("signals", system.signals, state)
        signals = _as_arrays.eval_shape(programs["signals"].shapes)
    check_rule(spec, system, signals)  # again, since the signals may have changed their types
    action = None
    with as_input_error("the policy does not fit the observation", Exception):
        if system.observe is not None:
            programs["observe"] = tracer.system("observe", system.observe, state)
        if policy is not None:
            policy = _freeze_policy(tracer, policy, _strong(programs.get("observe", programs["init"]).shapes))
            action = _strong(_action.eval_shape(policy, policy.example))
    trouble = "with no policy" if action is None else f"on the policy's action of shape {action.shape}"
    with as_input_error(f"the system fails {trouble}", Exception):
        programs["step"] = tracer.system("step", step, state, action, env)
        if action is not None and programs["step"].fingerprint.operations not in _fitting:
            _check_action(step, state, action, env)
            _fitting.add(programs["step"].fingerprint.operations)
        if system.reward is not None:
            programs["reward"] = tracer.system("reward", system.reward, state, action, state)
        if system.done is not None:
            programs["done"] = tracer.system("done", system.done, state)
        frozen = dataclasses.replace(system, **programs)  # type: ignore[arg-type]
        if any(part.op == "function" for part in spec.walk()):
            spec = tracer.formula(spec, _first_sample.eval_shape(frozen, box, policy))
        purity.check(tracer.traces, watch)
        snapshot = Snapshot(Problem.tree_unflatten(frozen, (box, spec)), policy)
        first_outcome.eval_shape(*snapshot)
    return snapshot


@jax.jit
def first_outcome(problem: Problem, policy: Policy | None) -> rollout.Outcome:
    """One run, to be traced for its types and its errors."""
    return rollout.outcome(problem, policy, jnp.zeros(problem.box.dim), jax.random.key(0))


@functools.partial(jax.jit, static_argnums=0)
def _first_sample(system: System, box: Box, policy: Policy | None) -> dict[str, jax.Array]:
    run = rollout.start(system, policy, box.unpack(box.low), jax.random.key(0))
    return rollout.sample(system, run, run)


@jax.jit
def _as_arrays(signals: Mapping[str, PyTree]) -> dict[str, jax.Array]:
    return {name: jnp.asarray(value) for name, value in signals.items()}


@jax.jit
def _action(policy: Policy, obs: Observation) -> jax.Array:
    return policy(obs)


def _freeze_policy(tracer: Tracer, policy: Policy, obs: Observation) -> Policy:
    # Weights stay arguments, so that new ones need nothing compiled.
    apply, params = jax.tree.map(
        lambda x: jax.device_put(x.copy()) if isinstance(x, np.ndarray) else x, (policy.apply, policy.params)
    )
    if not isinstance(apply.func, _SEALED):
        bound, structure = jax.tree.flatten(apply)

        def call(bound: list[PyTree], params: Params, obs: Observation) -> Action:
            return jax.tree.unflatten(structure, bound)(params, obs)

        program = tracer.function("the policy", apply.func, call, bound, params, obs)
        apply = jax.tree_util.Partial(program, bound)
    return Policy(apply, params, policy.discrete, obs)


def _copy(leaf: PyTree) -> PyTree:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _strong(tree: PyTree) -> PyTree:
    """Shapes with no weak type, such as a Python number has: one step would replace it anyway."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _check_action(step: Callable[..., PyTree], state: State, action: jax.ShapeDtypeStruct, env: PyTree) -> None:
    """Refuse an action of another size than the plant reads.

    JAX clamps an index that is out of range, so the plant would run on. Instead it is traced with spare
    entries in the action, to see which of them it picks.
    """
    if len(action.shape) != 1:
        return
    (size,) = action.shape
    try:
        longer = jax.ShapeDtypeStruct((size + _SPARE_ENTRIES,), action.dtype)
        jaxpr = jax.make_jaxpr(lambda a, s, e: step(s, a, e))(longer, state, env).jaxpr
    except Exception:  # the plant uses the action whole, so a wrong size fails by itself
        return
    uses = [eqn for eqn in jaxpr.eqns if any(var is jaxpr.invars[0] for var in eqn.invars)]
    stops = [eqn.params["limit_indices"][0] for eqn in uses if eqn.primitive.name == "slice"]
    needed = max((stop for stop in stops if stop < size + _SPARE_ENTRIES // 2), default=size)
    if needed > size or (needed < size and len(stops) == len(uses) and max(stops) == needed):
        hint = "; if the outputs are logits, pass discrete=True" if needed == 1 else ""
        raise InputError(f"the policy has {size} output(s), but the system reads {needed}{hint}")


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A function of the observation alone, as a policy with no weights."""

    function: Callable[[Observation], Action]

    def __call__(self, params: Params, obs: Observation) -> Action:
        return self.function(obs)
