"""Riedmiller's neural cart-pole controller: train it, and set it beside pole assignment.

    python examples/neural_cart_pole.py                    # Test from 1,000 unseen starts, on two plants.
    python examples/neural_cart_pole.py --seed 3 --json
    python examples/neural_cart_pole.py --full             # Train fully on the second too, and behind a shield.
    python examples/neural_cart_pole.py --proof loop.toml  # Write the guarded controller, for `safeagent verify`.

Without --json it draws neural_cart_pole.png.
"""

import argparse
import json

import numpy as np
from matplotlib.figure import Figure
from scipy.signal import place_poles

import safeagent as sa
from safeagent.agents.neural.controller import evaluate

PLANT, SAFE = sa.load("cart-pole"), sa.load("cart-pole-safe")
MODIFIED = {"cart": 1.5, "length": 0.75, "tilt": 10}
SHOWN = {"x": 1.0, "v": 0.0, "theta": np.radians(8), "omega": 0.0}


def pole_assignment(plant):
    """The plant under a linear law that was designed for the original plant, and is limited to the same force."""
    lever = 0.5 * (4 / 3 - 0.1 / 1.1)
    a = np.array([[0, 1, 0, 0], [0, 0, -0.05 / 1.1 * 9.8 / lever, 0], [0, 0, 0, 1], [0, 0, 9.8 / lever, 0]])
    b = np.array([[0], [(1 + 0.05 / 1.1 / lever) / 1.1], [0], [-1 / 1.1 / lever]])
    gains = -place_poles(a, b, [-2, -2.5, -3, -3.5]).gain_matrix[0]
    law = " + ".join(f"{gain:.4g} * {state}" for gain, state in zip(gains, plant.states, strict=True))
    return plant.replace(actions={"left": None, "right": None, "linear": {"force": f"clip({law}, -10, 10)"}})


def counts(trials):
    return {
        "successes": int(trials.arrived.sum()),
        "failures": int(trials.failed.sum()),
        "steps": float(trials.steps.mean()),
    }


def report(label, result):
    print(f"{label:46}{result['successes']:5} successes{result['failures']:5} failures{result['steps']:7.1f} steps")


def compare(name, plant, controller, seed, axes):
    """Test both controllers from the same starts, and draw one run of each that goes on past the goal."""
    linear = pole_assignment(plant)
    report(f"{name}, neural", counts(controller.evaluate(seed=seed)))
    report(f"{name}, pole assignment", counts(evaluate(linear, seed=seed)))
    for label, loop in (("neural", controller.to_formulation()), ("pole assignment", linear)):
        run = sa.simulate(loop.replace(task={"goal": None}), start=SHOWN, repeat=300)
        axes[0].plot(0.02 * run.times, run.states[:, 0], label=label)
        axes[1].plot(0.02 * run.times, np.degrees(run.states[:, 2]))
    axes[0].set(title=name, ylabel="cart position (m)")
    axes[1].set(xlabel="time (s)", ylabel="pole angle (°)")
    axes[0].legend()


def behind_the_shield(seed):
    shield, plant = sa.Shield(sa.verify(SAFE).certificate), PLANT.define({"offset": 0.5, "tilt": 10})
    for label, guard in (("behind the shield", shield), ("with no shield", None)):
        training = sa.train_neural(plant, seed=seed, shield=guard or False)
        report(f"near starts, {label}", counts(training.controller.evaluate(seed=seed, shield=guard)))
        print(f"    {training.failures:,} failures in {training.trials:,} trials of training")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--proof", metavar="FILE")
    arguments = parser.parse_args()
    seed, plants = arguments.seed, {"original plant": PLANT, "modified plant": PLANT.define(MODIFIED)}
    training = sa.train_neural(PLANT, seed=seed, shield=False)
    if arguments.proof:
        training.controller.to_formulation(SAFE, guard=0.8).save(arguments.proof)
    if arguments.json:
        effort = {"seconds": training.seconds, "training_failures": int(training.failures)}
        print(json.dumps(counts(training.controller.evaluate(seed=seed)) | effort))
        return
    brief = {} if arguments.full else {"steps": 600_000, "rounds": 8, "validation": 256}
    controllers = (
        training.controller,
        sa.train_neural(plants["modified plant"], seed=seed, shield=False, **brief).controller,
    )
    figure = Figure(figsize=(11, 5), layout="constrained")
    columns = figure.subplots(2, 2, sharex=True).T
    for (name, plant), controller, axes in zip(plants.items(), controllers, columns, strict=True):
        compare(name, plant, controller, seed, axes)
    figure.savefig("neural_cart_pole.png")
    if arguments.full:
        behind_the_shield(seed)


if __name__ == "__main__":
    main()
