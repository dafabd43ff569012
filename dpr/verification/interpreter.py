"""Runs a jaxpr on affine forms, so that the user's own functions are verified with nothing rewritten.

A jaxpr is traced in the user's precision and interpreted under `jax.enable_x64`. Each value is one of:
an array, known exactly; a `Form`; or `Opaque`, about which nothing can be said.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dpr.verification import affine, library, loops, primitives, rounding
from dpr.verification.affine import Form, is_float, lift
from dpr.verification.indexing import Equation
from dpr.verification.primitives import RULES
from dpr.verification.values import RANDOM, Opaque, admit, choose, first_opaque, is_concrete, map_forms

# XLA fuses a chain of rules into one kernel, which for some hundreds of them takes minutes to run.
_LONGEST_CHAIN = 64


class Step:
    """An equation, equal to any other that does the same to the same types, so that its rule is traced once."""

    def __init__(self, eqn: Equation, args: Sequence[Any]) -> None:
        self.eqn, self.name, self.rule = eqn, eqn.primitive.name, RULES[eqn.primitive.name]
        is_fixed = self.name == "pow" and is_concrete(args[1]) and np.ndim(args[1]) == 0 and abs(float(args[1])) <= 1024
        self.exponent = float(args[1]) if is_fixed else None
        types = tuple((var.aval.shape, var.aval.dtype) for var in eqn.invars)
        params = tuple((key, value) for key, value in eqn.params.items() if key != "weak_type")
        self.key = (self.name, params, types, self.exponent)

    def __hash__(self) -> int:
        return hash((self.name, self.key[2:]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self.key == other.key

    def __call__(self, *args: Any) -> Sequence[Any]:
        eqn = self.eqn
        if self._is_exact(args):
            results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
            return results if eqn.primitive.multiple_results else [results]
        if self.rule.apply is None:
            reason = f"the prover does not support the primitive '{self.name}' on values that vary or are rounded"
            return [Opaque(reason)] * len(eqn.outvars)
        return _apply(self, len(args) == 2 and args[0] is args[1], *args)

    def _is_exact(self, args: Sequence[Any]) -> bool:
        """Whether every way to execute it has the same result, which can be computed here."""
        eqn, kind = self.eqn, self.rule.kind
        if args and all(0 in var.aval.shape for var in eqn.invars):
            return True
        if kind == "always" or any(isinstance(arg, Form) for arg in args):
            return False
        if self.name == "convert_element_type":
            old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
            return rounding.holds(new, old) if is_float(new) else not is_float(old)
        if self.name == "scatter":  # which of two values is set at one place is up to the device
            return eqn.params["unique_indices"]
        return kind != "rounds" or not any(is_float(var.aval.dtype) for var in eqn.outvars)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(step: Step, is_same: bool, *args: Any) -> list[Form]:
    eqn, apply = step.eqn, step.rule.apply
    assert apply is not None
    if is_same or step.exponent is not None:
        args = args[0], args[0] if step.exponent is None else step.exponent
    results = apply(eqn, *args)
    results = results if eqn.primitive.multiple_results else [results]
    if step.rule.kind == "moves":
        return list(results)
    shaped = [affine.widen(x, len(x.rows), var.aval.shape) for x, var in zip(results, eqn.outvars, strict=True)]
    return [affine.within(x, var.aval.dtype) for x, var in zip(shaped, eqn.outvars, strict=True)]


class Entry(NamedTuple):
    """An operation that was done. It is named for its primitive, or "store" for a value that passed a barrier."""

    name: str
    step: Any  # a `Step`, or `store`
    args: list[Any]
    results: Sequence[Any]


@jax.jit
def store(form: Form) -> list[Form]:
    """A value that XLA has to put in memory, so that it regroups nothing across it."""
    return [Form(form.rows, form.radius, form.bounds, form.extent)]


@dataclasses.dataclass
class Interpreter:
    """`num_rows` counts the centre and the symbols in use.

    With `names_errors`, the error of each neuron gets a symbol of its own on entering the next layer.
    The same operation on the same operands is done once, as XLA merges them too. `tape` lists them in order.
    """

    num_rows: int
    names_errors: bool = False
    tape: dict[Any, Entry] = dataclasses.field(default_factory=dict)
    _constants: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _depths: dict[Form, int] = dataclasses.field(default_factory=dict)

    def __call__(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        if reason := primitives.effect(jaxpr):
            return [Opaque(reason)] * len(jaxpr.outvars)
        return self._run(closed, *args)

    def _run(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = {var: self._constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values |= {var: admit(x, var.aval) for var, x in zip(jaxpr.invars, args, strict=True)}

        def read(var: Any) -> Any:
            return self._constant(var.val, var.aval) if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            if eqn.outvars:  # the others only print: any other effect was refused above
                values.update(zip(eqn.outvars, self._equation(eqn, [read(var) for var in eqn.invars]), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Any:
        """Equal constants are one object, so that the same operations on them are seen to be the same."""
        if not (primitives.is_supported(aval) and is_concrete(value)):
            return admit(value, aval)
        value = np.asarray(value, aval.dtype)
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            self._constants[key] = admit(value, aval)
        return self._constants[key]

    def _equation(self, eqn: Equation, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name.startswith(("random_", "rng_", "threefry")):
            return [RANDOM] * len(eqn.outvars)
        reason = primitives.refusal(eqn)
        if not reason and RULES[name].kind == "runs":
            return self._sub_program(eqn, args)
        if not reason and RULES[name].kind == "same":
            return map_forms(self._store, args) if name == "in_memory" else args
        if opaque := first_opaque(args) or (reason and Opaque(reason)):
            return [opaque] * len(eqn.outvars)
        if all(0 in var.aval.shape for var in eqn.outvars):
            return [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        args = [
            np.zeros(v.aval.shape, v.aval.dtype) if 0 in v.aval.shape else x
            for v, x in zip(eqn.invars, args, strict=True)
        ]
        if (result := self._shortcut(eqn, args)) is not None:
            return [result]
        step = Step(eqn, args)
        key = (step, *map(id, args))
        if key not in self.tape:  # plants repeat their sines and cosines
            layer = self.names_errors and name == "dot_general" and self._layer(step, args)
            self.tape[key] = Entry(name, step, args, self._cut_chain(args, [layer] if layer else step(*args)))
        return self.tape[key].results

    def _cut_chain(self, args: list[Any], results: Sequence[Any]) -> Sequence[Any]:
        """The same results, behind a barrier if they end a long chain of operations."""
        depth = 1 + max((self._depths.get(arg, 0) for arg in args if isinstance(arg, Form)), default=0)
        if depth >= _LONGEST_CHAIN:
            results, depth = map_forms(jax.lax.optimization_barrier, list(results)), 0
        self._depths.update({result: depth for result in results if isinstance(result, Form)})
        return results

    def _store(self, form: Form) -> Form:
        entry = self.tape[len(self.tape)] = Entry("store", store, [form], store(form))
        return entry.results[0]

    def _shortcut(self, eqn: Equation, args: list[Any]) -> Any:
        """The result, if it is plain while tracing: a choice that is made, or an operation that changes nothing."""
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        if name == "select_n" and is_concrete(args[0]) and np.ndim(args[0]) == 0 and args[0].dtype == bool:
            return args[1:][min(int(args[0]), len(args) - 2)]
        if name == "reshape" and aval.shape == eqn.invars[0].aval.shape and eqn.params["dimensions"] is None:
            return args[0]
        if name != "convert_element_type":
            return None
        if aval.dtype == eqn.invars[0].aval.dtype:
            return args[0]
        if is_concrete(args[0]):
            with np.errstate(all="ignore"):
                old = np.asarray(args[0])
                new = old.astype(aval.dtype)
                if new.ravel().tolist() == old.ravel().tolist():
                    return self._constant(new, aval)
        return None

    def _layer(self, step: Step, args: list[Any]) -> Form | None:
        """A vector times a constant matrix. Each input's error becomes a symbol, at no cost in multiplications.

        XLA computes the vector once for the whole product, unless it is a single number.
        """
        eqn, side = step.eqn, int(isinstance(args[1], Form))
        x, matrix = args[side], args[1 - side]
        contracted, (batched, _) = eqn.params["dimension_numbers"]
        if not isinstance(x, Form) or isinstance(matrix, Form) or batched or len(contracted[0]) != 1:
            return None
        types = {var.aval.dtype for var in [*eqn.invars, *eqn.outvars]}
        if not 1 < x.radius.size == x.shape[contracted[side][0]] or len(types) > 1 or not is_float(*types):
            return None
        args = [*args]
        args[side] = Form(x.rows, affine.reserve(x), mass=x.size, growth=x.growth)  # the radius moves to new rows
        (result,) = step(*args)
        matrix = jnp.moveaxis(matrix, contracted[1 - side][0], 0).astype(jnp.float64).reshape(x.radius.size, -1)
        named = (x.radius.reshape(-1, 1) * matrix).reshape(-1, *result.shape)
        rows = jnp.concatenate([affine.widen(result, self.num_rows).rows, named])
        self.num_rows = len(rows)
        return affine.spoil(result.replace(rows=rows), jnp.isfinite(x.radius).all())

    def _sub_program(self, eqn: Equation, args: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in ("scan", "while"):
            loop = loops.scan_equation if name == "scan" else loops.while_equation
            return loop(eqn, args, lambda closed, *xs: Interpreter(self.num_rows)._run(closed, *xs), self.num_rows)
        if name == "cond":
            branches = [self._apart(branch, args[1:]) for branch in params["branches"]]
            cases = zip(zip(*branches, strict=True), eqn.outvars, strict=True)
            return [choose(args[0], values, var.aval) for values, var in cases]
        if name == "jit" and (result := library.apply(eqn, args)) is not None:
            return [result]
        body = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
        return self._apart(body, args) if params.get("prevent_cse") else self._run(body, *args)

    def _apart(self, closed: Any, args: list[Any]) -> list[Any]:
        """A sub-program whose operations XLA does not merge with those outside."""
        inner = Interpreter(self.num_rows, self.names_errors)
        results = inner._run(closed, *args)
        self.num_rows = inner.num_rows
        return results


def enclose(closed: Any, lows: Sequence[Any], highs: Sequence[Any], names_errors: bool = False) -> list[Any]:
    """For each output of a traced function, `(low, high)` in float64 or an `Opaque`, while each input is in its range.

    Each element of a floating-point input has a symbol. A bound of NaN means that the value may be anything.
    To `jit` or `vmap` this over cells, do so under `jax.enable_x64`.
    """
    with jax.enable_x64(True):
        args: list[Any] = []
        num_rows = 1
        for aval, *ends in zip(closed.in_avals, lows, highs, strict=True):
            if not primitives.is_supported(aval):
                args.append(admit(None, aval))
                continue
            # NumPy keeps a subnormal number that XLA would flush.
            ends = [np.asarray(x).astype(np.float64) if is_concrete(x) else x for x in ends]
            args.append(_input(aval.shape, aval.dtype, num_rows, *ends))
            num_rows += math.prod(aval.shape) * is_float(aval.dtype)
        results = Interpreter(num_rows, names_errors)(closed, *args)
        return [x if isinstance(x, Opaque) else lift(x).bounds for x in results]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _input(shape: tuple[int, ...], dtype: Any, num_rows: int, *ends: jax.Array) -> Form:
    form = affine.interval(*(jnp.broadcast_to(x.astype(jnp.float64), shape) for x in ends))
    return affine.within(affine.name_errors(form, num_rows) if is_float(dtype) else form, dtype)
