"""`scan` and `while` on the interpreter's values.

JAX needs a loop's carry to keep one structure, but the body may turn an exact value into a form, or a form into
`Opaque`. The carry is then generalised and the body is traced again, until the structure no longer changes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpr.types import PyTree
from dpr.verification import affine
from dpr.verification.affine import Form, Operand, is_float, lift
from dpr.verification.indexing import rearrange
from dpr.verification.types import Aval, Equation
from dpr.verification.values import Opaque, Value, bounds, choose, first_opaque, leaves, map_forms, map_values

_MAX_ITERATIONS = 10_000  # of a while loop; if it has not ended by then, its results are unknown

type Interpret = Callable[..., list[Value]]
"""Interprets a jaxpr on some values."""


def stored(new: PyTree, old: PyTree) -> PyTree:
    """The carry after one iteration, which is in memory, so that XLA regroups nothing across iterations.

    XLA may find that the body changes nothing and drop it, so the `terms` and `growth` of the `old` carry remain.
    """

    def store(value: Value, before: Value) -> Value:
        if not isinstance(value, Form) or value is before:
            return value
        terms, growth = (before.terms, before.growth) if isinstance(before, Form) else (None, None)
        return Form(value.rows, value.radius, value.bounds, terms=terms, growth=growth)

    return map_values(store, new, old)


class _CarryTooSpecific(Exception):
    """The body returned a more general kind of value than it was given. The argument is the carry to try next."""


_EXACT, _FORM, _REGROUPABLE, _OPAQUE = range(4)  # each kind of value can stand for the ones before it


def _kind(value: Value) -> int:
    if isinstance(value, Form):
        return _FORM if value.limits and value.terms is None and value.growth is None else _REGROUPABLE
    return _OPAQUE if isinstance(value, Opaque) else _EXACT


@functools.partial(jax.jit, static_argnums=(1, 2))
def _carried(value: Operand, num_rows: int, may_regroup: bool) -> Form:
    """The value as a form whose rows and optional fields are the same in every iteration."""
    form = affine.widen(lift(value), num_rows)
    result = Form(form.rows, form.radius, form.bounds, form.extent)
    if may_regroup:
        terms, growth = (affine.or_zeros(x, form.shape) for x in (form.terms_bound, form.growth))
        result = result.replace(mass=jnp.maximum(result.size, terms), terms=terms, growth=growth)
    return affine.renew_reserve(result)


def _conform(values: PyTree, like: PyTree, num_rows: int) -> PyTree:
    """Convert `values` to the kinds of value in `like`, or raise if one of them is more general."""
    if any(_kind(new) > _kind(old) for new, old in zip(leaves(values), leaves(like), strict=True)):
        raise _CarryTooSpecific(map_values(lambda new, old: max(old, new, key=_kind), values, like))

    def convert(new: Operand, old: Value) -> Value:
        if not isinstance(old, Form):
            return old if isinstance(old, Opaque) else jnp.asarray(new)
        return _carried(new, num_rows, _kind(old) == _REGROUPABLE)

    return map_values(convert, values, like)


def scan(
    step: Callable[..., tuple[PyTree, PyTree]],
    carry: PyTree,
    xs: PyTree,
    length: int,
    num_rows: int,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """`lax.scan` over values. Parts of the carry that start exact become forms if the body makes them so."""

    def body(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        following, y = step(carry, x)
        return _conform(following, carry, num_rows), y

    # A floating-point carry is almost always rounded by the body, so it starts as a form.
    kinds = map_values(lambda x: lift(x) if _kind(x) == _EXACT and is_float(x.dtype) else x, carry)
    while True:
        start = _conform(carry, kinds, num_rows)
        try:
            return jax.lax.scan(body, start, xs, length, reverse)
        except _CarryTooSpecific as error:
            kinds = error.args[0]


def _swap_leading(form: Form) -> Form:
    """Swap the axis of the rows with the scanned one, which `lax.scan` needs to be first."""
    return form.replace(rows=jnp.swapaxes(form.rows, 0, 1))


def scan_equation(eqn: Equation, args: list[Value], run: Interpret, num_rows: int) -> list[Value]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    num_xs = sum(var.aval.ndim > inner.ndim for var, inner in zip(eqn.invars, body.in_avals, strict=True))
    num_carry = sum(var.aval.ndim == inner.ndim for var, inner in zip(eqn.outvars, body.out_avals, strict=True))
    first = len(args) - num_xs
    consts, carry = args[: first - num_carry], args[first - num_carry : first]
    is_unrolled = length == 1 or eqn.params["unroll"] != 1

    def step(carry: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
        results = run(body, *consts, *carry, *x)
        return results[:num_carry] if is_unrolled else stored(results[:num_carry], carry), results[num_carry:]

    carry, ys = scan(step, carry, map_forms(_swap_leading, args[first:]), length, num_rows, eqn.params["reverse"])
    return [*carry, *map_forms(_swap_leading, ys)]


def advance_where(goes_on: Value, old: PyTree, new: PyTree, avals: PyTree) -> PyTree:
    """The `new` carry where `goes_on`, and the `old` one elsewhere. `goes_on` has the leading axes of each value."""

    def advance(aval: Aval, *cases: Value) -> Value:
        if isinstance(goes_on, Opaque) or not (axes := range(len(goes_on.shape))):
            return choose(goes_on, cases, aval)
        spread = functools.partial(jax.lax.broadcast_in_dim, shape=aval.shape, broadcast_dimensions=axes)
        return choose(rearrange(spread, goes_on) if isinstance(goes_on, Form) else spread(goes_on), cases, aval)

    return jax.tree.map(advance, avals, old, new)


def while_equation(eqn: Equation, args: list[Value], run: Interpret, num_rows: int) -> list[Value]:
    """The results are unknown unless the number of iterations is the same throughout the cell.

    Under `vmap` there is one test for each member of the batch, and a member that has ended keeps its carry.
    XLA inlines a loop if it can tell that there is one iteration, so the carry is not taken to be stored.
    """
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(carry: list[Value]) -> Value:
        return run(params["cond_jaxpr"], *args[:first], *carry)[0]

    def body(carry: list[Value], _: None = None) -> tuple[list[Value], None]:
        following = run(params["body_jaxpr"], *args[first:second], *carry)
        if params["cond_jaxpr"].out_avals[0].shape:
            following = advance_where(test(carry), carry, following, [var.aval for var in eqn.outvars])
        return following, None

    def is_sure_to_go_on(carry: list[Value]) -> jax.Array:
        low, high = bounds(test(carry))
        return (low == high).all() & (low > 0).any()

    carry = scan(body, args[second:], None, 0, num_rows)[0]
    if opaque := first_opaque([jax.eval_shape(test, carry)]):
        return [opaque] * len(carry)
    _, carry = jax.lax.while_loop(
        lambda loop: is_sure_to_go_on(loop[1]) & (loop[0] < _MAX_ITERATIONS),
        lambda loop: (loop[0] + 1, _conform(body(loop[1])[0], loop[1], num_rows)),
        (0, carry),
    )
    has_ended = (bounds(test(carry))[1] < 1).all()
    return [x if isinstance(x, Opaque) else affine.unknown_unless(lift(x), has_ended) for x in carry]
