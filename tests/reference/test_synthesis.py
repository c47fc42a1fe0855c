"""What `synthesize` proves and refutes of random tasks, against the interpreter's solution of the whole game."""

import random
from collections import Counter

import pytest

import safeagent as sa
from safeagent.prove import schedule
from tests.reference.generate.lattices import to_synthesize
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.game import ARRIVED, Game
from tests.reference.meaning.risk import extremes_of
from tests.reference.meaning.system import System
from tests.reference.meaning.task import Task

TASKS = 60


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    monkeypatch.setattr(schedule, "PATIENCE", 5 * schedule.MILLISECOND)


def compare(tables, method="table"):
    """Returns the status."""
    task, verdict = Task(System(tables)), sa.synthesize(sa.Formulation(**tables), jobs=1, method=method, refine=0)
    start = (a.ZERO,) * len(task.system.states)
    if verdict.status == "refuted":
        values = {name: a.exact(value) for name, value in verdict.counterexample.items()}
        assert tuple(values[x.name] for x in task.system.states) == start
        game = Game(task, start, [{w.name: values[w.name] for w in task.system.uncertain}])
        assert start not in game.winning(), tables
    elif verdict:
        game, shield = Game(task, start, extremes_of(task.system)), sa.Shield(verdict.certificate)
        winning = game.winning()
        assert start in winning and winning[start] <= (verdict.step_bound or 0), tables
        assert not any(shield.certified(list(map(float, x))) for x in set(game.moves) - {ARRIVED, *winning}), tables
    return verdict.status


def test_each_verdict_agrees_with_the_game():
    counts = Counter()
    for seed in range(TASKS):
        try:
            with a.precise():
                counts[compare(to_synthesize(random.Random(seed)))] += 1
        except a.Undecided:  # A run meets the seam of an angle.
            continue
    assert min(counts["proved"], counts["refuted"]) >= TASKS // 8
