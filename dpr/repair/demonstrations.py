"""A user's own demonstrations, and the reward that explains them.

Axis letters: G groups, each from the conditions of one demonstration; S runs in a group; K segments in a run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr.problem import Env
from dpr.repair import irl
from dpr.repair.segments import Segments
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


def explain(fit: irl.Fit, shown: Demonstrations, runs: Segments) -> tuple[irl.Fit, jax.Array]:
    """Fit the reward by maximum entropy to G demonstrations against the policy's runs [G, S] from the same conditions.

    Also returns the reward [G, S, K] along those runs.
    """
    times = runs.times[0, 0, :-1]
    decisions = jnp.round(times * shown.actions.shape[1]).astype(int)
    is_live = jnp.ones(shown.actions.shape[:2], bool) if shown.is_live is None else shown.is_live
    obs, action, is_live = jax.tree.map(
        lambda given, own: jnp.concatenate([given[:, None, decisions], own], 1),
        (shown.observations, shown.actions, is_live),
        (runs.obs, runs.action, runs.is_live),
    )

    def objective(reward: irl.Reward) -> tuple[jax.Array, jax.Array]:
        along = jax.vmap(jax.vmap(lambda obs, action: jax.vmap(reward)(obs, action, times)))
        rewards = along(obs, action) * is_live / len(times) ** 0.5  # so that R has a similar range at any horizon
        return irl.loss(rewards.sum(2), jnp.zeros(is_live.shape[:2]).at[:, 0].set(1)).mean(), rewards[:, 1:]

    return irl.improve(fit, objective)
