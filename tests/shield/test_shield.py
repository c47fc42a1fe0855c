"""The rule, the monitor and episodes, against what can be worked out by hand."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import safeagent as sa
from safeagent.cli import run
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.numeric.simulator import GOAL, HOLDING, INADMISSIBLE, Simulator
from safeagent.shield import OutsideRegion, Record, Shield, Status, Violation, kernels
from safeagent.shield.error_bound import ErrorBound

CASES = Path(__file__).parents[1] / "cases"
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
WALL = [(2, 1), (2, 2)]


@cache
def proved(name):
    return sa.verify(sa.load(CASES / f"{name}.toml")).certificate


def counter(task, **tables):
    """A whole number from 0 to 9, which goes down, stays or goes up."""
    tables = {
        "state": {"n": {"range": [0, 9], "integer": True}},
        "input": {"u": [-1, 1]},
        "step": {"n": "n + u"},
        "actions": {"down": {"u": -1}, "stay": {"u": 0}, "up": {"u": 1}},
    } | tables
    return sa.Formulation(task=task, **tables)


@cache
def countdown(method="verify"):
    task = {"goal": "n == 0", "start": {"n": 5}} | ({"lyapunov": "n", "level": 9} if method == "verify" else {})
    return getattr(sa, method)(counter(task)).certificate


def dawdle(episode, n):
    """The states of an agent that climbs whenever it may, and otherwise stays."""
    path = [n]
    while not episode.done:
        path.append(path[-1] + int(np.flatnonzero(episode.allowed())[-1]) - 1)
        episode.filter(path[-1] - path[-2] + 1)
        episode.observe(path[-1:])
    return path


def test_a_strict_shield_allows_exactly_the_safe_moves_toward_the_corner():
    strict, free = Shield(proved("grid")), Shield(proved("grid"), free_steps=1)
    for state in {(x, y) for x in range(5) for y in range(5)} - {*WALL, (4, 4)}:
        safe = [min(end) >= 0 and max(end) <= 4 and tuple(end) not in WALL for end in state + MOVES]
        assert strict.allowed(state).tolist() == (safe & (MOVES.sum(axis=1) > 0)).tolist()
        assert free.allowed(state).tolist() == safe
        assert free.allowed(state, step=1).tolist() == strict.allowed(state).tolist()


def test_in_the_goal_every_offered_action_is_allowed():
    assert Shield(proved("grid")).allowed({"x": 4, "y": 4}).all()


@pytest.mark.parametrize("method", ["verify", "synthesize"])
@pytest.mark.parametrize(
    ("freedom", "path", "bound"),
    [
        ({}, [5, 4, 3, 2, 1, 0], 5),
        ({"free_steps": 2}, [5, 6, 7, 6, 5, 4, 3, 2, 1, 0], 11),
        ({"budget": 3}, [5, 6, 6, 5, 4, 3, 2, 1, 0], 8),
        ({"deadline": 8}, [5, 6, 6, 5, 4, 3, 2, 1, 0], 8),
        ({"deadline": 7, "free_steps": 4}, [5, 6, 5, 4, 3, 2, 1, 0], 7),
        ({"free_steps": 1, "budget": 1}, [5, 6, 6, 5, 4, 3, 2, 1, 0], 11),
    ],
)
def test_each_freedom_is_granted_in_full_and_no_further(method, freedom, path, bound):
    shield = Shield(countdown(method), **freedom)
    assert dawdle(shield.start([5]), 5) == path
    assert shield.step_bound == bound


def test_descent_by_chance_repeats_from_a_seed_and_keeps_theorem_8_2():
    shield, rng = Shield(countdown(), probability=0.8), np.random.default_rng(0)
    assert shield.step_bound is None
    assert dawdle(shield.start([5], rng=3), 5) == dawdle(shield.start([5], rng=3), 5)
    moves = [np.diff(dawdle(shield.start([5], rng), 5)) for _ in range(400)]
    assert np.mean(np.concatenate(moves) < 0) == pytest.approx(0.8, abs=0.03)
    assert shield.chance_late(27) == pytest.approx((1 - 0.8**9) ** 3)
    assert np.mean([len(run) > 27 for run in moves]) <= shield.chance_late(27)


def test_a_deadline_that_cannot_be_kept_is_refused():
    with pytest.raises(sa.ModelError, match="only within 5"):
        Shield(countdown(), deadline=4)
    with pytest.raises(OutsideRegion, match="only within 9"):
        Shield(countdown(), deadline=6).start([9])


@pytest.mark.parametrize(
    "setting",
    [
        {"free_steps": -1},
        {"free_steps": 1.5},
        {"budget": float("nan")},
        {"deadline": 10**400},
        {"probability": 0},
        {"fallback": "sideways"},
        {"on_violation": "ignore"},
        {"tolerance": -1},
    ],
)
def test_a_senseless_setting_is_bad_input(setting):
    with pytest.raises(sa.ModelError):
        Shield(countdown(), **setting)


@pytest.mark.parametrize("state", [[1], 1, [1, 2, 3], "ab", None, {"x": 1}, np.zeros((2, 2, 2))])
def test_a_state_of_the_wrong_shape_is_bad_input(state):
    shield = Shield(proved("grid"))
    for use in (shield.allowed, shield.start):
        with pytest.raises(sa.ModelError, match="x, y"):
            use(state)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "f4", ">f4", "f2", "i8", "i4", "u1", "O"])
def test_a_state_of_any_type_and_layout_is_read_as_its_numbers(dtype):
    shield, state = Shield(proved("grid")), np.array([2, 9, 0], dtype)[::-2]
    for given_state in (state, pickle.loads(pickle.dumps(state))):
        assert shield.start(given_state).state.tolist() == [0, 2]
        assert shield.allowed(given_state).tolist() == shield.allowed(given_state[None])[0].tolist() == [1, 0, 1, 0]


def test_a_certificate_about_another_formulation_is_refused():
    formulation = sa.load(CASES / "grid.toml")
    assert Shield(proved("grid"), formulation=formulation).step_bound == 8
    with pytest.raises(sa.InvalidCertificate, match="another formulation"):
        Shield(proved("grid"), formulation=formulation.replace(step={"x": "x + 2 * dx"}))


def test_cells_that_do_not_fit_are_refused_before_a_kernel_reads_them():
    proof = proved("grid").tasks[0]
    short = replace(proof, cells=replace(proof.cells, keeps=proof.cells.keeps[:, :3]))
    with pytest.raises(sa.InvalidCertificate, match="do not match"):
        Shield(replace(proved("grid"), tasks=(short,))).allowed([0, 0])


@pytest.mark.parametrize(
    ("state", "reason"),
    [([2, 1], "unsafe"), ([0.5, 0], "not whole"), ([5, 0], "ranges"), ([np.nan, 0], "finite"), ([0, np.inf], "finite")],
)
def test_outside_the_region_the_shield_raises_or_applies_the_declared_fallback(state, reason):
    with pytest.raises(OutsideRegion, match=reason):
        Shield(proved("grid")).allowed([[0, 0], state])
    shield = Shield(proved("grid"), fallback="south")
    assert shield.allowed(state).tolist() == [False, False, False, True]
    assert shield.start(state).filter("east") == 3
    assert shield.record.fallbacks == 1


def halving(**tables):
    return sa.Formulation(
        state={"x": [-2, 2]}, step={"x": "x / 2"}, task={"lyapunov": "x**2", "level": 1, "start": {"x": 0}}, **tables
    )


def test_only_rounding_and_declared_sensor_error_are_excused():
    exactly, roughly = (Shield(sa.verify(halving(**t)).certificate) for t in ({}, {"sensor": {"x": 0.01}}))
    assert exactly.certified([[1], [1 + 2e-16], [1 + 1e-11]]).tolist() == [True, True, False]
    assert roughly.certified([[-1.0099], [1.0099], [1.0103]]).tolist() == [True, True, False]


def test_every_certified_state_has_an_action_and_a_batch_gives_the_same_masks():
    shield, rng = Shield(proved("pendulum-mea")), np.random.default_rng(0)
    states = rng.uniform([-20, -2.5], [20, 2.5], (20_000, 2))
    masks = shield.allowed(states)
    assert masks.all()  # Theorem 6.1.
    assert np.array_equal(shield.allowed(states[::-2]), masks[::-2])
    assert not shield.certified([1e300, 0])


def test_an_action_is_allowed_only_where_it_is_offered():
    actions = {"leap": {"u": -1, "when": "n > 4"}, "step": {"u": -1, "when": "n <= 4"}, "up": {"u": 1}}
    formulation = counter({"lyapunov": "n", "goal": "n == 0"}, actions=actions)
    assert Shield(sa.verify(formulation).certificate).allowed([[5], [4], [0]]).tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [0, 1, 1],
    ]
    nothing = Shield.unrestricted(formulation)
    assert nothing.allowed([[50], [4]]).tolist() == [[1, 0, 1], [0, 1, 1]]
    assert nothing.step_bound is None


@pytest.mark.parametrize("gap", ["0.1 * n - 0.3", "max(0.1 * n, 0.2) - 0.3", "abs(0.1 * n - 0.2) - 0.1"])
def test_a_guard_on_whole_numbers_is_decided_exactly(gap):
    actions = {"over": {"u": 0, "when": f"{gap} > 0"}, "law": {"u": f"1 if {gap} > 0 else 0"}}
    episode = Shield.unrestricted(counter({}, actions=actions)).start([3])
    assert episode.allowed().tolist() == [False, True]
    episode.filter("law")
    assert episode.inputs.tolist() == [0]
    assert Simulator(episode.shield.formulation.core).run(np.array([3.0]), 1).states.tolist() == [[3]]


@numba.njit
def first_action(tables, memory, state, proposal):
    kernels.observe(tables, memory, state)
    return kernels.act(tables, memory, proposal)


@pytest.mark.parametrize("proposal", [-1, -2, 3, 2**40])
def test_a_kernel_that_proposes_no_action_gets_an_allowed_one(proposal):
    shield = Shield(countdown())
    assert first_action(shield.tables, shield.memory(), np.array([5.0]), proposal) == 0


def test_threads_share_a_fresh_shield():
    states = np.random.default_rng(0).integers(4, size=(2000, 2)).astype(float)
    states = states[Shield(proved("grid")).certified(states)]
    shield = Shield(proved("grid"), budget=0.25)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda state: [shield.allowed(state), shield.start(state).allowed()], states))
    assert np.array_equal(np.swapaxes(alone, 0, 1), [shield.allowed(states)] * 2)


@pytest.mark.parametrize("samples", [0, -1, 1.5, float("nan"), "1"])
def test_a_senseless_count_of_samples_is_bad_input_and_changes_nothing(samples):
    episode = Shield(countdown()).start([5])
    episode.filter("down")
    with pytest.raises(sa.ModelError, match="samples"):
        episode.observe([4], samples)
    assert episode.state.tolist() == [5]


def test_float32_is_excused_whenever_it_first_comes():
    episode = Shield(sa.verify(halving()).certificate).start([0.7])
    episode.filter(0)
    episode.observe(np.float32([0.35]))
    assert not episode.violated


def test_under_a_table_the_monitor_sees_the_goal_left_within_an_action():
    task = {"goal": "n <= 2", "property": "reaches_and_remains"}
    episode = Shield(sa.synthesize(counter(task, timing={"duration": 3})).certificate).start([2])
    episode.filter("stay")
    with pytest.raises(Violation):
        episode.observe([3], samples=2)


def wander(shield, n, steps):
    episode, path = shield.start([n]), [n]
    for _ in range(steps):
        path.append(path[-1] + episode.filter(int(np.flatnonzero(episode.allowed())[-1])) - 1)
        episode.observe(path[-1:])
    return path


@pytest.mark.parametrize("method", ["verify", "synthesize"])
def test_under_reaches_and_remains_no_freedom_leads_out_of_the_goal(method):
    task = {"goal": "n <= 2", "property": "reaches_and_remains"} | ({"lyapunov": "n"} if method == "verify" else {})
    shield = Shield(getattr(sa, method)(counter(task)).certificate, free_steps=100)
    assert wander(shield, 0, 5) == [0, 1, 2, 2, 2, 2]
    assert wander(shield, 3, 2) == [3, 4, 5]
    assert shield.start([1]).status is Status.HOLDING


def test_leaving_a_goal_that_was_to_be_held_is_a_violation():
    task = {"lyapunov": "n", "goal": "n <= 2", "property": "reaches_and_remains"}
    episode = Shield(sa.verify(counter(task, timing={"duration": 2})).certificate).start([2])
    episode.filter("stay")
    with pytest.raises(Violation, match="left the goal"):
        episode.observe([3])


@pytest.mark.parametrize("property", ["reaches", "reaches_and_remains", "returns"])
def test_a_sensor_that_blurs_the_edge_of_the_goal_raises_no_false_alarm(property):
    task = {"lyapunov": "x**2", "goal": "abs(x) <= 0.3", "level": 4, "property": property}
    tables = {"state": {"x": [-2, 2]}, "input": {"u": [-2, 2]}, "sensor": {"x": 0.05}, "step": {"x": "x + u"}}
    actions = {"home": {"u": "-x / 2"}, "out": {"u": 0.1}}
    shield = Shield(sa.verify(sa.Formulation(task=task, actions=actions, **tables)).certificate, budget=0.5)
    rng = np.random.default_rng(0)
    for x in rng.uniform(-2, 2, 60):
        episode, inside = shield.start([x + rng.choice([-0.05, 0.05])]), []
        while len(inside) < 60 and not episode.done:
            inside.append(abs(x) <= 0.3)
            episode.filter("out")
            x += episode.inputs[0]
            episode.observe([x + rng.choice([-0.05, 0.05])])
        assert abs(x) <= 0.3 or any(inside[: shield.step_bound + 1])
        assert property != "reaches_and_remains" or inside == sorted(inside)


def test_under_returns_the_clock_starts_again_in_the_goal():
    certificate = sa.verify(counter({"lyapunov": "n", "goal": "n == 0", "property": "returns"})).certificate
    assert wander(Shield(certificate, free_steps=2), 0, 9) == [0, 1, 2, 1, 0, 1, 2, 1, 0, 1]


@pytest.mark.parametrize(("end", "reason"), [([5], "model can reach"), ([np.nan], "not finite")])
def test_the_monitor_raises_on_a_transition_that_the_model_cannot_make(end, reason):
    shield = Shield(countdown())
    episode = shield.start([5])
    episode.filter("down")
    with pytest.raises(Violation, match=reason) as caught:
        episode.observe(end)
    assert pickle.loads(pickle.dumps(caught.value)).state == [5]
    assert shield.record.violations == 1
    assert episode.step_bound is None
    with pytest.raises(OutsideRegion):
        episode.filter("down")


@pytest.mark.parametrize(("setting", "after"), [({"fallback": "stay"}, 1), ({"on_violation": "continue"}, 0)])
def test_after_a_violation_a_declared_course_is_followed_with_a_warning(setting, after):
    episode = Shield(countdown(), **setting).start([5])
    episode.filter("down")
    with pytest.warns(RuntimeWarning, match="neither safety nor the goal"):
        episode.observe([6])
    assert episode.violated
    assert episode.filter("up") == after


def swing(shield, plant, samples, seed):
    """A random agent on a simulated plant, observed after each sample or each whole action."""
    simulator, rng, state = Simulator(plant.core), np.random.default_rng(seed), np.array([np.pi, 0])
    episode = shield.start(state)
    while not episode.done and episode.step < 100:
        action = episode.filter(rng.integers(2))
        outcome = simulator.run(state, action + HOLDING * (episode.status is Status.HOLDING), samples=samples)
        state = outcome.states[0]
        episode.observe(state, samples)
        assert not outcome.flags[0] & INADMISSIBLE
        assert episode.done == bool(outcome.flags[0] & GOAL)
    return episode


@pytest.mark.parametrize("samples", [None, 1])
def test_the_monitor_is_silent_on_the_model_and_trips_on_30_percent_more_gravity(samples):
    shield = Shield(proved("pendulum-mea"))
    for seed in range(3):
        assert 16 <= swing(shield, shield.formulation, samples, seed).step <= 35  # The two laws take 16 s and 30 s.
    with pytest.raises(Violation):
        swing(shield, shield.formulation.replace(flow={"omega": "1.3 * sin(theta) + u"}), samples, 0)


def test_an_action_that_has_started_runs_to_its_end():
    certificate = sa.verify(counter({"lyapunov": "n", "goal": "n == 0"}, timing={"duration": 2})).certificate
    episode = Shield(certificate, free_steps=9).start([5])
    assert episode.filter("up") == 2
    assert episode.inputs.tolist() == [1]
    with pytest.raises(sa.ModelError, match="twice"):
        episode.filter("down")
    episode.observe([6], samples=1)
    assert episode.allowed().tolist() == [False, False, True]
    assert episode.filter("down") == 2
    episode.observe([7], samples=1)
    assert (episode.filter("down"), episode.step) == (0, 2)


def test_a_proof_by_chance_gives_no_bound_and_no_violation():
    task = {"lyapunov": "x", "goal": "x <= 0", "level": 9, "start": {"x": 5}, "property": "reaches_by_chance"}
    tables = {"state": {"x": [-9, 9]}, "noise": {"w": {"normal": 0.1}}, "step": {"x": "x - 1 + w"}}
    shield = Shield(sa.verify(sa.Formulation(task=task, **tables)).certificate)
    episode = shield.start([5])
    episode.filter(0)
    episode.observe([7])
    assert (shield.sure, shield.step_bound, shield.record.violations) == (False, None, 0)


def test_the_log_is_bounded_and_the_counts_are_not():
    shield, record = Shield(countdown()), Record(capacity=2)
    episode = shield.start([5], record=record)
    for n in range(4, -1, -1):
        episode.filter("up")
        episode.observe([n])
    assert (record.episodes, record.steps, record.interventions, shield.record.steps) == (1, 5, 5, 0)
    assert [(e.step, e.state, e.proposed, e.executed) for e in record.log] == [(3, [2], 2, 0), (4, [1], 2, 0)]


def test_a_spawned_worker_gives_the_same_masks_without_proving_again():
    shield, states = Shield(proved("grid"), budget=2), [[0, 0], [1, 1], [3, 4]]
    masks = shield.allowed(states)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(shield.allowed, states).result(), masks)
        assert not pool.submit(eval, "'safeagent.prove' in __import__('sys').modules").result()


def test_an_episode_resumes_from_a_pickle():
    episode = Shield(countdown(), budget=2).start([5])
    episode.filter("up")
    episode.observe([6])
    assert dawdle(pickle.loads(pickle.dumps(episode)), 6) == dawdle(episode, 6) == [6, 5, 4, 3, 2, 1, 0]


X, Y = g.var("x"), g.var("y")
FUNCTIONS = [
    X * Y - X**3,
    g.call("exp", X) / (Y + 3),
    g.call("log", X + 3) + g.call("sqrt", Y + 3),
    g.call("asin", X / 3) * g.call("tanh", Y),
    g.ite(g.lt(X, Y), g.call("sin", X), 2 + g.call("floor", 3 * Y)),
    g.call("cos", g.ONE / (X - Fraction(1, 67))) - g.call("abs", g.ONE / (Y + Fraction(1, 67)) - 2) ** 3,
    g.extreme("min", (g.call("exp", X) - 1) ** 2, Y) * (g.call("floor", X) - Y),
]
numbers = st.fractions(-2, 2, max_denominator=64)
shifts = st.fractions(-1, 1, max_denominator=4)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(FUNCTIONS), numbers, numbers, shifts, shifts)
def test_a_radius_covers_every_point_within_reach(function, x, y, s, t):
    reach = Fraction(1, 8)
    bound = ErrorBound({X: g.const(reach), Y: g.const(reach)})
    moved = g.substitute([function], {X: X + s * reach, Y: Y + t * reach})[0]
    gaps = g.call("abs", moved - function) - bound.radius(function), bound.lowest(function) - moved
    for gap in (*gaps, moved - bound.highest(function)):
        assert exact.bounds(gap, {X: x, Y: y})[0] <= 0


@pytest.mark.parametrize("function", [g.call("log", X), g.ONE / X, g.ONE / -X])
def test_the_bounds_hold_right_beside_a_pole(function):
    bound, point = ErrorBound({X: X / 10}), {X: Fraction(1, 10**80)}
    assert exact.holds(g.all_of(g.le(bound.lowest(function), function), g.le(function, bound.highest(function))), point)


def test_a_start_in_the_goal_that_is_measured_outside_it_meets_any_deadline():
    tables = {"state": {"x": [-1, 10]}, "sensor": {"x": 0.2}, "step": {"x": "x - 0.5"}}
    task = {"lyapunov": "x + 5", "goal": "x <= 0.5", "start": {"x": [0.3, 0.5]}, "level": 13}
    shield = Shield(sa.verify(sa.Formulation(**tables, task=task)).certificate, deadline=5)
    assert shield.start([0.6]).perhaps_done
    with pytest.raises(OutsideRegion, match="deadline"):
        shield.start([5])


@pytest.mark.parametrize("forgery", [{"delta": Fraction(2)}, {"substeps": -1}, {"top": Fraction(1)}, "keeps"])
def test_a_forged_certificate_with_a_correct_checksum_steers_nothing(forgery, tmp_path):
    (proof,), honest = countdown().tasks, countdown()
    if forgery == "keeps":
        forgery = {"cells": replace(proof.cells, keeps=proof.cells.keeps | True, least=np.ones_like(proof.cells.least))}
    replace(honest, tasks=(replace(proof, **forgery),)).save(path := tmp_path / "forged.cert")
    with pytest.raises(sa.InvalidCertificate):
        Shield(sa.Certificate.load(path))
    assert run(["export", str(path), "--c", str(tmp_path)]) != 0
    assert not (tmp_path / "shield.c").exists()


@pytest.mark.parametrize("settings", [{"tolerance": 100}, {"step": 0.1}])
def test_the_settings_that_a_shield_reads_are_part_of_the_match(settings):
    tables = {"state": {"x": [-1, 1]}, "flow": {"x": "-x"}, "task": {"safe": "abs(x) <= 1"}}
    certificate = sa.verify(sa.Formulation(**tables, simulation=settings)).certificate
    with pytest.raises(sa.InvalidCertificate, match="another formulation"):
        Shield(certificate, formulation=sa.Formulation(**tables))


def test_the_settings_rebuild_the_shield():
    shield = Shield(countdown(), free_steps=np.int64(2), budget=np.float32(0.5), fallback="stay", tolerance=0.01)
    again = Shield(countdown(), **json.loads(json.dumps(shield.settings)))
    assert (again.freedom, again.fallback, again.tolerance) == (shield.freedom, 1, 0.01)
