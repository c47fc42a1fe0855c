"""The learning experiments of Perkins (2002), chapters 8 and 9. Each cell is: measured here | the thesis.

    python examples/learning_tables.py               # A few short runs, so the last trials are far from final.
    python examples/learning_tables.py --full 8.2    # 30 runs of full length. All tables take 16 CPU minutes.

As in the thesis there is no shield here: the formulations differ in their actions alone.
"""

import argparse

import numpy as np
from rich.console import Console
from rich.table import Table

import safeagent as sa

PENDULUM = {"algorithm": "sarsa", "step_decay": "updates", "shield": False}
ARM = {"algorithm": "sarsa", "step_decay": "visits", "shield": False}

# For each statistic, the thesis's (learning, test) pair for each formulation in turn.
TABLE_8_2 = {
    "first 10": [25.81, 25.75, 36.24, 81.55, 62.91, 268.9, 264.1, 508.7],
    "last 100": [21.28, 21.03, 21.16, 20.08, 21.78, 19.92, 22.35, 18.94],
    "all": [21.57, 21.33, 22.11, 21.65, 22.48, 22.19, 24.61, 23.11],
    "best": [20.80, 20.80, 19.33, 19.33, 19.33, 19.33, 18.07, 18.47],
    "time-outs": [0, 0, 0, 175, 0, 432, 8, 757],
}
TABLE_8_4 = {
    "first 10": [973.2, 987.9, 979.9, 990.8, 397.6, 305.7],
    "last 100": [349.2, 234.5, 375.1, 262.2, 315.4, 222.1],
    "all": [392.4, 293.3, 442.7, 360.5, 317.6, 223.9],
    "never upright": [3, 592, 9, 1042, 0, 0],
}
TABLE_8_6 = {
    "first 10": [737.5, 1094.1, 437.0, 410.6],
    "last 100": [349.3, 298.3, 343.1, 315.3],
    "all": [361.6, 314.4, 348.1, 321.0],
    "costliest trial": [7866.6, 245254.2, 1966.7, 1965.7],
    "time-outs": [3, 2287, 0, 0],
}
TABLE_8_7 = {
    "first 10": [773.4, 1540.9, 461.6, 428.3],
    "last 100": [370.0, 315.3, 356.2, 328.0],
    "all": [383.6, 335.7, 362.0, 333.7],
    "costliest trial": [8610.4, 245312.7, 5690.2, 3649.4],
    "time-outs": [1, 16, 0, 0],
}
TABLE_9_1 = {  # By length: MEA alone, and the best test trial of each formulation.
    1.0: [19.39, 16.03, 15.80, 16.26],
    1.2: [20.22, 20.96, 20.08, 20.08],
    1.4: [25.37, 25.19, 25.16, 25.16],
    1.6: [31.40, 30.89, 30.85, 30.84],
    1.8: [37.96, 37.04, 36.96, 37.00],
    2.0: [45.43, 43.65, 43.53, 44.31],
    2.2: [53.78, 50.42, 50.38, 51.98],
    2.4: [63.42, 57.27, 56.65, 56.69],
    2.6: [63.61, 64.43, 63.47, 63.15],
    2.8: [71.63, 71.01, 71.12, 71.46],
    3.0: [80.58, 79.66, 79.28, 80.12],
}
TABLE_9_2 = {
    "time-outs": [42451, 29135, 500],
    "total time": [1.86e8, 1.83e8, 1.21e8],
    "costliest learning trial": [999, 309.28, 275.17],
}


def show(title, columns, rows):
    """`rows` maps a label to the measured values and the thesis's."""
    table = Table("", *columns, title=title, box=None, title_justify="left")
    for label, (ours, theirs) in rows.items():
        table.add_row(str(label), *(f"{a:.5g} | {b:.5g}" for a, b in zip(ours, theirs, strict=True)))
    Console(width=150).print(table, "")


