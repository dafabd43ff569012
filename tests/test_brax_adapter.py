"""`from_brax` gives the run that Brax gives for the same wrappers, or for a model built with the box's factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs
from brax.envs.wrappers import training
from brax.io import mjcf

import dpr
from dpr.tasks.brax_model import fit_mass_series, scaled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:brax", "ignore::RuntimeWarning")
FACTORS = {"mass": 3.0, "friction": 0.4, "gravity": 1.5, "gear": 0.6, "damping": 2.5}
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def as_brax_needs():
    with jax.numpy_rank_promotion("allow"):
        yield


def sled(mass=1.0, friction=1.0, gravity=1.0, gear=1.0, damping=1.0, extra=""):
    """A ball that is pushed along the floor, with an arm that swings into its limit. Two joints have armature."""
    return mjcf.loads(f"""
        <mujoco>
          <option timestep="0.004" gravity="0 0 {-9.81 * gravity}" iterations="8"/>
          <custom><numeric name="spring_inertia_scale" data="0.9"/></custom>
          <default>
            <geom friction="{0.8 * friction} {0.005 * friction} {0.0001 * friction}" density="{1000 * mass}"/>
            <joint damping="{0.3 * damping}"/>
          </default>
          <worldbody>
            <geom type="plane" size="5 5 1"/>
            <body name="ball" pos="0 0 0.098">
              <joint name="along" type="slide" axis="1 0 0" armature="2"/>
              <joint name="up" type="slide" axis="0 0 1"/>
              <geom size="0.1"/>
              <body name="arm" pos="0 0 0.2">
                <joint name="swing" axis="0 1 0" range="-1 1" armature="0.02"/>
                <geom pos="0.15 0 0" size="0.05" contype="0" conaffinity="0"/>
              </body>
            </body>
          </worldbody>
          <actuator><motor joint="along" gear="{60 * gear}"/></actuator>
          {extra}
        </mujoco>""")


class Sled(envs.PipelineEnv):
    def __init__(self, backend, **factors):
        model = sled(**factors)
        if backend == "spring":  # as Brax's own environments do
            model = model.tree_replace({"actuator.gear": jnp.array([90.0 * factors.get("gear", 1)])})
        super().__init__(model, backend)

    def reset(self, rng):
        physics = self.pipeline_init(jnp.zeros(3), jnp.array([0.5, -0.3, 0.5]))
        return envs.State(physics, physics.q, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.q)


@pytest.mark.parametrize(
    "factors", [FACTORS, {"mass": 1e-3}, {"mass": 500.0}, *({name: value} for name, value in FACTORS.items())], ids=str
)
def test_a_scaled_model_has_the_values_of_one_built_so(factors):
    tendon = '<tendon><fixed><joint joint="swing" coef="2"/><joint joint="along" coef="1"/></fixed></tendon>'
    nominal, built = sled(extra=tendon), sled(**factors, extra=tendon)
    ours = scaled(nominal, fit_mass_series(nominal.mj_model), {name: jnp.float32(x) for name, x in factors.items()})
    for (path, actual), expected in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(built), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-6, err_msg=jax.tree_util.keystr(path))


def test_factors_of_one_change_nothing():
    nominal = sled()
    same = scaled(nominal, fit_mass_series(nominal.mj_model), dict.fromkeys(FACTORS, jnp.ones(())))
    assert all(map(np.array_equal, jax.tree.leaves(same), jax.tree.leaves(nominal)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ant", "hopper", "humanoid", "pusher"])
def test_the_derived_constants_of_real_robots_are_mujocos(name):
    import mujoco

    nominal = envs.get_environment(name, backend="generalized").sys
    ours, model = scaled(nominal, fit_mass_series(nominal.mj_model), {"mass": jnp.float32(0.3)}), nominal.mj_model
    model.body_mass, model.body_inertia = 0.3 * model.body_mass, 0.3 * model.body_inertia
    mujoco.mj_setConst(model, mujoco.MjData(model))
    for field in ("body_invweight0", "dof_invweight0", "actuator_acc0", "dof_M0"):
        np.testing.assert_allclose(getattr(ours, field), getattr(model, field), rtol=1e-6, err_msg=field)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    ["mjx", *(pytest.param(b, marks=pytest.mark.exhaustive) for b in ("generalized", "positional", "spring"))],
)
def test_factors_give_the_run_of_a_model_built_with_them(backend):
    box = dpr.Box(**dict.fromkeys(FACTORS, (0.1, 5)))
    problem = dpr.Problem(dpr.from_brax(Sled(backend), 30), box, "always (along < 9)")
    ours, nominal = (
        dpr.simulate(problem, dpr.Policy(lambda w, obs: w, jnp.ones(1)), env).signals["qd"][1:]
        for env in (FACTORS, dict.fromkeys(FACTORS, 1.0))
    )
    built = Sled(backend, **FACTORS)

    def step(state, _):
        return (state := built.step(state, jnp.ones(1))), state.pipeline_state.qd

    theirs = jax.jit(lambda: jax.lax.scan(step, built.reset(KEY), length=30)[1])()
    np.testing.assert_allclose(ours, theirs, atol=1e-3 if backend == "positional" else 1e-4)
    assert np.abs(nominal - theirs).max() > 0.05


class Drifter(envs.PipelineEnv):
    """Its physics is one addition, so that it compiles at once. It is done in a band, which it can leave again."""

    def __init__(self, backend="spring"):
        super().__init__(sled(), backend)
        self.rest = jax.tree.map(jnp.zeros_like, jax.eval_shape(super().pipeline_init, jnp.zeros(3), jnp.zeros(3)))

    def pipeline_init(self, q, qd):
        return self.rest.replace(q=q, qd=qd)

    def reset(self, rng):
        return envs.State(self.pipeline_init(jnp.zeros(3), jnp.zeros(3)), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        q = state.pipeline_state.q + action * self.sys.actuator.gear / 60
        done = ((q[0] > 1.5) & (q[0] < 2.5) | (q[0] > 16)).astype(float)
        return state.replace(pipeline_state=state.pipeline_state.replace(q=q), obs=q[:1], reward=q[0], done=done)


class Shaped(envs.Wrapper):
    def reset(self, rng):
        return (state := self.env.reset(rng)).replace(obs=state.obs + 1)

    def step(self, state, action):
        state = self.env.step(state, jnp.sqrt(action))
        return state.replace(obs=state.obs + 1, reward=jnp.sqrt(state.reward))


def repeated(environment, count, limit=1000):
    return training.EpisodeWrapper(environment, limit, count)


@pytest.mark.parametrize(
    ("given", "reference", "repeat"),
    [
        (lambda e: envs.training.wrap(e, 5, 4), lambda e: repeated(e, 4), 4),
        (lambda e: training.EvalWrapper(envs.training.wrap(repeated(e, 2), 5, 2)), lambda e: repeated(e, 4), 4),
        (lambda e: envs.training.wrap(Shaped(e), 5, 3), lambda e: repeated(Shaped(e), 3), 3),
        (lambda e: Shaped(training.AutoResetWrapper(repeated(e, 3, 5))), lambda e: Shaped(repeated(e, 3)), 3),
        (lambda e: repeated(Shaped(repeated(Shaped(e), 2)), 2), None, 4),
    ],
)
def test_wrappers_give_the_run_that_brax_gives(given, reference, repeat):
    robot, policy = Drifter(), dpr.Policy(lambda w, obs: 1 + w * obs, 0.05)
    system = dpr.from_brax(given(robot), 24)
    trace = dpr.simulate(dpr.Problem(system, dpr.Box(gear=(1, 1)), "always (along < 99)"), policy, {})
    assert (system.dt * system.hold, system.dt * system.horizon) == pytest.approx((repeat * 0.004, 24 * 0.004))

    theirs = (reference or given)(robot)
    state, step, places, rewards = theirs.reset(KEY), jax.jit(theirs.step), [0.0], []
    while not state.done:
        state = step(state, policy(state.obs))
        places.append(state.pipeline_state.q[0])
        rewards.append(state.reward)
    assert 2 < len(rewards) == trace.is_live.sum() < system.num_decisions
    np.testing.assert_allclose(trace.signals["along"][:: system.hold][: len(places)], places, rtol=1e-5)
    np.testing.assert_allclose(trace.rewards[: len(rewards)], rewards, rtol=1e-5)


def test_action_repeat_is_kept_for_a_named_environment(monkeypatch):
    monkeypatch.setitem(envs._envs, "drifter", Drifter)
    assert dpr.from_brax(envs.create("drifter", action_repeat=4, batch_size=2), 8).hold == 4
    assert dpr.from_brax("drifter", 8, backend="spring", action_repeat=4).hold == 4


def test_the_box_reaches_the_robot_through_a_wrapper_and_changes_neither():
    wrapped = Shaped(repeated(robot := Drifter(), 2))
    before, system = dict(vars(robot)), dpr.from_brax(wrapped, 2)
    env = {"along": jnp.float32(3), "gear": jnp.float32(2)}
    state = system.init(env, KEY)
    assert system.signals(system.step(state, jnp.ones(1), env))["along"] == 7
    first, second = (str(jax.make_jaxpr(lambda s: system.step(s, jnp.ones(1), env))(state)) for _ in range(2))
    assert first == second
    assert state.extras[1]["episode_metrics"]["length"] == 0 and wrapped.env.env is robot
    assert vars(robot).keys() == before.keys() and all(vars(robot)[name] is before[name] for name in before)


class Skipping(envs.Wrapper):
    def step(self, state, action):
        return jax.lax.fori_loop(0, 2, lambda _, state: self.env.step(state, action), state)


class Resetting(envs.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return jax.tree.map(lambda new, old: jnp.where(state.done, new, old), self.env.reset(KEY), state)


class Bypassing(envs.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.reset = env.reset


class Swapping(envs.Wrapper):
    def step(self, state, action):
        self.unwrapped.sys = self.sys.replace(gravity=jnp.zeros(3))
        return self.env.step(state, action)


class Broken(envs.Wrapper):
    def step(self, state, action):
        return state.info["first_obs"]


class Longer(training.EpisodeWrapper):
    pass


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        *((kind, kind.__name__) for kind in (Skipping, Resetting, Bypassing, Swapping, Broken)),
        (lambda e: Longer(e, 10, 1), "Longer"),
        (lambda e: Shaped(training.VmapWrapper(e, 2)), "Shaped"),
        (lambda e: envs.training.wrap(e, randomization_fn=lambda model: (model, None)), "DomainRandomization"),
    ],
)
def test_a_wrapper_that_cannot_be_kept_is_refused_by_name(wrap, name):
    with pytest.raises(dpr.InputError, match=name):
        dpr.from_brax(training.AutoResetWrapper(wrap(Drifter())), 8)
