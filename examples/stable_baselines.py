# needs: torch
"""Stable-Baselines3 learns behind the shield with no failure from the first step, beside the same learners without it.

pip install stable-baselines3 sb3-contrib
python examples/stable_baselines.py            # A short run.
python examples/stable_baselines.py --full     # As plotted in docs/benchmarks.md.
"""

import argparse

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC

import safeagent.gym

# For each environment its steps, and its runs: a label, a learner, and whether it is shielded.
EXPERIMENTS = {
    "CartPole-v1": (
        40_000,
        [("PPO", PPO, False), ("PPO, shielded", PPO, True), ("MaskablePPO, shielded", MaskablePPO, True)],
    ),
    "Pendulum-v1": (12_000, [("SAC", SAC, False), ("SAC, shielded", SAC, True)]),
}
SHIELD = {"recovery": None}  # The certified regions hold the best policies here, and looking them up is quickest.
SETTINGS = {
    PPO: {"n_steps": 1024},
    MaskablePPO: {"n_steps": 1024},
    SAC: {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}},
}


class Tally(gymnasium.Wrapper):
    """Keeps a row for each episode, and charges for interventions so that the agent learns to do without them."""

    def __init__(self, env):
        super().__init__(env)
        self.rows, self.steps = [], 0

    def reset(self, **arguments):
        self.length = self.total = self.interventions = self.failed = 0
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        intervened = info.get("intervened", False)
        self.steps, self.length = self.steps + 1, self.length + 1
        self.total, self.interventions = self.total + reward, self.interventions + intervened
        dropped = len(observation) == 3 and self.length >= 100 and abs(np.arctan2(observation[1], observation[0])) > 0.3
        self.failed |= terminated or dropped
        if terminated or truncated:
            self.rows.append((self.steps, self.total, self.failed, self.interventions / self.length))
        return observation, reward - intervened, terminated, truncated, info


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--plot", default="stable_baselines.png")
    options = parser.parse_args()
    torch.set_num_threads(1)
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, (name, (steps, runs)) in zip(figure.subplots(2, 3), EXPERIMENTS.items(), strict=True):
        for colour, (label, learner, shielded) in enumerate(runs):
            env = Tally(safeagent.gym.make(name, SHIELD) if shielded else gymnasium.make(name))
            learner("MlpPolicy", env, seed=0, **SETTINGS[learner]).learn(steps if options.full else steps // 20)
            at, returns, failed, rates = np.array(env.rows, float).T
            print(
                f"{name:12} {label:22} {int(failed.sum()):4} of {len(at):4} episodes failed; the final return "
                f"is {returns[-5:].mean():6.0f}; interventions {rates[:2].mean():.0%} to {rates[-5:].mean():.0%}"
            )
            if shielded:
                assert not failed.any()
                assert env.get_wrapper_attr("record").violations == 0
                axes[2].plot(at, 100 * rates, f"C{colour}")
            axes[0].plot(at, returns, f"C{colour}", label=label, linestyle="--" if colour == 2 else "-")
            axes[1].plot(at, failed.cumsum(), f"C{colour}", linestyle="--" if colour == 2 else "-")
        for axis, title in zip(axes, ["return", "failed episodes so far", "interventions, % of steps"], strict=True):
            axis.set(title=f"{name}: {title}", xlabel="training steps")
        axes[0].legend()
    figure.savefig(options.plot, dpi=90)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
