"""MuJoCo's models, held against its own steps."""

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

import safeagent as sa
from safeagent.gym import ShieldWrapper
from safeagent.model import graph as g
from tests.importers.doubles import evaluate

STOCK = ["InvertedPendulum-v5", "InvertedDoublePendulum-v5", "Reacher-v5"]
TREE = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.004" gravity="0.3 0 -9" integrator="{integrator}"/>
  <default><geom contype="0" conaffinity="0"/><joint damping="0.3" armature="0.02"/></default>
  <worldbody>
    <body pos="0.1 0.2 1" euler="0.2 0.1 0.4">
      <joint name="base yaw" axis="0.2 0 1" pos="0.05 0 0" ref="0.3" stiffness="2" springref="-0.2"/>
      <geom type="box" size="0.1 0.2 0.05" pos="0.1 0 0" euler="0.3 0 0"/>
      <body pos="0 0.3 0"><geom size="0.07"/>
        <body pos="0.2 0 0" euler="0 0.5 0">
          <joint name="reach" type="slide" axis="1 1 0" ref="0.1" stiffness="5" actuatorfrcrange="-1 2"/>
          <joint name="if" axis="0 1 0" pos="0 0 0.1"/>
          <geom type="capsule" fromto="0 0 0 0.3 0 0.1" size="0.04"/>
        </body>
      </body>
      <body pos="0 -0.3 0"><joint axis="1 0 0"/><geom type="ellipsoid" size="0.1 0.05 0.2" pos="0 0 -0.2"/></body>
    </body>
  </worldbody>
  <actuator>
    <motor name="reach" joint="reach" gear="3" ctrlrange="-1 1"/>
    <motor joint="reach" gear="-0.5" ctrlrange="0.5 2" forcerange="0 1.5"/>
    <position joint="if" kp="3" kv="0.2" gear="2" ctrlrange="-1 1"/>
    <damper joint="base yaw" kv="0.5" ctrlrange="0 1" group="2"/>
  </actuator>
</mujoco>"""


def pendulum(joint="", world="", rest="", geom='type="capsule" fromto="0 0 0 0 0 -1" size="0.05"', body=""):
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><compiler angle="radian"/><worldbody>{world}
        <body name="arm" pos="0 0 2" {body}><joint name="a" axis="0 1 0" {joint}/><geom name="rod" {geom}/></body>
        </worldbody>{rest}</mujoco>"""
    )


class Scaled(InvertedPendulumEnv):
    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Box(-1, 1)

    def step(self, action):
        return super().step(3 * action)


def predicted(formulation, points):
    """The next states without rounding, and whether the step is defined."""
    core = formulation.core
    roots = g.substitute([*core.dynamics, core.defined], {w.symbol: g.ZERO for w in core.disturbances})
    values = evaluate(roots, [x.symbol for x in (*core.states, *core.inputs)], points)
    return values[:, :-1], values[:, -1] == 1


def assert_matches(formulation, model, frame_skip, count=300, reach=3):
    """Wherever the step is defined, MuJoCo meets no constraint and ends within the stated tolerance."""
    core = formulation.core
    low, high = np.clip([x.box for x in (*core.states, *core.inputs)], -reach, reach).T
    points = np.random.default_rng(7).uniform(low, high, (count, len(low)))
    ours, defined = predicted(formulation, points)
    assert defined.sum() > count / 4
    for point, expected in zip(points[defined], ours[defined], strict=True):
        data = mujoco.MjData(model)
        data.qpos[:], data.qvel[:], data.ctrl[:] = np.split(point, [model.nq, 2 * model.nq])
        mujoco.mj_step(model, data, nstep=frame_skip)
        assert data.nefc == 0
        assert (abs(np.r_[data.qpos, data.qvel] - expected) <= float(core.tolerance) * (1 + abs(expected))).all()


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_environment_comes_in_with_one_call_and_is_not_touched(name):
    env, twin = gymnasium.make(name), gymnasium.make(name)
    env.reset(seed=0), twin.reset(seed=0)
    formulation, action = sa.from_mujoco(env), env.action_space.sample() / 10
    before = env.unwrapped.state_vector()
    assert (env.step(action)[0] == twin.step(action)[0]).all() and (env.reset()[0] == twin.reset()[0]).all()
    twin.unwrapped.set_state(*np.split(before, 2)), twin.step(action)
    assert predicted(formulation, [[*before, *action]])[0][0] == pytest.approx(twin.unwrapped.state_vector(), abs=1e-9)
    assert_matches(formulation, env.unwrapped.model, env.unwrapped.frame_skip, 1000, reach=10)
    assert len(formulation.to_toml()) < 6000


