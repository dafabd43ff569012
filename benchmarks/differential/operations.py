"""The grammar of the generated programs: each line is a template for one statement.

`{x;y;z}` is one of the alternatives, and `{name}` is filled in by `programs.Writer`:

    a        the value that the statement continues from      T     its type
    b        any value of that type                           U     the statement's own type
    f        any floating-point value                         u     any value of that type
    fn       a generated function from type T to type T       each  the same, from two scalars
    other    a value of type T that is not a
    first    the first element of any floating-point value
    k        an ordinary constant                             h     a tiny, huge or barely representable constant
    n        a small whole number                             m     a whole number near a limit of T

The names in `PHRASES` are filled in too. All the values of a program are scalars, or all are vectors of four.

Two forms are avoided, because XLA itself gets them wrong on a CPU. It can update an array in place from an
overlapping slice of the same array, which dpr guards against (tests/test_guards.py). And its compiler dies
on `lax.rem(n, n)` if it can tell that n is 0.
"""

from typing import NamedTuple

PHRASES = {
    "cmp": "{<;<=;>;>=;<;<=;>;>=;==;!=}",
    "test": "({f} {cmp} {{k};{k};0.0})",
    "any_test": "({first} {cmp} {{k};{k};0.0})",
    "index": "{jnp.int32({n});jnp.int32({any_test});jnp.int32({any_test}) * {2;5;-1};{first}.astype(jnp.int32)}",
    "indices": "{jnp.array({[2, 0, 3, 1];[1, 1, 3, 1];[0, 4, -1, 9];[-6, 3, 3, 2]}, jnp.int32);{f}.astype(jnp.int32)}",
    "mode": "mode={'clip';'fill';'drop';None}",
    "positive": "(jnp.abs({a}) + {0.0;1e-3;0.5;1.0})",
    "unit": "{jnp.tanh({a});jnp.clip({a}, -1, 1);jnp.sin({a})}",
    "identity": "(lambda v: {jnp.maximum(v, v);jnp.where({test}, v, v * 1);jnp.minimum(v, jnp.inf);{idle_loop}})",
    "idle_loop": "lax.fori_loop(0, {1;3}, lambda i, c: c * 1, v)",
    "weights": "jnp.array([{k}, {k}, {k}, {k}], {T})",
    "matrix": "jnp.array([[{k}, {k}, {k}, {k}], [{k}, 1, 0, {k}], [-2, {k}, {k}, 0], [{k}, 0, {k}, {h}]], {T})",
    "knots": "jnp.array({[-1, 0, 0.5, 2];[-2, 0.1, 0.1, 3];[0, 1e-3, 1, 100]}, {T})",
    "total": "preferred_element_type={None;None;jnp.float32;{T}}",
}


class Family(NamedTuple):
    weight: float  # how often it is chosen, beside the others that take the same kind of value
    takes: str  # "real", "whole" or "truth"
    gives: str  # one of those, in any of its types, or "same"
    templates: str
    needs_vectors: bool = False


ARITHMETIC = """
{a} {+;-;*} {b}
{a} {+;-} {k} * {b}
{a} {+;-;*} {k}
{k} - {a}
{a} * {b} {+;-} {b}
{a} * {a} - {b}
({a} + {k}) * ({b} - {k})
{a} / {k}
{{b};{k}} / {{a};{positive};({a} * {a} + 1)}
-{a}
jnp.{maximum;minimum}({a}, {{b};{k};0.0})
jnp.clip({a}, {-1.0;0.0;-jnp.inf;{b}}, {1.0;0.1;jnp.inf;{k}})
lax.clamp({T}({k}), {a}, {{a} * {k};{T}({k})})
jnp.abs({a})
jnp.where({test}, {a}, {{b};{k}})
jnp.where({a} {cmp} {{b};{k};0.0}, {{a};{b};{k}}, {{b};{k}})
"""

