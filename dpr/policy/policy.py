"""The `Policy` pytree: a pure function, the weights that a repair may change, and those it may not."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from dpr.errors import InputError
from dpr.policy.head import Head, call_inlined, split_program
from dpr.types import Action, Observation, Params, PyTree

if TYPE_CHECKING:
    from flax import linen, nnx


@jax.tree_util.register_pytree_with_keys_class
class Policy:
    """A deterministic policy: a pure function of its weights and of one observation. Call it to get the action.

    A policy is a pytree, and its arguments are kept as attributes.

    Args:
        apply: `(params, obs) -> action`. Whatever it closes over, or binds with `jax.tree_util.Partial`, is frozen.
        params: The trainable weights, as any pytree. They are all that a repair changes.
        discrete: Whether `apply` returns logits, whose argmax is the action.
        example: An observation, or its shapes and types. Saving as ONNX needs one.

    Example:
        >>> import dpr
        >>> policy = dpr.Policy(lambda gain, obs: -gain * obs, 2.0)
        >>> policy(1.5).item()
        -3.0
    """

    def __init__(
        self,
        apply: Callable[[Params, Observation], Action],
        params: Params,
        discrete: bool = False,
        example: Observation = None,
    ) -> None:
        if not callable(apply):
            raise InputError(f"Policy(apply, params) takes the function first, not a {type(apply).__name__}")
        self.apply = apply if isinstance(apply, jax.tree_util.Partial) else jax.tree_util.Partial(apply)
        self.params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p, float)), params)
        self.discrete = discrete
        self.example = shapes_of(example)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], tuple]:
        shapes, structure = jax.tree.flatten(self.example)
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("apply", "params")]
        return children, (self.discrete, structure, tuple(shapes))

    @classmethod
    def tree_unflatten(cls, static: tuple, children: tuple[jax.tree_util.Partial, Params]) -> Policy:
        policy = object.__new__(cls)
        policy.apply, policy.params = children
        policy.discrete, structure, shapes = static
        policy.example = jax.tree.unflatten(structure, shapes)
        return policy

    @classmethod
    def from_flax(
        cls, module: linen.Module | nnx.Module, variables: Mapping[str, PyTree] | None = None, discrete: bool = False
    ) -> Policy:
        """Make a policy from a Flax module. Its parameters are trainable, and its other variables are frozen.

        Args:
            module: A linen or nnx module that takes one observation.
            variables: The variables of a linen module, or only its parameters. An nnx module needs none.
            discrete: Whether the module returns logits, whose argmax is the action.

        Returns:
            The policy.

        Example:
            >>> import dpr, flax.linen as nn, numpy as np
            >>> dpr.Policy.from_flax(nn.Dense(2), {"params": {"kernel": np.ones((3, 2)), "bias": np.zeros(2)}})
            Policy(8 trainable weights)
        """
        if variables is not None:
            variables = variables if "params" in variables else {"params": variables}
            frozen = {name: value for name, value in variables.items() if name != "params"}
            return cls(jax.tree_util.Partial(_Linen(module), frozen), variables["params"], discrete)
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise InputError("a linen module needs its variables: Policy.from_flax(module, variables)")
        graph, params, rest = nnx.split(module, nnx.Param, ...)  # type: ignore[misc]
        return cls(jax.tree_util.Partial(_Nnx(graph), rest), params, discrete)

    def with_params(self, params: Params) -> Policy:
        """Replace the trainable weights.

        Args:
            params: New weights, with the structure of the old ones. They may be traced.

        Returns:
            A new policy with the same function.

        Example:
            >>> import dpr
            >>> dpr.Policy(lambda gain, obs: -gain * obs, 2.0).with_params(4.0)(1.5).item()
            -6.0
        """
        return Policy.tree_unflatten(self.tree_flatten_with_keys()[1], (self.apply, params))

    def outputs(self, obs: Observation) -> jax.Array:
        """Evaluate `apply`, without the argmax of a discrete policy.

        Args:
            obs: One observation.

        Returns:
            The action, or the logits of a discrete policy.

        Example:
            >>> import dpr
            >>> dpr.Policy(lambda gain, obs: gain * obs, 2.0, discrete=True).outputs([1.0, 3.0]).tolist()
            [2.0, 6.0]
        """
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(self.apply(self.params, _as_arrays(obs)))

    def __call__(self, obs: Observation) -> jax.Array:
        """The action for one observation."""
        outputs = self.outputs(obs)
        if not self.discrete:
            return outputs
        if outputs.shape[-1:] in ((), (1,)) or jnp.issubdtype(outputs.dtype, jnp.integer):
            raise InputError(f"discrete=True needs two or more real logits, but the policy gives {outputs.dtype} of "
                             f"shape {outputs.shape}: if that is the action already, leave discrete out")  # fmt: skip
        return jnp.argmax(outputs, -1)

    def split(self, obs: Observation) -> tuple[jax.Array, Head]:
        """Split the policy after its last trainable layer.

        What follows that layer, the head, is any final clip, squash, scale or argmax. Exploration and updates happen
        before the head, because a saturated output has no gradient.

        Args:
            obs: One observation.

        Returns:
            The output of the last trainable layer, and the head as a function from that output to the action. With
                several discrete branches, the output has one row of logits for each.

        Example:
            >>> import dpr, jax.numpy as jnp
            >>> raw, head = dpr.Policy(lambda gain, obs: jnp.clip(gain * obs, -1, 1), 2.0).split(1.5)
            >>> raw.item(), head(raw).item()
            (3.0, 1.0)
        """
        params, observed = jax.tree.leaves(self.params), jax.tree.leaves(obs)
        traced = jax.make_jaxpr(lambda params, obs: self.with_params(params)(obs))(self.params, obs)
        inlined = jax.make_jaxpr(functools.partial(call_inlined, traced))(*params, *observed)
        return split_program(inlined, params, observed)

    def __repr__(self) -> str:
        size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.params))
        return f"Policy({size} trainable weights{', discrete' if self.discrete else ''})"


def shapes_of(obs: Observation) -> Observation:
    """The shapes and types of an observation, once it is converted to arrays for a policy."""
    return None if obs is None else jax.eval_shape(_as_arrays, _as_arrays(obs) if _is_list_of_numbers(obs) else obs)


def _is_list_of_numbers(obs: Observation) -> bool:
    return isinstance(obs, list) and all(isinstance(item, int | float) for item in obs)


def _as_arrays(obs: Observation) -> Observation:
    return jnp.asarray(obs, float) if _is_list_of_numbers(obs) else jax.tree.map(jnp.asarray, obs)


@dataclasses.dataclass(frozen=True)
class _Linen:
    module: Any  # a linen module; Flax types `apply` as if it also returned variables

    def __call__(self, frozen: Mapping[str, PyTree], params: Params, obs: Observation) -> jax.Array:
        return self.module.apply({**frozen, "params": params}, obs)

    def __hash__(self) -> int:
        return hash(type(self.module))  # a module with a list field is not hashable


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graph: nnx.GraphDef

    def __call__(self, frozen: PyTree, params: Params, obs: Observation) -> jax.Array:
        from flax import nnx

        return nnx.merge(self.graph, params, frozen, copy=True)(obs)
