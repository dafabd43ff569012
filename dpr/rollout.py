"""The only rollout, and the robustness of a run. Everything here describes one run and can be vmapped.

Axis letters: T steps, N decisions (T / hold), C clauses of the specification.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dpr import guards
from dpr.errors import InputError
from dpr.policy.policy import Policy
from dpr.problem import Env, Problem, System
from dpr.stl.algebra import Algebra, Exact, Smooth
from dpr.stl.formula import Formula
from dpr.stl.predicates import break_ties, check_names, margin, nested
from dpr.stl.semantics import monitor
from dpr.stl.traversal import Traversal
from dpr.types import Action, Observation, PyTree, Scalar, State


class Run(NamedTuple):
    """A run at one sample."""

    state: State
    action: Action  # the last one applied
    reward: jax.Array  # of the last step
    total: jax.Array  # the reward so far
    is_done: jax.Array


class Decision(NamedTuple):
    obs: Observation
    raw: PyTree  # the last trainable layer's output, before noise and before any clip, squash or argmax
    action: Action


class Trace(NamedTuple):
    signals: dict[str, jax.Array]  # [T + 1, ...], with action, reward and return where they exist
    decisions: Decision  # [N, ...]
    is_live: jax.Array  # [N] whether the decision came before `done`
    rewards: jax.Array  # [N] summed over the steps for which the action was held
    total: jax.Array  # the return
    is_finite: jax.Array  # whether every state, signal, observation, logit, action and reward was finite
    length: jax.Array  # the steps taken before `done`, or the horizon


class Outcome(NamedTuple):
    scores: jax.Array  # [C] robustness, never 0: a tie is ±tiny by its Boolean value. -inf if not finite.
    total: jax.Array  # the return

    @property
    def score(self) -> jax.Array:
        """Negative exactly when the run violates the specification."""
        return self.scores.min(-1)


def decide(system: System, policy: Policy | None, state: State, noise: jax.Array | None = None) -> Decision:
    """The action in a state. `noise` is added to the raw output."""
    if policy is None:
        return Decision(None, None, None)
    obs = jax.tree.map(jnp.asarray, state if system.observe is None else system.observe(state))
    raw, head = policy.split(obs)
    return Decision(obs, raw, _in_memory(head(raw if noise is None else raw + noise)))


def first_decision(problem: Problem, policy: Policy | None) -> Decision:
    """The shapes and types of a decision."""
    return _first_decision.eval_shape(problem, policy)


@jax.jit
def _first_decision(problem: Problem, policy: Policy | None) -> Decision:
    return decide(problem.system, policy, problem.system.init(problem.box.unpack(problem.box.low), jax.random.key(0)))


def start(system: System, policy: Policy | None, env: Env, key: jax.Array) -> Run:
    """The run at time 0."""
    state = _in_memory(jax.tree.map(jnp.asarray, system.init(env, key)))
    is_done = _is_done(system, state)
    action = decide(system, policy, state).action  # only a run that starts done keeps this one
    action = action if system.done else jax.tree.map(jnp.zeros_like, action)
    return Run(state, action, jnp.zeros(()), jnp.zeros(()), is_done)


def move(system: System, run: Run, action: Action, env: Env) -> Run:
    """One step. After `done` the state and the action freeze and reward stops: there is no reset."""
    state = _like(run.state, system.step(run.state, action, env))
    reward = jnp.zeros(())
    if system.reward is not None:
        reward = _scalar("reward", system.reward(run.state, action, state)).astype(reward.dtype)
    if system.done is not None:
        frozen = (run.state, run.action, jnp.zeros(()))
        state, action, reward = jax.tree.map(
            lambda old, new: jax.lax.select(run.is_done, old, new), frozen, (state, action, reward)
        )
    if system.done is not None or system.horizon == 1:  # otherwise the loop stores it before anything reads it
        state = _in_memory(state)
    return Run(state, action, reward, run.total + reward, _is_done(system, state))


def sample(system: System, now: Run, following: Run) -> dict[str, jax.Array]:
    """The signals at `now`. The action and the reward are those of the step to `following`."""
    signals = {} if following.action is None else {"action": following.action}
    if system.reward is not None:
        signals |= {"reward": following.reward, "return": now.total}
    return signals | {name: jnp.asarray(value) for name, value in system.signals(now.state).items()}


def rollout(system: System, policy: Policy | None, env: Env, key: jax.Array, noise: jax.Array | None = None) -> Trace:
    """Simulate one run. `noise` [N, ...] is added to the policy's raw outputs, to explore."""

    def step(run: Run, action: Action, is_due: jax.Array | bool) -> tuple[Run, PyTree]:
        following = move(system, run, action, env)
        if system.horizon % system.hold:  # the last action is held for fewer steps
            following = jax.tree.map(lambda new, old: jax.lax.select(is_due, new, old), following, run)
        signals = sample(system, run, following)
        # The state is checked a step late, when it is in memory: XLA would compute a new one twice.
        is_fine = _is_finite((run.state, run.total, signals))
        return following, (signals, following.reward * is_due, is_due & ~run.is_done, is_fine)

    def period(carry: tuple[Run, jax.Array], inputs: PyTree) -> tuple[tuple[Run, jax.Array], PyTree]:
        (run, is_finite), (offset, is_due) = carry, inputs
        decision = decide(system, policy, run.state, offset)
        if system.hold == 1:
            following, (signals, reward, is_taken, is_fine) = step(run, decision.action, True)
        else:
            following, held = jax.lax.scan(lambda r, d: step(r, decision.action, d), run, is_due)
            signals, reward, is_taken, is_fine = held
        is_finite &= is_fine.all() & (_is_finite(decision) | run.is_done)
        return (following, is_finite), (signals, decision, is_taken.sum(), reward.sum())

    def idle(carry: tuple[Run, jax.Array], _: PyTree) -> tuple[tuple[Run, jax.Array], PyTree]:
        """What `period` gives after `done`, but for the decision, which is not live."""
        run = carry[0]._replace(reward=jnp.zeros(()))
        decision = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda state: decide(system, policy, state), run.state))
        signals = sample(system, run, run)
        if system.hold > 1:
            signals = jax.tree.map(lambda x: jnp.broadcast_to(x, (system.hold, *x.shape)), signals)
        return (run, carry[1]), (signals, decision, jnp.zeros((), int), run.reward)

    def unless_all_done(carry: tuple[Run, jax.Array], inputs: PyTree) -> tuple[tuple[Run, jax.Array], PyTree]:
        return jax.lax.cond(guards.any_in_batch(~carry[0].is_done), period, idle, carry, inputs)

    # On an accelerator a branch would make the device wait for the host at every step.
    body = unless_all_done if system.done and jax.default_backend() == "cpu" else period
    with jax.default_matmul_precision("highest"):  # GPUs would otherwise round matrix products to TF32
        first = start(system, policy, env, key)
        is_due = jnp.arange(system.num_decisions * system.hold).reshape(-1, system.hold) < system.horizon
        (last, is_finite), (signals, *rest) = jax.lax.scan(body, (first, _is_finite(first)), (noise, is_due))
        final = sample(system, last, last)
    signals = jax.tree.map(
        lambda xs, x: jnp.concatenate([xs.reshape(-1, *x.shape)[: system.horizon], x[None]]), signals, final
    )
    decisions, taken, rewards = rest
    length = taken.sum() if system.done else jnp.array(system.horizon)
    return Trace(signals, decisions, taken > 0, rewards, last.total, is_finite & _is_finite((last, final)), length)


