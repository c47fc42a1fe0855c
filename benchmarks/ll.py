"""How often a random agent reaches the goal behind `LLWrapper`, with the candidates of its tests.

python benchmarks/ll.py
"""

import runpy
from functools import partial
from pathlib import Path

TESTS = runpy.run_path(str(Path(__file__).parents[1] / "tests/ll/test_adaptive.py"))
acrobot, arrivals, mountain_car = TESTS["acrobot"], TESTS["arrivals"], TESTS["mountain_car"]
RUNS = {
    "MountainCar-v0": (mountain_car, 1000, 5),
    "MountainCarContinuous-v0": (partial(mountain_car, name="MountainCarContinuous-v0"), 200, 2),
    "Acrobot-v1": (acrobot, 300, 2),
}


def main():
    print("| environment | episodes | arrivals in the last 100, by seed | in the first 100 |\n" + "|---" * 4 + "|")
    for name, (make, episodes, seeds) in RUNS.items():
        runs = [arrivals(make(), episodes, seed) for seed in range(seeds)]
        last, first = [sum(run[-100:]) for run in runs], [sum(run[:100]) for run in runs]
        print(f"| {name} | {episodes:,} | {last} | {first} |", flush=True)


if __name__ == "__main__":
    main()
