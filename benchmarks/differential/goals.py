"""Closed loops whose `done` is a generated condition, and whose rules are about the parts of that condition."""

import random

import jax
import jax.numpy as jnp
import numpy as np

import dpr
from benchmarks.differential.closed_loop import Loop
from dpr import stl

NUM_RULES = 10  # for each loop; a constant switches each one on, so that they share one compiled prover
OFF = 1e6  # the robustness of a rule that is switched off
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
SMALL = {"float16": 1e-4, "bfloat16": 1e-37, "float32": 1e-37, "float64": 1e-200}  # scales at which values underflow
STEPS = {
    "drift": lambda x, y: (x + 0.25, y - 0.25),
    "mix": lambda x, y: (0.9 * x + 0.3 * y, y - 0.1),
    "exchange": lambda x, y: (y, -x),
    "jump": lambda x, y: (jnp.ones_like(x), jnp.zeros_like(y)),
}
# The signal t counts the steps taken. The first two rules are about just the runs that end early, or that go on.
RULES = [
    "always[{end},{end}] ({p} or (t > {end} - 0.5))",
    "always[{early},{early}] ({p} or (next (t < {early} + 0.5)))",
    "always[{end},{end}] {p}",
    "eventually {p}",
    "always {p}",
    "(not {p}) until {p}",
]
RULE_WEIGHTS = [4, 3, 1, 1, 1, 1]


def _predicate(rng, program, shapes):
    """A comparison of the condition, a mirror image of it, something nearly the same, or one of its flags."""
    left, operator, right = rng.choice(program.comparisons)
    other = rng.choice([name for name in shapes if shapes[name].dtype != bool and name != right])
    flag = rng.choice([name for name in shapes if shapes[name].dtype == bool])
    vectors, at = [name for name in shapes if shapes[name].shape], rng.randrange(4)
    left, right, other, flag = (f"{x}[{at}]" if x in vectors else x for x in (left, right, other, flag))
    right = "0" if right == left else right
    options = [
        f"{left} {operator} {right}",
        f"{right} {MIRRORED[operator]} {left}",
        f"{right} {operator} {left}",
        f"{left} {rng.choice(list(MIRRORED))} {right}",
        f"{left} - {right} {operator} 0",
        f"{left} {operator} {right} + {rng.choice([1e-200, 1e-40, 1e-7, 1e-3]) * rng.choice([1, -1])}",
        f"{other} {operator} {right}",
        flag,
    ]
    return rng.choice(["({})", "({})", "(not ({}))"]).format(rng.choice(options))


def build(program):
    """A loop with no policy, which keeps the program's two arguments as its state."""
    rng, function, dtype = random.Random(program.seed), program.function(), program.dtype
    horizon, hold = rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 1, 2])
    move, scale = rng.choice(list(STEPS)), rng.choice([1, 1, 1, SMALL[dtype]])

    def values(state):
        return dict(zip(program.names, function(*state["xy"])[1:], strict=True))

    shapes = jax.eval_shape(values, {"xy": [jax.ShapeDtypeStruct(program.shape, dtype)] * 2})
    rules = [
        template.format(p=_predicate(rng, program, shapes), end=horizon, early=rng.randrange(horizon))
        for template in rng.choices(RULES, RULE_WEIGHTS, k=NUM_RULES)
    ]
    switches = [f"off{i}" for i in range(NUM_RULES)]
    text = " and ".join(f"(({rule}) or (always ({switch} > 0)))" for rule, switch in zip(rules, switches, strict=True))
    spec = stl.parse(text, **dict.fromkeys(switches, OFF))
    named = {part.detail[0] for part in spec.walk() if part.op == "signal"}
    system = dpr.System(
        init=lambda env, key: {"xy": tuple((scale * env[name]).astype(dtype) for name in "xy"), "t": jnp.zeros(())},
        step=lambda state, action, env: {"xy": STEPS[move](*state["xy"]), "t": state["t"] + 1},
        signals=lambda state: {"t": state["t"]} | {name: x for name, x in values(state).items() if name in named},
        dt=1.0,
        horizon=horizon,
        done=lambda state: function(*state["xy"])[0],
        hold=hold,
    )
    box = dpr.Box(**dict.fromkeys("xy", (np.full(program.shape, -2.0), 2.0)))
    specs = {rule: spec.bind(**{switch: -OFF}) for rule, switch in zip(rules, switches, strict=True)}
    return Loop(dpr.Problem(system, box, spec), None, specs, f"{horizon=}, {hold=}, {move=}, {scale=}")
