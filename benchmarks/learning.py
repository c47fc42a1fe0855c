"""Steps per CPU second of Sarsa(λ) on the swing-up pendulum, beside a numba loop for it alone and beside MushroomRL.

    pip install torch scikit-learn pygame opencv-python-headless tqdm && pip install --no-deps mushroom-rl==1.10.2
    python benchmarks/learning.py

All use λ = 0.9, ε = 0.1 and 10 layers of 24 by 24 tiles, and a step is 100 Runge-Kutta steps. Only safeagent has a
shield and a monitor, and those are timed. MushroomRL is given the numba pendulum. Compiling and proving are left out.
"""

import math
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np

import safeagent as sa

U_MAX, H, TOP, LAYERS, SIDE = 0.2222, 0.01, 0.00707107518, 10, 25

# Not a built-in: a damped pendulum with other laws and no tuning, as a user might write it.
USERS_FILE = """
[state]
angle = { range = ["-pi", "pi"], periodic = true }
speed = { range = [-3, 3], saturate = true }
[input]
torque = [-0.3, 0.3]
[define]
energy = "1 + cos(angle) + speed**2 / 2"
[flow]
angle = "speed"
speed = "sin(angle) - 0.02 * speed + torque"
[timing]
period = 0.01
duration = 1
[task]
lyapunov = "1.9 - energy"
goal = "energy >= 1.9"
start = { angle = "pi", speed = 0 }
[actions]
pump = { torque = "0.3 if speed >= 0 else -0.3" }
gently = { torque = "0.2 if speed >= 0 else -0.2" }
left = { torque = -0.3 }
right = { torque = 0.3 }
"""


@numba.njit
def swing(theta, omega, action):
    """One action of pendulum-mixed: the state, the cost, and whether it reached the goal."""
    torque = U_MAX / 2 if action == 1 else U_MAX
    balance = math.asin(torque)
    band = (balance - math.asin(torque / 2)) / 2
    for sample in range(100):
        side = (-1.0, 1.0)[action - 2] if action > 1 else 1.0 if omega > 0 or (omega == 0 and theta >= 0) else -1.0
        near = min(abs(side * theta + math.pi - balance), abs(side * theta + balance)) <= band
        u = side * torque * (0.5 if action < 2 and 0 < side * omega <= 0.1 and near else 1.0)
        a1 = math.sin(theta) + u
        a2 = math.sin(theta + H / 2 * omega) + u
        a3 = math.sin(theta + H / 2 * (omega + H / 2 * a1)) + u
        a4 = math.sin(theta + H * (omega + H / 2 * a2)) + u
        theta, omega = theta + H * (omega + H / 6 * (a1 + a2 + a3)), omega + H / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
        theta += -2 * math.pi if theta > math.pi else 2 * math.pi if theta < -math.pi else 0.0
        if math.cos(theta) + omega * omega / 2 >= 1:
            way = max(abs(theta) if theta * omega < 0 else 2 * math.pi - abs(theta), TOP)
            return theta, omega, H * (sample + 1) + math.log(math.tan(way / 4) / math.tan(TOP / 4)), True
    return theta, omega, 1.0, False


@numba.njit
def pick(weights, offsets, theta, omega, exploration, tiles):
    for layer in range(LAYERS):
        i = int((theta + math.pi) / (2 * math.pi) * 24 + offsets[layer, 0])
        j = int((omega + 4.01) / 8.02 * 24 + offsets[layer, 1])
        tiles[layer] = (layer * SIDE + i) * SIDE + j
    best, least = 0, np.inf
    forced = np.random.randint(4) if np.random.random() < exploration else -1
    for action in range(4):
        value = 1e-12 * np.random.random()  # Breaks ties.
        for tile in tiles:
            value += weights[tile, action]
        if action == forced or (forced < 0 and value < least):
            best, least = action, value
    return best, least


