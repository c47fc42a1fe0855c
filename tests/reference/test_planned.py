"""What synthesis finds for files with no function or no actions, and the shields that plan, against the interpreter."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import safeagent as sa
from safeagent import budget
from safeagent.certificate import Certificate, Descent
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.synthesis.formulas import Options
from safeagent.prove.synthesis.methods import Methods
from safeagent.prove.tasks import Findings
from safeagent.prove.tube.returning import find_returning
from tests.reference.compare.planned import compare_planning_shield, compare_table_of_plans, planning_shield
from tests.reference.compare.trial import Disagreement, Trial, expect
from tests.reference.compare.verdict import Promise, compare_proved_horizon, compare_proved_task
from tests.reference.generate.formulations import formulation
from tests.reference.generate.routes import directly
from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import precise

LYAPUNOV_KEYS = {"lyapunov", "candidates", "level", "hold", "decay", "distance", "min_drop"}
WALK = {
    "state": {"x": [-2, 6]}, "input": {"u": [-1, 1]}, "step": {"x": "x + u"},
    "actions": {"back": {"u": -1}, "on": {"u": 0.9}}, "task": {"start": {"x": [0, 0.5]}, "goal": "x >= 4"},
}  # fmt: skip


def bare_task(seed):
    """Random tables whose task has no function and no noise, or None."""
    tables = formulation(random.Random(seed), plausible=True)
    task = {key: entry for key, entry in tables.get("task", {}).items() if key not in LYAPUNOV_KEYS}
    if "task" not in tables or "noise" in tables or task.get("property") == "approaches":
        return None
    if any("descend" in action for action in tables.get("actions", {}).values()):
        return None
    return {name: table for name, table in tables.items() if name != "claims"} | {"task": task}


def behind_its_shield(trial, certificate):
    if (shield := planning_shield(trial, certificate)) is not None:
        compare_planning_shield(Promise(trial, certificate), shield)


def by_plans(tables, seed, counts):
    question = directly(None, tables)
    with np.errstate(all="ignore"):
        answer = Methods(question, Options(), Effort(), Findings()).plans()
    if answer is not None:
        trial, certificate = Trial(tables, question, seed, flow.FINE, counts), answer.certificate
        compare_table_of_plans(Promise(trial, sa.check_certificate(certificate).certificate), certificate.tasks[0])
        behind_its_shield(trial, certificate)


def by_an_ellipsoid(tables, seed, counts):
    """Only a part of the goal is kept, so the interpreter is asked no more than that the state returns to it."""
    if "within" in tables["task"]:
        return
    question = directly(None, tables)
    certificate = Certificate(question, tasks=(find_returning(question.core)[0],))
    weaker = tables | {"task": tables["task"] | ({"property": "returns"} if "goal" in tables["task"] else {})}
    behind_its_shield(Trial(weaker, question, seed, flow.FINE, counts), certificate)


def with_designed_laws(tables, seed, counts):
    """The interpreter reads the keys that synthesis adds. It must change nothing else."""
    if "input" not in tables:
        return
    tables = {name: table for name, table in tables.items() if name != "actions"}
    question = directly(None, tables)
    if not (verdict := sa.synthesize(question, jobs=1)):
        return
    certificate, asked, found = verdict.certificate, question.tables(), verdict.certificate.formulation.tables()
    added = {key: entry for key, entry in found["task"].items() if key in LYAPUNOV_KEYS}
    expect(found == asked | {"actions": found["actions"], "task": asked["task"] | added}, "the question has changed")
    designed = tables | {"actions": found["actions"], "task": tables["task"] | added}
    trial = Trial(designed, certificate.formulation, seed, flow.FINE, counts)
    counts["designed"] += 1
    if trial.task.within is not None:
        compare_proved_horizon(trial, certificate)
    elif isinstance(certificate.tasks[0], Descent):
        compare_proved_task(trial, certificate)
    if not trial.task.goes_on:
        behind_its_shield(trial, certificate)


def compared(method, seeds, timeout=None):
    counts = Counter()
    for seed in seeds:
        with suppress(sa.ModelError, Undecided, Refutation, budget.OutOfTime), precise(), budget.limited(timeout):
            if tables := bare_task(seed):
                method(tables, seed, counts)
    return counts


# Each seed gives a task that the method proves at once. Try `compared` on more by hand.
@pytest.mark.parametrize(
    ("method", "seeds"),
    [
        (by_plans, [150, 267, 279, 909]),
        (by_an_ellipsoid, [25, 72, 90, 139, 156, 224]),
        (with_designed_laws, [36, 47, 93, 96, 119]),
    ],
)
def test_random_proofs_and_their_shields_keep_the_promise(method, seeds):
    assert compared(method, seeds)["compared: a run behind a shield that plans"] >= len(seeds)


def test_plans_and_shields_for_another_model_are_noticed():
    question, timed = sa.Formulation(**WALK), WALK | {"task": WALK["task"] | {"within": 9}}
    planned = Methods(question, Options(), Effort(), Findings()).plans().certificate
    in_time = sa.verify(sa.Formulation(**timed), jobs=1).certificate
    with precise():
        trial = Trial(WALK, question, 0, flow.FINE, Counter())
        compare_table_of_plans(Promise(trial, planned), proof := planned.tasks[0])
        with pytest.raises(Disagreement, match="too long"):
            compare_table_of_plans(Promise(trial, planned), replace(proof, top=3))
        behind_its_shield(Trial(timed, None, 0, flow.FINE, Counter()), in_time)
        for task, fault in [({"safe": "x >= -0.4"}, "a fault"), ({"goal": "x >= 5.5"}, "too early|in time")]:
            with pytest.raises(Disagreement, match=fault):
                behind_its_shield(Trial(timed | {"task": timed["task"] | task}, None, 0, flow.FINE, Counter()), in_time)
