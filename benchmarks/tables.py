"""Synthesize tables. Finding each and checking it are timed apart, in CPU seconds on one thread.

    python benchmarks/tables.py [FOLDER] [--only NAME ...] [--refine S] [--peer PYTHON]

FOLDER holds dubins-avoid.toml and acrobot.toml. PYTHON is an interpreter that has hj-reachability.
"""

import subprocess
from pathlib import Path

import numpy as np
from synthesis import CASES, ROOT, TASKS, certified_volume, command_line, print_table

import safeagent as sa


def step_bound(verdict):
    return f"step bound {verdict.step_bound}"


def random_drivers(verdict, episodes=10_000, deadline=200):
    """On a copy of Gymnasium's MountainCar-v0."""
    shield, rng = sa.Shield(verdict.certificate, deadline=deadline), np.random.default_rng(0)
    x, v = rng.uniform(-0.6, -0.4, episodes), np.zeros(episodes)
    for step in range(deadline):
        allowed = shield.allowed(np.column_stack([x, v]), step=step)
        push = (allowed * (1 + rng.random(allowed.shape))).argmax(1) - 1
        v = np.clip(v + 0.001 * push - 0.0025 * np.cos(3 * x), -0.07, 0.07)
        x = np.clip(x + v, -1.2, 0.6)
        v = np.where((x <= -1.2) & (v < 0), 0, v)
        x, v = (values[(x < 0.5) | (v < 0)] for values in (x, v))
    return f"{step_bound(verdict)}; {episodes - len(x):,} of {episodes:,} random episodes arrive by step {deadline}"


def problems(folder):
    """Each problem's name, formulation and measure."""
    yield "mountain-car", sa.load(CASES / "mountain-car.toml"), random_drivers
    pendulum = sa.load("gym-pendulum")
    yield "swing-up", pendulum.replace(task={"goal": "abs(theta) <= 0.2 and abs(omega) <= 0.5"}), step_bound
    hold = {"goal": None, "property": None, "safe": "abs(theta) <= 0.3", "start": {"theta": 0, "omega": 0}}
    yield "hold-upright", pendulum.replace(task=hold), certified_volume
    yield "pendulum-descending", sa.load("pendulum-descending"), step_bound
    for path in (ROOT / "examples" / "thermostat.toml", TASKS / "robot.toml"):
        yield path.stem, sa.load(path), step_bound
    if folder:
        yield "dubins-avoid", sa.load(folder / "dubins-avoid.toml"), certified_volume
        yield "acrobot", sa.load(folder / "acrobot.toml"), step_bound


def warm_up():
    """Load the kernels, on a problem that is not measured."""
    boat = sa.Formulation(
        state={"x": [-6, 6], "y": [-6, 6], "heading": {"range": ["-pi", "pi"], "periodic": True}},
        input={"u": [-2, 2]},
        flow={"x": "cos(heading)", "y": "sin(heading)", "heading": "u"},
        timing={"period": 0.5},
        task={"safe": "(x - 3)**2 + y**2 >= 0.5", "start": {"x": 0, "y": 0, "heading": 0}},
        actions={"port": {"u": 2}, "starboard": {"u": -2}},
    )
    sa.synthesize(boat, jobs=1)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--peer", metavar="PYTHON")
    options = parser.parse_args()
    warm_up()
    print_table(problems, options)
    if options.peer:
        command = [options.peer, Path(__file__).with_name("tables_peer.py")]
        volume, seconds = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
        print(f"| dubins-avoid, by hj-reachability | estimate {volume:.4g} | {seconds:.2f} | | |")


if __name__ == "__main__":
    main()
