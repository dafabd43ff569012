"""Keeping the number of symbols fixed from one control step to the next."""

import jax
import jax.numpy as jnp

from dpr.verification import affine
from dpr.verification.affine import Form


def reduce(states: list[Form], others: list[Form], num_inputs: int, num_rows: int) -> tuple[list[Form], list[Form]]:
    """Turn the states' radii into symbols, and come back to `num_rows` rows.

    The inputs' symbols and the largest others are kept. The rest are boxed along their own principal axes:
    a box along the coordinate axes grows each time the dynamics rotate it. In `others`, they join the radius.
    """
    count, first = max(len(form.rows) for form in states + others), 1 + num_inputs
    rows = jnp.concatenate([affine.widen(form, count).rows.reshape(count, form.radius.size) for form in states], 1)
    state = affine.name_errors(Form(rows, jnp.concatenate([form.radius.ravel() for form in states])), count)
    size, scale = rows.shape[1], state.spread[None] + 1e-300
    errors = jnp.nan_to_num(state.rows[first:] / scale, nan=0, posinf=0, neginf=0)
    order = jnp.argsort(-jnp.square(errors).sum(1).astype(jnp.float32))
    kept, boxed = first + order[: num_rows - first - size], order[num_rows - first - size :]

    small = errors[boxed]
    axes = jnp.linalg.eigh(small.T @ small)[1]
    along = small @ axes
    box = affine.total(jnp.abs(along))[:, None] * axes.T * scale
    missed = affine.total(jnp.abs(small - along @ axes.T)) * scale[0]
    rows = jnp.concatenate([state.rows[:first], state.rows[kept], box])
    radius = state.radius + missed + size * affine.reserve(state)

    def restrict(form: Form) -> Form:
        full = affine.widen(form, len(state.rows)).rows
        loose = form.replace(rows=jnp.concatenate([full[:first], full[kept], full[first + boxed]]))
        return affine.forget(loose, num_rows - size)

    edges = [sum(form.radius.size for form in states[:end]) for end in range(1, len(states))]
    parts = zip(states, jnp.split(rows, edges, 1), jnp.split(radius, edges), strict=True)
    reduced = [
        old.replace(rows=rows.reshape(num_rows, *old.shape), radius=radius.reshape(old.shape), mass=None)
        for old, rows, radius in parts
    ]
    return reduced, jax.tree.map(restrict, others, is_leaf=lambda node: isinstance(node, Form))