def statistics(trials, suite):
    suites = trials.costs.reshape(len(trials.costs), -1, suite).mean(axis=2)
    return {
        "first 10": suites[:, :10].mean(),
        "last 100": suites[:, -100:].mean(),
        "all": suites.mean(),
        "best": suites.min(),
        "costliest trial": trials.costs.max(),
        "time-outs": trials.timed_out.sum(),
        "never upright": (trials.costs > 998.995).sum(),
    }


def chapter_8(title, thesis, formulations, suites, suite, **options):
    """A suite has one trial from each of the `suite` starts."""
    rows = {}
    for number, formulation in enumerate(formulations):
        training = sa.train(formulation, suites * suite, **options)
        for k, kind in enumerate(("learning", "test")):
            ours = statistics(getattr(training, kind), suite)
            rows[f"{formulation.name}, {kind}"] = [ours[s] for s in thesis], [thesis[s][2 * number + k] for s in thesis]
    show(f"{title}: {options['runs']} runs of {suites}", thesis, rows)


def chapter_9(lengths, trials, **options):
    free = sa.load("pendulum-unknown-length")
    # In the thesis LL-E learns nothing in test trials, so those can still time out.
    frozen = free.replace(learning={"ll": free.tables()["learning"]["ll"] | {"in_tests": False}})
    formulations = {
        "torques": (free.replace(actions={"pump": None}), False),
        "torques and MEA": (free, False),
        "those, under LL-E": (frozen, True),
    }
    best, totals = {}, np.zeros((len(formulations), len(lengths), 3))
    for j, length in enumerate(lengths):
        row = [sa.simulate(free.define({"length": length}), "pump").cost]
        for i, (formulation, ll) in enumerate(formulations.values()):
            training = sa.train(formulation, trials, ll=ll, plant={"length": length}, **options)
            learning, test = training.learning.costs, training.test.costs
            totals[i, j] = training.timeouts, learning.sum() + test.sum(), learning.max()
            row.append(test.min())
        best[f"length {length}"] = row, TABLE_9_1[length]
    show(f"Table 9.1, best test trials: {options['runs']} runs of {trials}", ["MEA alone", *formulations], best)
    ours = [totals[..., 0].sum(axis=1), totals[..., 1].sum(axis=1), totals[..., 2].max(axis=1)]
    show("Table 9.2", formulations, {key: (row, TABLE_9_2[key]) for key, row in zip(TABLE_9_2, ours, strict=True)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help="any of 8.2 8.4 8.6 8.7 9.1 9.2; by default all")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    full, known = arguments.full, {"8.2", "8.4", "8.6", "8.7", "9.1", "9.2"}
    if not (wanted := set(arguments.tables) or known) <= known:
        parser.error(f"the tables are {' '.join(sorted(known))}")
    size = {"runs": arguments.runs or (30 if full else 8), "jobs": arguments.jobs}
    if "8.2" in wanted:
        pendulums = [sa.load(f"pendulum-{name}") for name in ("descending", "mixed", "torques", "lqr")]
        chapter_8("Table 8.2", TABLE_8_2, pendulums, 10_000 if full else 200, 1, **PENDULUM, **size)
    for table, thesis, prefix in (("8.6", TABLE_8_6, "arm"), ("8.7", TABLE_8_7, "arm-noisy")):
        if table in wanted:
            arms = [sa.load(f"{prefix}-{name}", {"step": 0.1}) for name in ("free", "descending")]
            chapter_8(f"Table {table}", thesis, arms, 1_000 if full else 20, 9, **ARM, **size)
    if wanted & {"9.1", "9.2"}:
        chapter_9(list(TABLE_9_1) if full else [1.0, 2.0], 2_000 if full else 40, **PENDULUM, **size)
    if "8.4" in wanted:
        pendulums = [sa.load(f"pendulum-noisy-{name}") for name in ("torques", "mixed", "descending")]
        chapter_8("Table 8.4", TABLE_8_4, pendulums, 1_000 if full else 3, 1, **PENDULUM, **size)


if __name__ == "__main__":
    main()
