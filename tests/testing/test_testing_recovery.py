"""The machine, on shields with recovery."""

import gymnasium
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

import safeagent as sa
from safeagent import testing
from safeagent.gym import FormulationEnv, ShieldWrapper, VectorShieldWrapper
from safeagent.regions import regions_of
from safeagent.testing.referee import Referee
from tests.recovery.models import TROLLEY, discs, dock, returning, sled, trolley


def unmeasured():
    state, task = {"v": {"range": [-2, 2], "measured": False}}, {"lyapunov": None, "level": None}
    return sa.Shield(returning(TROLLEY, state=state, actions={"hold": {"u": "clip(-x, -1, 1)"}}, task=task))


SHIELDS = {
    "a function": lambda: sa.Shield(trolley(), recovery=40),
    "a deadline": lambda: sa.Shield(dock(), recovery=9, deadline=20),
    "a setpoint among discs": lambda: sa.Shield(discs(), recovery=20),
    "tubes, a sensor and a delay": lambda: sa.Shield(sled()),
    "a state that is not measured": unmeasured,
}


def run(env):
    machine = testing.shield_machine(env, max_steps=30)
    run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, max_examples=3))


@pytest.mark.parametrize("vector", [False, True], ids=["single", "vector"])
@pytest.mark.parametrize("kind", SHIELDS)
def test_the_wrappers_pass(kind, vector):
    shield = SHIELDS[kind]()

    def plant():
        return FormulationEnv(shield.formulation, continuous=True)

    plants = gymnasium.vector.SyncVectorEnv([plant] * 2) if vector else plant()
    env = (VectorShieldWrapper if vector else ShieldWrapper)(plants, shield)
    run(env)
    assert env.record.steps > 20


def test_inputs_that_no_plan_follows_are_caught():
    class Boosted(gymnasium.Wrapper):
        def step(self, action):
            return self.env.unwrapped.step(abs(action))

    shield = SHIELDS["a function"]()
    with pytest.raises(AssertionError, match="Inputs that the shield forbids reached the plant"):
        testing.assert_shielded(Boosted(ShieldWrapper(FormulationEnv(shield.formulation, True), shield)))


@pytest.mark.parametrize("kind", ["a setpoint among discs", "tubes, a sensor and a delay"])
def test_an_agent_that_leans_on_the_edge_raises_no_false_alarm(kind):
    """There the wrapper falls back on its kept plan, which the referee's own shield must have kept too."""
    shield = SHIELDS[kind]()
    env = ShieldWrapper(FormulationEnv(shield.formulation, continuous=True), shield)
    referee = Referee(env, shield, regions_of(shield.certificate), None, None)
    env.reset(seed=0)
    for step in range(300):
        referee.proposal = env.action_space.high * [1, -1][step // 100 % 2]
        env.step(referee.proposal)
        assert referee.episodes[0].plan == env.episode.plan
    assert env.record.interventions > 50
