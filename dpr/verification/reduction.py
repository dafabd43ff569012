"""Order reduction: keeping the number of symbols fixed from one control step to the next."""

import jax.numpy as jnp
import numpy as np

from dpr.verification import affine
from dpr.verification.affine import Form


def reduce(states: list[Form], others: list[Form], num_inputs: int, num_rows: int) -> tuple[list[Form], list[Form]]:
    """Turn the states' radii into symbols, and reduce all the forms to `num_rows` rows.

    The inputs' symbols and the largest others are kept. The rest are enclosed in a box along their principal axes,
    since a box along the coordinate axes would grow each time the dynamics rotate it (the wrapping effect).
    In `others`, the forms that are carried beside the floating-point state, those symbols join the radius.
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
    box = affine.sum_rows(jnp.abs(along))[:, None] * axes.T * scale
    missed = affine.sum_rows(jnp.abs(small - along @ axes.T)) * scale[0]
    rows = jnp.concatenate([state.rows[:first], state.rows[kept], box])
    radius = state.radius + missed + size * affine.reserve(state)

    def restrict(form: Form) -> Form:
        full = affine.widen(form, len(state.rows)).rows
        loose = form.replace(rows=jnp.concatenate([full[:first], full[kept], full[first + boxed]]))
        return affine.absorb_symbols(loose, num_rows - size)

    edges = np.cumsum([form.radius.size for form in states[:-1]], dtype=int)
    parts = zip(states, jnp.split(rows, edges, 1), jnp.split(radius, edges), strict=True)
    reduced = [
        old.replace(rows=rows.reshape(num_rows, *old.shape), radius=radius.reshape(old.shape), mass=None)
        for old, rows, radius in parts
    ]
    return reduced, [restrict(form) for form in others]
