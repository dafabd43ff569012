import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpr
from dpr.workflows import runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:brax", "ignore::RuntimeWarning")
PHYSICS = ("mass", "gravity", "gear", "damping")


@pytest.fixture(autouse=True)
def as_brax_needs():
    with jax.numpy_rank_promotion("allow"):
        yield


def push(gain, obs):
    return gain * jnp.ones(1)


def test_a_checkpoint_matches_brax_and_is_saved_for_brax_and_as_onnx(data, tmp_path):
    from brax.training.agents.ppo import checkpoint

    facts = json.loads(data("brax", "reference.json").read_text())
    observations, policy = np.float32(facts["observations"]), dpr.load_policy(data("brax", "inverted_pendulum_ppo"))
    np.testing.assert_allclose(jax.vmap(policy)(observations), facts["actions"], atol=1e-5)
    changed = policy.with_params(jax.tree.map(lambda w: 0.9 * w, policy.params))
    for name in ("folder", "policy.onnx"):
        dpr.save_policy(changed, tmp_path / name)
        np.testing.assert_allclose(
            jax.vmap(dpr.load_policy(tmp_path / name))(observations), jax.vmap(changed)(observations), atol=1e-5
        )
    theirs = checkpoint.load_policy(tmp_path / "folder")(observations, jax.random.key(0))[0]
    np.testing.assert_allclose(theirs, jax.vmap(changed)(observations), atol=1e-5)
    with pytest.raises(dpr.InputError, match="never overwritten"):
        dpr.save_policy(policy, tmp_path / "folder")


@pytest.mark.slow
def test_mjx_matches_mujoco_with_changed_physics_and_does_not_reset():
    import mujoco
    from brax import envs

    robot = envs.get_environment("inverted_pendulum", backend="mjx")
    system = dpr.from_brax(envs.training.wrap(robot, 10), 60)  # wrapped, it would reset
    factors = dict(zip(PHYSICS, (1.3, 0.7, 1.2, 2.0), strict=True))
    box = dpr.Box(q=([0, 0], 0), qd=([0, 0], 0), hinge=(0.05, 0.05), **{name: (x, x) for name, x in factors.items()})
    trace = dpr.simulate(dpr.Problem(system, box, "always (abs(hinge) <= 0.2)"), dpr.Policy(push, 0.02), {})

    model = robot.sys.mj_model
    for field, name in [
        ("body_mass", "mass"),
        ("body_inertia", "mass"),
        ("actuator_gear", "gear"),
        ("dof_damping", "damping"),
    ]:
        getattr(model, field)[:] *= factors[name]
    model.opt.gravity *= factors["gravity"]
    state, angles = mujoco.MjData(model), [0.05]
    state.qpos[1], state.ctrl[0] = 0.05, 0.06
    while len(angles) <= 60:
        if abs(angles[-1]) <= 0.2:
            mujoco.mj_step(model, state, 2)
        angles.append(state.qpos[1])
    np.testing.assert_allclose(trace.signals["hinge"], angles, atol=1e-3)
    assert abs(angles[-1]) > 0.2 and trace.total < 60


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["generalized", "positional"])
def test_another_back_end_reads_each_parameter_and_has_a_gradient(backend):
    names = PHYSICS if backend == "generalized" else PHYSICS[:3]
    box = dpr.Box(q=([0, 0.05], [0, 0.05]), qd=([0, 0], 0), **dict.fromkeys(names, (0.5, 2)))
    problem = dpr.Problem(dpr.from_brax("inverted_pendulum", 3, backend=backend), box, "always (hinge + slider <= 1)")
    both = jax.jit(
        jax.value_and_grad(lambda env: dpr.simulate(problem, dpr.Policy(push, 0.05), env).signals["hinge"][-1])
    )
    env = dict.fromkeys(names, 1.0)
    for name, slope in both(env)[1].items():
        difference = (both(env | {name: 1.05})[0] - both(env | {name: 0.95})[0]) / 0.1
        assert slope != 0 and float(slope) == pytest.approx(float(difference), rel=0.05)


@pytest.mark.slow
def test_dict_observations_and_unknown_names():
    from brax.envs.inverted_pendulum import InvertedPendulum

    class Split(InvertedPendulum):
        def reset(self, rng):
            return (state := super().reset(rng)).replace(obs={"state": state.obs})

        def step(self, state, action):
            return (state := super().step(state, action)).replace(obs={"state": state.obs})

    system = dpr.from_brax(Split(backend="spring"), 2)
    problem = dpr.Problem(system, dpr.Box(slider=(0, 0.5)), "always (cart_x < 1)")
    trace = dpr.simulate(problem, dpr.Policy(lambda w, obs: w * obs["state"][:1], 2.0), {"slider": 0.25})
    assert trace.signals["action"][0] == 0.5 and trace.signals["cart_x"][0] == pytest.approx(0.25)
    with pytest.raises(dpr.InputError, match="did you mean 'mass'"):
        problem.replace(box=dpr.Box(masss=(1, 2)))


@pytest.mark.exhaustive
def test_the_hopper_falls_and_feels_mass_and_friction(data):
    problem, policy = dpr.tasks.load("hopper").problem, dpr.load_policy(data("sb3", "trpo_Hopper-v3.onnx"))
    seen = runs.run(problem, policy, [[0, 0], [1, 0], [0, 1], [1, 1]], np.zeros((4, 2), np.uint32), 4)
    assert len(set(seen.digest)) == 4 and np.isfinite(seen.score).all() and (seen.score < 0).any()


@pytest.mark.exhaustive
def test_the_shipped_inverted_pendulum_balances_and_can_be_made_to_fall():
    problem, policy = dpr.tasks.load("inverted_pendulum")
    assert dpr.robustness(problem, policy, {"q": [0.01, -0.01], "qd": [0.01, -0.01]}) > 0
    assert dpr.falsify(0, problem, policy, 64).found


@pytest.mark.parametrize("steps", [("900", "1000"), ("000000000900", "000000001000")])
def test_the_latest_step_of_a_checkpoint_is_the_one_with_the_highest_number(steps, tmp_path):
    for step in steps:
        (tmp_path / step).mkdir()
        (tmp_path / step / "ppo_network_config.json").write_text("{}")
    with pytest.raises(dpr.InputError, match="1000' is damaged"):  # the error names the step that was read
        dpr.load_policy(tmp_path)
