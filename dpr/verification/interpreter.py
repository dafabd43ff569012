"""Runs a jaxpr on affine forms, so that the user's own functions are verified with nothing rewritten.

A jaxpr is traced in the user's precision and interpreted under `jax.enable_x64`. Each value is one of:
an array, known exactly; a `Form`; or `Opaque`, about which nothing can be said.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr.verification import affine, arithmetic, rules
from dpr.verification.affine import Form, lift

_CALLS = {"jit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_MAX_ITERATIONS = 10_000  # of a while loop


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Opaque:
    """A value that cannot be bounded. That matters only if something that is checked depends on it."""

    reason: str


RANDOM = Opaque("the simulator draws random numbers")


def is_value(node: Any) -> bool:
    return isinstance(node, Form | Opaque)


def _is_real(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


@dataclasses.dataclass
class Interpreter:
    """`num_rows` counts the centre and the symbols in use.

    With `names_errors`, the error of each neuron gets a symbol of its own on entering the next layer.
    """

    num_rows: int
    names_errors: bool = False
    _known: dict[Any, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    _ages: dict[Form, int] = dataclasses.field(default_factory=dict)

    def __call__(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(var: Any) -> Any:
            if not isinstance(var, core.Literal):
                return values[var]
            value = np.asarray(var.val, getattr(var.aval, "dtype", None))
            return self._known.setdefault((value.dtype, value.shape, value.tobytes()), (None, value))[1]

        for eqn in jaxpr.eqns:
            if eqn.outvars:
                values.update(zip(eqn.outvars, self._equation(eqn, [read(var) for var in eqn.invars]), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], *args)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(eqn, args)
        opaque = RANDOM if name.startswith(("random_", "rng_", "threefry")) else _first_opaque(args)
        if opaque:
            return [opaque] * len(eqn.outvars)
        step = _Step(eqn)
        key = (step, *map(id, args))
        if key not in self._known:  # plants repeat their sines and cosines
            self._known[key] = args, self._primitive(step, args)
        return self._known[key][1]

    def _primitive(self, step: "_Step", args: list[Any]) -> Sequence[Any]:
        eqn, name = step.eqn, step.eqn.primitive.name
        rounds = any(_is_real(var.aval) for var in eqn.outvars) and name not in (
            *rules.MOVES,
            "select_n",
            "iota",
            "neg",
        )
        if name == "convert_element_type":  # a constant that is stored in a narrower type takes that type's value
            rounds = False
        if not any(isinstance(arg, Form) for arg in args) and not rounds and "callback" not in name:
            results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return results if eqn.primitive.multiple_results else [results]
        if rules.find(eqn) is None:
            return [Opaque(f"the prover does not support the primitive '{name}'")] * len(eqn.outvars)
        if self.names_errors and name == "dot_general" and (layer := self._layer(step, args)):
            return [layer]
        is_same = len(args) == 2 and args[0] is args[1]
        results = _apply(step, is_same, *args)
        age = 1 + max((self._ages.get(arg, 0) for arg in args if isinstance(arg, Form)), default=0)
        if age >= affine.MAX_AGE:
            results, age = [affine.settle(result) for result in results], 0
        self._ages.update(dict.fromkeys(results, age))
        return results

    def _layer(self, step: "_Step", args: list[Any]) -> Form | None:
        """A vector times a constant matrix. Each input's error becomes a symbol, at no cost in multiplications."""
        eqn, side = step.eqn, int(isinstance(args[1], Form))
        x, matrix = args[side], args[1 - side]
        contracted, (batched, _) = eqn.params["dimension_numbers"]
        if not isinstance(x, Form) or isinstance(matrix, Form) or batched or len(contracted[0]) != 1:
            return None
        if x.radius.size != x.shape[contracted[side][0]]:
            return None
        args = [*args]
        args[side] = Form(x.rows, affine.reserve(x))  # the rest of the radius moves to the new rows
        (result,) = _apply(step, False, *args)
        matrix = jnp.moveaxis(matrix, contracted[1 - side][0], 0).astype(jnp.float64).reshape(x.radius.size, -1)
        named = (x.radius.reshape(-1, 1) * matrix).reshape(-1, *result.shape)
        rows = jnp.concatenate([affine.widen(result, self.num_rows).rows, named])
        self.num_rows = len(rows)
        return Form(rows, result.radius)

    def _inner(self) -> "Interpreter":
        return Interpreter(self.num_rows)

    def _cond(self, eqn: Any, args: list[Any]) -> list[Any]:
        index, *operands = args
        branches = [self(branch, *operands) for branch in eqn.params["branches"]]
        return [
            choose(index, cases, var.aval.dtype)
            for cases, var in zip(zip(*branches, strict=True), eqn.outvars, strict=True)
        ]

    def _scan(self, eqn: Any, args: list[Any]) -> list[Any]:
        body = eqn.params["jaxpr"]
        inner = getattr(body, "jaxpr", body)
        num_xs = sum(a.aval.ndim > b.aval.ndim for a, b in zip(eqn.invars, inner.invars, strict=True))
        num_carry = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, inner.outvars, strict=True))
        first = len(args) - num_xs
        consts, carry = args[: first - num_carry], args[first - num_carry : first]
        xs = [_swap_leading(affine.settle(x)) if isinstance(x, Form) else x for x in args[first:]]

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self._inner()(body, *map(_settled, consts), *carry, *x)
            return results[:num_carry], [_settled(y) for y in results[num_carry:]]

        carry, ys = scan(step, carry, xs, eqn.params["length"], self.num_rows, eqn.params["reverse"])
        return [*carry, *(_swap_leading(y) if isinstance(y, Form) else y for y in ys)]

    def _while(self, eqn: Any, args: list[Any]) -> list[Any]:
        """A cell on which the number of iterations is not decided is left undecided."""
        params, args = eqn.params, [_settled(arg) for arg in args]
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def body(carry: list[Any], _: None = None) -> tuple[list[Any], None]:
            return self._inner()(params["body_jaxpr"], *args[first:second], *carry), None

        def test(carry: list[Any]) -> Any:
            return self._inner()(params["cond_jaxpr"], *args[:first], *carry)[0]

        carry = scan(body, args[second:], None, 0, self.num_rows)[0]
        if opaque := _first_opaque([jax.eval_shape(test, carry)]):
            return [opaque] * len(carry)
        _, carry = jax.lax.while_loop(
            lambda loop: (lift(test(loop[1])).bounds[0] > 0) & (loop[0] < _MAX_ITERATIONS),
            lambda loop: (loop[0] + 1, _conform(body(loop[1])[0], loop[1], self.num_rows)),
            (0, carry),
        )
        has_ended = lift(test(carry)).bounds[1] < 1
        return [x if isinstance(x, Opaque) else affine.spoil(lift(x), has_ended) for x in carry]


