"""How JAX's arithmetic primitives act on affine forms, rounding included. `primitives.py` says when each applies.

A rule takes the equation and its operands, which are forms or exact arrays, and returns a form.
Integers and Booleans that vary within a cell are forms with no symbols, that is, intervals.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpr.types import Scalar
from dpr.verification import affine, functions, rounding
from dpr.verification import arithmetic as ar
from dpr.verification.affine import Form, Operand, align, flush_limit, interval, is_float, lift, outward, unknown_unless
from dpr.verification.functions import CURVES
from dpr.verification.indexing import decided, rearrange
from dpr.verification.types import Bounds, DType, Equation, as_function, operand_type, result_type

type Apply = Callable[..., Form | list[Form]]

# Some functions are computed as exp(g(x)), which magnifies the rounding of g(x) by |g(x)|. This gives |g| for each.
_EXPONENTS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sinh", "cosh"], jnp.abs),
    "erfc": lambda x: jnp.square(jnp.maximum(x, 0) + 2),  # with a few more roundings in its polynomial
}
_SATURATING = {"tanh", "logistic", "expm1"}  # their computed values stay in the true range, unlike those of erf


def _typed(function: Callable[[Operand, Operand, DType], Form]) -> Callable[[Equation, Operand, Operand], Form]:
    """The rule that passes the result's type to a function of two operands."""
    return lambda eqn, x, y: function(x, y, result_type(eqn))


add, maximum, minimum = _typed(rounding.add), _typed(ar.maximum), _typed(ar.minimum)


def subtract(eqn: Equation, x: Operand, y: Operand) -> Form:
    return add(eqn, x, ar.negate(y))


def negate(eqn: Equation, x: Operand) -> Form:
    return lift(ar.negate(x))


def square(eqn: Equation, x: Operand) -> Form:
    return rounding.product(functions.apply(CURVES["square"], lift(x)), x, x, result_type(eqn))


def one_minus_square(eqn: Equation, x: Operand) -> Form:
    """It may be computed as (1 + x) · (1 - x), with three roundings."""
    result = subtract(eqn, 1.0, square(eqn, x))
    return rounding.approximate(result, rounding.accumulated(result_type(eqn), 3))


def multiply(eqn: Equation, x: Operand, y: Operand) -> Form:
    return square(eqn, x) if x is y else rounding.product(ar.multiply(x, y), x, y, result_type(eqn))


def _reciprocal(x: Operand, dtype: DType) -> Operand:
    floor = flush_limit(dtype)
    if isinstance(x, Form):
        return functions.apply(functions.power(-1, floor), x)
    x = jnp.asarray(x).astype(jnp.float64)
    return jnp.where(jnp.abs(x) >= floor, 1 / x, jnp.nan)  # the reserve covers its rounding, as for a linear map


def _ratio(x: Operand, y: Operand, dtype: DType) -> Form:
    """x / y in real arithmetic."""
    result = ar.multiply(x, _reciprocal(y, dtype))
    return result.replace(limits=result.limits and outward(*result.limits))


def divide(eqn: Equation, x: Operand, y: Operand) -> Form:
    dtype = result_type(eqn)
    if not is_float(dtype):
        return whole_quotient(x, y, jnp.trunc)
    reciprocal = _reciprocal(y, dtype)
    return rounding.quotient(ar.multiply(x, reciprocal), x, y, reciprocal, dtype)


def whole_quotient(x: Operand, y: Operand, to_whole: Callable[[jax.Array], jax.Array]) -> Form:
    """The quotient of integers, which is extreme at a corner. It is unknown if the divisor may be 0."""
    x, y = align(x, y)
    corners = []
    for a, b in itertools.product(x.bounds, y.bounds):
        near = jnp.round(a / b)  # the quotient in float64 is not exact, so the sign of the remainder corrects it
        corners.append(to_whole(near + jnp.sign(a - near * b) * jnp.sign(b) / 2))
    result = interval(*affine.hull(corners))
    return unknown_unless(result, ((y.bounds[0] > 0) | (y.bounds[1] < 0)) & (x.size < 2.0**50))


