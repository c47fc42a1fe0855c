"""Tables 7.2 and 7.4 of Perkins (2002), beside the values printed there.

    python examples/search_tables.py          # The quick rows.
    python examples/search_tables.py --full   # Every row, also those the thesis left open. Five minutes.

Each cell is: measured here | the thesis. dnc: the search did not complete. A range brackets the optimum.
"""

import math
import sys

import safeagent as sa
from safeagent.numeric.starts import point_starts

FULL = "--full" in sys.argv
DNC = math.inf
PENDULUMS = ["pendulum-descending", "pendulum-mixed", "pendulum-torques", "pendulum-lqr"]
ARMS = ["arm-free", "arm-descending"]

# By duration, then by formulation. The thesis's rows "4" and "3" are what 4.01 and 3.01 give.
PENDULUM_OPTIMA = {
    4.01: (21.70, 21.50, 23.64, 29.33),
    3.01: (21.79, 20.92, 21.22, 19.38),
    2: (21.17, 20.02, 20.13, 19.03),
    1.5: (20.94, 19.74, 19.88, 18.08),
    1: (20.80, DNC, 19.33, 18.07),
}
ARM_OPTIMA = {
    2: (333.8, 333.5),
    1.5: (304.3, 325.3),
    1: (283.1, 303.7),
    0.75: (266.4, 290.9),
    0.5: (DNC, 280.2),
    0.375: (DNC, 277.1),
}

# By formulation, then by depth.
PENDULUM_LOOKAHEAD = {
    "rfds-zero": [(24.19, 24.18, 23.67, 23.11, 22.50), (66.91, 102.87, 100.77, 66.75, 45.25), (DNC,) * 5, (DNC,) * 5],
    "rfds-scaled": [
        (24.19, 22.46, 22.68, 23.11, 21.92),
        (22.97, 20.81, 21.70, 21.96, 20.33),
        (22.91, 20.45, 24.63, 22.13, 20.77),
        (DNC,) * 5,
    ],
    "rfds-rollout": [(21.50, 20.80, 20.80, 20.80, 20.80), (19.51,) * 4 + (19.33,), (19.33,) * 5, (18.07,) * 5],
}
ARM_LOOKAHEAD = {
    "rfds-zero": [(DNC,) * 4, (348.5, 291.5, 282.3, 280.6)],
    "rfds-scaled": [(313.5, 310.1, 301.2, 291.7), (313.7, 313.2, 301.6, 300.0)],
    "rfds-rollout": [(280.9, 287.5, 278.6, 253.7), (287.4, 298.9, 291.4, 280.6)],
}


def row(label, printed, searches, digits):
    """`searches` has, for each formulation, a plan from each of its starts."""

    def number(value):
        return "dnc" if value == DNC else f"{value:.{digits}f}"

    cells = []
    for theirs, plans in zip(printed, searches, strict=True):
        cost, bound = (sum(getattr(plan, key) for plan in plans) / len(plans) for key in ("cost", "lower_bound"))
        bracketed = not label.startswith("rfds") and not all(plan.optimal for plan in plans)
        ours = f"{number(bound)} to {number(cost)}" if bracketed else number(cost)
        cells.append(f"{ours:>7} | {number(theirs):<6}")
    print(f"{label:<22}" + "    ".join(cells), flush=True)


def pendulum_table():
    print("Table 7.2, the pendulum: formulations 1 to 4")
    for algorithm in ("astar", "dfbnb") if FULL else ("astar",):
        for duration, printed in list(PENDULUM_OPTIMA.items())[: None if FULL else 3]:
            if algorithm == "dfbnb":
                printed = (*printed[:2], DNC, DNC)
            plans = [[sa.search(sa.load(name, {"duration": duration}), algorithm)] for name in PENDULUMS]
            row(f"{algorithm} {duration} s", printed, plans, 2)

    formulations = [sa.load(name).replace(simulation={"horizon": 200}) for name in PENDULUMS]
    # The thesis rolls out with laws that formulations 3 and 4 do not offer, and scales a multiple of L.
    to_two = "mea(u_max) if energy < 2 else -sign(omega) * u_max if energy > 2 else 0"
    steering = sa.Formulation(**formulations[3].tables() | {"actions": {"to_two": {"u": to_two}}})
    rollouts = [formulations[0]] * 3 + [steering]
    for algorithm, printed in PENDULUM_LOOKAHEAD.items():
        for depth in range(1, 6 if FULL else 2):
            plans = []
            for formulation, rollout in zip(formulations, rollouts, strict=True):
                options = {"rfds-scaled": {"guide": "(2 - energy) / (2 * u_max)"}, "rfds-rollout": {"rollout": rollout}}
                plans.append([sa.search(formulation, algorithm, depth=depth, **options.get(algorithm, {}))])
            row(f"{algorithm} depth {depth}", [column[depth - 1] for column in printed], plans, 2)


def from_each_start(formulation, algorithm, **options):
    return [sa.search(formulation, algorithm, start=start, **options) for start in point_starts(formulation.core)]


def bracket(formulation):
    """The hardest cell has too many nodes to keep. Its two hardest starts get most of the 1 % left to the mean."""
    gaps = [0.002, 0.1, 0.002, 0.002, 0.01, 0.002, 0.002, 0.002, 0.002]
    starts = zip(point_starts(formulation.core), gaps, strict=True)
    return [sa.search(formulation, "dfbnb", start=start, gap=gap, timeout=3600) for start, gap in starts]


def arm_table():
    print("\nTable 7.4, the arm: formulations 1 and 2, as means over nine starts")
    for duration, printed in list(ARM_OPTIMA.items())[: None if FULL else 2]:
        arms = [sa.load(name, {"duration": duration}) for name in ARMS]
        free = bracket(arms[0]) if duration == 0.375 else from_each_start(arms[0], "uniform-cost")
        plans = [free, from_each_start(arms[1], "uniform-cost")]
        row(f"uniform-cost {duration} s", printed, plans, 1)
        if FULL and duration >= 0.75:
            row(f"dfbnb {duration} s", printed, [from_each_start(arm, "dfbnb") for arm in arms], 1)

    arms = [sa.load(name, {"duration": 0.5}).replace(simulation={"horizon": 50}) for name in ARMS]
    for algorithm, printed in ARM_LOOKAHEAD.items():
        for depth in range(1, 5 if FULL else 2):
            options = {"rollout": "FL1"} if algorithm == "rfds-rollout" else {}
            plans = [from_each_start(arm, algorithm, depth=depth, **options) for arm in arms]
            row(f"{algorithm} depth {depth}", [column[depth - 1] for column in printed], plans, 1)


pendulum_table()
arm_table()