def test_edits_to_a_live_environment_are_read():
    env = gymnasium.make("Reacher-v5", frame_skip=3)
    model = env.unwrapped.model
    model.body_mass[1:] *= 30
    model.body_ipos[1, 1], model.dof_damping[0], model.actuator_gear[1, 0], model.opt.timestep = 0.02, 3, 50, 0.005
    model.opt.gravity[:], model.jnt_stiffness[1] = [1, 2, -3], 4
    assert_matches(sa.from_mujoco(env), model, 3)


@pytest.mark.parametrize("integrator", ["Euler", "RK4", "implicit", "implicitfast"])
def test_a_branching_tree_in_three_dimensions_matches(integrator):
    model = mujoco.MjModel.from_xml_string(TREE.format(integrator=integrator))
    model.jnt_actfrclimited[:] = [0, 1, 0, 0]
    formulation = sa.from_mujoco(model, frame_skip=2)
    assert formulation.states[:4] == ("base_yaw", "reach", "_if", "joint3")
    assert_matches(formulation, model, 2)


@pytest.mark.parametrize("flag", ["SPRING", "DAMPER", "GRAVITY", "ACTUATION", "EULERDAMP", "CLAMPCTRL", None])
def test_what_is_switched_off_is_left_out(flag):
    model = mujoco.MjModel.from_xml_string(TREE.format(integrator="Euler"))
    model.opt.disableflags, model.opt.disableactuator = (
        (int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}")), 0) if flag else (0, 4)
    )
    assert_matches(sa.from_mujoco(model), model, 1, 50)


def test_a_chain_of_sixteen_joints_comes_in():
    link = '<body pos="0 0 -.3"><joint axis="0 1 0" armature=".1"/><geom size=".05" pos="0 0 -.1" contype="0"/>'
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{link * 16}{'</body>' * 16}</worldbody></mujoco>")
    assert len(sa.from_mujoco(model).states) == 32


def test_an_arm_of_seven_skewed_joints_matches():
    rng = np.random.default_rng(0)

    def numbers():
        return " ".join(map(str, rng.uniform(-0.3, 0.3, 3)))

    link = '<body pos="{}" euler="{}"><joint axis="{}" armature="0.1"/><geom contype="0" size="0.1" pos="{}"/>'
    links = "".join(link.format(*(numbers() for _ in range(4))) for _ in range(7))
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{links}{'</body>' * 7}</worldbody></mujoco>")
    assert_matches(sa.from_mujoco(model, frame_skip=2), model, 2, 50)


def test_a_limit_met_inside_a_step_leaves_the_step_undefined():
    """The cart starts and ends within its limit, and a stage of the integrator lies beyond."""
    formulation = sa.from_mujoco(gymnasium.make("InvertedPendulum-v5"))
    ends, defined = predicted(formulation, [[0.999, 0, 0.4, 0, -3], [0.9, 0, 0.4, 0, -3]])
    assert ends[0, 0] < 1 and defined.tolist() == [False, True]


OBSTACLES = {
    "plane": '<geom name="wall" type="plane" size="1 1 1" pos="-0.6 0 0" zaxis="1 0 0"/>',
    **{
        kind: f'<geom name="wall" type="{kind}" size="0.1 0.2 0.3" pos="-0.8 0 1.5" euler="0.3 0.2 0" margin="0.02"/>'
        for kind in ("sphere", "capsule", "cylinder", "box", "ellipsoid")
    },
}