def enclose(closed: Any, lows: Sequence[Any], highs: Sequence[Any], names_errors: bool = False) -> list[Any]:
    """For each output of a traced function, `(low, high)` in float64 or an `Opaque`, while each input is in its range.

    Each element of a floating-point input has a symbol. A bound of NaN means that the value may be anything.
    To `jit` or `vmap` this over cells, do so under `jax.enable_x64`.
    """
    with jax.enable_x64(True):
        args, num_rows = [], 1
        for aval, *ends in zip(closed.in_avals, lows, highs, strict=True):
            form = affine.interval(*(jnp.broadcast_to(jnp.asarray(x).astype(jnp.float64), aval.shape) for x in ends))
            if _is_real(aval):
                form = affine.name_errors(form, num_rows)
                num_rows = len(form.rows)
            args.append(form)
        results = Interpreter(num_rows, names_errors)(closed, *args)
        return [x if isinstance(x, Opaque) else lift(x).bounds for x in results]


class _Step:
    """An equation, equal to any other that does the same to the same types, so that its rule is traced once."""

    def __init__(self, eqn: Any) -> None:
        is_literal = eqn.primitive.name == "pow" and isinstance(eqn.invars[1], core.Literal)
        exponent = np.asarray(eqn.invars[1].val).tobytes() if is_literal else None
        self.eqn = eqn
        self.key = (eqn.primitive, tuple(eqn.params.items()), tuple(var.aval for var in eqn.invars), exponent)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Step) and self.key == other.key


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(step: _Step, is_same: bool, *args: Any) -> list[Form]:
    eqn, rule = step.eqn, rules.find(step.eqn)
    assert rule is not None
    results = rule(eqn, *([args[0]] * 2 if is_same else args))
    results = results if eqn.primitive.multiple_results else [results]
    if eqn.primitive.name in rules.MOVES:
        return list(results)
    shaped = [affine.widen(x, len(x.rows), var.aval.shape) for x, var in zip(results, eqn.outvars, strict=True)]
    return [affine.within(x, var.aval.dtype) for x, var in zip(shaped, eqn.outvars, strict=True)]


def choose(index: Any, cases: Sequence[Any], dtype: Any) -> Any:
    """The case that `index` picks, or a value that covers all those that it may pick."""
    if opaque := _first_opaque([index, *cases]):
        return opaque
    if any(isinstance(value, Form) for value in (index, *cases)):
        return affine.within(affine.settle(arithmetic.select(index, *cases)), dtype)
    return jax.lax.select_n(index, *cases)


def _first_opaque(values: Sequence[Any]) -> Opaque | None:
    return next((value for value in values if isinstance(value, Opaque)), None)


def _settled(value: Any) -> Any:
    return affine.settle(value) if isinstance(value, Form) else value


def _swap_leading(form: Form) -> Form:
    """Between rows first, as everywhere, and the scanned axis first."""
    return Form(jnp.swapaxes(form.rows, 0, 1), form.radius, form.limits)


class _Widened(Exception):
    """A loop's body knows less about part of the carry than the start did."""


def _conform(values: Any, like: Any, num_rows: int) -> Any:
    """`values` as the kinds of value in `like`, which is what a loop needs of its carry."""
    rank = {Form: 1, Opaque: 2}

    def wider(new: Any, old: Any) -> Any:
        return new if rank.get(type(new), 0) > rank.get(type(old), 0) else old

    kinds = jax.tree.map(wider, values, like, is_leaf=is_value)
    if any(a is not b for a, b in zip(*(jax.tree.leaves(t, is_leaf=is_value) for t in (kinds, like)), strict=True)):
        raise _Widened(kinds)

    def convert(new: Any, old: Any) -> Any:
        if not isinstance(old, Form):
            return old if isinstance(old, Opaque) else jnp.asarray(new)
        form = affine.widen(lift(new), num_rows)
        return Form(form.rows, form.radius + affine.reserve(form), form.bounds)

    return jax.tree.map(convert, values, like, is_leaf=is_value)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, length: int, num_rows: int, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan` over values. Parts of the carry that start exact become forms if the body makes them so."""

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        following, y = step(carry, x)
        return _conform(following, carry, num_rows), y

    def guess(value: Any) -> Any:
        return value if is_value(value) or not _is_real(value) else lift(value)

    kinds = jax.tree.map(guess, carry, is_leaf=is_value)
    while True:
        start = _conform(carry, kinds, num_rows)
        try:
            return jax.lax.scan(body, start, xs, length, reverse)
        except _Widened as widened:
            kinds = widened.args[0]
