"""Random programs, as Python source. A seed always gives the same one."""

import dataclasses
import random
import re
from typing import NamedTuple

import jax

from benchmarks.differential import library
from benchmarks.differential.operations import FAMILIES, PHRASES
from dpr.evaluate.program import detached

ROUND = [0.1, 0.25, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 10.0, -0.1, -0.5, -1.0, -2.0]
HARSH = {  # near the ends of each type's range, and where its spacing passes 1
    "float16": [6e-8, 6.2e-5, 1e-3, 0.9995, 1.001, 100.0, 2048.0, 2049.0, 3e4],
    "bfloat16": [1e-38, 1e-30, 1e-4, 0.998, 1.004, 256.0, 257.0, 1e4, 1e19, 1e38],
    "float32": [1e-40, 2e-38, 1e-30, 1e-20, 1e-7, 1.0000001, 1e4, 1e6, 16777216.0, 1e19, 1e30, 2e38],
    "float64": [1e-310, 1e-200, 1e-140, 1e-16, 1.0000000000000002, 1e8, 2.0**53, 1e100, 1e200, 1e308],
}
LARGE = {
    "int8": [127, -128, 100, -1],
    "uint8": [255, 128, 200],
    "int32": [2**31 - 1, -(2**31), 2**24 + 1, 46341, -1],
    "int64": [2**63 - 1, 2**53 + 1, 2**32, -1],
}
# How XLA runs a program: under `vmap` as in a search, one point at a time as in a replay, or that with no options.
EXECUTIONS = {"batched": 25, "single": 67, "plain": 8}
MAX_NESTING = 3
_INNERMOST = re.compile(r"\{([^{}]*)\}")


class Variable(NamedTuple):
    name: str
    dtype: str

    @property
    def kind(self):
        return "real" if self.dtype in HARSH else "whole" if self.dtype in LARGE else "truth"


@dataclasses.dataclass(frozen=True)
class Program:
    """`source` defines `program(x, y)`, which returns a tuple. Both arguments have this shape and type."""

    seed: int
    source: str
    shape: tuple[int, ...]
    dtype: str
    is_x64: bool
    execution: str  # one of EXECUTIONS, or "unoptimised": under `vmap`, with no optimisation of the machine code
    names_errors: bool  # whether the prover reads it as it does a policy

    def function(self):
        names = {name: getattr(library, name) for name in library.__all__}
        exec(self.source, names)
        return names["program"]

    def trace(self):
        with jax.enable_x64(self.is_x64):
            traced = jax.make_jaxpr(self.function())(*[jax.ShapeDtypeStruct(self.shape, self.dtype)] * 2)
        return detached(traced)  # with the guards that dpr gives a user's program

    def __str__(self):
        arguments = f"x and y are {self.dtype}{list(self.shape)}"
        return f"# seed {self.seed}: {arguments}, x64 is {self.is_x64}, run {self.execution}\n{self.source}"