@pytest.mark.parametrize("kind", OBSTACLES)
@pytest.mark.parametrize("geom", ['type="capsule" size="0.05 0.5"', 'type="box" size="0.05 0.1 0.5"'])
def test_a_contact_must_lie_outside_safe(kind, geom):
    model = pendulum(world=OBSTACLES[kind], geom=f'{geom} pos="0 0 -0.5"')
    with pytest.raises(sa.ModelError, match="the geoms wall and rod may be in contact at the safe state with a = "):
        sa.from_mujoco(model)
    formulation = sa.from_mujoco(model, task={"safe": "abs(a) <= 0.3"})
    assert_matches(formulation.replace(task={"safe": None}), model, 1, 600)


def test_a_joint_limit_must_lie_outside_safe():
    model = pendulum('range="-1 1" margin="0.1"')
    assert sa.from_mujoco(model).core.states[0].box == pytest.approx((-0.9, 0.9))
    with pytest.raises(sa.ModelError, match=r"the joint a is past its limit of -?0\.9"):
        sa.from_mujoco(model, state={"a": [-1, 1]})
    assert_matches(sa.from_mujoco(model, state={"a": [-2, 2]}, task={"safe": "abs(a) <= 0.9"}), model, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: gymnasium.make("Hopper-v5"), "may be in contact"),
        (lambda: gymnasium.make("Ant-v5"), "the free joint root"),
        (lambda: gymnasium.make("Swimmer-v5"), "a fluid"),
        (lambda: gymnasium.make("Pendulum-v1"), "expected one MuJoCo environment"),
        (lambda: gymnasium.wrappers.RescaleAction(gymnasium.make(STOCK[0]), -1, 1), "RescaleAction"),
        (lambda: gymnasium.wrappers.MaxAndSkipObservation(gymnasium.make(STOCK[0])), "MaxAndSkipObservation"),
        (Scaled, "not the range of ctrl"),
        (lambda: pendulum('frictionloss="0.1"'), "dry friction"),
        (lambda: pendulum('type="ball"'), "the ball joint a"),
        (lambda: pendulum('damping="1 2"'), "nonlinear damping"),
        (lambda: pendulum(body='gravcomp="1"'), "gravity compensation"),
        (lambda: pendulum(rest='<tendon><fixed><joint joint="a" coef="1"/></fixed></tendon>'), "tendons"),
        (lambda: pendulum(rest='<equality><joint joint1="a"/></equality>'), "equality constraints"),
        (lambda: pendulum(rest='<actuator><intvelocity joint="a" actrange="0 1"/></actuator>'), "dyntype = integrator"),
        (lambda: pendulum(rest='<option integrator="discrete"/>'), "the integrator discrete"),
        (lambda: pendulum(rest='<option><flag sleep="enable"/></option>'), "the flag sleep"),
        (lambda: pendulum(world='<body mocap="true"><geom name="hand" size="0.1"/></body>'), "hand of a mocap body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_modelled_is_refused_by_name(source, message):
    with pytest.raises(sa.ModelError, match=message):
        sa.from_mujoco(source())


def test_forces_from_outside_the_model_are_refused():
    env = gymnasium.make(STOCK[0])
    env.unwrapped.data.xfrc_applied[1, 0] = 1
    with pytest.raises(sa.ModelError, match="xfrc_applied"):
        sa.from_mujoco(env)
    mujoco.set_mjcb_passive(lambda model, data: None)
    try:
        with pytest.raises(sa.ModelError, match="mjcb_passive"):
            sa.from_mujoco(env.unwrapped.model)
    finally:
        mujoco.set_mjcb_passive(None)


def test_an_environment_that_drives_mujoco_in_its_own_way_is_refused():
    class Weak(type(gymnasium.make(STOCK[0]).unwrapped)):
        def do_simulation(self, ctrl, n_frames):
            super().do_simulation(ctrl / 2, n_frames)

    with pytest.raises(sa.ModelError, match="its own do_simulation"):
        sa.from_mujoco(Weak())


class Own(InvertedPendulumEnv):
    """Its step is its own, and with the default settings a plain one."""

    gain, wind, weighs = 1.0, 0.0, 1.0

    def step(self, action):
        self.data.qfrc_applied[0] = self.wind
        return super().step(self.gain * action)

    def reset_model(self):
        self.model.body_mass[1] *= self.weighs
        return super().reset_model()


@pytest.mark.parametrize("change", [{"gain": 0.5}, {"wind": 0.01}, {"weighs": 1.01}], ids=str)
def test_an_environment_whose_own_step_is_not_its_models_is_refused(change):
    env = Own()
    assert sa.from_mujoco(env).states and env.data.time == 0
    vars(env).update(change)
    with pytest.raises(sa.ModelError, match="does not end where 2 steps of its model do"):
        sa.from_mujoco(env)


def test_a_reset_that_draws_another_model_is_refused_under_gymnasiums_own_step():
    class Randomized(InvertedPendulumEnv):
        def reset_model(self):
            self.model.actuator_gear[0, 0] = self.np_random.uniform(50, 100)
            return super().reset_model()

    class Randomizing(gymnasium.Wrapper):
        def reset(self, **options):
            self.unwrapped.model.actuator_gear[0, 0] /= 2
            return super().reset(**options)

    with pytest.raises(sa.ModelError, match="change the model at a reset"):
        sa.from_mujoco(Randomized())
    with pytest.raises(sa.ModelError, match="its own reset"):
        sa.from_mujoco(Randomizing(InvertedPendulumEnv()))


def test_a_reset_that_moves_a_limit_is_refused_though_no_random_episode_meets_it():
    class ShorterRail(InvertedPendulumEnv):
        def reset_model(self):
            self.model.jnt_range[0] = [-0.9, 0.9]
            return super().reset_model()

    with pytest.raises(sa.ModelError, match="change the model at a reset"):
        sa.from_mujoco(ShorterRail())


@pytest.mark.parametrize("key", ["timestep", "frame_1", "sin(y)"])
def test_a_definition_of_the_users_cannot_change_the_equations(key):
    assert sa.from_mujoco(pendulum(), define={"x": "sin(a)", "dt": "2 * timestep"}).states
    with pytest.raises(sa.ModelError, match="MuJoCo's equations use the name"):
        sa.from_mujoco(pendulum(), define={key: 0.04})


TURN = {"range": ["-pi", "pi"], "periodic": True}


@pytest.mark.parametrize(
    ("model", "declared"),
    [
        ({}, {"range": [-1, 1], "saturate": True}),
        ({}, {"range": [-1, 1], "stops": "a_dot"}),
        ({}, TURN | {"range": [-3.14, 3.14]}),
        ({"joint": 'stiffness="5"'}, TURN),
        ({"joint": 'range="-4 4"'}, TURN),
        ({"joint": 'type="slide"'}, TURN),
        ({"rest": '<actuator><position joint="a" ctrlrange="-1 1"/></actuator>'}, TURN),
    ],
)
def test_a_state_stops_or_wraps_only_as_in_mujoco(model, declared):
    assert sa.from_mujoco(pendulum(), state={"a": TURN}).core.states[0].periodic
    with pytest.raises(sa.ModelError, match="Give a plain range"):
        sa.from_mujoco(pendulum(**model), state={"a": declared})


def test_an_effect_that_the_reader_does_not_know_is_caught_by_comparison(monkeypatch):
    monkeypatch.setattr("safeagent.importers.mujoco.reading._UNSUPPORTED", {})
    with pytest.raises(sa.ModelError, match="MuJoCo's next a_dot differs"):
        sa.from_mujoco(pendulum('frictionloss="0.001"'))


def test_the_inverted_pendulum_is_proved_and_no_agent_ends_an_episode():
    plant = gymnasium.make("InvertedPendulum-v5")
    ranges = {"slider": [-0.95, 0.95], "hinge": [-0.2, 0.2], "slider_dot": [-3, 3], "hinge_dot": [-4, 4]}
    formulation = sa.from_mujoco(plant, state=ranges, task={"start": {name: [-0.01, 0.01] for name in ranges}})
    assert not sa.verify(formulation)
    env = ShieldWrapper(plant, sa.Shield(sa.synthesize(formulation, controller=True, degree=2).certificate))
    for seed, agent in enumerate(
        [lambda seen: 3, lambda seen: -3 * np.sign(seen[1]), lambda seen: 3 * np.sign(seen[0])]
    ):
        observation, _ = env.reset(seed=seed)
        for _ in range(1000):
            observation, _, terminated, _, _ = env.step(np.float32([agent(observation)]))
            assert not terminated
    assert env.record.interventions > 1000 and not env.record.violations
