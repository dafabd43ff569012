"""The `Policy` pytree: a pure function, the weights that a repair may change, and those it may not."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpr.errors import InputError


@jax.tree_util.register_pytree_with_keys_class
class Policy:
    """A deterministic policy, `apply(params, obs) -> action` for one observation.

    With `discrete=True` the outputs are logits and the action is their argmax. A repair changes
    `params` only. Whatever `apply` closes over, or binds with `jax.tree_util.Partial`, stays frozen.
    `example` is an observation, or its shape and dtype; saving as ONNX needs one.

    >>> Policy(lambda gain, obs: -gain * obs, 2.0)(1.5).item()
    -3.0
    """

    def __init__(
        self, apply: Callable[[Any, Any], Any], params: Any, discrete: bool = False, example: Any = None
    ) -> None:
        if not callable(apply):
            raise InputError(f"Policy(apply, params) takes the function first, not a {type(apply).__name__}")
        self.apply = apply if isinstance(apply, jax.tree_util.Partial) else jax.tree_util.Partial(apply)
        self.params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p, float)), params)
        self.discrete = discrete
        self.example = jax.eval_shape(_as_arrays, example)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        shapes, structure = jax.tree.flatten(self.example)
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("apply", "params")]
        return children, (self.discrete, structure, tuple(shapes))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Policy:
        policy: Any = object.__new__(cls)
        policy.apply, policy.params = children
        policy.discrete, structure, shapes = static
        policy.example = jax.tree.unflatten(structure, shapes)
        return policy

    @classmethod
    def from_flax(cls, module: Any, variables: Mapping[str, Any] | None = None, discrete: bool = False) -> Policy:
        """A linen module with its variables, or an nnx module. Only parameters are trainable."""
        if variables is not None:
            variables = variables if "params" in variables else {"params": variables}
            frozen = {name: value for name, value in variables.items() if name != "params"}
            return cls(jax.tree_util.Partial(_Linen(module), frozen), variables["params"], discrete)
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise InputError("a linen module needs its variables: Policy.from_flax(module, variables)")
        graph, params, rest = nnx.split(module, nnx.Param, ...)  # type: ignore[misc]
        return cls(jax.tree_util.Partial(_Nnx(graph), rest), params, discrete)

    def with_params(self, params: Any) -> Policy:
        """The same policy with other trainable weights."""
        return Policy.tree_unflatten(self.tree_flatten_with_keys()[1], (self.apply, params))

    def outputs(self, obs: Any) -> jax.Array:
        """What `apply` returns: the action, or the logits of a discrete policy."""
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(self.apply(self.params, _as_arrays(obs)))

    def __call__(self, obs: Any) -> jax.Array:
        outputs = self.outputs(obs)
        return jnp.argmax(outputs, -1) if self.discrete else outputs

    def split(self, obs: Any) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """The output of the last trainable layer, and the fixed function from there to the action.

        That function is any final clip, squash, scale or argmax. Exploration and updates happen before
        it, because a saturated output has no gradient.
        """
        num_params = len(jax.tree.leaves(self.params))
        with jax.disable_jit():  # inlines jitted calls, so that the layers can be seen
            traced = jax.make_jaxpr(lambda params, obs: self.with_params(params)(obs))(self.params, obs)
        jaxpr, output = traced.jaxpr, traced.jaxpr.outvars[0]
        index, cut = _find_cut(jaxpr, num_params)
        values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        values.update(zip(jaxpr.invars, jax.tree.leaves((self.params, obs)), strict=True))
        _run(jaxpr.eqns[:index], values)

        def head(raw: jax.Array) -> jax.Array:
            return raw if cut is output else _read(_run(jaxpr.eqns[index:], {**values, cut: raw}), output)

        return _read(values, cut), head

    def __repr__(self) -> str:
        size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"Policy({size} trainable weights{', discrete' if self.discrete else ''})"


def _as_arrays(obs: Any) -> Any:
    is_numbers = isinstance(obs, list) and all(isinstance(item, int | float) for item in obs)
    return jnp.asarray(obs, float) if is_numbers else jax.tree.map(jnp.asarray, obs)


def _read(values: dict[Any, Any], var: Any) -> jax.Array:
    return jnp.asarray(var.val) if isinstance(var, core.Literal) else values[var]


def _run(eqns: list[core.JaxprEqn], values: dict[Any, Any]) -> dict[Any, Any]:
    for eqn in eqns:
        args = [var.val if isinstance(var, core.Literal) else values[var] for var in eqn.invars]
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return values


def _find_cut(jaxpr: core.Jaxpr, num_params: int) -> tuple[int, Any]:
    """The earliest value through which alone the weights reach the action, and how many equations precede it."""
    weighted, observed = set(jaxpr.invars[:num_params]), set(jaxpr.invars[num_params:])
    inputs = [{var for var in eqn.invars if not isinstance(var, core.Literal)} for eqn in jaxpr.eqns]
    for eqn, used in zip(jaxpr.eqns, inputs, strict=True):
        for group in (weighted, observed):
            group.update(eqn.outvars if used & group else ())
    index, cut = len(jaxpr.eqns), jaxpr.outvars[0]
    live = set() if isinstance(cut, core.Literal) else {cut}
    for position in reversed(range(len(jaxpr.eqns))):
        if len(live & weighted) == 1 and live & weighted <= observed:
            index, (cut,) = position + 1, live & weighted
        if live.intersection(jaxpr.eqns[position].outvars):
            live = live.difference(jaxpr.eqns[position].outvars) | inputs[position]
    return index, cut


@dataclasses.dataclass(frozen=True)
class _Linen:
    module: Any

    def __call__(self, frozen: Mapping[str, Any], params: Any, obs: Any) -> jax.Array:
        return self.module.apply({**frozen, "params": params}, obs)

    def __hash__(self) -> int:
        return hash(type(self.module))  # a module with a list field is not hashable


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graph: Any

    def __call__(self, frozen: Any, params: Any, obs: Any) -> jax.Array:
        from flax import nnx

        return nnx.merge(self.graph, params, frozen, copy=True)(obs)