REWRITES = """
({a} + {h}) {+;-} {h}
({a} + {1e3;4096.0;1e7}) - {1e3;4096.0;1e7}
({a} {+;-} {k}) {+;-} {k}
({a} {*;/} {h}) {*;/} {h}
({a} {*;/} {k}) {*;/} {k}
({a} * {k}) * ({b} * {h})
({a} + {h}) + ({b} - {h})
({a} + {b}) - {a}
{a} * {k} - {a} * {k}
{a} * {b} - {b} * {a}
({a} + {b}) * ({a} - {b}) - ({a} * {a} - {b} * {b})
{a} * {k} + {b} * {k}
{a} {*;/;+} {h}
{a} {*;+;-} {0.0;1.0;-0.0}
{a} {-;/} {a}
({a} / {b}) / {{b};{k}}
{a} / ({{b};{k}} / {b})
{b} / {jnp.exp({a});jnp.sqrt({positive});lax.rsqrt({positive});{positive} ** 1.5}
jnp.log({jnp.exp({a});jnp.sqrt({positive});{positive} ** 2.5})
jnp.exp({a}) {*;/} jnp.exp({b})
{jnp.sqrt({a} * {a});jnp.sqrt({positive}) ** 2;lax.rsqrt({positive}) ** 2;lax.rsqrt({positive} ** -2.0)}
({positive} ** {2.0;0.5;-1.0}) ** {2.0;0.5;3.0}
(({a} {*;/} {h}) {*;/} {h}) {*;/} {{h};{b}}
(({a} {+;-} {{h};{k}}) {+;-} {{h};{k}}) {+;-} {{h};{k};{b}}
({h} {-;/} {a}) {+;-;*;/} {h}
({a} * {h} + {b} * {h}) * {{h};{k}}
({unit} + {h}) - {h}
{identity}({a} {*;/} {h}) {*;/} {h}
{identity}({{a};{unit}} + {h}) - {h}
sum(jnp.minimum({a}, jnp.finfo({T}).max / n) * {0.125;0.1} for n in (4.1, 4.2, 4.3, 4.4, 4.5))
jnp.{abs;square;negative;sqrt}({a} * {h}) * {h}
{a}.astype({jnp.bfloat16;jnp.float16;jnp.float32}).astype({T}) {+;-} {{a};{b}}
"""

FUNCTIONS = """
jnp.{sin;cos;tanh}({a})
jnp.{sin;cos;tanh;exp;arctan}({a}) - {1.0;0.5;{k}} * {a}
jnp.{exp;exp2;expm1;tan;arctan;sinh;cosh;arcsinh;square}({a})
jnp.{sqrt;log;log2;log10;log1p;reciprocal}({{a};{positive};{positive};{positive}})
jnp.{arcsin;arccos}({unit})
lax.{erf;erfc;logistic}({a})
lax.rsqrt({positive})
jax.nn.{relu;sigmoid;softplus;silu;elu;gelu;leaky_relu;hard_tanh;relu6;log_sigmoid;soft_sign}({a})
{a} ** {2;3;4;5;7;0;1;-1;-2;-3;2.0;3.0}
{positive} ** {0.5;1.5;-0.5;0.25;-1.0;0.3;0.0;{b}}
{2.0;0.5;10.0} ** {a}
jnp.{arctan2;hypot;logaddexp}({a}, {{b};{k}})
jnp.arctan2({{b};0.0}, {a})
jnp.{floor;ceil;round;sign;trunc}({a}{; * {k}})
lax.round({a}, lax.RoundingMethod.{AWAY_FROM_ZERO;TO_NEAREST_EVEN})
jnp.{remainder;fmod;floor_divide}({a}, {{k};{k};{b}})
jnp.interp({a}, {knots}, {weights}{;;, left={k};, right={k}}).astype({T})
jnp.interp({a}, jnp.array([-1, 0, 0.3, 2], {T}), jnp.array([{k}, {h}, {k}, 0], {T}){;, period=3}).astype({T})
jnp.{nan_to_num;deg2rad;sinc}({a})
jnp.heaviside({a}, {b})
jnp.{minimum;maximum}({a}, jnp.where({test}, {b}, {jnp.inf;-jnp.inf;jnp.nan}))
jnp.where({a} > 0, jnp.{sqrt;log}({a}), {b})
{weights}.at[{a}.astype(jnp.int32)].get({mode})
"""

