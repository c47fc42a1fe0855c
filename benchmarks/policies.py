"""Verdicts for trained policies on Gymnasium's environments, each with its check.

    python benchmarks/policies.py FOLDER [NAME ...]

FOLDER holds the ONNX files below, which are not part of this project. Times are CPU time on one core, from the file to
the verdict, once the kernels are compiled.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import safeagent as sa

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "mountain-car-dqn": ("MountainCar-v0", {}),
    "cartpole-ppo": ("CartPole-v1", {}),
    "pendulum-sac": ("Pendulum-v1", {"action": "2 * output", "share": 0.95}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--share", type=float, help="in place of each case's own")
    options = parser.parse_args()
    for name in options.names or CASES:
        environment, settings = CASES[name]
        settings |= {} if options.share is None else {"share": options.share}
        began = time.process_time()
        verdict = sa.verify_policy(options.folder / f"{name}.onnx", environment, options.timeout, jobs=1, **settings)
        print(f"{verdict}\n  Took {time.process_time() - began:.3g} s.", flush=True)


if __name__ == "__main__":
    main()
