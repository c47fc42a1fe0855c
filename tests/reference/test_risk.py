"""Verdicts on random tasks with a risk, and their shields, against the interpreter's exact chances."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

import safeagent as sa
from safeagent.prove.risk import schedule
from safeagent.shield import Status
from tests.reference.generate.lattices import with_a_risk
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.risk import ARRIVED, FAILED, Chances
from tests.reference.meaning.system import System
from tests.reference.meaning.task import Task

TASKS = 60
LONG, SHORT = 24, 5  # Samples that stand for no time limit: for the chances, and for every run behind a shield.


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    for name in ("WORK_ON_PROPORTIONS", "WORK_ON_A_TIGHT_BOUND", "MOST_WORK"):
        monkeypatch.setattr(schedule, name, schedule.SECOND // 200)


def failing_behind(shield, chances, start, samples, rng):
    """The chance that an agent fails who proposes at random. Each sequence of draws is an episode."""
    sequences = list(itertools.product(range(len(chances.draws)), repeat=samples))
    states, names, whole = [start] * len(sequences), list(chances.system.actions), chances.system.samples
    run, rows = shield.start_many(np.zeros((len(states), len(start)))), np.arange(len(states))
    for done in range(1, samples + 1):
        if not len(rows := rows[run.statuses[rows] < Status.GOAL]):
            break
        executed, seen = run.filter(np.full(len(states), rng.randrange(len(names))), rows)[0], run.states.copy()
        extreme, ends = rng.randrange(len(chances.extremes)), done % whole == 0 or done == chances.task.within
        for row in rows:
            action = names[executed[row]]
            assert (done - 1) % whole or action in chances.offered(states[row])
            states[row] = chances.after(states[row], action, extreme, sequences[row][done - 1], ends)
        rows = np.array([row for row in rows if states[row] not in (FAILED, ARRIVED)], int)
        seen[rows] = np.array([list(map(float, states[row])) for row in rows]).reshape(-1, len(start))
        run.observe(seen, rows, 1)
    assert not run.violated.any()
    failed = (run.statuses > Status.GOAL) | [state == FAILED for state in states]
    return sum(math.prod(chances.draws[draw][1] for draw in sequences[row]) for row in np.flatnonzero(failed))


def compare(tables, rng):
    """Returns the status, and whether a proved risk is the true one to its three digits."""
    task, verdict = Task(System(tables)), sa.verify(sa.Formulation(**tables), jobs=1)
    chances, start, stated = Chances(task), (a.ZERO,) * len(task.system.states), task.constant("risk")
    samples, limited = int(task.within or LONG), task.within is not None
    least = chances.expected(start, samples, failure=1, time_out=int(limited and "goal" in task.keys))
    if verdict.status == "refuted":
        assert stated < (least if limited else chances.expected(start, samples, failure=1, time_out=1)), tables
    if not verdict:
        return verdict.status, False
    assert least <= a.exact(verdict.risk) <= stated, tables
    if verdict.expected_steps is not None:
        assert chances.expected(start, samples, each_action=1) <= a.exact(verdict.expected_steps), tables
    shield = sa.Shield(verdict.certificate)
    assert failing_behind(shield, chances, start, min(samples, SHORT), rng) <= stated, tables
    return verdict.status, verdict.risk <= 1.01 * float(least)


def test_each_verdict_agrees_with_the_exact_risk_and_its_shield_keeps_to_the_stated_one():
    counts = Counter()
    for seed in range(TASKS):
        try:
            with a.precise():
                status, tight = compare(with_a_risk(rng := random.Random(seed)), rng)
        except a.Undecided:  # A run meets the seam of an angle.
            continue
        counts.update({status: 1, "tight": tight})
    assert min(counts["tight"], counts["refuted"]) >= TASKS // 8