MOVES = """
{a}[::-1]
jnp.roll({a}, {1;-2;{index}})
{a}.reshape(2, 2).T.ravel()
{a}[{0;3}] {+;*;-} {b}
jnp.concatenate([{a}[{1:;:3}], {b}[:1]])
jnp.stack(jnp.{unstack({a})[::-1];split({a}, 2)}).ravel()
jnp.{tile;repeat}({a}[1:3], 2)
lax.pad({a}, {{T}({n});{b}[0]}, [{(-1, 1, 0);(2, -2, 0);(-1, -2, 1);(-3, 0, 1)}])
jnp.pad({a}[1:3], 1, mode={'edge';'reflect';'wrap';'constant'})
{a}.at[{indices}].get({mode})
{a}.at[{indices}].get(mode='fill', fill_value={1;7})
jnp.take({a}, {indices}, mode={'wrap';'clip'})
{a}[{index}] + {b}
jnp.tile(lax.dynamic_slice({a}, [{index}], [2]), 2)
lax.dynamic_update_slice({a}, {other}[:2], [{index}])
{a}.at[{{indices};{indices};:}].{set;add;add;subtract}({b}, {mode})
{a}.at[{1;-1;{index}}].{set;add}({{b}[0];{n}}, {mode})
{a}.reshape(2, 2).at[{index}, {:;1;{index}}].{set;add}({b}[0], {mode}).ravel()
jnp.tile({a}.reshape(2, 2).at[{:, {index};{index}}].get({mode}), 2)
{a}.at[jnp.array([0, 2])].{set;add}({other}[:2], unique_indices=True, indices_are_sorted=True, mode='promise_in_bounds')
jnp.concatenate([{a}[:0], {a}]) + {b}[:0].sum().astype({T})
{a}.{sum;max;min;prod}().astype({T}) {+;-} {b}
{a}[:3].{sum;max;min}().astype({T}) * {b}
jnp.tile({a}.reshape(2, 2).{sum;max;min}({0;1}).astype({T}), 2)
lax.cumsum({a}, reverse={True;False})
jnp.{triu;tril}({a}.reshape(2, 2)).ravel()
"""

LINEAR_ALGEBRA = """
{{matrix} @ {a};{a} @ {matrix}}
{matrix} @ {jnp.tanh;jax.nn.relu}({matrix} @ {a} + {weights})
jnp.dot({a}, {{b};{weights}}, {total}).astype({T}) - {b}
jnp.matmul({a}.reshape(2, 2), {{b};{weights}}.reshape(2, 2), {total}).astype({T}).ravel()
jnp.einsum({'bi,bj->bij';'ib,bj->jbi'}, {a}.reshape(2, 2), {b}.reshape(2, 2), {total})[0].astype({T}).ravel()
jnp.tile(jnp.einsum({'bi,bi->b';'ib,bi->b'}, {a}.reshape(2, 2), {{b};{weights}}.reshape(2, 2)), 2)
convolve({a}, {{b};{weights}}[:2], {1, (1, 0), 1, 1;2, (2, 2), 1, 1;1, (1, 1), 1, 2;2, (1, 0), 2, 1;1, (-1, 2), 1, 1})
jnp.dot({matrix}, {a}, precision={'highest';'high';'default';'F32_F32_F32'})
lax.dot({matrix}, {a}, preferred_element_type=jnp.{bfloat16;float16;float32}).astype({T})
lax.dot({a}, {matrix}.astype(jnp.{bfloat16;int8}), preferred_element_type=jnp.float32).astype({T})
({matrix} @ ({a} * {h})) {*;/} {h}
({a} * {h}) @ jnp.full((4{,;, 4}), {h}, {T}) + {b}
({a} * {h}).{sum;prod}() * {h} + {b}
lax.conv_general_dilated({a}.reshape(1, 2, 2), {b}.reshape(2, 1, 2), [1], 'SAME', feature_group_count=2).ravel()
{a}.{mean;var}() + {b}
jnp.linalg.norm({a}) - {b}
jax.nn.{softmax;log_softmax}({a})
(jnp.tile({a}, 16) * jnp.linspace(-1, {k}, 64, dtype={T})).sum() + {b}
jnp.tile({a}, 16) @ jnp.full((64, 4), {k}, {T})
({a} + jnp.array([{h}, 0, {h}, 0], {T}) * jnp.array([1, 1, -1, 1], {T})).sum() + {b}
jnp.polyval({weights}, {a})
jnp.interp({b}, {knots}, {a}).astype({T})
jnp.interp({a}, {knots} + {b} / 8, {{b};{weights}}).astype({T})
"""

# The prover computes some operations on constants for itself, and XLA folds some while it compiles.
CONSTANTS = """
{a} {+;-;*} {fn}(jnp.full_like({a}, {n}))
"""

REAL_CONSTANTS = """
{a} {+;-;*;/} {fn}(jnp.full_like({a}, {{k};{k};{h}}))
{fn}(jnp.full_like({a}, {{k};{h}})) + 0 * jnp.sign({a})
"""

