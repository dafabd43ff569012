"""Random conditions, such as a system's `done`, among other values that are made from the same parts.

The prover narrows every value that it takes to be a part of a condition, so most statements here have a twin that
is easily mistaken for them: the same template with its operands exchanged, or with other alternatives.

The templates are written as in `operations.py`. `{c}` is one of the program's two thresholds.
"""

import dataclasses
import random
from typing import NamedTuple

from benchmarks.differential.programs import EXECUTIONS, HARSH, Program, Variable, Writer, accepted

THRESHOLDS = [0.0, 0.0, 0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 0.1]  # 0 is where subnormal numbers matter

INPUTS = """
stored({a})
stored({a})
stored({a})
stored({a} {+;-} {{c};{other}})
stored({a} * {k} {+;-} {{c};{other}})
stored(({a}.astype(jnp.float32) * {k}).astype({T}))
"""

NUMBERS = """
{a} - {other}
{a} {+;-} {{c};{other}}
{{c};0.0} - {a}
jnp.abs({a}{;; - {c}; - {other}})
-{a}
jnp.{maximum;minimum}({a}, {{c};{other};-{other}})
jnp.clip({a}, {-1;0}, {{c};{other}})
jnp.where({{a};{other}} {cmp} {{c};{other}}, {{a};1.0;{c}}, {{other};0.0;-{a}}).astype({T})
({a} {cmp} {{c};{other}}).astype({T})
stored({a}{;; + {c}; * {other}})
"""

REAL_NUMBERS = """
{a} * {{k};{a};{other}} {+;-} {{c};{other}}
({a} + {{h};{k}}) - {{h};{k}}
jnp.{maximum;minimum}({a}, jnp.{sqrt;log}({{other};-{other};{other} - {c}}))
jnp.{maximum;minimum}({a}, jnp.where({other} {cmp} {c}, {{other};{c}}, {jnp.nan;jnp.inf;-jnp.inf})).astype({T})
{jnp.sqrt({a});{a} * {h};{a} / {other};{a} ** 0.25;jnp.sign({a});jnp.ceil({a});jnp.floor({a})}
{a}.astype(jnp.{float16;bfloat16;float32}).astype({T})
"""

REARRANGEMENTS = """
{a}[::-1]
jnp.roll({a}, {1;2;-1})
jnp.tile({jnp.split({a}, 2)[{0;1}];{a}[{:2;2:;1:3;::2}]}, 2)
jnp.concatenate([{a}[{:2;2:}], {{a};{other}}[{:2;2:}]])
{a}.reshape(2, 2).T.ravel()
{a}.at[jnp.array({[2, 0, 3, 1];[1, 1, 3, 1];[0, 4, -1, 9]})].get(mode={'clip';'fill';'promise_in_bounds'})
jnp.tile({a}.reshape(2, 2).{max;min}({0;1}), 2)
jnp.full(4, {a}[{0;1}])
{a}.at[{0;1}].set({other}[0])
"""

ELEMENTS = """
{a}[{0;1;2;-1}]
{a}[{0;1}]
jnp.split({a}, 2)[{0;1}][0]
jnp.unstack({a})[{0;1;2}]
lax.dynamic_slice({a}, [{0;1;5}], [1])[0]
{a}{;[:2];[1:]}.{max;min}()
{a}[({other}[0] {cmp} {c}).astype(jnp.int32)]
"""

FLAGS = """
{a} {&;|;&;|;^;==;!=;<;>=} {{other};~{other}}
~{a}
stored({a})
jnp.where({a}, {{other};True;False}, {~{other};True;False})
{a}.astype(jnp.{float32;int32;float16}){ > 0.5; == 0; < 1;.astype(bool)}
"""


class Comparison(NamedTuple):
    left: str  # a variable
    operator: str
    right: str  # a variable or a number


@dataclasses.dataclass(frozen=True)
class Condition(Program):
    """A program that returns a flag, which is the condition, and then the values that have these names."""

    names: list[str]
    comparisons: list[Comparison]


