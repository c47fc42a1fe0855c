"""A test file for a project of your own. Run it with `pytest test_my_robot.py`.

It proves a model, and then holds the controller, the simulator and the training environment to what was proved.
"""

import gymnasium
import numpy as np
from hypothesis import given, settings

import safeagent as sa
from safeagent import testing
from safeagent.gym import ShieldWrapper

# In your project this is a file, which you name wherever MODEL stands below.
MODEL = sa.Formulation(
    name="parking",
    state={"x": [-2, 2], "v": [-2, 2]},
    input={"force": [-3, 3]},
    uncertain={"wind": [-0.01, 0.01]},
    step={"x": "x + 0.2 * v", "v": "v + 0.2 * (force + wind)"},
    task={"lyapunov": "3 * x**2 + 2 * x * v + v**2", "goal": "x**2 + v**2 <= 0.04", "start": {"x": [-1, 1], "v": 0}},
    actions={"steer": {"force": "clip(-2 * x - 2 * v, -3, 3)"}, "coast": {"force": 0}},
)
PROOF = sa.verify(MODEL)


def controller(state):
    x, v = state
    return min(max(-2 * (x + v), -3), 3)


def simulator(state, inputs, wind=0.005):
    x, v = state
    return np.array([x + 0.2 * v, v + 0.2 * (inputs[0] + wind)])


class Parking(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-2, 2, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-1, 1), 0])
        return self.state, {}

    def step(self, action):
        self.state = simulator(self.state, [0 if action else controller(self.state)])
        return self.state, -1.0, bool(self.state @ self.state <= 0.04), False, {}


def test_the_model_is_proved_with_room_to_spare():
    testing.assert_proved(MODEL, min_delta=0.002, min_region=0.25)


def test_the_controller_is_the_proved_law():
    testing.assert_matches_law(MODEL, controller, "steer")


def test_the_simulator_is_the_model():
    testing.assert_conforms(MODEL, simulator)


@settings(deadline=None)  # The first example compiles the model.
@given(testing.certified_states(PROOF), testing.disturbances(PROOF))
def test_the_closed_loop_parks(state, uncertain):
    record = [np.array(state)]
    for _ in range(50):
        record.append(simulator(record[-1], [controller(record[-1])], **uncertain))
    testing.assert_reaches(record, PROOF, within=50)


def test_no_agent_gets_past_the_shield():
    testing.assert_shielded(ShieldWrapper(Parking(), sa.Shield(PROOF.certificate, free_steps=5)), max_steps=50)
