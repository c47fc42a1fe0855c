"""The verifier: each plan that holds has a nearly identical one that does not."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import safeagent as sa
from safeagent.check.realtime.follow import Ending
from safeagent.check.realtime.sensing import SINGLE
from safeagent.check.rules.recovery import CertifiedSet, Verifier, certified_set
from safeagent.model import graph as g
from tests.recovery.models import DOCK, TROLLEY, discs, formulation, sled, trolley

LINE = {
    "state": {"x": [-10, 10]},
    "input": {"u": [-1, 1]},
    "step": {"x": "x + u"},
    "task": {"safe": "x <= 5", "start": {"x": 0}},
    "actions": {"back": {"u": -1}, "on": {"u": 1}},
}
BACK, ON = 0, 1


def box(*values):
    return np.array([np.broadcast_to(value, 2) for value in values], float)


def verifier(model, most=20, **changes):
    """Its target is x <= 0."""
    core = formulation(model, **changes).core
    return Verifier(core, CertifiedSet(g.le(core.symbols[0])), most, 4)


def test_a_plan_ends_as_soon_as_all_of_its_tube_is_in_the_target():
    line = verifier(LINE)
    assert line.verify(box([1.5, 2.5]), [BACK] * 9)[:2] == (Ending.CERTIFIED, 3)
    assert line.verify(box([1.5, 2.5]), [BACK] * 2).ending == Ending.SHORT
    assert verifier(LINE, most=2).verify(box([1.5, 2.5]), [BACK] * 9).ending == Ending.SHORT


def test_a_plan_is_safe_from_every_state_of_the_box_and_at_every_sample():
    line, plan = verifier(LINE), [ON] + [BACK] * 9
    assert line.verify(box([3, 3.99]), plan).verified
    assert not line.verify(box([3, 4.01]), plan).verified
    assert not line.verify(box([3, 5.01]), [BACK] * 9).verified
    assert line.verify(box(4.5), [BACK] * 9, np.array([0.49])).verified
    assert not line.verify(box(4.5), [BACK] * 9, np.array([0.51])).verified


@pytest.mark.parametrize("constant", [False, True])
def test_a_plan_covers_what_is_uncertain(constant):
    uncertain = {"w": {"range": [-0.1, 0.1], "constant": constant}}
    line = verifier(LINE, uncertain=uncertain, step={"x": "x + u + w"})
    assert line.verify(box(2.79), [ON, ON] + [BACK] * 9).verified
    assert not line.verify(box(2.81), [ON, ON] + [BACK] * 9).verified


def test_a_plan_covers_noise_and_the_actuator():
    line = verifier(LINE, noise={"n": {"uniform": [-0.1, 0.1]}}, actuator={"u": 0.1}, step={"x": "x + u + n"})
    assert line.verify(box(3), [BACK] * 9, np.array([1.0])).verified
    assert line.verify(box(3.79), [BACK] * 9, np.array([1.0])).verified
    assert not line.verify(box(3.81), [BACK] * 9, np.array([1.0])).verified


def test_a_queued_input_acts_before_the_plan_does():
    line = verifier(LINE, timing={"delay": 1})
    assert line.verify(box(4.5, 0.49), [BACK] * 9).verified
    assert not line.verify(box(4.5, 0.51), [BACK] * 9).verified


def test_a_law_of_a_plan_reads_the_sensor_and_must_be_offered_and_within_its_limits():
    menu = {"back": {"u": "-x / 4"}, "on": {"u": -1, "when": "x <= 3"}}
    line = verifier(LINE, actions=menu, sensor={"x": 0.1})
    assert line.verify(box(3.89), [BACK, BACK] + [ON] * 9).verified
    assert not line.verify(box(3.91), [BACK, BACK] + [ON] * 9).verified
    assert line.verify(box(2.89), [ON] * 9).verified
    assert not line.verify(box(2.91), [ON] * 9).verified


@pytest.mark.parametrize(("actions", "inputs"), [([2], None), ([BACK, -1], None), ([], [1.01]), ([], [np.nan])])
def test_a_plan_is_made_of_the_menu_and_of_inputs_within_their_limits(actions, inputs):
    with pytest.raises(ValueError, match="of the plan"):
        verifier(LINE).verify(box(0), actions, inputs and np.array(inputs))


@pytest.mark.parametrize(("angle", "verified"), [(1 - 1e-6, True), (1 - 1e-8, False)])
def test_a_law_may_read_an_angle_that_float32_has_rounded_across_its_seam(angle, verified):
    state, law = {"a": {"range": [-1, 1], "periodic": True}}, {"back": {"u": "-0.9 * a"}}
    line = verifier(LINE, state=state, step={"a": angle}, actions=law, task={"start": {"x": 0, "a": 0}})
    assert line.verify(box(0.5, 0), [BACK] * 2).verified
    assert line.verify(box(0.5, 0), [BACK] * 2, rounding=SINGLE).verified == verified


def test_a_plan_stays_in_range():
    line = verifier(LINE, state={"x": [-0.5, 10]})
    assert line.verify(box(0.51), [BACK]).verified
    assert not line.verify(box(0.49), [BACK]).verified


def test_a_flow_is_safe_between_samples():
    """It rises by v**2 / 2 = 0.5, and is back where it began after the first sample."""
    thrown = {
        "state": {"x": [-100, 10], "v": [-20, 20]},
        "input": {"u": [-1, 1]},
        "flow": {"x": "v", "v": "u"},
        "timing": {"period": 2},
        "task": {"safe": "x <= 1", "start": {"x": 0, "v": 0}},
        "actions": {"back": {"u": -1}},
    }
    assert verifier(thrown).verify(box(0.4, 1), [BACK] * 2).verified
    assert not verifier(thrown).verify(box(0.51, 1), [BACK] * 2).verified


def test_a_plan_may_end_in_the_goal_only_if_the_promise_does():
    stays = {"property": "reaches_and_remains"}
    for task, ending in (({}, Ending.ARRIVED), (stays, Ending.FAULT)):
        core = formulation(DOCK, task=task).core
        assert Verifier(core, CertifiedSet(g.le(core.symbols[0])), 20, 1).verify(box(0.85), [BACK]).ending == ending
    core = formulation(DOCK).core
    assert Verifier(core, CertifiedSet(g.le(core.symbols[0])), 20, 1).verify(box(0.95), [BACK]).ending == Ending.SHORT


def of(certificate, most=60):
    core = certificate.formulation.core
    return Verifier(core, certified_set(core, certificate.tasks[0]), most, 1)


def test_the_target_of_a_level_set_is_that_set():
    ellipse = of(trolley())
    assert ellipse.verify(box([-0.021, 0.021], [-0.105, 0.105])).verified
    assert not ellipse.verify(box([-0.0213, 0.0213], [-0.1065, 0.1065])).verified  # Only its corners are outside.


def test_the_target_of_a_returning_proof_is_its_ellipsoid():
    matrix, returns = sled().tasks[0].matrix, of(sled())
    for direction in np.random.default_rng(0).normal(size=(20, 3)):
        edge = direction / np.sqrt(direction @ matrix @ direction)
        assert returns.verify(box(*0.97 * edge)).verified
        assert not returns.verify(box(*1.0001 * edge)).verified


def test_a_plan_needs_a_setpoint_that_was_proved_for():
    robot, obstacles = of(discs()), [0, 0, 1, 1]
    assert robot.verify(box(0.37, 0, 0, 0, *obstacles, 0.361, 0)).verified
    assert not robot.verify(box(0.37, 0, 0, 0, *obstacles, 0.359, 0), [0] * 30).verified
    assert not robot.verify(box(1.85, 0, 0, 0, *obstacles, 1.851, 0), [0] * 30).verified


def test_a_box_passes_for_a_ball_only_if_each_corner_is_in_it():
    names, rng = [f"x{k}" for k in range(6)], np.random.default_rng(1)
    core = sa.Formulation(
        state=dict.fromkeys(names, (-9, 9)), step={x: x for x in names}, task={"start": dict.fromkeys(names, 0)}
    ).core
    signs, passed = np.array(list(itertools.product([-1, 1], repeat=6))), 0
    for _ in range(4):
        matrix = rng.normal(size=(4, 6))
        ball = tuple(g.total((g.const(a).data, x) for a, x in zip(row, core.symbols, strict=True)) for row in matrix)
        test = Verifier(core, CertifiedSet(g.TRUE, ball=ball), 1, 1)
        for centre, radius in zip(rng.normal(size=(25, 6)), rng.random((25, 6)), strict=True):
            corners = np.column_stack([centre - radius, centre + radius])
            furthest = np.linalg.norm((centre + signs * radius) @ matrix.T, axis=1).max()
            assert not test.verify(corners * (1 + 1e-9) / furthest).verified
            passed += test.verify(corners * 0.9 / furthest).verified
    assert passed >= 95


def test_the_target_of_a_table_is_the_cells_that_a_measurement_can_find():
    task = formulation(DOCK, sensor={"x": 0.05}).replace(task={"lyapunov": None, "level": None})
    table = sa.synthesize(task, method="table", jobs=1).certificate.tasks[0]
    low, high = (corner[:, 0] for corner in table.cells.tree.leaves())
    rank = np.where((low > 6) & (high < 8), -1, table.cells.rank)
    holed = replace(table, cells=replace(table.cells, rank=rank))
    test, outcomes = Verifier(task.core, certified_set(task.core, holed), 5, 1), set()
    for a in np.random.default_rng(2).uniform(0.6, 9, 200):
        found = rank[(low <= a + 0.3 + table.cells.slack[0]) & (high >= a - table.cells.slack[0])]
        result = test.verify(box([a, a + 0.3]))
        assert result.value == (max(found.max(), 1) if found.min() >= 0 else np.inf)
        outcomes.add(result.verified)
    assert outcomes == {True, False}


def test_a_failed_tube_says_how_far_the_inputs_must_move():
    core = formulation(TROLLEY).core
    test = Verifier(core, certified_set(core, trolley().tasks[0]), 60, 1)
    assert not test.verify(box(0.99, 0), [0] * 60, np.array([1.0])).verified
    excess, slopes = test.sheet.cuts[:, 0], test.sheet.cuts[:, 1:]
    assert excess.max() == pytest.approx(0.99 + 0.1 * 0.202 - 1, abs=1e-6)
    assert slopes[excess.argmax(), 0] == pytest.approx(0.1 * 0.2 * 2)
