"""The built-in tasks. Each policy was trained on nominal conditions, and the task's box is wider."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dpr.errors import unknown_name
from dpr.policy.files import load_policy
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem, System
from dpr.problem.conditions import Numbers
from dpr.tasks import classic
from dpr.tasks.brax import from_brax
from dpr.tasks.cruise import cruise

POLICIES = Path(__file__).parent / "policies"


class Task(NamedTuple):
    """A built-in problem and its policy.

    Attributes:
        problem: The problem. Its box is wider than the one that the policy was trained on.
        policy: The shipped policy, or None for `hopper`, which has none.

    Example:
        >>> import dpr
        >>> dpr.tasks.load("cruise").problem.box.labels
        ['gap', 'speed', 'lead_speed', 'braking', 'lag']
    """

    problem: Problem
    policy: Policy | None


class Recipe(NamedTuple):
    """How to build a task. The system is built on demand, because Brax is slow to import."""

    system: Callable[[], System]
    spec: str
    nominal: dict[str, Numbers]  # the bounds that the shipped policy was trained on
    wider: dict[str, Numbers]  # the bounds that the task changes or adds


_CART_START = dict.fromkeys(["x", "v", "theta", "omega"], (-0.05, 0.05))
RECIPES = {
    "cruise": Recipe(
        lambda: cruise,
        "always (gap >= 5)",
        {"gap": (22, 28), "speed": (19, 21), "lead_speed": (19, 21), "braking": (0, 1), "lag": (0.35, 0.45)},
        {"gap": (20, 30), "speed": (18, 22), "lead_speed": (18, 22), "braking": (0, 2), "lag": (0.35, 0.6)},
    ),
    "pendulum": Recipe(
        lambda: classic.pendulum,
        "always[7.5,10] (cos(theta) >= 0.9)",
        {"theta": (-math.pi, math.pi), "omega": (-1, 1)},
        {"mass": (0.7, 1.6), "length": (0.8, 1.4)},
    ),
    "cartpole": Recipe(
        lambda: classic.cartpole,
        "always (abs(theta) <= 0.2 and abs(x) <= 2.4)",
        _CART_START,
        {
            "x": (-1, 1),
            "v": (-0.5, 0.5),
            "omega": (-0.3, 0.3),
            "mass": (0.05, 0.15),
            "length": (0.4, 0.6),
            "force": (8, 12),
        },
    ),
    "mountain_car": Recipe(
        lambda: classic.mountain_car,
        "eventually[0,150] (p >= 0.45)",
        {"p": (-0.6, -0.4)},
        {"p": (-0.7, -0.3), "power": (0.0012, 0.0018)},
    ),
    "inverted_pendulum": Recipe(
        lambda: from_brax("inverted_pendulum", 250),
        "always (abs(hinge) <= 0.2)",
        {"q": ([-0.01] * 2, 0.01), "qd": ([-0.01] * 2, 0.01)},
        {"q": ([-0.1, -0.05], [0.1, 0.05]), "qd": ([-0.2] * 2, 0.2)},
    ),
    "hopper": Recipe(
        lambda: from_brax("hopper", 1000),
        "always (torso_z > 0.7 and abs(rooty) < 0.2)",
        {},
        {"mass": (0.8, 1.2), "friction": (0.8, 1.2)},
    ),
}
NAMES = tuple(RECIPES)
"""The names that `load` takes."""


@functools.cache
def load(name: str) -> Task:
    """Load a built-in task.

    Args:
        name: One of `NAMES`: "cruise", "pendulum", "cartpole", "mountain_car", "inverted_pendulum" or "hopper".

    Returns:
        The problem and its shipped policy, as a pair.

    Example:
        >>> import dpr
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> problem.system.horizon
        32
    """
    if name not in RECIPES:
        raise unknown_name("task", name, RECIPES)
    recipe, file = RECIPES[name], POLICIES / f"{name}.onnx"
    problem = Problem(recipe.system(), Box(**recipe.nominal | recipe.wider), recipe.spec)
    return Task(problem, load_policy(file, discrete=name == "cartpole") if file.exists() else None)
