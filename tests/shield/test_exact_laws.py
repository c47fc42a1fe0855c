"""Laws, `when` and goals beside their jumps, in Python and in C, against Python's own fractions."""

import math
import re
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import safeagent as sa
from safeagent.shield import OutsideRegion, Shield, Status
from safeagent.shield.exact_values import switches_on_inputs
from tests.floating_modes import MODES, in_mode
from tests.shield.test_export_c import build

LAWS = [
    "100 * n // m",
    "ceil(n / m * 100)",
    "(1103515245 * n * n + 12345) % (m + 2147483648)",
    "1 if n / m >= 0.29 else 0",
    "floor(x / 0.1)",
    "x % 0.1",
    "(x + y) // (y + 5)",
    "sign(0.1 * x + 0.2 * y - 0.3)",
    "sign(x * y)",
    "sign(0.3 * x - 0.7 * y)",
    "1 if x > 0.1 else 0",
    "1 if x + y > 1 else 0",
    "1 if x**2 + y**2 <= 1 else 0",
    "1 if max(x, 0.3) * 3 == 0.9 else 0",
    "1 if abs(x - 0.1) / (y - 5) < -0.05 else 0",
    "(x + 1e8)**2 - 1e16",
]
WHOLE = {"range": [1, 2**20], "integer": True}


def exactly(text, **state):
    names = {"floor": math.floor, "ceil": math.ceil, "sign": lambda x: (x > 0) - (x < 0), "F": Fraction}
    text = re.sub(r"\b\d[\d.e]*", lambda number: f'F("{number[0]}")', text)
    return eval(text, names | {name: Fraction(value) for name, value in state.items()})


def still(state, actions, task=None, limits=("-inf", "inf")):
    """A shield for a plant that never moves, so that every law is proved."""
    tables = {"state": state, "input": {"u": list(limits)}, "step": {x: x for x in state}, "task": task or {}}
    actions = {f"law {k}": law if isinstance(law, dict) else {"u": law} for k, law in enumerate(actions)}
    return Shield(sa.verify(sa.Formulation(**tables, actions=actions), jobs=1).certificate)


def law_at(shield, state, action=0):
    episode = shield.start(state)
    assert episode.filter(action) == action
    return episode.inputs[0]


@cache
def menu():
    return still({"x": [-4, 4], "y": [-4, 4], "n": WHOLE, "m": WHOLE}, LAWS)


def awkward(count):
    rng = np.random.default_rng(0)
    reals = rng.choice([*np.arange(-10, 31) / 10, 1e-17, -1e-100, 1, 1, 0, 0.6, 0.8], (count, 2))
    reals = np.where(
        (rng.random(reals.shape) < 0.2) & (reals != 0), np.nextafter(reals, rng.choice([-9, 9], reals.shape)), reals
    )
    wholes = rng.choice([7, 14, 28, 29, 57, 58, 100, 100, 200, 45_001, 2**16 + 1], (count, 2))
    return np.hstack([reals, wholes])


def test_a_law_is_what_exact_arithmetic_gives_and_c_gives_the_same_bits(tmp_path):
    states = awkward(6000)
    actions = np.arange(len(states)) % len(LAWS)
    found = [law_at(menu(), state, int(action)) for state, action in zip(states, actions, strict=True)]
    for state, action, u in zip(states, actions, found, strict=True):
        true = exactly(LAWS[action], **dict(zip("xynm", state, strict=True)))
        assert abs(u - true) <= 1e-12 * (1 + abs(true)) * (true % 1 != 0), (LAWS[action], state)
    assert build(menu(), tmp_path)(0, actions, states)[:, -1].tolist() == found


def test_an_action_is_offered_exactly_where_its_condition_holds(tmp_path):
    tests = ["x <= 0.1", "x > 0.1", "0.1 * x + 0.2 * y == 0.3", "x * y > 0", "100 * n // m == 29", "x + y <= 1"]
    shield = still({"x": [-4, 4], "y": [-4, 4], "n": WHOLE, "m": WHOLE}, [{"u": 0, "when": test} for test in tests])
    states = awkward(1500)
    true = [[exactly(test, **dict(zip("xynm", state, strict=True))) for test in tests] for state in states]
    assert np.any(true, axis=0).all()
    assert shield.allowed(states).tolist() == [shield.allowed(state).tolist() for state in states] == true
    assert (build(shield, tmp_path)(1, 0, states)[:, 3:-1] > 0).tolist() == true


