"""Both Gymnasium wrappers, around an environment that is the interpreter, with an agent that acts at random."""

from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import safeagent as sa
from safeagent import budget
from safeagent.gym import ShieldWrapper, VectorShieldWrapper
from tests.reference.compare.plant import Plant
from tests.reference.compare.trial import expect
from tests.reference.generate.expressions import chance
from tests.reference.meaning.arithmetic import Undecided

EPISODE = 5  # Steps, after which an episode is cut off.
SECONDS_TO_PROVE_AGAIN = 2  # With float32's rounding. Running out only leaves a case untried.


class Build(NamedTuple):
    takes_inputs: bool  # Otherwise it takes an action, and applies the law itself.
    samples: int  # In a step.
    stop_at_goal: bool
    dtype: type


class PlantEnv(gymnasium.Env):
    def __init__(self, promise, build, step_bound):
        self.plant, self.build, self.step_bound, self.calls = Plant(promise), build, step_bound, 0
        self.metadata = {"samples_per_step": build.samples} | ({"stop_at_goal": True} if build.stop_at_goal else {})
        system = promise.system
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(system.states),), build.dtype)
        self.action_space = spaces.Discrete(len(system.actions))
        if build.takes_inputs:
            ends = np.array([[float(u.low), float(u.high)] for u in system.inputs], build.dtype)
            self.action_space = spaces.Box(*ends.T, dtype=build.dtype)

    def reset(self, *, seed=None, options=None):
        self.calls, self.steps = self.calls + 1, 0
        return self.plant.reset().astype(self.build.dtype), {}

    def step(self, action):
        plant, self.calls, self.steps = self.plant, self.calls + 1, self.steps + 1
        began_in_goal = plant.holding
        for _ in range(self.build.samples):
            if self.build.takes_inputs:
                measured = plant.hold(action)
            elif plant.law_survives(name := list(plant.system.actions)[action], self.build.dtype):
                measured = plant.follow(name)
            else:  # The monitor expects the law at the observation, which lies across a jump.
                raise Undecided
            if plant.over or (self.build.stop_at_goal and plant.holding and not began_in_goal):
                break
        plant.require_in_time(self.step_bound)
        return measured.astype(self.build.dtype), 0.0, plant.over, self.steps >= EPISODE, {}


def wrapped(rng, inner, shield, menu):
    if len(inner) == 1:
        return ShieldWrapper(inner[0], shield, menu=menu)
    mode = rng.choice([AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
    return VectorShieldWrapper(SyncVectorEnv([lambda e=e: e for e in inner], autoreset_mode=mode), shield, menu=menu)


def compare_wrappers(promise, shield, vector):
    trial, system, rng = promise.trial, promise.system, promise.trial.rng
    takes_inputs = bool(system.inputs) and chance(rng, 50)
    samples = 1 if takes_inputs or chance(rng, 25) else system.samples
    build = Build(takes_inputs, samples, chance(rng, 50), np.float32 if chance(rng, 20) else np.float64)
    inner = [PlantEnv(promise, build, shield.step_bound) for _ in range(1 + vector)]
    try:
        with budget.limited(SECONDS_TO_PROVE_AGAIN if build.dtype is np.float32 else None):
            env = wrapped(rng, inner, shield, menu=takes_inputs and chance(rng, 50))
    except (sa.ModelError, budget.OutOfBudget) as error:
        runs_through = samples > 1 and "goal" in trial.task.keys and not build.stop_at_goal
        expect(runs_through or build.dtype is np.float32, "a right environment is refused", error=error, build=build)
        return
    expect(not any(e.calls for e in inner), "wrapping runs the environment")
    env.action_space.seed(rng.randrange(1000))
    for _ in range(3):
        with trial.probe("a wrapped episode"):
            try:
                env.reset(seed=0)
                for _ in range(EPISODE + 2):
                    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
                    if not vector and (terminated or truncated):
                        break
            except (sa.Violation, sa.OutsideRegion) as error:
                evidence = {"error": error, "build": build, "histories": [e.plant.history for e in inner]}
                expect(promise.calm, "a wrapper objects to the model itself", **evidence)
