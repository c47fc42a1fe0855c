"""Both Gymnasium wrappers, around an environment that is the interpreter, with an agent that acts at random."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import safeagent as sa
from safeagent.gym import ShieldWrapper, VectorShieldWrapper
from tests.reference.compare.plant import Plant
from tests.reference.compare.trial import expect

EPISODE = 5  # Steps, after which an episode is cut off.


class PlantEnv(gymnasium.Env):
    """A step is `samples` samples, whatever happens in them, unless that ends the episode."""

    def __init__(self, promise, takes_inputs, samples, step_bound):
        self.plant, self.samples, self.step_bound, system = Plant(promise), samples, step_bound, promise.system
        self.observation_space = spaces.Box(-np.inf, np.inf, (sum(x.measured for x in system.states),), np.float64)
        low, high = (np.array([float(getattr(u, end)) for u in system.inputs]) for end in ("low", "high"))
        self.action_space = (
            spaces.Box(low, high, dtype=np.float64) if takes_inputs else spaces.Discrete(len(system.actions))
        )
        self.calls = 0

    def reset(self, *, seed=None, options=None):
        self.calls, self.steps = self.calls + 1, 0
        return self.plant.reset(), {}

    def step(self, action):
        plant, self.calls, self.steps = self.plant, self.calls + 1, self.steps + 1
        for _ in range(self.samples):
            if not plant.over:
                menu = isinstance(self.action_space, spaces.Discrete)
                measured = plant.follow(list(plant.system.actions)[action]) if menu else plant.hold(action)
        plant.require_in_time(self.step_bound)
        return measured, 0.0, plant.over, self.steps >= EPISODE, {}


def compare_wrappers(promise, shield, vector):
    trial, system, rng = promise.trial, promise.system, promise.trial.rng
    takes_inputs = bool(system.inputs) and rng.choice([False, True, True])
    samples = 1 if takes_inputs else rng.choice([1, system.samples])
    settings = {"menu": takes_inputs and rng.choice([False, True]), "samples": samples}
    inner = [PlantEnv(promise, takes_inputs, samples, shield.step_bound) for _ in range(1 + vector)]
    try:
        if vector:
            mode = rng.choice([AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
            env = VectorShieldWrapper(
                SyncVectorEnv([lambda e=e: e for e in inner], autoreset_mode=mode), shield, **settings
            )
        else:
            env = ShieldWrapper(inner[0], shield, **settings)
    except sa.ModelError as error:
        return expect(samples > 1 and trial.task.goes_on, "a right environment is refused", error=error, **settings)
    expect(not any(e.calls for e in inner), "wrapping runs the environment")
    env.action_space.seed(rng.randrange(1000))
    for _ in range(2):
        with trial.probe("a wrapped episode"):
            try:
                env.reset(seed=0)
                for _ in range(EPISODE + 2):
                    _, _, terminated, truncated, _ = env.step(env.action_space.sample())
                    if not vector and (terminated or truncated):
                        break
            except (sa.Violation, sa.OutsideRegion) as error:
                histories = [e.plant.history for e in inner]
                expect(
                    promise.calm, "a wrapper objects to the model itself", error=error, histories=histories, **settings
                )
    return None
