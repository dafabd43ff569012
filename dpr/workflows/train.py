"""`train`: a policy from the task reward alone, by the policy step that a repair uses."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from dpr.errors import InputError
from dpr.evaluate.single import as_key
from dpr.evaluate.snapshot import Snapshot, as_policy
from dpr.policy.policy import Policy
from dpr.problem import Box, Problem, System
from dpr.repair import learning
from dpr.repair.exploration import Explored
from dpr.repair.policy_step import centred, to_go
from dpr.workflows import checks, host

_MAX_UPDATES = 10**7  # days of work for the smallest problem


class Training(NamedTuple):
    policy: Policy
    returns: np.ndarray  # mean return of the noisy runs at each update


def train(
    key: Any,
    system: System,
    box: Box,
    policy: Any,
    updates: int = 300,
    *,
    noise: float = 0.5,
    step_size: float = 0.1,
    discount: float = 0.99,
    progress: bool | None = None,
) -> Training:
    """Maximise the mean return over the box, starting from `policy`.

    `noise` and `step_size` are in units of the policy's output before any final squash. The step shrinks to a
    twentieth over the run, and the noise to a fifth. `discount` is for each decision. An update takes 256 rollouts.
    """
    problem = Problem(system, box, "always true")
    checks.positive("updates", updates, most=_MAX_UPDATES)
    key, given = as_key(key), as_policy(policy)
    problem, policy = checks.as_trainable(problem, given)
    system, box = problem.system, problem.box
    if system.reward is None:
        raise InputError("train needs a system with a reward")
    state, returns = learning.init(policy), []
    with host.progress_bar(progress, "train", updates, "update") as bar:
        for index in range(updates):
            late = (index / updates) ** 2
            state, mean = _update(
                key, index, system, box, policy, state, noise * 0.2**late, step_size * 0.05**late, discount
            )
            returns.append(float(mean))
            bar.update()
    return Training(Snapshot(problem, policy).thawed(given).with_params(state.params), np.array(returns))


@functools.partial(jax.jit, static_argnums=2)
def _update(
    key: jax.Array,
    index: int,
    system: System,
    box: Box,
    policy: Policy,
    state: Any,
    noise: Any,
    size: Any,
    discount: Any,
) -> Any:
    def advantage(runs: Explored) -> tuple[jax.Array, jax.Array]:
        future = to_go(runs.trace.rewards, discount)
        return centred(future), runs.trace.total.mean()

    return learning.step(
        jax.random.fold_in(key, index), system, box, policy, state, advantage, 1.0, noise, size, (32, 8)
    )
