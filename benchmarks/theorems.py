"""Prove and check everything in proofs/, and Theorem 6.1 at other durations. Times are CPU seconds on one thread.

python benchmarks/theorems.py
"""

from pathlib import Path

import numpy as np
from clock import timed

import safeagent as sa
from safeagent.check.rules.chance import chance_of
from safeagent.numeric.simulator import GOAL, scatter
from safeagent.regions import regions_of

PROOFS = Path(__file__).parents[1] / "proofs"


def row(name, formulation):
    verdict, proving = timed(sa.verify, formulation, jobs=1, check=False)
    if not verdict:
        return f"| {name} | {verdict.status} | | {proving:.2g} | | |"
    checking, chance = timed(sa.check_certificate, verdict.certificate, jobs=1)[1], chance_of(verdict.certificate)
    delta, p = f"{verdict.delta:.3g}" if verdict.delta else "", f"{chance.log10_p:.0f}" if chance else ""
    size = len(verdict.certificate.to_bytes()) / 1000
    return f"| {name} | {delta} | {p} | {proving:.2g} | {float(f'{checking:.2g}'):g} | {size:.0f} |"


def least_drop(formulation, count=200_000):
    """An estimate from above: the least that an action lowers L, from random states, if it ends outside the goal."""
    regions = regions_of(formulation)
    states = scatter(formulation.core.states, np.random.default_rng(0), count)
    states = states[regions.certified(states) & ~regions.in_goal(states)]
    ends, _, _, flags = regions.simulator.run(states, np.arange(len(states)) % len(formulation.actions))
    return (regions.height(states) - regions.height(ends))[(flags & GOAL) == 0].min()


def main():
    for name in ("pendulum-mixed", "arm-free"):  # Loads the kernels.
        sa.verify(sa.load(name))
    print("| file | δ | log₁₀ p | prove, s | check, s | kB |\n" + "|---" * 6 + "|")
    for path in sorted([*PROOFS.rglob("*.toml"), *PROOFS.rglob("*.py")]):
        print(row(f"`{path.relative_to(PROOFS)}`", sa.load(path)), flush=True)
    pumps = {duration: sa.load(PROOFS / "theorem-6-1.toml", {"duration": duration}) for duration in (0.25, 1, 2, 4)}
    for duration in (0.25, 2, 4):
        print(row(f"6.1 for {duration} s", pumps[duration]), flush=True)
    print("The least drops in simulation:", {duration: f"{least_drop(pump):.2g}" for duration, pump in pumps.items()})


if __name__ == "__main__":
    main()