class _ConditionWriter(Writer):
    """Writes the statements of one condition. A value is a scalar, or a vector of four."""

    def __init__(self, rng, types):
        super().__init__(rng, types)
        self.thresholds = rng.choices(THRESHOLDS, k=2)
        self.made, self.vectors, self.comparisons = [], set(), []

    def assign(self, text, dtype, is_vector):
        result = Variable(self.fresh("v"), dtype)
        self.lines.append(f"    {result.name} = {text}")
        return self.keep(result, is_vector)

    def keep(self, variable, is_vector):
        self.made.append(variable)
        self.vectors |= {variable} if is_vector else set()
        return variable

    def like(self, subject):
        """The other values of the same type and shape, or else the subject itself."""
        same = [v for v in self.made if v.dtype == subject.dtype and (v in self.vectors) == (subject in self.vectors)]
        return [v for v in same if v != subject] or [subject]

    def recent(self, variables):
        return self.rng.choices(variables, [2**i for i in range(len(variables))])[0]

    def threshold(self, subject):
        value = self.rng.choice(self.thresholds)
        return f"({value})" if subject.kind == "real" else f"({round(value)})"

    def fill(self, template, subject, partner):
        text = template.replace("{c}", self.threshold(subject)).replace("{other}", partner.name)
        return self.expand(text, subject, subject.dtype, [subject], subject in self.vectors, 1)

    def twins(self, templates, subject, is_vector, share=0.5):
        """A statement from one of the templates. For a `share` of them, a twin is written first."""
        template, pair = self.rng.choice(templates.strip().splitlines()), [subject, self.recent(self.like(subject))]
        if self.rng.random() < share:
            self.assign(self.fill(template, *pair[:: self.rng.choice([1, 1, -1])]), subject.dtype, is_vector)
        return self.assign(self.fill(template, *pair), subject.dtype, is_vector)

    def number(self, subject):
        """A number that is computed from another."""
        is_vector, draw = subject in self.vectors, self.rng.random()
        if is_vector and draw < 0.4:
            return self.twins(ELEMENTS, subject, False, share=1)
        if is_vector and draw < 0.6:
            return self.twins(REARRANGEMENTS, subject, True)
        return self.twins(REAL_NUMBERS if subject.kind == "real" and draw > 0.8 else NUMBERS, subject, is_vector)

    def comparison(self, left):
        """A scalar flag that compares `left`, and what a rule about the same comparison would compute."""
        is_vector, partner = left in self.vectors, self.recent(self.like(left))
        right = partner.name if self.rng.random() < 0.4 else self.threshold(left)
        self.comparisons.append(Comparison(left.name, self.choose("{cmp}"), right))
        for echo in self.rng.sample(["{0} - {1}", "{1} - {0}", "{0} {2} {1}", "{1} {2} {0}"], 2):
            text = echo.format(left.name, right, self.choose("{cmp}"))
            self.assign(text, "bool" if "{2}" in echo else left.dtype, is_vector)
        flag = self.assign(" ".join(self.comparisons[-1]), "bool", is_vector)
        if is_vector:
            flag = self.assign(self.choose(flag.name + "{.any();.all();[:2].any();[1:3].all();[0]}"), "bool", False)
        return flag


def draft(seed, rng, is_optimised):
    dtype = rng.choices(list(HARSH), [2, 2, 4, 2])[0]
    writer = _ConditionWriter(rng, {"real": [dtype, "float32"], "whole": ["int32"], "truth": ["bool"]})
    is_vector, inputs = rng.random() < 0.5, [Variable("x", dtype), Variable("y", dtype)]
    whole = rng.choice(["int32", "int8", "uint8"]) if rng.random() < 0.12 else None
    for pair in (inputs, inputs[::-1]):
        text = writer.fill(rng.choice(INPUTS.strip().splitlines()), *pair)
        writer.assign(f"stored(({text} * 2).astype(jnp.{whole}))" if whole else text, whole or dtype, is_vector)
    numbers, flag = list(writer.made), None
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        subject = rng.choice(numbers)
        for _ in range(rng.choice([0, 1, 1, 2])):
            numbers.append(subject := writer.number(subject))
        previous, flag = flag, writer.comparison(subject)
        if previous:
            flag = writer.assign(writer.choose(f"{flag.name} {{&;|}} {previous.name}"), "bool", False)
        if rng.random() < 0.25:
            flag = writer.twins(FLAGS, flag, False)
    writer.number(rng.choice(numbers))  # what the plant or the rule goes on to compute
    if rng.random() < 0.3:
        subject = rng.choice(numbers)
        result = writer.statement(subject, writer.like(subject), subject in writer.vectors, 1)
        writer.keep(result, subject in writer.vectors)
    names = [v.name for v in writer.made]
    source = "\n".join(["def program(x, y):", *writer.lines, f"    return ({flag.name}, {', '.join(names)})"])
    (execution,) = rng.choices(list(EXECUTIONS), list(EXECUTIONS.values()))
    execution = execution if is_optimised else "unoptimised"
    shape, is_x64 = (4,) if is_vector else (), dtype == "float64"
    return Condition(seed, source, shape, dtype, is_x64, execution, False, names, writer.comparisons)


def generate(seed, is_optimised=True):
    """The seed's condition and its jaxpr."""
    rng = random.Random(seed)
    while True:
        condition = draft(seed, rng, is_optimised)
        if "through_ref" not in condition.source and (jaxpr := accepted(condition)):  # JAX cannot batch every ref
            return condition, jaxpr
