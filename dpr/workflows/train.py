"""`train`: a policy from the task reward alone, by the policy step that a repair uses."""

from typing import NamedTuple

import jax
import numpy as np

from dpr import prng
from dpr.errors import InputError
from dpr.evaluate.evaluator import Evaluator, counting_program
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import PolicyLike, as_policy, thawed
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem, System
from dpr.repair import learning
from dpr.repair.exploration import Explored
from dpr.repair.policy_step import centred, to_go
from dpr.types import Scalar, Seed
from dpr.workflows import checks, host

_BATCH = (32, 8)  # conditions in an update, and noisy runs from each
_LAST_NOISE, _LAST_STEP = 0.2, 0.05  # over their first values
_MAX_UPDATES = 10**7  # days of work for the smallest problem


class Training(NamedTuple):
    policy: Policy
    returns: np.ndarray  # mean return of the noisy runs at each update


def train(
    key: Seed,
    system: System,
    box: Box,
    policy: PolicyLike,
    updates: int = 300,
    *,
    noise: float = 0.5,
    step_size: float = 0.1,
    discount: float = 0.99,
    progress: bool | None = None,
) -> Training:
    """Maximise the mean return over the box, starting from `policy`.

    It ascends E[Σ γᵗ r] along the natural gradient, with 256 rollouts in an update.

    Args:
        key: A seed or a JAX key.
        system: A simulator that has a reward.
        box: The conditions, which are drawn uniformly.
        policy: A `Policy`, a file's path or a Flax module.
        updates: The number of updates.
        noise: The exploration noise, in units of the policy's output before any final squash. It shrinks to a fifth.
        step_size: The RMS change of that output in one update. It shrinks to a twentieth.
        discount: γ, for each decision.
        progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.

    Returns:
        The trained policy, and the mean return of the noisy runs at each update.

    Example:
        >>> import dpr
        >>> system = System(lambda env, key: env["x"], lambda x, u, env: x + u, lambda x: {}, 1.0, 1,
        ...                 reward=lambda x, u, following: -following**2)
        >>> policy, returns = train(0, system, Box(x=(-1, 1)), Policy(lambda gain, x: gain * x, 0.0), 100)
        >>> round(float(policy.params), 1)
        -1.0
    """
    problem = Problem(system, box, "always true")
    checks.positive("updates", updates, most=_MAX_UPDATES)
    key, given = as_key(key), as_policy(policy)
    evaluator = checks.trainable(problem, given)
    if system.reward is None:
        raise InputError("train needs a system with a reward")
    state, returns = learning.init(evaluator.policy.params), []
    with host.progress_bar(progress, "train", updates, "update") as bar:
        for index in range(updates):
            late = (index / updates) ** 2
            _, state, mean = _update(
                key, index, evaluator, state, noise * _LAST_NOISE**late, step_size * _LAST_STEP**late, discount
            )
            returns.append(float(mean))
            bar.update()
    return Training(thawed(evaluator.policy.with_params(state.params), given), np.array(returns))


@counting_program()
def _update(
    key: jax.Array,
    index: int,
    evaluator: Evaluator,
    state: learning.LearnerState,
    noise: Scalar,
    size: Scalar,
    discount: Scalar,
) -> tuple[Evaluator, learning.LearnerState, jax.Array]:
    def advantage(runs: Explored) -> tuple[jax.Array, jax.Array]:
        return centred(to_go(runs.trace.rewards, discount)), runs.trace.total.mean()

    return learning.step(prng.derive(key, index), evaluator, state, advantage, 1.0, noise, size, _BATCH)