def judge(problem: Problem, trace: Trace, temperature: Scalar | None = None) -> Outcome:
    """Each clause's robustness on a trace. A `temperature`, one or [C], makes it smooth and never higher."""
    if "action" not in trace.signals and any(p.op == "signal" and p.detail[0] == "action" for p in problem.spec.walk()):
        raise InputError("the specification names the action, but there is no policy")
    check_names(problem.spec, trace.signals)
    clauses = problem.clauses

    def score(index: int) -> jax.Array:
        algebra: Algebra = (
            Exact() if temperature is None else Smooth(jnp.broadcast_to(temperature, len(clauses))[index])
        )
        traversal = monitor(trace.signals, problem.system.dt, algebra, is_closed=True, ties=temperature is None)
        return traversal(clauses[index], 0, 1)

    with jax.default_matmul_precision("highest"):
        scores = jnp.concatenate([score(index) for index in range(len(clauses))])
    return Outcome(jnp.where(trace.is_finite & ~jnp.isnan(scores), scores, -jnp.inf), trace.total)


def outcome(problem: Problem, policy: Policy | None, point: jax.Array, key: jax.Array) -> Outcome:
    """Simulate and judge the run at a point of the unit cube."""
    return judge(problem, rollout(problem.system, policy, problem.box.env(point), key))


