"""Arrays and parameters, in the wrappers, the testing kit and LL."""

from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import find, settings
from hypothesis.stateful import run_state_machine_as_test

import safeagent as sa
from safeagent import testing
from safeagent.gym import FormulationEnv, ShieldWrapper, VectorShieldWrapper

# A point that must keep to the left of a wall, which is placed anew for each episode.
ROOM = sa.Formulation(
    state={"p": {"shape": [2], "range": [-4, 4]}},
    input={"u": {"shape": [2], "range": [-1, 1]}},
    parameter={"wall": [1, 3]},
    step={"p": "[p[0] + u[0], p[1] / 2]"},
    task={"safe": "p[0] <= wall and p[0] >= -4", "start": {"p": 0}},
    actions={"left": {"u": [-0.5, 0]}, "right": {"u": [0.5, 0]}},
)


@cache
def proof():
    return sa.verify(ROOM, jobs=1)


class Room(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, dtype=np.float64, drift=0.0):
        self.dtype, self.drift = dtype, drift
        self.observation_space = spaces.Dict(p=spaces.Box(-4, 4, (2,), dtype), wall=spaces.Box(1, 3, (), dtype))

    def _seen(self):
        return {"p": self.p.astype(self.dtype), "wall": np.array(self.wall, self.dtype)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.p, self.wall, self.steps = np.zeros(2), self.np_random.uniform(1, 3), 0
        return self._seen(), {}

    def step(self, action):
        self.p[0] += (-0.5, 0.5)[action]
        self.wall, self.steps = self.wall + self.drift, self.steps + 1
        assert self.p[0] <= self.wall
        return self._seen(), 0.0, False, self.steps == 9, {}


READERS = {"state": lambda seen: seen["p"], "parameters": lambda seen: {"wall": seen["wall"]}}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_each_episode_is_shielded_for_its_own_parameters(dtype):
    env, furthest = ShieldWrapper(Room(dtype), sa.Shield(proof().certificate), **READERS), set()
    for seed in range(10):
        env.reset(seed=seed)
        furthest.add(max(env.step(1)[0]["p"][0] for _ in range(9)))
    assert len(furthest) > 1


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_member_of_a_vector_has_its_own_parameters(mode):
    plants = SyncVectorEnv([Room] * 3, autoreset_mode=mode)
    env = VectorShieldWrapper(plants, sa.Shield(proof().certificate), **READERS)
    env.reset(seed=0)
    assert len({x for _ in range(50) for x in env.step([1, 1, 1])[0]["p"][:, 0]}) > 3
    assert env.record.episodes > 12 and env.record.interventions > 0


def test_parameters_that_are_missing_misshapen_or_moving_are_refused():
    shield = sa.Shield(proof().certificate)
    with pytest.raises(sa.ModelError, match="needs a value for wall"):
        ShieldWrapper(Room(), shield, READERS["state"])
    with pytest.raises(sa.ModelError, match=r"parameters\.wall"):
        ShieldWrapper(Room(), shield, READERS["state"], parameters={"wall": [1, 2]}).reset()
    env = ShieldWrapper(Room(drift=-1e-3), shield, **READERS)
    env.reset(seed=0)
    with pytest.raises(sa.ModelError, match="wall has moved"):
        env.step(0)


def test_a_parameter_that_a_law_reads_is_proved_again_with_its_rounding():
    tables = {"state": {"x": [-2, 2]}, "input": {"u": [-4, 4]}, "parameter": {"aim": [-1, 1]}, "step": {"x": "x + u"}}
    formulation = sa.Formulation(**tables, task={}, actions={"go": {"u": "aim - x"}})
    space = spaces.Box(-2, 2, (2,), np.float32)
    plant = gymnasium.wrappers.TransformObservation(FormulationEnv(formulation, continuous=True), np.float32, space)
    env = ShieldWrapper(plant, sa.Shield(sa.verify(formulation, jobs=1).certificate), menu=True)
    env.reset(seed=0)
    x, aim = env.step(0)[0]
    assert x == pytest.approx(aim, abs=1e-6) and env.shield.formulation.core.states[1].sensor >= 2.0**-25


def test_a_formulation_shows_its_parameters_and_passes_the_machine():
    env = ShieldWrapper(FormulationEnv(ROOM), sa.Shield(proof().certificate))
    assert env.reset(options={"state": {"p": [0, 1], "wall": 2}})[0].tolist() == [0, 1, 2]
    machine = testing.shield_machine(env, max_steps=10)
    run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, max_examples=5))