def whole_remainder(x: Operand, y: Operand, to_whole: Callable[[jax.Array], jax.Array], sign: Operand) -> Form:
    """x - to_whole(x / y) · y for integers. It is smaller than y, and has the sign of the value `sign`."""
    x, y, sign = align(x, y, sign)
    low, high = ar.subtract(x, ar.multiply(whole_quotient(x, y, to_whole), y)).bounds
    most = jnp.maximum(*map(jnp.abs, y.bounds)) - 1
    low = jnp.maximum(low, jnp.where(sign.bounds[0] < 0, -most, 0))
    return interval(low, jnp.minimum(high, jnp.where(sign.bounds[1] > 0, most, 0)))


def remainder(eqn: Equation, x: Operand, y: Operand) -> Form:
    """In floating point a remainder is exact."""
    if not is_float(result_type(eqn)):
        return whole_remainder(x, y, jnp.trunc, x)
    x, y = align(x, y)
    result = ar.subtract(x, ar.multiply(_stepped(jnp.trunc, _ratio(x, y, result_type(eqn))), y))
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    most = jnp.maximum(jnp.abs(y_low), jnp.abs(y_high))
    result = result.replace(limits=(jnp.where(x_low < 0, -most, 0), jnp.where(x_high > 0, most, 0)))
    is_point = (x_low == x_high) & (y_low == y_high)
    return ar.either(lax.rem(x_low, y_low), result, is_point, ~is_point)


def _exponential_error(exponent: jax.Array, dtype: DType) -> jax.Array:
    """The relative error of exp(g) where |g| is at most `exponent`. Beyond some size it overflows or vanishes."""
    exponent = jnp.minimum(exponent, -math.log2(float(jnp.finfo(dtype).tiny)))
    return rounding.tolerance(dtype) + jnp.expm1(2 * rounding.unit(dtype) * exponent)


def relative_error(name: str, bounds: Bounds, dtype: DType) -> Scalar:
    """The relative error of an elementary function as it is executed, for arguments within `bounds`."""
    if name not in _EXPONENTS:
        return rounding.tolerance(dtype)
    return _exponential_error(jnp.maximum(*map(_EXPONENTS[name], bounds)), dtype)


def _inside(form: Form, least: float, most: float) -> Form:
    assert form.limits is not None
    return form.replace(limits=(jnp.maximum(form.limits[0], least), jnp.minimum(form.limits[1], most)))


def curve(eqn: Equation, x: Operand) -> Form:
    name, dtype, x = eqn.primitive.name, result_type(eqn), lift(x)
    result = functions.apply(CURVES[name], x)
    if CURVES[name].is_exact:  # XLA drops the absolute value of a square
        return result.replace(growth=x.growth)
    result = rounding.approximate(result, relative_error(name, x.bounds, dtype))
    if name == "asin" and result.limits:  # it halves its argument on the way, and the half may be flushed
        result = result.replace(limits=rounding.padded(result.limits, 4 * flush_limit(dtype), result.limits))
    return _inside(result, *CURVES[name].span) if name in _SATURATING else result


def sinusoid(eqn: Equation, x: Operand) -> Form:
    result = functions.sinusoid(getattr(jnp, eqn.primitive.name), lift(x))
    return _inside(rounding.approximate(result, rounding.tolerance(result_type(eqn))), -1, 1)


def tan(eqn: Equation, x: Operand) -> Form:
    result = _ratio(functions.sinusoid(jnp.sin, lift(x)), functions.sinusoid(jnp.cos, lift(x)), result_type(eqn))
    return rounding.approximate(result, rounding.tolerance(result_type(eqn)))


