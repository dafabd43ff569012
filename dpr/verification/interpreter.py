"""Runs a jaxpr on affine forms, so that the user's own functions are verified as they are written.

A jaxpr is traced in the user's precision and interpreted under `jax.enable_x64`. Each value is one of:
an array, known exactly; a `Form`; or `Opaque`, about which nothing can be said.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr.types import Scalar
from dpr.verification import affine, library, loops, primitives, rounding
from dpr.verification.affine import Form, Operand, is_float, lift
from dpr.verification.primitives import RULES
from dpr.verification.types import Aval, Bounds, DType, Equation, Program, operand_type, result_type
from dpr.verification.values import RANDOM, Opaque, Value, admit, choose, first_opaque, is_concrete, map_forms

_SUMS = ("add", "add_any", "sub")
_END_A_SUM = (
    "dot_general",
    "conv_general_dilated",
    "sin",
    "cos",
    "tanh",
    "logistic",
)  # XLA regroups nothing across them


class Operation:
    """An equation as a function of values. Equal operations on equal types compare equal, so a rule is traced once."""

    def __init__(self, eqn: Equation, args: Sequence[Value], num_constants: int = 0) -> None:
        self.eqn, self.name, self.rule = eqn, eqn.primitive.name, RULES[eqn.primitive.name]
        self.extra_roundings = max(num_constants - 2, 0)  # of a sum with that many constants, which XLA may reorder
        self.exponent = None  # of a power, if it is a constant; a negative base is then allowed too
        if self.name == "pow" and is_concrete(y := args[1]) and np.ndim(y) == 0 and abs(float(y)) <= 1024:
            self.exponent = float(y)
        types = tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
        params = tuple((key, value) for key, value in eqn.params.items() if key != "weak_type")
        self.key = (self.name, params, types, self.exponent, self.extra_roundings)

    def __hash__(self) -> int:
        return hash((self.name, self.key[2:]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self.key == other.key

    def __call__(self, *args: Value) -> Sequence[Value]:
        eqn = self.eqn
        if self._is_exact(args):
            results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return results if eqn.primitive.multiple_results else [results]
        if self.rule.apply is None:
            reason = f"the prover does not support the primitive '{self.name}' on values that vary or are rounded"
            return [Opaque(reason)] * len(eqn.outvars)
        return _apply(self, len(args) == 2 and args[0] is args[1], *args)

    def _is_exact(self, args: Sequence[Value]) -> bool:
        """Whether every way to execute it has the same result, which can be computed here."""
        eqn, kind = self.eqn, self.rule.kind
        if args and all(0 in var.aval.shape for var in eqn.invars):
            return True
        if kind == "always" or any(isinstance(arg, Form) for arg in args):
            return False
        if self.name == "convert_element_type":
            old, new = operand_type(eqn), result_type(eqn)
            return rounding.holds(new, old) if is_float(new) else not is_float(old)
        if self.name == "scatter":  # if two values are set at one position, the device decides which stays
            return eqn.params["unique_indices"]
        return kind != "rounds" or not any(is_float(var.aval.dtype) for var in eqn.outvars)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(operation: Operation, is_same: bool, *args: Operand) -> list[Form]:
    """Run a rule. `is_same` says that both operands are one value, which `jit` would otherwise hide from the rule."""
    eqn, apply = operation.eqn, operation.rule.apply
    assert apply is not None
    if is_same or operation.exponent is not None:
        args = args[0], args[0] if operation.exponent is None else operation.exponent
    results = apply(eqn, *args)
    results = [results] if isinstance(results, Form) else list(results)
    if operation.extra_roundings:
        results = [rounding.reordered(results[0], operation.extra_roundings, result_type(eqn))]
    if operation.rule.kind != "moves":
        results = [affine.as_result(x, var.aval) for x, var in zip(results, eqn.outvars, strict=True)]
    # Without a barrier, XLA repeats each rule inside the kernels of later ones. With it, equal rules share a kernel.
    return jax.tree.map(jax.lax.optimization_barrier, results)


class Entry(NamedTuple):
    """An operation on the interpreter's tape. `operation(*args)` gives its results."""

    eqn: Equation
    operation: Callable[..., Sequence[Value]]
    args: list[Value]
    results: Sequence[Value]


def _as_addend(args: Sequence[Value], side: int) -> frozenset[Hashable]:
    """A name for one operand of a sum if it depends on no symbol, and otherwise none."""
    is_constant = not isinstance(operand := args[side], Form) or len(operand.rows) == 1
    return frozenset([(*map(id, args), side)] if is_constant else [])