class Writer:
    """Writes statements, each of which continues from the one before, so that none is dead code."""

    def __init__(self, rng, types):
        self.rng, self.types, self.lines, self.count = rng, types, [], 0

    def define(self, name, parameters, scope, is_vector, depth, length):
        """Write all of a function but its `return`, and give the variables that it made."""
        self.lines.append("    " * depth + f"def {name}({', '.join(v.name for v in parameters)}):")
        scope, made = [*scope, *parameters], [parameters[0]]
        for _ in range(length):
            made.append(self.statement(made[-1], scope + made[1:], is_vector, depth + 1))
        return made[1:]

    def statement(self, subject, scope, is_vector, depth):
        families = [f for f in FAMILIES if f.takes == subject.kind and is_vector >= f.needs_vectors]
        nested = [f for f in families if "{fn}" in f.templates or "{each}" in f.templates]
        if depth > MAX_NESTING:
            families = [f for f in families if f not in nested]
        elif depth > 1 and nested and self.rng.random() < 0.1:  # by the weights alone, nesting would be rare
            families = nested
        (family,) = self.rng.choices(families, [f.weight for f in families])
        dtype = subject.dtype if family.gives == "same" else self.rng.choice(self.types[family.gives])
        template = self.rng.choice(family.templates.strip().splitlines())
        text = self.expand(template, subject, dtype, scope, is_vector, depth)
        result = Variable(self.fresh("v"), dtype)
        self.lines.append("    " * depth + f"{result.name} = {text}")
        return result

    def expand(self, template, subject, dtype, scope, is_vector, depth):
        rng = self.rng

        def variable(wanted, among=scope):
            names = [v.name for v in among if wanted in (v.dtype, v.kind)]
            return rng.choice(names) if names else f"{rng.choice(among).name}.astype({_spelled(wanted)})"

        fillers = {
            "a": lambda: subject.name,
            "b": lambda: variable(subject.dtype),
            "other": lambda: variable(subject.dtype, [v for v in scope if v != subject]),
            "u": lambda: variable(dtype),
            "f": lambda: variable("real"),
            "first": lambda: variable("real") + ("[0]" if is_vector else ""),
            "T": lambda: _spelled(subject.dtype),
            "U": lambda: _spelled(dtype),
            "k": lambda: f"{rng.choice(ROUND) if rng.random() < 0.6 else round(rng.gauss(0, 2), 3)}",
            "h": lambda: f"{rng.choice(HARSH[subject.dtype]) * rng.choice([1, 1, -1])}",
            "n": lambda: f"{rng.choice([0, 1, 1, 2, 2, 3, 5, 7])}",
            "m": lambda: f"{rng.choice(LARGE[subject.dtype])}",
            "fn": lambda: self.inner(subject.dtype, 1, scope, is_vector, depth),
            "each": lambda: self.inner(subject.dtype, 2, [], False, depth),
        }
        return re.sub("<<(\\w+)>>", lambda match: fillers[match[1]](), self.choose(template))

    def choose(self, template):
        """Settle the alternatives and the phrases. What is left to fill in is marked <<so>>."""

        def settle(match):
            if ";" in match[1]:
                return self.rng.choice(match[1].split(";"))
            return self.choose(PHRASES[match[1]]) if match[1] in PHRASES else f"<<{match[1]}>>"

        while "{" in template:
            template = _INNERMOST.sub(settle, template)
        return template

    def inner(self, dtype, num_parameters, scope, is_vector, depth):
        """Write a function from `dtype` to `dtype`, which may read what is in scope, and give its name."""
        name, parameters = self.fresh("f"), [Variable(self.fresh("p"), dtype) for _ in range(num_parameters)]
        last = self.define(name, parameters, scope, is_vector, depth, self.rng.randint(1, 2))[-1]
        cast = "" if last.dtype == dtype else f".astype({_spelled(dtype)})"
        self.lines.append("    " * (depth + 1) + f"return {last.name}{cast}")
        return name

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"


def _spelled(dtype):
    return "bool" if dtype == "bool" else f"jnp.{dtype}"


def draft(seed, rng, is_optimised=True):
    is_x64 = rng.random() < 0.12
    dtype = "float64" if is_x64 else rng.choices(["float32", "float16", "bfloat16"], [76, 12, 12])[0]
    types = {
        "real": [dtype, dtype, "float32", "float16", "bfloat16"],
        "whole": ["int32", "int64" if is_x64 else "int32", "int8", "uint8"],
        "truth": ["bool"],
    }
    writer, is_vector = Writer(rng, types), rng.random() < 0.5
    made = writer.define("program", [Variable("x", dtype), Variable("y", dtype)], [], is_vector, 0, rng.randint(3, 5))
    # XLA fuses and rewrites the most when only the last value is returned, but a later step can hide a fault.
    returned = made if rng.random() < 0.1 else made[-1:]
    source = "\n".join([*writer.lines, f"    return ({', '.join(v.name for v in returned)},)"])
    (execution,) = rng.choices(list(EXECUTIONS), list(EXECUTIONS.values()))
    execution = execution if is_optimised else "unoptimised"
    execution = "single" if "through_ref" in source else execution  # JAX cannot batch every loop over a ref
    return Program(seed, source, (4,) if is_vector else (), dtype, is_x64, execution, rng.random() < 0.5)


def accepted(program):
    """The program's jaxpr, or None if JAX rejects it, as it does the gradient of a `while`."""
    try:
        return program.trace()
    except (ValueError, TypeError, NotImplementedError, jax.errors.UnexpectedTracerError):
        return None


def generate(seed, is_optimised=True):
    """The seed's program and its jaxpr. A draft that JAX rejects is redrawn."""
    rng = random.Random(seed)
    while True:
        program = draft(seed, rng, is_optimised)
        if jaxpr := accepted(program):
            return program, jaxpr
