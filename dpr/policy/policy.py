"""The `Policy` pytree: a pure function, the weights that a repair may change, and those it may not."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from dpr.errors import InputError
from dpr.policy.head import call_inlined, split_program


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
        self.example = shapes_of(example)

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
        if not self.discrete:
            return outputs
        if outputs.shape[-1:] in ((), (1,)) or jnp.issubdtype(outputs.dtype, jnp.integer):
            raise InputError(f"discrete=True needs two or more real logits, but the policy gives {outputs.dtype} of "
                             f"shape {outputs.shape}: if that is the action already, leave discrete out")  # fmt: skip
        return jnp.argmax(outputs, -1)

    def split(self, obs: Any) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """The output of the last trainable layer, and the fixed function from there to the action.

        That function is any final clip, squash, scale or argmax. Exploration and updates happen before
        it, because a saturated output has no gradient. Several discrete branches give one row of logits each.
        """
        params, observed = jax.tree.leaves(self.params), jax.tree.leaves(obs)
        traced = jax.make_jaxpr(lambda params, obs: self.with_params(params)(obs))(self.params, obs)
        return split_program(
            jax.make_jaxpr(functools.partial(call_inlined, traced))(*params, *observed), params, observed
        )

    def __repr__(self) -> str:
        size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"Policy({size} trainable weights{', discrete' if self.discrete else ''})"


def shapes_of(obs: Any) -> Any:
    """The shapes and types in which a policy gets this observation."""
    return None if obs is None else jax.eval_shape(_as_arrays, _as_arrays(obs) if _is_numbers(obs) else obs)


def _is_numbers(obs: Any) -> bool:
    return isinstance(obs, list) and all(isinstance(item, int | float) for item in obs)


def _as_arrays(obs: Any) -> Any:
    return jnp.asarray(obs, float) if _is_numbers(obs) else jax.tree.map(jnp.asarray, obs)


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
