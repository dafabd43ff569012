"""`scan` and `while` on values. A loop's carry has to keep one structure, whatever its body learns or forgets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dpr.verification import affine, arithmetic
from dpr.verification.affine import Form, is_float, lift
from dpr.verification.indexing import Equation, rearrange
from dpr.verification.values import Opaque, choose, first_opaque, is_value, map_forms

_MAX_ITERATIONS = 10_000  # of a while loop

Run = Callable[..., list[Any]]
"""Interprets a jaxpr on some values."""


def stored(new: Any, old: Any) -> Any:
    """A carry after one iteration. XLA does not regroup across iterations.

    It may find that the body changes nothing, though, so what could be regrouped at the start still can.
    """

    def store(value: Any, before: Any) -> Any:
        if not isinstance(value, Form) or value is before:
            return value
        terms, growth = (before.terms, before.growth) if isinstance(before, Form) else (None, None)
        return Form(value.rows, value.radius, value.bounds, terms=terms, growth=growth)

    return jax.tree.map(store, new, old, is_leaf=is_value)


class _Widened(Exception):
    """A loop's body knows less about part of the carry than the start did."""


def _kind(value: Any) -> int:
    """A rank: each kind can hold what the ones before it do."""
    if isinstance(value, Form):
        return 1 if value.limits and value.terms is None and value.growth is None else 2
    return 3 if isinstance(value, Opaque) else 0


@functools.partial(jax.jit, static_argnums=(1, 2))
def _carried(value: Any, num_rows: int, may_regroup: bool) -> Form:
    form = affine.widen(lift(value), num_rows)
    result = Form(form.rows, form.radius, form.bounds, form.extent)
    if may_regroup:
        terms, growth = (jnp.zeros(form.shape) if x is None else x for x in (form.hidden, form.growth))
        result = result.replace(mass=jnp.maximum(result.size, terms), terms=terms, growth=growth)
    return affine.settle(result)


def _conform(values: Any, like: Any, num_rows: int) -> Any:
    """`values` as the kinds of value in `like`."""
    kinds = jax.tree.map(lambda new, old: new if _kind(new) > _kind(old) else old, values, like, is_leaf=is_value)
    if any(a is not b for a, b in zip(*(jax.tree.leaves(t, is_leaf=is_value) for t in (kinds, like)), strict=True)):
        raise _Widened(kinds)

    def convert(new: Any, old: Any) -> Any:
        if not isinstance(old, Form):
            return old if isinstance(old, Opaque) else jnp.asarray(new)
        return _carried(new, num_rows, _kind(old) == 2)

    return jax.tree.map(convert, values, like, is_leaf=is_value)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, length: int, num_rows: int, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan` over values. Parts of the carry that start exact become forms if the body makes them so."""

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        following, y = step(carry, x)
        return _conform(following, carry, num_rows), y

    def guess(value: Any) -> Any:
        return value if is_value(value) or not is_float(value.dtype) else lift(value)

    kinds = jax.tree.map(guess, carry, is_leaf=is_value)
    while True:
        start = _conform(carry, kinds, num_rows)
        try:
            return jax.lax.scan(body, start, xs, length, reverse)
        except _Widened as widened:
            kinds = widened.args[0]


def _swap_leading(form: Form) -> Form:
    """Between rows first, as everywhere, and the scanned axis first."""
    return form.replace(rows=jnp.swapaxes(form.rows, 0, 1))


def scan_equation(eqn: Equation, args: list[Any], run: Run, num_rows: int) -> list[Any]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    inner = getattr(body, "jaxpr", body)
    num_xs = sum(a.aval.ndim > b.aval.ndim for a, b in zip(eqn.invars, inner.invars, strict=True))
    num_carry = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, inner.outvars, strict=True))
    first = len(args) - num_xs
    consts, carry = args[: first - num_carry], args[first - num_carry : first]
    is_unrolled = length == 1 or eqn.params["unroll"] != 1

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(body, *consts, *carry, *x)
        return results[:num_carry] if is_unrolled else stored(results[:num_carry], carry), results[num_carry:]

    carry, ys = scan(step, carry, map_forms(_swap_leading, args[first:]), length, num_rows, eqn.params["reverse"])
    return [*carry, *map_forms(_swap_leading, ys)]


def while_equation(eqn: Equation, args: list[Any], run: Run, num_rows: int) -> list[Any]:
    """A cell on which the number of iterations is not decided is left undecided.

    Under `vmap` there is one test for each member of the batch, and a member that has ended keeps its carry.
    XLA inlines a loop if it can tell that there is one iteration, so the carry is not taken to be stored.
    """
    params = eqn.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(carry: list[Any]) -> Any:
        return run(params["cond_jaxpr"], *args[:first], *carry)[0]

    def body(carry: list[Any], _: None = None) -> tuple[list[Any], None]:
        following = run(params["body_jaxpr"], *args[first:second], *carry)
        if batch := params["cond_jaxpr"].out_avals[0].shape:
            goes_on = test(carry)

            def keep(old: Any, new: Any, aval: Any) -> Any:
                def spread(x: jax.Array) -> jax.Array:
                    return jax.lax.broadcast_in_dim(x, aval.shape, range(len(batch)))

                if isinstance(goes_on, Opaque):
                    return goes_on
                return choose(rearrange(spread, goes_on) if is_value(goes_on) else spread(goes_on), [old, new], aval)

            following = list(map(keep, carry, following, [var.aval for var in eqn.outvars]))
        return following, None

    def is_sure_to_go_on(carry: list[Any]) -> jax.Array:
        low, high = arithmetic.ends(test(carry))
        return (low == high).all() & (low > 0).any()

    carry = scan(body, args[second:], None, 0, num_rows)[0]
    if opaque := first_opaque([jax.eval_shape(test, carry)]):
        return [opaque] * len(carry)
    _, carry = jax.lax.while_loop(
        lambda loop: is_sure_to_go_on(loop[1]) & (loop[0] < _MAX_ITERATIONS),
        lambda loop: (loop[0] + 1, _conform(body(loop[1])[0], loop[1], num_rows)),
        (0, carry),
    )
    has_ended = (arithmetic.ends(test(carry))[1] < 1).all()
    return [x if isinstance(x, Opaque) else affine.spoil(lift(x), has_ended) for x in carry]
