"""Tables whose first cells are carved from a grid, and menus of held inputs."""

import math

import numpy as np
import pytest

import safeagent as sa
from safeagent.prove import schedule
from safeagent.prove.synthesis.menus import held_inputs
from safeagent.prove.synthesis.sliding import sliding_axes

BOAT = sa.Formulation(
    state={"x": [-5, 5], "heading": {"range": ["-pi", "pi"], "periodic": True}, "y": [-4, 4]},
    input={"u": [-1, 1]},
    uncertain={"drift": [-0.05, 0.05]},
    flow={"x": "cos(heading) + drift", "heading": "u", "y": "sin(heading)"},
    timing={"period": 0.5},
    task={"safe": "(x - 1)**2 + y**2 >= 0.5", "start": {"x": -2, "y": 0, "heading": 1.5}},
    actions={"port": {"u": 1}, "starboard": {"u": -1}},
)


@pytest.mark.parametrize(
    ("tables", "axes"),
    [
        ({}, [0, 2]),
        ({"flow": {"y": "sin(heading) + 0.1 * x"}}, [2]),
        ({"actions": {"port": {"u": "1 if y > 0 else 0"}}}, [0]),
        ({"actions": {"port": {"u": 1, "when": "x > 0"}}}, [2]),
        ({"state": {"x": {"range": [-5, 5], "saturate": True}}}, [2]),
    ],
)
def test_a_state_slides_only_if_nothing_reads_it(tables, axes):
    assert sliding_axes(BOAT.replace(**tables).core) == axes


def test_a_boat_is_kept_off_the_rocks_by_few_cells_that_hold_most_of_the_bay(monkeypatch):
    monkeypatch.setattr(schedule, "ROWS_OF_A_GRID", 2 * 10**6)
    verdict = sa.synthesize(BOAT, jobs=1)
    assert verdict.volume > 0.7 * 80 * math.tau and len(verdict.certificate.tasks[0].cells.tree) < 30_000
    shield, rng = sa.Shield(verdict.certificate), np.random.default_rng(0)
    states = rng.uniform([-5, -math.pi, -4], [5, math.pi, 4], (2000, 3))
    x, heading, y = states[shield.certified(states)].T
    for _ in range(40):
        allowed = shield.allowed(np.column_stack([x, heading, y]))
        u, drift = 1 - 2 * (allowed * (1 + rng.random(allowed.shape))).argmax(1), rng.choice([-0.05, 0.05], len(x))
        for _ in range(10):  # The exact arc, in ten parts.
            turned = heading + 0.05 * u
            x, y = x + (np.sin(turned) - np.sin(heading)) / u + 0.05 * drift, y - (np.cos(turned) - np.cos(heading)) / u
            heading = (turned + math.pi) % math.tau - math.pi
            assert ((x - 1) ** 2 + y**2 >= 0.5).all()
        assert (abs(x) <= 5).all() and (abs(y) <= 4).all()


def test_a_bay_too_narrow_to_turn_in_is_not_proved(monkeypatch):
    monkeypatch.setattr(schedule, "ROWS_OF_A_GRID", 10**5)
    narrow = BOAT.replace(state={"y": [-0.4, 0.4]})
    assert sa.synthesize(narrow, jobs=1, method="table").status == "refuted"


def menus_for(inputs, rate):
    formulation = sa.Formulation(state={"x": [-1, 1]}, input=inputs, step={"x": f"x + {rate}"}, task={"goal": "x > 0"})
    return [formulation.replace(**keys).tables()["actions"] for keys in held_inputs(formulation.core)]


def test_a_menu_of_held_inputs_ascends_from_limit_to_limit():
    coarse, fine = menus_for({"u": [-0.1, 0.3]}, "u")
    assert [float(law["u"]) for law in coarse.values()] == [-0.1, 0.1, 0.3]
    assert [float(law["u"]) for law in fine.values()] == [-0.1, 0, 0.1, 0.2, 0.3]


def test_a_held_input_stays_within_a_limit_that_no_decimal_states():
    levels = [float(law["u"]) for law in menus_for({"u": ["-pi", "2/3"]}, "u")[0].values()]
    assert -math.pi < levels[0] < -3.1415 and 0.6666 < levels[-1] < 2 / 3


def test_many_inputs_move_one_at_a_time_and_unbounded_ones_have_no_menu():
    assert [len(menu) for menu in menus_for({"u": {"shape": [2, 2], "range": [-1, 1]}}, "u[1, 0]")] == [9, 17]
    assert menus_for({"u": [0, "inf"]}, "u") == []
