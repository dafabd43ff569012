"""Deliberate faults in the prover. The differential test has to find each one with its ordinary programs."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.differential import compare
from benchmarks.differential.suites import SUITES
from dpr.verification import affine, arithmetic, facts, interpreter, rounding
from dpr.verification.affine import Form, is_float, lift
from dpr.verification.functions import CURVES
from dpr.verification.primitives import RULES

MAX_PROGRAMS = 10_000  # a tenth of a full run
CHUNK = 100


class Fault(NamedTuple):
    primitives: set[str]  # a program with none of these is not bounded, since the fault cannot show in it
    patch: Callable  # () -> a context in which the prover has the fault
    suite: str = "programs"


def _rule(name, broken):
    """`broken` takes the right rule, the equation and the operands."""

    def patch():
        rule = RULES[name]
        return mock.patch.dict(RULES, {name: rule._replace(apply=functools.partial(broken, rule.apply))})

    return Fault({name}, patch)


def _function(names, module, name, broken):
    """`broken` takes the right function and its arguments."""
    right = getattr(module, name)
    return Fault(set(names.split()), lambda: mock.patch.object(module, name, functools.partial(broken, right)))


def _misread(name, **params):
    return _rule(name, lambda right, eqn, *args: right(eqn.replace(params=eqn.params | params), *args))


def _dtype(eqn):
    return eqn.outvars[0].aval.dtype


def _never_regrouped(right, eqn, x, y):
    return rounding.rounded(arithmetic.add(x, y), _dtype(eqn))


def _exact_bfloat16(right, eqn, x):
    return lift(x) if _dtype(eqn) == jnp.bfloat16 else right(eqn, x)


def _without_cross_term(right, eqn, x, y):
    if x is y or not (isinstance(x, Form) and isinstance(y, Form) and is_float(_dtype(eqn))):
        return right(eqn, x, y)
    a, b = affine.align(x, y)
    offset = -a.centre * b.centre
    return rounding.product(affine.combine([(b.centre, a), (a.centre, b)], (offset, offset)), x, y, _dtype(eqn))


def _floored(right, eqn, x, y):
    if is_float(_dtype(eqn)):
        return right(eqn, x, y)
    corners = jnp.stack(jnp.broadcast_arrays(*(a // b for a in lift(x).bounds for b in lift(y).bounds)))
    return affine.unknown_unless(affine.interval(corners.min(0), corners.max(0)), jnp.isfinite(right(eqn, x, y).radius))


def _never_overflows(right, form, dtype):
    result = right(form, dtype)
    radius = affine.renew_reserve(form).radius + 4 * affine.flush_limit(dtype) if is_float(dtype) else result.radius
    return result.replace(radius=radius)


def _never_wraps(right, form, dtype):
    return right(form, jnp.int32 if dtype in (jnp.int8, jnp.uint8) else dtype)


def _first_branch(right, index, cases, aval):
    return right(lift(index.bounds[0]) if isinstance(index, Form) else index, cases, aval)


def _any_update():
    rule = RULES["scatter"]
    return mock.patch.dict(RULES, scatter=rule._replace(params={**rule.params, "update_jaxpr": lambda _: True}))


def _one_tangent():
    curve = CURVES["tanh"]
    return mock.patch.dict(CURVES, tanh=curve._replace(tangent_points=lambda slope: curve.tangent_points(slope)[:1]))


def _fact(names, owner, name, broken):
    """A fault in what the prover concludes from a condition. `broken` takes the right function and its arguments."""
    right = getattr(owner, name)
    replaced = functools.partial(mock.patch.object, owner, name, lambda *args: broken(right, *args))
    return Fault(set(names.split()), replaced, "conditions")


def _ordered_by_hash(right, self, a, b):
    """The names of two slices of one array have the same hash."""
    return right(self, a, b)._replace(sign=min(a, b, key=lambda name: hash(name.key)).sign)


def _never_subnormal(wrong):
    return lambda right, dtype: affine.flush_limit(dtype) if dtype == wrong else right(dtype)


FAULTS = {
    "a sum is not rounded": _rule("add", lambda right, eqn, x, y: arithmetic.add(x, y)),
    "sums are not regrouped": _rule("add", _never_regrouped),
    "products are not regrouped": _function("mul div", rounding, "regrouped", lambda right, form, *_: form),
    "functions are correctly rounded": _function("tanh", rounding, "tolerance", lambda _, dtype: rounding.unit(dtype)),
    "a cast to bfloat16 is exact": _rule("convert_element_type", _exact_bfloat16),
    "nothing overflows": _function("mul exp", affine, "fit_to_type", _never_overflows),
    "bytes do not wrap around": _function("add sub mul", affine, "fit_to_type", _never_wraps),
    "tanh misses a tangent": Fault({"tanh"}, _one_tangent),
    "a product has no cross term": _rule("mul", _without_cross_term),
    "integer division rounds down": _rule("div", _floored),
    "< is read as <=": _rule("lt", lambda right, eqn, *args: right(eqn.replace(primitive=lax.le_p), *args)),
    "round ignores its method": _misread("round", rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "cumsum ignores reverse": _misread("cumsum", reverse=False),
    "gather ignores its mode": _misread("gather", mode=lax.GatherScatterMode.CLIP),
    "scatter ignores its update": Fault({"scatter"}, _any_update),
    "cond takes one branch": _function("cond", interpreter, "choose", _first_branch),
    "a - b is mistaken for b - a": _fact("slice split unstack", facts.Facts, "_sum_of", _ordered_by_hash),
    "the parts of a split are one": _fact("split unstack", facts.Facts, "_describe", lambda f, s, e, _: f(s, e, 0)),
    "a NaN narrows its operands": _fact("max min", facts, "_is_number", lambda *_: True),
    "a float16 above 0 is normal": _fact("lt le gt ge", facts, "_least_positive", _never_subnormal(jnp.float16)),
    "a float64 above 0 is above 1e-150": _fact("lt le gt ge", facts, "_least_positive", _never_subnormal(jnp.float64)),
}


@functools.cache
def _executed(suite, first):
    """The arguments of `compare.judge` for a chunk of programs, which all the faults share."""
    generate, check, _ = SUITES[suite]
    generated = [generate(seed) for seed in range(first, first + CHUNK)]
    inputs = [check.cells(program) for program, _ in generated]
    outputs = compare.execute(generated, inputs)
    return [(*pair, *rest, check) for pair, *rest in zip(generated, inputs, outputs, strict=True)]


@contextlib.contextmanager
def broken(fault):
    jax.clear_caches()  # they hold the traces of the rules
    try:
        with fault.patch():
            yield
    finally:
        jax.clear_caches()


def programs_needed(name):
    """How many programs it takes, from seed 0, to find an unsound bound that the real prover does not have."""
    fault = FAULTS[name]
    cases = itertools.chain.from_iterable(_executed(fault.suite, first) for first in range(0, MAX_PROGRAMS, CHUNK))
    cases = (case for case in cases if fault.primitives & compare.primitives(case[1].jaxpr))
    while True:
        with broken(fault):
            case = next((case for case in cases if compare.judge(*case).outcome == "unsound"), None)
        if case is None or compare.judge(*case).outcome not in compare.FAULTS:
            return case and case[0].seed + 1