def ceiling(problem: Problem, point: jax.Array, key: jax.Array) -> jax.Array:
    """[C] The most that any policy can score, given only the signals at time 0."""
    system = problem.system
    signals = jax.tree.map(jnp.asarray, dict(system.signals(system.init(problem.box.env(point), key))))

    def leaf(predicate: Formula, sign: int) -> jax.Array:
        best = jnp.full(system.horizon + 1, jnp.inf)
        try:
            value = jnp.inf if nested(predicate) else sign * margin(predicate, signals, {})
        except KeyError:  # it names the action or the reward, which are the policy's doing
            return best
        return break_ties(predicate, sign, best.at[0].set(jnp.where(jnp.isnan(value), jnp.inf, value)))

    traversal = Traversal(leaf, Exact(), system.horizon + 1, system.dt, is_closed=True)
    return jnp.concatenate([traversal(clause, 0, 1) for clause in problem.clauses])


def ceiling_after(problem: Problem, trace: Trace, sample: jax.Array) -> jax.Array:
    """[C] The most that a run can still score, given its signals up to this sample."""
    whole = monitor(trace.signals, problem.system.dt, Exact(), is_closed=True, ties=True)
    is_past = jnp.arange(problem.system.horizon + 1) <= sample

    def leaf(predicate: Formula, sign: int) -> jax.Array:
        return jnp.where(is_past, whole.leaf(predicate, sign), jnp.inf)

    traversal = Traversal(leaf, Exact(), len(is_past), problem.system.dt, is_closed=True)
    return jnp.concatenate([traversal(clause, 0, 1) for clause in problem.clauses])


def _is_finite(tree: PyTree) -> jax.Array:
    result = jnp.array(True)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            result &= jnp.isfinite(leaf).all()
    return result


def _in_memory(tree: PyTree) -> PyTree:
    """One value for all its readers. XLA would otherwise compute it for each, and not always round it alike.

    `done` could then end a run whose state is a rounding error short of the goal. The prover relies on this.
    """
    return jax.tree.map(guards.in_memory.bind, tree)


def _is_done(system: System, state: State) -> jax.Array:
    return jnp.array(False) if system.done is None else _scalar("done", system.done(state)).astype(bool)


def _scalar(name: str, value: Scalar) -> jax.Array:
    if jnp.size(value) != 1:
        raise InputError(f"{name} must return one value, not an array of shape {jnp.shape(value)}")
    return jnp.asarray(value).reshape(())


def _like(state: State, following: State) -> State:
    """Check that `step` returned what it was given."""

    def convert(path: jax.tree_util.KeyPath, old: jax.Array, new: Scalar) -> jax.Array:
        new = jnp.asarray(new)
        if new.shape != old.shape or (new.dtype != old.dtype and jnp.result_type(old, new) != old.dtype):
            raise InputError(
                f"step must keep the state's shapes and types, but state{jax.tree_util.keystr(path)} went from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}; check init, the action's shape, "
                "and whether the policy needs discrete=True"
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    returned: PyTree = jax.tree.structure(following)
    given = jax.tree.structure(state)
    if returned != given:
        raise InputError(f"step must return a state like the one it is given, but returned {returned}, not {given}")
    return jax.tree.map_with_path(convert, state, following)
