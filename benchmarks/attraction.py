"""Regions of attraction of polynomial systems, beside Drake's `RegionOfAttraction` (`pip install drake`).

    python benchmarks/attraction.py [--only NAME ...]

Both have their default options, and one run to warm up. Times are CPU seconds on one thread, ours with the check.
Drake's region is an ellipsoid that converges to the origin. Ours reaches a ball of radius 0.01 around it.
"""

import argparse

import numpy as np
import sympy
from clock import timed
from pydrake.symbolic import Variable
from pydrake.systems.analysis import RegionOfAttraction
from pydrake.systems.primitives import SymbolicVectorSystem
from synthesis import ellipsoid_volume, quadratic

import safeagent as sa

REACH = 5  # Of the ranges, which hold each of Drake's regions.


def van_der_pol(x, y):
    return [-y, x + (x * x - 1) * y]


def pendulum(x, y):
    return [y, -x + x**3 / 6 - x**5 / 120 - y / 2]


def cubic(x, y, z):
    return [-x + y * z * z, -y + x * y, -z]


def third_order_van_der_pol(x, y, z):
    return [-y, -z, -0.915 * x + (1 - 0.915 * x * x) * y - z]


def pendulum_on_a_motor(x, y, z):
    return [y, -x + x**3 / 6 - y / 2 + z, -2 * z - y]


def competing_species(x, y, z, w):
    """Lotka and Volterra's, about the state in which all four live."""
    return [-(1 + a) * (a + b / 2 + c / 5) for a, b, c in ((x, y, z), (y, z, w), (z, w, x), (w, x, y))]


def coupled_van_der_pol(x, y, z, w):
    return [-y, x + (x * x - 1) * y + z / 10, -w, z + (z * z - 1) * w + x / 10]


SYSTEMS = (
    van_der_pol, pendulum, cubic, third_order_van_der_pol, pendulum_on_a_motor, competing_species, coupled_van_der_pol,
)  # fmt: skip


def names_of(field):
    return "xyzw"[: field.__code__.co_argcount]


def ours(field):
    """The volume and the time."""
    states = sympy.symbols(list(names_of(field)))
    square = sum(x**2 for x in states)
    formulation = sa.Formulation(
        state={x: [-REACH, REACH] for x in states},
        flow=dict(zip(states, field(*states), strict=True)),
        task={"goal": square <= 0.01**2, "start": square <= 0.05**2},
    )
    verdict, seconds = timed(sa.synthesize, formulation, jobs=1)
    task = verdict.keys["task"]
    return ellipsoid_volume(quadratic(formulation, task["lyapunov"]), task["level"]), seconds


def drakes(field):
    states = [Variable(name) for name in names_of(field)]
    system = SymbolicVectorSystem(state=states, dynamics=field(*states))
    V, seconds = timed(RegionOfAttraction, system, system.CreateDefaultContext())
    read = list(V.GetVariables())
    P = np.array([[V.Differentiate(a).Differentiate(b).Evaluate() / 2 for a in read] for b in read])
    assert np.linalg.inv(P).diagonal().max() < REACH**2
    return ellipsoid_volume(P, 1), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    only = parser.parse_args().only
    ours(van_der_pol), drakes(van_der_pol)
    print("| system | states | volume | Drake's | seconds | Drake's |\n" + "|---" * 6 + "|")
    for field in SYSTEMS:
        if not only or field.__name__ in only:
            (volume, seconds), (theirs, their_seconds) = ours(field), drakes(field)
            figures = f"{volume:.3g} | {theirs:.3g} | {seconds:.2f} | {their_seconds:.2f}"
            print(f"| {field.__name__} | {len(names_of(field))} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