CONTROL = """
lax.cond({any_test}, {fn}, {{fn};lambda v: v;jnp.negative}, {a})
lax.cond({any_test}, lambda: {a}, lambda: {b})
lax.switch({index}, [{fn}, jnp.negative, {{fn};jnp.zeros_like}], {a})
lax.select_n(jnp.clip({index}, 0, 2), {a}, {b}, {fn}({a}))
lax.scan(lambda c, _: ({fn}(c), c), {a}, length={0;1;2;3}, unroll={1;2})[0]
lax.scan(lambda c, v: ({fn}(c) - v, c), {a}, jnp.stack([{b}, {b}]), reverse={True;False}){[0];[1][0];[1][1]}
lax.fori_loop(0, {2;3;jnp.clip({index}, 0, 3)}, lambda i, c: {fn}(c) + i.astype({T}), {a})
lax.while_loop(lambda c: (c[0] < 3) & (c[1] {cmp} {n}).all(), lambda c: (c[0] + 1, {fn}(c[1])), (0, {a}))[1]
{jax.jit;jax.checkpoint}({fn})({a})
{with_jvp;with_vjp}({fn})({a})
{lax.stop_gradient;jnp.copy;jax.device_put}({fn}({a}))
"""

REAL_CONTROL = """
jax.grad(lambda v: {{fn};{fn};with_jvp({fn});with_vjp({fn});jax.checkpoint({fn})}(v).sum())({a})
jax.jvp({fn}, ({a},), ({b},))[1]
{a} + (lax.fori_loop(0, 10, lambda i, t: t + 0.1, {T}(0)) {cmp} 1)
{a} + lax.while_loop(lambda t: t < {0.5;0.6;0.7}, lambda t: t + 0.1, {T}(0))
"""

VECTOR_CONTROL = """
jax.vmap({each})({a}, {b})
jax.vmap({each}, (0, None))({a}, {b}[0])
lax.map(lambda v: {each}(*v), ({a}, {b}))
lax.scan(lambda c, v: ({each}(c, v), c), {b}[0], {a}, reverse={True;False})[1]
lax.associative_scan(jnp.{add;maximum}, {a})
"""

# The prover is free to refuse the next two groups, but not to get them wrong.
UNUSUAL = """
jnp.{cbrt;arctanh;arccosh;i0;spacing}({a})
lax.{lgamma;digamma;erf_inv}({a})
jnp.{nextafter;copysign;fmax}({a}, {b})
lax.reduce_precision({a}, {5, 10;8, 7;3, 2})
({a}.astype(jnp.float32).view(jnp.int32) {+;>>;^} 1).view(jnp.float32).astype({T})
jnp.{abs;real;imag}(({a} + 1j * {b}) {* 1j;** 2;+ 1}).astype({T})
jnp.ldexp({a}, {index})
jnp.frexp({a})[0]
{a}.astype(jnp.{float8_e4m3fn;float8_e5m2;int4}).astype({T})
on_host({a}.astype(jnp.float32)).astype({T})
through_ref({a}, {b}, {False;True})
lax.optimization_barrier({a})
{a} + jax.random.{normal;uniform}(jax.random.key({n}), dtype={T})
lax.{exp;tanh;log}({a}, accuracy=lax.AccuracyMode.{DEFAULT;HIGHEST})
lax.custom_linear_solve(lambda v: 2 * v, {a}, lambda _, v: v / 2)
lax.platform_dependent({a}, cpu=jnp.negative, default=jnp.abs)
"""

UNUSUAL_MOVES = """
jnp.sort({a})
{a}[jnp.argsort({b})]
lax.{cumprod;cummax;cummin}({a}, reverse={True;False})
jnp.tile(lax.top_k({a}, 2)[0], 2)
{a}.at[{indices}].{multiply;min;max}({b}, {mode})
{a}.at[{1;{indices}}].apply(jnp.{negative;square})
lax.reduce_window({a}, np.zeros((), {T}), lax.{add;max}, (2,), (1,), 'SAME')
lax.reduce({a}, {T}({0;1}), lambda v, w: v + w + v * w, [0]) + {b}
jnp.fft.fft({a}.astype(jnp.float32)).real.astype({T})
jnp.linalg.{inv;cholesky}({a}.astype(jnp.float32).reshape(2, 2) + 4 * jnp.eye(2, dtype='f')).ravel().astype({T})
jnp.searchsorted(jnp.arange(3, dtype={T}), {a}, {'left';'right'}, method={'scan';'compare_all';'sort'}).astype({T})
"""

COMPARISONS = """
{a} {cmp} {{b};{n};{n};{a}}
"""