def test_a_formulation_ends_at_within_and_shows_neither_the_time_nor_what_is_not_measured():
    tables = {"state": {"x": [-9, 9], "w": {"range": [0, 1], "measured": False}}, "step": {"x": "x + time", "w": "w"}}
    formulation = sa.Formulation(**tables, task={"within": 3, "safe": "x <= 3", "start": {"x": 0}})
    env = FormulationEnv(formulation)
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(3)]
    assert [(seen.tolist(), truncated) for seen, _, _, truncated, _ in steps] == [([0], 0), ([1], 0), ([3], 1)]
    testing.assert_property([[0, 0], [0, 0], [1, 0], [3, 0], [6, 0]], formulation)
    with pytest.raises(AssertionError, match="is unsafe"):
        testing.assert_property([[0, 0], [0, 0], [1, 0], [4, 0]], formulation)


def test_the_testing_kit_reads_arrays_and_parameters():
    state = find(testing.certified_states(proof()), lambda state: state.p[0] > 2)
    assert state.p.shape == (2,) and state.p[0] <= state.wall
    testing.assert_conforms(proof(), lambda x, u: {"p": [x[0] + u[0], x[1] / 2]})
    testing.assert_matches_law(proof(), lambda x: {"u": [0.5, 0]}, "right")
    with pytest.raises(AssertionError, match=r"in p\[0\]"):
        testing.assert_conforms(proof(), lambda x, u: [min(x[0] + u[0], x[2]), x[1] / 2])
    with pytest.raises(AssertionError, match="is unsafe"):
        testing.assert_remains([{"p": [2, 0], "wall": 3}, {"p": [2, 0], "wall": 1}], ROOM)


def test_ll_reads_arrays_and_refuses_parameters():
    task = {"safe": None, "goal": "p[0] >= 3", "lyapunov": "20 - p @ [1, 0]"}
    with pytest.raises(sa.ModelError, match="no parameters"):
        sa.LLE.of(ROOM.replace(task=task))
    ll = sa.LLE.of(ROOM.replace(task=task, parameter=None))
    ll.observe([0, 0], "left", [-0.5, 0])
    assert ll.allowed([0, 0]).tolist() == [False, True]


SENSED = ROOM.replace(sensor={"wall": 0.2})


def test_a_formulation_measures_a_parameter_once_in_an_episode():
    env = ShieldWrapper(FormulationEnv(SENSED), sa.Shield(sa.verify(SENSED, jobs=1).certificate))
    first = env.reset(seed=0, options={"state": {"p": 0, "wall": 2}})[0][-1]
    assert 0 < abs(first - 2) <= 0.2 and [env.step(1)[0][-1] for _ in range(5)] == [first] * 5


def test_a_parameter_that_is_measured_anew_may_move_within_its_sensor_error():
    walls = iter([1.8, 2.2, 1.9, 2.3])
    inner, shield = FormulationEnv(SENSED, continuous=True), sa.Shield(sa.verify(SENSED, jobs=1).certificate)
    seen = gymnasium.wrappers.TransformObservation(inner, lambda x: np.append(x[:2], next(walls)), None)
    env = ShieldWrapper(seen, shield, menu=True)
    env.reset(options={"state": {"p": 0, "wall": 2}})
    env.step(1), env.step(1)
    with pytest.raises(sa.ModelError, match="wall has moved"):
        env.step(1)