@numba.njit
def plain_sarsa(trials, seed):
    """The steps taken in one run, and the cost of its last test trial."""
    np.random.seed(seed)
    weights, counts = np.zeros((LAYERS * SIDE * SIDE, 4)), np.zeros((LAYERS * SIDE * SIDE, 4))
    offsets, tiles, actions = (
        np.random.random((LAYERS, 2)),
        np.empty((1000, LAYERS), np.int64),
        np.empty(1000, np.int64),
    )
    steps, total = 0, 0.0
    for trial in range(2 * trials):
        theta, omega, total, exploration = math.pi, 0.0, 0.0, 0.1 * (trial % 2 == 0)
        actions[0], value = pick(weights, offsets, theta, omega, exploration, tiles[0])
        for now in range(999):
            theta, omega, cost, done = swing(theta, omega, actions[now])
            actions[now + 1], ahead = pick(weights, offsets, theta, omega, exploration, tiles[now + 1])
            steps, total, change, value = steps + 1, total + cost, (cost + ahead * (not done) - value) / LAYERS, ahead
            for then in range(now, max(now - 66, -1), -1) if exploration else range(0, 0, 1):
                for tile in tiles[then]:
                    counts[tile, actions[then]] += 1
                    weights[tile, actions[then]] += change / math.sqrt(counts[tile, actions[then]])
                change *= 0.9
            if done:
                break
    return steps, total


def mushroom(steps):
    from mushroom_rl.algorithms.value import SARSALambdaContinuous
    from mushroom_rl.approximators.parametric import LinearApproximator
    from mushroom_rl.core import Core, Environment, MDPInfo
    from mushroom_rl.features import Features
    from mushroom_rl.features.tiles import Tiles
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils.parameters import Parameter
    from mushroom_rl.utils.spaces import Box, Discrete

    class Pendulum(Environment):
        def reset(self, state=None):
            self.state = np.array([math.pi, 0.0])
            return self.state

        def step(self, action):
            *state, cost, done = swing(*self.state, int(action[0]))
            self.state = np.array(state)
            return self.state, -cost, done, {}

    high = np.array([math.pi, 4.01])
    plant = Pendulum(MDPInfo(Box(-high, high), Discrete(4), 1.0, 999))
    features = Features(tilings=Tiles.generate(LAYERS, [24, 24], -high, high))
    shapes = {"input_shape": (features.size,), "output_shape": (4,), "n_actions": 4}
    agent = SARSALambdaContinuous(
        plant.info, EpsGreedy(Parameter(0.1)), LinearApproximator, Parameter(0.01), 0.9, features, shapes
    )
    core, began = Core(agent, plant), time.process_time()
    core.learn(n_steps=steps // 2, n_steps_per_fit=1, quiet=True)
    core.evaluate(n_steps=steps // 2, quiet=True)  # Half of everyone's steps are tests.
    return steps / (time.process_time() - began)


def ours(formulation, runs, trials):
    shield = sa.Shield(sa.verify(formulation).certificate, free_steps=20)
    options = {"shield": shield, "jobs": 1, "algorithm": "sarsa", "step_decay": "updates"}
    sa.train(formulation, 1, **options)
    began = time.process_time()
    steps = sa.train(formulation, trials, runs=runs, **options).steps
    return steps / (time.process_time() - began)


def main():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "own.toml").write_text(USERS_FILE)
        own = sa.load(path)
    plain_sarsa(1, 0)
    began = time.process_time()
    steps = sum(plain_sarsa(2_000, seed)[0] for seed in range(5))
    peers = {"numba loop": steps / (time.process_time() - began)}
    if find_spec("mushroom_rl"):
        peers["MushroomRL"] = mushroom(10_000)
    for name, speed in peers.items():
        print(f"{name:34}{speed:12,.0f} steps/s")
    pendulum = sa.load("pendulum-mixed")
    for name, job in {
        "pendulum-mixed, 30 runs": (pendulum, 30, 2_000),
        "a user's file, 30 runs": (own, 30, 2_000),
        "pendulum-mixed, a single run": (pendulum, 1, 2_000),
    }.items():
        speed = ours(*job)
        print(f"{name:34}{speed:12,.0f} steps/s   " + ", ".join(f"{speed / v:.3g} x {k}" for k, v in peers.items()))


if __name__ == "__main__":
    main()
