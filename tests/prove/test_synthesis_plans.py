"""Tables of plans, held against a plain Python copy of a weak pendulum."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import InvalidCertificate
from safeagent.certificate.plans import Plans
from safeagent.check.rules.recovery_log import replay
from safeagent.prove import schedule
from safeagent.prove.effort import Effort
from safeagent.prove.outcomes import Undecided
from safeagent.prove.synthesis import plans
from safeagent.prove.synthesis.formulas import Options
from safeagent.prove.synthesis.methods import Methods
from safeagent.prove.tasks import Findings

SENSOR, GUST = 1e-5, 1e-5
PENDULUM = sa.Formulation(
    state={"a": {"range": ["-pi", "pi"], "periodic": True}, "w": [-4, 4]},
    input={"u": [-1, 1]},
    sensor={"a": SENSOR, "w": SENSOR},
    uncertain={"gust": [-GUST, GUST]},
    define={"speed": "w - 0.5 * sin(a) + 0.05 * u + gust"},
    step={"a": "a + 0.5 * speed", "w": "speed"},
    task={"goal": "cos(a) < -0.5", "safe": "abs(w) <= 3", "start": {"a": [-0.3, 0.3], "w": [-0.3, 0.3]}},
    actions={"left": {"u": -1}, "coast": {"u": 0}, "right": {"u": 1}},
)


def step(a, w, action, gust=0.0):
    w += -0.5 * math.sin(a) + 0.05 * (action - 1) + gust
    return math.remainder(a + 0.5 * w, math.tau), w


def certificate_of(formulation):
    with np.errstate(all="ignore"):
        return Methods(formulation, Options(), Effort(), Findings()).plans().certificate


@pytest.fixture(scope="module")
def gathered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "CELLS_NOT_WORTH_GATHERING", 0)
        patch.setattr(schedule, "STATES_ON_THE_WAY_BACK", 5000)
        return certificate_of(PENDULUM)


def cell_of(proof, state):
    return int(proof.tree.meeting(np.array([state]), np.array([state]))[1][0])


def test_to_follow_the_plans_reaches_the_goal_within_the_rank(gathered):
    sa.check_certificate(sa.Certificate.from_bytes(gathered.to_bytes()), PENDULUM, jobs=1)
    (proof,), rng, lookups = gathered.tasks, np.random.default_rng(0), []
    for a, w in [*rng.uniform(-0.3, 0.3, (200, 2)), (0.3, 0.3), (-0.3, 0.3)]:
        left, looked = gathered.step_bound, 0
        while math.cos(a) >= -0.5:
            cell, looked = cell_of(proof, np.array([a, w]) + SENSOR * rng.choice([-1, 1], 2)), looked + 1
            assert 0 < proof.rank[cell] <= left
            left = proof.rank[cell]
            for action in proof.plan(cell):
                if math.cos(a) >= -0.5:
                    (a, w), left = step(a, w, action, GUST * rng.choice([-1, 1])), left - 1
                    assert abs(w) <= 3
        lookups.append(looked)
    assert max(lookups) > 1  # Some starts were gathered first.


def run_behind(shield, state, agent):
    episode, (a, w), steps = shield.start(state), state, 0
    while math.cos(a) >= -0.5:
        (a, w), steps = step(a, w, episode.filter(agent(w))), steps + 1
        episode.observe([a, w])
    return steps, episode.record.interventions


def test_a_shield_frees_an_agent_that_brakes_until_the_deadline_is_near(gathered):
    deadline = gathered.step_bound + 30
    steps, overruled = run_behind(sa.Shield(gathered, deadline=deadline), [0.3, -0.3], lambda w: 2 * int(w < 0))
    assert deadline - 15 <= steps <= deadline and overruled < steps - 30
    assert run_behind(sa.Shield(gathered), [0.3, -0.3], lambda w: 2 * int(w < 0))[0] <= gathered.step_bound


def test_a_shield_whose_search_finds_nothing_follows_the_plans_of_the_certificate(gathered, tmp_path):
    astray = replace(gathered, tasks=(replace(gathered.tasks[0], guide=(PENDULUM.core.symbols[1] ** 2,)),))
    shield = sa.Shield(astray, deadline=gathered.step_bound)
    with sa.log_plans(shield, tmp_path / "log"):
        for state in np.random.default_rng(0).uniform(-0.3, 0.3, (10, 2)):
            assert run_behind(shield, state, lambda w: 1)[0] <= gathered.step_bound
    assert replay(astray, (tmp_path / "log").read_text().splitlines()).episodes == 10
    assert shield.start([3, 0]).done and shield.record.violations == 0
    with pytest.raises(sa.OutsideRegion):
        shield.start([0.5, 0.5])


def test_a_shield_refuses_a_deadline_or_a_length_that_the_plans_do_not_fit(gathered):
    with pytest.raises(sa.ModelError, match="only within"):
        sa.Shield(gathered, deadline=gathered.step_bound - 1)
    with pytest.raises(sa.ModelError, match="most samples"):
        sa.Shield(gathered, recovery=3)


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def without_plan(proof, cell):
    actions = np.delete(proof.actions, proof.lengths[:cell].sum() + np.arange(proof.lengths[cell]))
    return {"rank": changed(proof.rank, cell, -1), "lengths": changed(proof.lengths, cell, 0), "actions": actions}


FORGERIES = {
    "a start with no plan": (lambda p: without_plan(p, cell_of(p, [0.3, 0.3])), "start is not certified"),
    "too low a top": (lambda p: {"top": p.rank[cell_of(p, [0.3, 0.3])].item() - Fraction(1)}, "above the stated top"),
    "ranks that leave out the rest": (lambda p: {"rank": np.where(p.rank > 0, p.lengths, -1)}, "above the stated rank"),
    "a rank below the plan's length": (lambda p: {"rank": np.minimum(p.rank, 1)}, "does not fit its rank"),
    "plans that only coast": (lambda p: {"actions": np.ones_like(p.actions)}, "may end in a cell"),
    "an action beyond the menu": (lambda p: {"actions": changed(p.actions, 0, 3)}, "not in the menu"),
    "plans cut short": (lambda p: {"actions": p.actions[:-1]}, "do not match their lengths"),
    "empty plans": (lambda p: {"lengths": 0 * p.lengths, "actions": p.actions[:0]}, "does not fit its rank"),
    "no margin for the sensor": (lambda p: {"slack": 0 * p.slack}, "too small a margin"),
    "a larger drop": (lambda p: {"delta": Fraction(2)}, "the bound is wrong"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_table_of_plans_is_rejected(gathered, name):
    forge, message = FORGERIES[name]
    forged = replace(gathered, tasks=(replace(gathered.tasks[0], **forge(gathered.tasks[0])),))
    with pytest.raises(InvalidCertificate, match=message):
        sa.check_certificate(forged, jobs=1)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"task": {"safe": "abs(w) <= 1"}}, "leaves the safe set"),
        ({"task": {"goal": "cos(a) < -0.99"}}, "may end in a cell"),
        ({"task": {"require": "all"}}, "require"),
        ({"task": {"within": 500}}, "only `reaches`"),
        ({"task": {"property": "returns"}}, "only `reaches`"),
        ({"uncertain": {"gust": [-0.02, 0.02]}}, "may end in a cell|leaves the safe set"),
        ({"actions": {"left": {"u": -1, "when": "a > 0"}}}, "is not offered"),
    ],
)
def test_the_plans_do_not_prove_another_task(gathered, tables, message):
    with pytest.raises(InvalidCertificate, match=message):
        sa.check_certificate(replace(gathered, formulation=PENDULUM.replace(**tables)), jobs=1)


def test_no_plans_are_found_where_the_goal_is_out_of_safe_reach():
    too_slow = PENDULUM.replace(task={"safe": "abs(w) <= 1"})  # It would swing back from 1.1 rad.
    with pytest.raises(Undecided, match="No plan"), np.errstate(all="ignore"):
        plans.find_plans(too_slow.core, Effort(), 5 * schedule.SECOND)


def test_a_pole_on_a_cart_is_swung_up_by_plans_along_its_flow():
    cart = sa.Formulation(
        state={"x": [-2.4, 2.4], "v": [-6, 6], "a": {"range": ["-pi", "pi"], "periodic": True}, "w": [-15, 15]},
        input={"u": [-4, 4]},
        flow={"x": "v", "v": "u", "a": "w", "w": "-14.7 * sin(a) - 1.5 * u * cos(a)"},
        timing={"period": 0.1},
        task={"goal": "cos(a) < -0.9 and abs(w) < 3", "start": {name: [-0.02, 0.02] for name in "xvaw"}},
        actions={"left": {"u": -4}, "coast": {"u": 0}, "right": {"u": 4}},
    )
    certificate = certificate_of(cart)
    sa.check_certificate(certificate, cart, jobs=1)
    assert isinstance(certificate.tasks[0], Plans) and certificate.step_bound < 50