def _real_power(x: Form, exponent: float, dtype: DType) -> Form:
    return functions.apply(functions.power(exponent, flush_limit(dtype) if exponent < 0 else 0), x)


def rsqrt(eqn: Equation, x: Operand) -> Form:
    return rounding.approximate(_real_power(lift(x), -0.5, result_type(eqn)), rounding.tolerance(result_type(eqn)))


def integer_power(eqn: Equation, x: Operand, exponent: int | None = None) -> Form:
    """Repeated multiplication, and a division if the exponent is negative."""
    x, dtype, exponent = lift(x), result_type(eqn), eqn.params["y"] if exponent is None else exponent
    if exponent in (0, 1):
        return x if exponent else lift(jnp.ones(x.shape))
    if exponent == 2:
        return square(eqn, x)
    result, error = _real_power(x, exponent, dtype), rounding.accumulated(dtype, abs(exponent))
    if not is_float(dtype):
        return result
    growth = rounding.growth_of(x) ** abs(exponent)
    if exponent < 0:
        growth, error = jnp.maximum(growth * result.size, 1), 2 * error + rounding.tolerance(dtype)
    is_regrouped = exponent < 0 or (x.growth is not None and x.growth > 0)
    return rounding.approximate(rounding.regrouped(result, growth, is_regrouped, dtype), error)


def power(eqn: Equation, x: Operand, y: Operand) -> Form:
    """`y` is a Python number if it is known while tracing. Otherwise x has to be positive."""
    x, dtype = lift(x), result_type(eqn)
    if isinstance(y, float) and y.is_integer():
        return rounding.approximate(integer_power(eqn, x, int(y)), rounding.tolerance(dtype))
    if isinstance(y, float):
        result = _real_power(x, y, dtype)
        exponent = abs(y) * jnp.maximum(*(jnp.abs(jnp.log(end)) for end in x.bounds))
    else:
        logarithm = ar.multiply(functions.apply(CURVES["log"], x), y)
        result, exponent = functions.apply(CURVES["exp"], logarithm), logarithm.size
    return rounding.approximate(result, _exponential_error(exponent, dtype))


def atan2(eqn: Equation, y: Operand, x: Operand) -> Form:
    """The angle comes from atan(y / x) in the right half-plane, and from atan(x / y) in the upper or lower one.

    Anywhere else it may be anything from -π to π.
    """
    y, x = align(y, x)
    over_x, over_y = (functions.apply(CURVES["atan"], _ratio(a, b, result_type(eqn))) for a, b in ((y, x), (x, y)))
    (x_low, x_high), (y_low, y_high) = x.bounds, y.bounds
    half_turn = jnp.full(over_x.shape, 3.1415928)  # just above π as float32 rounds it
    floor = flush_limit(result_type(eqn))
    is_clear, is_right = (y_low > floor) | (y_high < -floor), x_low > floor
    # On a CPU the angle of two subnormal numbers is NaN.
    is_origin = (x_low == 0) & (x_high == 0) & (y_low == 0) & (y_high == 0)
    anywhere = unknown_unless(interval(-half_turn, half_turn), ((x_high < -floor) | is_origin) & jnp.isfinite(y_high))
    sideways = ar.either(ar.subtract(jnp.sign(y_low) * (math.pi / 2), over_y), anywhere, is_clear, ~is_clear)
    return rounding.approximate(ar.either(over_x, sideways, is_right, ~is_right), rounding.tolerance(result_type(eqn)))


def clamp(eqn: Equation, low: Operand, x: Operand, high: Operand) -> Form:
    return minimum(eqn, maximum(eqn, x, low), high)