@jax.jit
def _stored(form: Form) -> list[Form]:
    """The rule for `in_memory`. XLA regroups nothing across a value that it has to put in memory."""
    return [Form(form.rows, form.radius, form.bounds, form.extent)]


@dataclasses.dataclass
class Interpreter:
    """Call it with a jaxpr and a value for each input, to get a value for each output.

    `num_rows` counts the centre and the symbols in use. With `names_errors`, the error of each neuron gets a symbol
    of its own on entering the next layer. The same operation on the same operands is done only once, since XLA
    merges such operations too. `tape` lists the operations in order.
    """

    num_rows: int
    names_errors: bool = False
    tape: dict[Hashable, Entry] = dataclasses.field(default_factory=dict)
    _constants: dict[Hashable, Value] = dataclasses.field(default_factory=dict)
    _addends: dict[Form, frozenset[Hashable]] = dataclasses.field(default_factory=dict)  # constants added into a value

    def __call__(self, closed: core.ClosedJaxpr, *args: Value) -> list[Value]:
        if reason := primitives.effect(closed.jaxpr):
            return [Opaque(reason)] * len(closed.out_avals)
        return self._run(closed, *args)

    def _run(self, closed: Program, *args: Value) -> list[Value]:
        jaxpr: Any = getattr(closed, "jaxpr", closed)  # JAX's types do not say that its variables are arrays
        consts = getattr(closed, "consts", ())
        values = {var: self._constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values |= {var: admit(x, var.aval) for var, x in zip(jaxpr.invars, args, strict=True)}

        def read(var: core.Var | core.Literal) -> Value:
            return self._constant(var.val, cast(Aval, var.aval)) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            if eqn.outvars:  # the others only print: any other effect was refused above
                values.update(zip(eqn.outvars, self._equation(eqn, [read(var) for var in eqn.invars]), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, value: Value, aval: Aval) -> Value:
        """Equal constants are one object, so that the same operations on them are seen to be the same."""
        if not (primitives.is_supported(aval) and is_concrete(value)):
            return admit(value, aval)
        value = np.asarray(value, aval.dtype)
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            self._constants[key] = admit(value, aval)
        return self._constants[key]

    def _equation(self, eqn: Equation, args: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if name.startswith(("random_", "rng_", "threefry")):
            return [RANDOM] * len(eqn.outvars)
        reason = primitives.refusal(eqn)
        if not reason and RULES[name].kind == "runs":
            return self._sub_program(eqn, args)
        if not reason and RULES[name].kind == "same":
            return map_forms(functools.partial(self._store, eqn), args) if name == "in_memory" else args
        if opaque := first_opaque(args) or (reason and Opaque(reason)):
            return [opaque] * len(eqn.outvars)
        if all(0 in var.aval.shape for var in eqn.outvars):
            return [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        avals = [var.aval for var in eqn.invars]
        args = [np.zeros(a.shape, a.dtype) if 0 in a.shape else x for a, x in zip(avals, args, strict=True)]
        if (result := self._shortcut(eqn, args)) is not None:
            return [result]
        addends = [self._addends.get(arg, frozenset()) if isinstance(arg, Form) else frozenset() for arg in args]
        if is_sum := name in _SUMS and is_float(result_type(eqn)):
            addends = [own or _as_addend(args, side) for side, own in enumerate(addends)]
        joined = frozenset().union(*addends)
        operation = Operation(eqn, args, len(joined) if is_sum and all(addends) else 0)
        key = (operation, *map(id, args))
        if key not in self.tape:  # a plant often computes the same sine or cosine several times
            layer = self.names_errors and name == "dot_general" and self._layer(operation, args)
            self.tape[key] = Entry(eqn, operation, args, [layer] if layer else operation(*args))
            if name not in _END_A_SUM:
                self._addends.update({x: joined for x in self.tape[key].results if isinstance(x, Form)})
        return self.tape[key].results

    def _store(self, eqn: Equation, form: Form) -> Value:
        entry = self.tape[len(self.tape)] = Entry(eqn, _stored, [form], _stored(form))
        return entry.results[0]

    def _shortcut(self, eqn: Equation, args: list[Value]) -> Value | None:
        """The result of a choice with a constant condition, or of an operation that changes nothing. Otherwise None."""
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        if name == "select_n" and is_concrete(args[0]) and np.ndim(args[0]) == 0 and args[0].dtype == bool:
            return args[1:][min(int(args[0]), len(args) - 2)]
        if name == "reshape" and aval.shape == eqn.invars[0].aval.shape and eqn.params["dimensions"] is None:
            return args[0]
        if name != "convert_element_type":
            return None
        if aval.dtype == operand_type(eqn):
            return args[0]
        if is_concrete(args[0]):
            with np.errstate(all="ignore"):
                old = np.asarray(args[0])
                new = old.astype(aval.dtype)
                if new.ravel().tolist() == old.ravel().tolist():
                    return self._constant(new, aval)
        return None

    def _layer(self, operation: Operation, args: list[Value]) -> Form | None:
        """The product of a vector and a constant matrix, or None for any other product.

        Each element's error becomes a symbol, which needs no further matrix product. That is sound because XLA
        computes the vector once for the whole product, unless it is a single number.
        """
        eqn, side = operation.eqn, int(isinstance(args[1], Form))
        x, matrix = args[side], args[1 - side]
        contracted, (batched, _) = eqn.params["dimension_numbers"]
        if not isinstance(x, Form) or isinstance(matrix, Form | Opaque) or batched or len(contracted[0]) != 1:
            return None
        types = {var.aval.dtype for var in [*eqn.invars, *eqn.outvars]}
        if not 1 < x.radius.size == x.shape[contracted[side][0]] or len(types) > 1 or not is_float(*types):
            return None
        bare = Form(x.rows, affine.reserve(x), mass=x.size, growth=x.growth)  # the radius moves to new rows
        (result,) = _apply(operation, False, *((matrix, bare) if side else (bare, matrix)))
        matrix = jnp.moveaxis(matrix, contracted[1 - side][0], 0).astype(jnp.float64).reshape(x.radius.size, -1)
        named = (x.radius.reshape(-1, 1) * matrix).reshape(-1, *result.shape)
        rows = jnp.concatenate([affine.widen(result, self.num_rows).rows, named])
        self.num_rows = len(rows)
        return affine.unknown_unless(result.replace(rows=rows), jnp.isfinite(x.radius).all())

    def _sub_program(self, eqn: Equation, args: list[Value]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in ("scan", "while"):
            loop = loops.scan_equation if name == "scan" else loops.while_equation
            return loop(eqn, args, lambda closed, *xs: Interpreter(self.num_rows)._run(closed, *xs), self.num_rows)
        if name == "cond":
            branches = [self._run_separately(branch, args[1:]) for branch in params["branches"]]
            cases = zip(zip(*branches, strict=True), eqn.outvars, strict=True)
            return [choose(args[0], values, var.aval) for values, var in cases]
        if name == "jit" and (result := library.apply(eqn, args)) is not None:
            return [result]
        body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
        return self._run_separately(body, args) if params.get("prevent_cse") else self._run(body, *args)

    def _run_separately(self, closed: Program, args: list[Value]) -> list[Value]:
        """Run a sub-program on a tape of its own, since XLA does not merge its operations with those outside."""
        inner = Interpreter(self.num_rows, self.names_errors)
        results = inner._run(closed, *args)
        self.num_rows = inner.num_rows
        return results


def enclose(
    closed: core.ClosedJaxpr, lows: Sequence[Scalar], highs: Sequence[Scalar], names_errors: bool = False
) -> list[Bounds | Opaque]:
    """For each output of a traced function, `(low, high)` in float64 or an `Opaque`, while each input is in its range.

    Each element of a floating-point input has a symbol. A bound of NaN means that the value may be anything.
    To `jit` or `vmap` this over cells, do so under `jax.enable_x64`.
    """
    with jax.enable_x64(True):
        args, num_rows = input_forms(closed, lows, highs)
        results = Interpreter(num_rows, names_errors)(closed, *args)
        return [x if isinstance(x, Opaque) else lift(x).bounds for x in results]


def input_forms(closed: core.ClosedJaxpr, lows: Sequence[Scalar], highs: Sequence[Scalar]) -> tuple[list[Value], int]:
    """A form for each input of a traced function, and the number of rows in use. Call it under `jax.enable_x64`."""
    args: list[Value] = []
    num_rows = 1
    for aval, *ends in zip(cast(list[Aval], closed.in_avals), lows, highs, strict=True):
        if not primitives.is_supported(aval):
            args.append(admit(np.zeros(()), aval))  # an `Opaque` that names the type
            continue
        # NumPy keeps a subnormal number that XLA would flush.
        ends = [np.asarray(x).astype(np.float64) if is_concrete(x) else x for x in ends]
        args.append(_input(aval.shape, aval.dtype, num_rows, *ends))
        num_rows += math.prod(aval.shape) * is_float(aval.dtype)
    return args, num_rows


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _input(shape: tuple[int, ...], dtype: DType, num_rows: int, *ends: jax.Array) -> Form:
    form = affine.interval(*(jnp.broadcast_to(x.astype(jnp.float64), shape) for x in ends))
    return affine.fit_to_type(affine.name_errors(form, num_rows) if is_float(dtype) else form, dtype)
