"""A user's own demonstrations."""

from typing import NamedTuple

from dpr.problem import Env
from dpr.types import Action, Array, Observation


class Demonstrations(NamedTuple):
    """K runs that show good behaviour, each with one entry for each of the system's N decisions.

    Attributes:
        env: [K, ...] The conditions of each run.
        observations: [K, N, ...] What the demonstrator saw.
        actions: [K, N, ...] What it did.
        is_live: [K, N] False after a run has ended. By default all are true.

    Example:
        >>> import dpr, jax
        >>> problem, policy = dpr.tasks.load("cruise")
        >>> envs = problem.box.sample(jax.random.key(0), 8)
        >>> seen = jax.vmap(lambda env: dpr.simulate(problem, policy, env).decisions)(envs)
        >>> shown = Demonstrations(envs, seen.obs, seen.action)
    """

    env: Env
    observations: Observation
    actions: Action
    is_live: Array | None = None