def add_up(eqn: Equation, x: Operand) -> Form:
    """`reduce_sum` and `cumsum`."""
    x, dtype, sums = lift(x), result_type(eqn), as_function(eqn)
    count = math.prod(x.shape[axis] for axis in eqn.params.get("axes", [eqn.params.get("axis")]))
    result = rounding.summed(rearrange(sums, affine.without_limits(x)), count, dtype)
    if x.limits is None:
        return result
    low, high = map(sums, outward(*x.limits, rounding.accumulated(dtype, count)))
    if not is_float(dtype):
        return result.replace(limits=(low, high))
    signs = -sums(jnp.maximum(-x.limits[0], 0)), sums(jnp.maximum(x.limits[1], 0))
    terms = result.size if x.terms is None else result.size + sums(x.terms)
    return result.replace(limits=rounding.padded((low, high), count * flush_limit(dtype), signs), terms=terms)


def fold(combine: Callable[[Equation, Form, Form], Form]) -> Apply:
    """The rule for a reduction, which combines the two halves of the array until one element is left."""

    def rule(eqn: Equation, x: Operand) -> Form:
        axes, shape = eqn.params["axes"], eqn.outvars[0].aval.shape
        rest = rearrange(lambda v: jnp.moveaxis(v, axes, range(len(axes))).reshape(-1, *shape), x)
        while (size := rest.shape[0]) > 1:
            a, b, odd = rearrange(lambda v, half=size // 2: jnp.split(v, [half, 2 * half]), rest)
            rest = rearrange(lambda *parts: jnp.concatenate(parts), combine(eqn, a, b), odd)
        return rearrange(lambda v: v[0], rest)

    return rule


def factor(eqn: Equation, x: Form, y: Form) -> Form:
    """One step of a product whose order is up to XLA."""
    return affine.fit_to_type(multiply(eqn, x.replace(growth=rounding.growth_of(x)), y), result_type(eqn))


def arg_extreme(eqn: Equation, x: Operand) -> Form:
    """The range of the indices that no other element is sure to beat."""
    x = x if eqn.primitive.name == "argmax" else ar.negate(x)
    scores = rearrange(lambda v: jnp.moveaxis(v, eqn.params["axes"][0], -1), x)
    lead = ar.subtract(*rearrange(lambda v: (v[..., :, None], v[..., None, :]), scores)).bounds[1]
    is_earlier = np.tri(scores.shape[-1], k=-1, dtype=bool).reshape((1,) * (lead.ndim - 2) + lead.shape[-2:])
    is_beaten = (lead < 0) | ((lead <= 0) & is_earlier)  # the first of equals wins
    is_possible = ~is_beaten.any(-1) | jnp.isnan(lead).any((-1, -2))[..., None]
    first, last = jnp.argmax(is_possible, -1), scores.shape[-1] - 1 - jnp.argmax(is_possible[..., ::-1], -1)
    return interval(first.astype(jnp.float64), last.astype(jnp.float64))


def _stepped(function: Callable[[jax.Array], jax.Array], x: Operand) -> Form:
    return interval(*map(function, lift(x).bounds))


def step_function(eqn: Equation, x: Operand) -> Form:
    """`floor`, `ceil`, `round` and `sign`, which are monotone. With excess precision, the result is rounded too."""
    return rounding.rounded(_stepped(as_function(eqn), x), result_type(eqn))


def convert(eqn: Equation, x: Operand) -> Form:
    old, new = operand_type(eqn), result_type(eqn)
    if is_float(new):
        return rounding.cast(x, old, new)
    if new == bool:
        return ar.compare("ne", x, 0.0)
    if not is_float(old):
        return lift(x)
    whole = _stepped(jnp.trunc, x)  # out of range, the result is up to the device: it does not wrap around
    (low, high), info = whole.bounds, jnp.iinfo(new)
    return unknown_unless(whole, (low >= float(info.min)) & (high <= float(info.max)))


def compare(eqn: Equation, x: Operand, y: Operand) -> Form:
    if x is y:  # a test for NaN
        x, y = unknown_unless(lift(jnp.zeros(lift(x).shape)), ~jnp.isnan(lift(x).radius)), 0.0
    return ar.compare(eqn.primitive.name, x, y)


def compare_in_total_order(eqn: Equation, x: Operand, y: Operand) -> Form:
    """The comparison that sorting uses. It puts -0 before +0, so it is unknown if both operands may be 0."""
    (x_low, x_high), (y_low, y_high) = (form.bounds for form in align(x, y))
    is_clear = (x_low > 0) | (x_high < 0) | (y_low > 0) | (y_high < 0)
    return unknown_unless(ar.compare(eqn.primitive.name.removesuffix("_to"), x, y), is_clear)


def is_finite(eqn: Equation, x: Operand) -> Form:
    return ar.truth(jnp.isfinite(lift(x).radius), jnp.zeros(lift(x).shape, bool))


def select(eqn: Equation, *args: Operand) -> Form:
    return ar.select(*args)


def on_decided(eqn: Equation, *args: Operand) -> Form:
    """Compute an operation on integers that have one value throughout the cell. Otherwise the result is unknown."""
    arrays, is_decided = decided(args, eqn.invars)
    return unknown_unless(lift(as_function(eqn)(*arrays)), is_decided)


def logic(eqn: Equation, *args: Operand) -> Form:
    """On Booleans, all but `not` and `xor` are monotone. On integers these work bit by bit."""
    if result_type(eqn) != bool:
        return on_decided(eqn, *args)
    if eqn.primitive.name in ("not", "xor"):
        return ar.compare("ne", *(*args, 1.0)[:2])
    ends = [(low > 0, ~(high < 1)) for low, high in map(ar.ends, args)]
    surely, possibly = (as_function(eqn)(*side) for side in zip(*ends, strict=True))
    return ar.truth(surely, ~possibly)


def platform_index(eqn: Equation) -> Form:
    """A proof covers every platform."""
    return interval(jnp.zeros(()), jnp.asarray(len(eqn.params["platforms"]) - 1.0))


def _num_products(eqn: Equation) -> int:
    """How many products are summed into one element of a matrix product or a convolution."""
    shape, numbers = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        return math.prod(shape[axis] for axis in numbers[0][1])
    return math.prod(shape) // shape[numbers.rhs_spec[0]]


def bilinear(eqn: Equation, x: Operand, y: Operand) -> Form:
    """Operands may first be rounded to the result's type and, below the highest precision, to bfloat16."""
    function = as_function(eqn, preferred_element_type=np.dtype(np.float64), precision=None)
    dtype, count = result_type(eqn), _num_products(eqn)
    if not is_float(dtype):
        return rounding.summed(ar.bilinear(function, x, y), count, dtype)
    types = [var.aval.dtype for var in eqn.invars]
    x, y = (
        value if rounding.holds(dtype, old) else affine.fit_to_type(rounding.cast(value, old, dtype), dtype)
        for value, old in zip((x, y), types, strict=True)
    )
    result, (x, y) = ar.bilinear(function, x, y), map(lift, (x, y))
    # The sum is below its mass by at least as much as it is at the centre.
    cancelled = function(jnp.abs(x.centre), jnp.abs(y.centre)) - jnp.abs(result.centre)
    flushed = count * flush_limit(dtype) * (x.size.max() + y.size.max())  # an operand that is read as 0
    result = result.replace(radius=result.radius + flushed)
    if eqn.primitive.name == "conv_general_dilated":  # the padding's zeros are multiplied by the kernel too
        result = unknown_unless(result, jnp.isfinite(y.spread).all())
    if count == 1 or x.growth is not None or y.growth is not None:  # a factor may move to the other operand
        result = rounding.regrouped(result, function(rounding.growth_of(x), rounding.growth_of(y)), True, dtype)
    is_highest = eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    if not is_highest and np.float32 in (*types, dtype):
        result = rounding.approximate(result, rounding.accumulated(jnp.bfloat16, 2))
    return rounding.summed_products(result, cancelled, count, dtype)
