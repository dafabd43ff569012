"""What a stored result was about, as plain data, and how another problem differs from it."""

import jax
import numpy as np

import dpr
from dpr.evaluate.program import Program
from dpr.evaluate.snapshot import Snapshot, functions
from dpr.policy.policy import Policy
from dpr.problem import Problem
from dpr.types import Json

_SETTINGS = {"dt": "dt", "horizon": "the horizon", "hold": "hold", "precision": "the precision"}


def describe(problem: Problem) -> Json:
    """A frozen problem as JSON data. Its functions are known by their fingerprints."""
    constants = [part for part in problem.spec.walk() if part.op == "constant"]
    return {
        "spec": str(problem.spec),
        "constants": {part.detail: np.asarray(part.value).tolist() for part in constants if part.detail},
        "box": {name: [np.asarray(side).tolist() for side in sides] for name, sides in problem.box.bounds.items()},
        "dt": problem.system.dt,
        "horizon": int(problem.system.horizon),
        "hold": int(problem.system.hold),
        "precision": "float64" if is_x64(problem) else "float32",
        "functions": {name: list(program.fingerprint[:2]) for name, program in _programs(problem).items()},
    }


def is_x64(problem: Problem) -> bool:
    """Whether a frozen problem was traced with `jax_enable_x64`."""
    return any(program.is_x64 for program in _programs(problem).values())


def tracing_versions() -> dict[str, str]:
    """The software on which a fingerprint depends. With other versions the same function may have another."""
    return {"dpr": dpr.__version__, "jax": jax.__version__}


def is_transparent(snapshot: Snapshot) -> bool:
    """Whether the fingerprints cover everything. They do not cover Python code that is called back during a run."""
    return not any(program.fingerprint.unseen for program in _programs(*snapshot).values())


def differences(then: Json, now: Json) -> list[str]:
    """How one description differs from an earlier one, in words. What the earlier one lacks is not compared."""
    found = []
    if then["spec"] != now["spec"]:
        found.append(f"the rule was '{then['spec']}' and is now '{now['spec']}'")
    else:
        found += _changes("the rule's constant '{}'", (now | then)["constants"], now["constants"])
    found += _changes("the condition '{}'", then["box"], now["box"])
    found += [
        f"{label} was {then[name]} and is now {now[name]}"
        for name, label in _SETTINGS.items()
        if then.get(name, now[name]) != now[name]
    ]
    before, after = (now | then)["functions"], now["functions"]
    for name in {**before, **after}:
        if name not in before or name not in after:
            found.append(f"{name} has been {'added' if name in after else 'removed'}")
        elif before[name] != after[name]:
            found.append(f"{name} {'has other constants' if before[name][0] == after[name][0] else 'has other code'}")
    return found


def _changes(label: str, then: Json, now: Json) -> list[str]:
    def text(value: object) -> str:
        return "absent" if value is None else np.array2string(np.asarray(value), 10**6, separator=", ", threshold=12)

    changed = (name for name in {**then, **now} if then.get(name) != now.get(name))
    return [
        f"{label.format(name)} was {text(then.get(name))} and is now {text(now.get(name))}".replace("\n", "")
        for name in changed
    ]


def _programs(problem: Problem, policy: Policy | None = None) -> dict[str, Program]:
    return {name: function for name, function in functions(problem, policy).items() if isinstance(function, Program)}