def test_a_sign_is_exact_where_a_product_underflows():
    for x, y in [(5e-324, 0), (-5e-324, 5e-324), (1e-200, -1e-200), (7 * 5e-324, 3 * 5e-324)]:
        for law in ("sign(x * y)", "sign(0.3 * x - 0.7 * y)", "floor(x / 0.1)"):
            assert law_at(menu(), [x, y, 1, 1], LAWS.index(law)) == exactly(law, x=x, y=y)


def test_roots_and_angles_are_exact_beside_their_jumps():
    laws = ["floor(sqrt(n))", "wrap(x)", "sign(sin(x))", "sign(cos(x) - 1)", "sqrt(max(x / 10 - 0.1, 0))"]
    shield = still({"x": [-7, 7], "n": {"range": [0, 2**53], "integer": True}}, laws)
    for n in (0, 48, 49, 94906265**2 - 1, 94906265**2):
        assert law_at(shield, [0, n]) == math.isqrt(n)
    assert law_at(shield, [math.pi, 0], 1) == math.pi  # That double is below π.
    assert law_at(shield, [math.nextafter(math.pi, 4), 0], 1) == pytest.approx(-math.pi)
    assert [law_at(shield, [x, 0], 2) for x in (0, math.pi, 2 * math.pi)] == [0, 1, -1]
    assert law_at(shield, [0, 0], 3) == law_at(shield, [1, 0], 4) == 0
    assert not shield.certified([0, 2**53])  # It may be what became of 2**53 + 1.


def test_what_doubles_cannot_settle_is_refused_unless_the_law_is_continuous_there(tmp_path):
    laws = ["floor(log(n) / log(10))", "n * n * n", "sin(n) - sin(1000) if log(n) > log(1000) else 0"]
    shield = still({"n": WHOLE}, laws)
    assert (law_at(shield, [999]), law_at(shield, [1001]), law_at(shield, [2**17], 1)) == (2, 3, 2**51)
    assert abs(law_at(shield, [1000], 2)) < 1e-14
    for state, action in ([1000], 0), ([2**20 - 1], 1):
        with pytest.raises(OutsideRegion, match="vouch"):
            law_at(shield, state, action)
    assert build(shield, tmp_path)(0, [0, 1], np.array([[1000.0], [2**20 - 1]]))[:, 2].tolist() == [-1, -1]


def test_a_state_that_rounding_put_past_a_wall_gets_the_law_on_that_wall_or_none():
    laws = ["1 if x > 0.1 else 0", "1 if 10 * x >= 1 else 0", "1 if x**2 > 0.01 else 0", {"u": 0, "when": "x <= 0.1"}]
    shield = still({"x": [-1, 1]}, laws, {"safe": "abs(x) <= 0.1"})
    assert Fraction(0.1) > Fraction(1, 10)
    assert (law_at(shield, [0.1], 0), law_at(shield, [0.1], 1), law_at(shield, [0.1], 3)) == (0, 1, 0)
    with pytest.raises(OutsideRegion, match="jump"):
        law_at(shield, [0.1], 2)


def test_a_fallback_outside_the_region_is_exact_on_its_own_jump():
    certificate = still({"x": [-9, 9]}, ["1 if x >= 3 else 0"], {"safe": "abs(x) <= 1"}).certificate
    assert [law_at(Shield(certificate, fallback=0), [x]) for x in (math.nextafter(3, 0), 3)] == [0, 1]


def test_an_input_is_within_its_limits_exactly():
    shield = still({"x": [-1, 1]}, [0.1, -0.1, "clip(x, -0.1, 0.1)"], limits=(-0.1, 0.1))
    for action in range(3):
        assert 0.0999999999999999 < abs(Fraction(law_at(shield, [1], action))) <= Fraction(1, 10)


def test_an_input_is_on_the_side_of_the_plants_own_jump_that_its_law_is_on():
    def shield_for(plant, *laws):
        tables = {"state": {"x": [-9, 9]}, "input": {"u": [-1, 0.9]}, "step": {"x": plant}, "task": {}}
        actions = {f"law {k}": {"u": law} for k, law in enumerate(laws)}
        return Shield(sa.verify(sa.Formulation(**tables, actions=actions), jobs=1).certificate)

    shield = shield_for("floor(10 * u) / 2 + (1 if u > 0.1 else 0)", 0.3, "0.7 * sign(x)", 0.25)
    assert Fraction(0.3) < Fraction(3, 10) and Fraction(0.7) < Fraction(7, 10)
    assert [math.floor(10 * Fraction(law_at(shield, [1], action))) for action in range(3)] == [3, 7, 2]
    assert law_at(shield_for("u if u < 0.9 else 0.9", 0.9), [0]) == pytest.approx(0.9)
    with pytest.raises(OutsideRegion, match="jump"):
        law_at(shield_for("1 if u == 0.3 else 0", 0.3), [0])