REAL_TESTS = """
{a} {cmp} {{k};{k};0.0;0.0;jnp.inf;jnp.nan}
jnp.{isfinite;isnan;isinf;signbit}({a})
jnp.isclose({a}, {b})
{a}.astype(bool)
"""

CASTS = """
{a}.astype({U})
{a}.astype({U}) {+;-;*} {u}
"""

ROUNDINGS = """
({a} * {3;10;100;-7}).astype({U})
jnp.{floor;round}({a}).astype({U})
"""

POSITIONS = """
jnp.full(4, jnp.{argmax;argmin}({a})).astype({U})
jnp.tile(jnp.{argmax;argmin}({a}.reshape(2, 2), {0;1}), 2).astype({U})
"""

INTEGERS = """
{a} {+;-;*} {{b};{n};{m}}
{a} {//;%} {{b};{n};{n};-{T}(3)}
lax.{div;rem}({a}, {{b} - 1;{T}({n});{T}({n})})
lax.{div;rem}({a} - {n}, {T}({2;3;7}))
jnp.{abs;negative;sign;invert;square}({a})
jnp.{maximum;minimum}({a}, {{b};{n}})
jnp.clip({a}, 0, {n})
{a} ** {0;2;3;5;{b}}
{a} {&;|;^;<<;>>} {{b};{n}}
lax.{population_count;clz}({a})
jnp.where({test}, {a}, {{b};{m}})
{a}.astype(jnp.{int8;uint8;int16;uint32;float16;bfloat16;float32}).astype({T})
({a}.astype(jnp.{uint32;int16}) {-;*;//;%} {n}).astype({T})
"""

INTEGER_PRODUCTS = """
jnp.dot({a}, {{b};jnp.array([{n}, {m}, 1, 3], {T})}, preferred_element_type={None;jnp.int32}).astype({T}) + {b}
jnp.matmul({a}.reshape(2, 2), {b}.reshape(2, 2)).ravel()
"""

LOGIC = """
{a} {&;|;^;==;!=;<;>=;+;*} {{b};{test}}
~{a}
jnp.where({a}, {b}, {test})
jnp.{maximum;minimum}({a}, {test})
"""

VECTOR_LOGIC = """
{a}.{any;all;max}() {&;|;^} {test}
{a}.at[{indices}].{set;add;max}({test}, {mode})
{a}.at[{indices}].get({mode})
({a} @ {test}) ^ {b}
"""

CHOICES = """
jnp.where({a}, {u}, {{u};{k}})
{a} * {u}
"""

FAMILIES = [
    Family(32, "real", "same", ARITHMETIC),
    Family(12, "real", "same", REWRITES),
    Family(18, "real", "same", FUNCTIONS),
    Family(12, "real", "same", MOVES, True),
    Family(6, "real", "same", LINEAR_ALGEBRA, True),
    Family(2, "real", "same", REAL_CONSTANTS),
    Family(2.5, "real", "same", CONTROL),
    Family(1, "real", "same", REAL_CONTROL),
    Family(1, "real", "same", VECTOR_CONTROL, True),
    Family(1, "real", "same", UNUSUAL),
    Family(1.5, "real", "same", UNUSUAL_MOVES, True),
    Family(2, "real", "truth", COMPARISONS),
    Family(2, "real", "truth", REAL_TESTS),
    Family(5, "real", "real", CASTS),
    Family(3, "real", "whole", CASTS),
    Family(3, "real", "whole", ROUNDINGS),
    Family(1, "real", "whole", POSITIONS, True),
    Family(50, "whole", "same", INTEGERS),
    Family(10, "whole", "same", MOVES, True),
    Family(5, "whole", "same", INTEGER_PRODUCTS, True),
    Family(2, "whole", "same", CONTROL),
    Family(3, "whole", "same", CONSTANTS),
    Family(1, "whole", "same", UNUSUAL_MOVES, True),
    Family(8, "whole", "truth", COMPARISONS),
    Family(5, "whole", "whole", CASTS),
    Family(2, "whole", "whole", POSITIONS, True),
    Family(25, "whole", "real", CASTS),
    Family(30, "truth", "same", LOGIC),
    Family(10, "truth", "same", VECTOR_LOGIC, True),
    Family(40, "truth", "real", CHOICES),
    Family(10, "truth", "real", CASTS),
    Family(10, "truth", "whole", CASTS),
    Family(2, "truth", "whole", POSITIONS, True),
]
