# needs: torch
"""PPO learns to fly a 12-state quadrotor between pillars, with and without a shield. Behind it, it never crashes.

pip install stable-baselines3
python examples/quadrotor_ppo.py            # A short run.
python examples/quadrotor_ppo.py --full     # As plotted in the README: some minutes on one core.

The model, with its wind and its sensor errors, is in quadrotor_in_wind.toml. The proof is only that it can hover.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import safeagent as sa
from safeagent.gym import FormulationEnv, ShieldWrapper

MODEL = sa.load(Path(__file__).with_name("quadrotor_in_wind.toml"))
PILLARS = np.array([[-0.55, -0.7], [0.7, 0.55], [-0.75, 0.75], [0.85, -0.85]])
START, GOAL = np.array([-1.5, -1.5, 1.0]), np.array([1.5, 1.5, 1.5])
SAMPLES, STEPS = 5, 40  # The agent decides at 10 Hz, for 4 s. The shield checks each sample, at 50 Hz.


class Flight(NamedTuple):
    path: np.ndarray
    reward: float
    crashed: bool


class Mission(gymnasium.Wrapper):
    """The agent sets the thrust and the lean, and earns more the nearer it is to the goal. A crash ends its earnings.

    An attitude loop turns the lean into torques. It lies outside the shield, and is trusted no more than the agent.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (8,), float)
    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def __init__(self, env, flights):
        super().__init__(env)
        self.flights = flights

    def reset(self, *, seed=None, options=None):
        start = {"p": START, "v": [0, 0, 0], "roll": 0, "pitch": 0, "yaw": 0, "w": [0, 0, 0]}
        self.seen, info = self.env.reset(seed=seed, options={"state": start | {"pillars": PILLARS, "rest": START}})
        self.path, self.total = [START], 0.0
        return self.seen[:8], info

    def step(self, action):
        thrust, lean = 9.81 + 3 * action[0], [*(0.5 * action[1:]), 0]
        for _ in range(SAMPLES):
            torque = [100, 100, 16] * (lean - self.seen[6:9]) - [16, 16, 7] * self.seen[9:12]
            self.seen, _, crashed, _, info = self.env.step(np.array([thrust, *torque.clip(-80, 80)]))
            self.path.append(self.seen[:3])
            if crashed:
                break
        reward = 0.0 if crashed else 1 - np.linalg.norm(self.seen[:3] - GOAL) / 5
        self.total, timed_out = self.total + reward, len(self.path) > SAMPLES * STEPS
        if crashed or timed_out:
            self.flights.append(Flight(np.array(self.path), self.total, crashed))
        return self.seen[:8], reward, crashed, timed_out, info


def learn(shield, steps):
    """Every flight of one training run."""
    flights = []

    def make():
        env = FormulationEnv(MODEL, continuous=True)
        return Mission(ShieldWrapper(env, shield, parameters={"pillars": PILLARS}) if shield else env, flights)

    envs = VecNormalize(DummyVecEnv([make] * 8), gamma=0.95)
    settings = {"n_steps": 80, "batch_size": 160, "gamma": 0.95, "gae_lambda": 0.9, "learning_rate": 1e-3}
    PPO("MlpPolicy", envs, seed=0, policy_kwargs={"log_std_init": -0.5}, **settings).learn(steps)
    return flights


def draw_room(axes, flights, colour):
    """From above: a sample of the flights, every crash, and the last flight."""
    for flight in flights[:: max(1, len(flights) // 80)]:
        axes.plot(*flight.path.T[:2], colour, alpha=0.25, linewidth=0.7)
    axes.plot(*flights[-1].path.T[:2], "k", linewidth=2, label="the last flight")
    crashes = np.reshape([flight.path[-1] for flight in flights if flight.crashed], (-1, 3))
    axes.plot(*crashes.T[:2], "C3x", markersize=4, label="a crash", clip_on=False, in_layout=False)
    for centre in PILLARS:
        axes.add_patch(Circle(centre, 0.25, color="0.6"))
    axes.plot(*START[:2], "ko", *GOAL[:2], "k*", markersize=12, markerfacecolor="w")
    axes.set(xlim=(-2, 2), ylim=(-2, 2), aspect=1, xticks=[], yticks=[])


def draw(runs, path):
    figure = Figure(figsize=(11.5, 3.9), layout="constrained")
    *rooms, curves = figure.subplots(1, 3)
    for room, colour, (label, flights) in zip(rooms, ["C1", "C0"], runs.items(), strict=True):
        draw_room(room, flights, colour)
        room.set_title(f"{label}: {sum(flight.crashed for flight in flights):,} crashes in {len(flights):,} flights")
        seconds = np.cumsum([len(flight.path) - 1 for flight in flights]) * float(MODEL.core.period)
        window = np.ones(min(25, len(flights)))
        returns = np.convolve([flight.reward for flight in flights], window / len(window), "valid")
        curves.plot(seconds[-len(returns) :] / 60, returns, colour, label=label)
    rooms[1].legend(loc="upper left")
    curves.set(title="Return, mean of 25 flights", xlabel="minutes of flight")
    curves.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--plot", default="quadrotor_ppo.png")
    options = parser.parse_args()
    torch.set_num_threads(1)
    shield, steps = sa.Shield(sa.synthesize(MODEL).certificate), 40_000 if options.full else 640
    runs = {"PPO": learn(None, steps), "PPO, shielded": learn(shield, steps)}
    for label, flights in runs.items():
        crashes, final = sum(flight.crashed for flight in flights), np.mean([flight.reward for flight in flights[-50:]])
        print(f"{label:14} {crashes:4} crashes in {len(flights):4} flights; the last 50 return {final:.1f}")
    assert not any(flight.crashed for flight in runs["PPO, shielded"])
    draw(runs, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
