"""What a measurement leaves open: near a goal, a jump, a seam or a pole."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Tree
from safeagent.check.rules.handover import gap_in_handover
from safeagent.model import graph as g
from safeagent.shield import Shield, Status

ANGLE = {"range": ["-pi", "pi"], "periodic": True}


def shield_for(task, actions, x=(-2, 2), step="x + u", sensor=0.05, method=sa.verify, **tables):
    tables = {"state": {"x": x}, "input": {"u": [-9, 9]}, "sensor": {"x": sensor}, "step": {"x": step}} | tables
    laws = {name: law if isinstance(law, dict) else {"u": law} for name, law in actions.items()}
    return Shield(method(sa.Formulation(task=task, actions=laws, **tables), timeout=20).certificate)


def test_a_goal_that_ends_at_a_seam_is_not_taken_for_entered_from_its_other_side():
    task = {"lyapunov": "4 - x", "goal": "x >= 2.5", "level": 8}
    shield = shield_for(task, {"go": 0}, x=ANGLE, step="3")
    assert shield.start([3.0]).done
    assert not shield.start([3.13]).done  # The truth may be -3.13, a whole turn from the goal.


def test_a_goal_that_spans_a_seam_is_entered_there():
    shield = shield_for({"lyapunov": "4 - abs(x)", "goal": "abs(x) >= 2.5", "level": 4}, {"go": 0}, x=ANGLE, step="3")
    assert shield.start([3.13]).done and shield.start([-3.13]).done


def test_a_safe_state_that_is_measured_across_a_seam_is_accepted():
    shield = shield_for({"safe": "x >= 1"}, {"rest": 0}, x=ANGLE, step="2")
    assert shield.certified([[-3.13], [3.13], [-3.0], [0.9]]).tolist() == [True, True, False, False]


def test_the_monitor_is_silent_on_a_map_that_jumps_at_a_seam():
    episode = shield_for({"safe": "x <= 4"}, {"rest": 0}, x=ANGLE, step="x / 2").start([-3.13])
    episode.filter(0)
    episode.observe([3.13 / 2])
    assert not episode.violated


def test_a_certified_state_that_is_measured_across_a_jump_is_accepted():
    task = {"lyapunov": "x**2 if x <= 1 else 9", "level": 2, "start": {"x": 0}}
    shield = shield_for(task, {"rest": 0}, step="x / 2")
    assert shield.certified([[1.04], [1.06]]).tolist() == [True, False]


def test_rounding_alone_excuses_no_jump():
    task = {"lyapunov": "floor(abs(x))", "level": 0.5, "start": {"x": 0}}
    assert shield_for(task, {"rest": 0}, step="0", sensor=0).certified([[0.99], [1]]).tolist() == [True, False]


def test_a_measurement_outside_the_domain_of_a_root_is_accepted():
    task = {"lyapunov": "sqrt(x)", "level": 1, "start": {"x": 0}}
    shield = shield_for(task, {"rest": 0}, x=(0, 2), step="x / 2")
    assert shield.certified([[-0.04], [-0.06], [1.04], [1.06]]).tolist() == [True, False, True, False]


@pytest.mark.parametrize("barrier", ["1 / (1 - x**2)", "1 / (1 - x) + 1 / (1 + x) - 2", "-log(1 - x**2)"])
@pytest.mark.parametrize(("sensor", "edge"), [(0.01, 0.985), (0, 1 - 1e-15)])
def test_a_state_next_to_the_pole_of_a_barrier_is_not_excused(barrier, sensor, edge):
    task = {"lyapunov": barrier, "safe": "abs(x) <= 0.9999999999999999", "level": 2, "start": {"x": 0}}
    shield = shield_for(task, {"rest": 0}, step="0", sensor=sensor)
    assert shield.certified([[0.5], [edge], [-edge]]).tolist() == [True, False, False]


TORN = {"lyapunov": "x + 2", "goal": "x <= 0", "level": 4, "property": "reaches_and_remains"}


def test_a_shield_is_refused_if_near_the_goal_no_action_serves_both_sides():
    # Only one action descends outside the goal, and only the other remains inside it.
    actions, step = {"approach": 1, "hold": 0}, "(x - 0.5 if x > 0 else 1) if u > 0.5 else (-1 if x <= 0 else 2)"
    with pytest.raises(sa.ModelError, match=r"x = .* no action"):
        shield_for(TORN, actions, step=step)
    assert shield_for(TORN, actions, step=step, sensor=0).allowed([[0], [0.01]]).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("scale", [None, -2.0])
def test_the_two_tasks_are_held_against_each_other_cell_by_cell_in_any_axes(scale):
    certificate = shield_for(TORN, {"home": "-(x + 1) / 2", "also": "-(x + 1) / 2"}).certificate

    def edited(cut):
        """Only "home" descends, and it keeps in the goal only on one side of the cut."""
        seek, hold = certificate.tasks
        axes, ends = (None, [-2.0, 2.0]) if scale is None else (np.array([[scale]]), [-4.0, 4.0])
        tree = Tree(*np.array(ends)[:, None], np.int8([0, -1, -1]), np.array([cut * (scale or 1)]))
        keeps = np.array([[False, True], [True, True]])[:: 1 if scale is None else -1]
        seek = replace(seek, cells=replace(seek.cells, keeps=seek.cells.keeps & [True, False]))
        hold = replace(hold, cells=replace(hold.cells, tree=tree, keeps=keeps, axes=axes))
        return seek, hold

    core = certificate.formulation.core
    band = g.le(g.call("abs", core.symbols[0]), Fraction(1, 20))
    assert gap_in_handover(core, *edited(-0.051), band) is None
    assert -0.05 <= gap_in_handover(core, *edited(-0.049), band)[0] <= -0.049


def test_a_shield_is_refused_if_an_action_may_run_on_past_an_unseen_entry():
    arguments = TORN, {"home": "-(x + 1) / 2"}
    with pytest.raises(sa.ModelError, match="synthesize"):
        shield_for(*arguments, timing={"duration": 2})
    assert shield_for(*arguments, timing={"duration": 2}, method=sa.synthesize).step_bound
    assert shield_for(*arguments).step_bound


def test_near_a_goal_that_lies_above_the_level_the_monitor_is_silent():
    task = {"lyapunov": "x**2", "goal": "x >= 1.5", "level": 1, "start": {"x": 0}, "property": "reaches_and_remains"}
    episode = shield_for(task, {"rest": 0}, step="1.51").start([0])
    episode.filter(0)
    episode.observe([1.47])
    assert episode.status is Status.HOLDING and np.all(episode.allowed())


def test_an_action_may_end_out_of_range_where_the_sensor_leaves_the_goal_open():
    task = {"lyapunov": "1 - cos(x)", "goal": "-0.5 < x <= 0.5", "safe": "x >= -0.5"}
    formulation = sa.Formulation(
        state={"x": [0, 1]}, input={"u": [-2, 2]}, sensor={"x": 0.2}, step={"x": "u - 0.02 * x"},
        actions={"back": {"u": -0.2}}, task=task,
    )  # fmt: skip
    episode = sa.Shield(sa.verify(formulation).certificate).start([1.19])
    assert episode.filter([-0.47]).tolist() == [-0.47]
    episode.observe([-0.44])
    assert episode.done and not episode.violated