def test_a_delayed_input_is_on_the_proved_side_of_the_jump_that_it_will_meet():
    formulation = sa.Formulation(
        state={"x": [-9, 9]},
        input={"u": [-1, 1]},
        step={"x": "x / 2 + (5 if u > 0.1 else 0)"},
        timing={"delay": 1},
        actions={"creep": {"u": "0.1"}},
        task={"safe": "abs(x) <= 1 and u_1 <= 0.1", "start": {"x": 0, "u_1": 0}},
    )
    episode = Shield(sa.verify(formulation, jobs=1).certificate).start([0, 0])
    episode.filter(0)
    assert Fraction(1, 11) < Fraction(episode.inputs[0]) <= Fraction(1, 10) < Fraction(0.1)


@pytest.mark.parametrize(("condition", "count"), [("u - v > 0.1", 1), ("u - v_1 > 0.1", 0), ("u - x > 0.1", 0)])
def test_a_jump_is_decided_by_the_inputs_only_if_they_are_of_one_sample(condition, count):
    formulation = sa.Formulation(
        state={"x": [-9, 9]},
        input={"u": [-1, 1], "v": [-1, 1]},
        step={"x": f"x / 2 + (5 if {condition} else 0)"},
        timing={"delay": 2},
        actions={"idle": {"u": 0, "v": 0}},
        task={"safe": "abs(x) <= 1"},
    )
    assert len(switches_on_inputs(formulation.core)) == count


def test_the_safe_set_and_the_goal_of_whole_numbers_are_exact():
    state = {"n": {"range": [0, 99], "integer": True}, "m": {"range": [100, 100], "integer": True}}
    assert still(state, [0], {"safe": "100 * n // m <= 28"}).certified([[28, 100], [29, 100]]).tolist() == [1, 0]
    task = {"lyapunov": "n", "goal": "100 * n // m <= 28"}
    formulation = sa.Formulation(state=state, step={"n": "n - 1", "m": "m"}, task=task | {"safe": "n >= 0"})
    shield = Shield(sa.verify(formulation, jobs=1).certificate)
    assert (shield.start([28, 100]).done, shield.start([29, 100]).done) == (True, False)


def test_a_goal_that_no_double_is_in_is_entered_once_the_plant_shows_it():
    task = {"lyapunov": "x", "goal": "x == 0.1", "safe": "x >= 0.1"}
    episode = Shield(sa.verify(sa.Formulation(state={"x": [0, 1]}, step={"x": "0.1"}, task=task)).certificate).start(
        [1]
    )
    for done in (False, True):
        episode.filter(0)
        episode.observe([0.1])
        assert (episode.done, episode.perhaps_done) == (done, True)


def test_a_constant_with_no_value_in_a_branch_that_is_never_taken_compiles(tmp_path):
    shield = still({"x": [-1, 1]}, ["log(-1) if x > 20 else -sign(x)"])
    assert build(shield, tmp_path)(0, 0, np.array([[0.5], [0.0]]))[:, -1].tolist() == [-1, 0]


@pytest.mark.parametrize("mode", MODES)
def test_the_answers_are_the_same_in_any_floating_point_mode(mode):
    shield = still({"x": [-1, 1]}, [{"u": "sign(x)", "when": "x > 0"}, {"u": "x / 3", "when": "x <= 0"}])
    tiny, third, proposal = np.array([5e-324]), np.array([-1.0]), np.array([0.25])

    def answers():
        episode = shield.start(tiny)
        found = [shield.allowed(tiny), episode.filter(1), episode.inputs]
        episode.observe(tiny)
        found += [episode.allowed(), episode.filter(proposal), episode.status is Status.CERTIFIED]
        return [*found, law_at(shield, third, 1)]

    usual = answers()
    with in_mode(mode):
        other = answers()
    assert repr(other) == repr(usual)
    assert usual[1] == 0
