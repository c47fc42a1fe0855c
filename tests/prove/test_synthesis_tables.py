"""Tables, held against plain Python copies of the systems."""

import itertools
import math
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import safeagent as sa

CASES = Path(__file__).parents[1] / "cases"
SIDES = {"left": {"u": -1}, "right": {"u": 1}}
ANGLE = {"range": ["-pi", "pi"], "periodic": True}


def line(step="x + 0.1 * u", **tables):
    usual = {"state": {"x": [-1, 1]}, "input": {"u": [-1, 1]}, "actions": SIDES}
    return sa.Formulation(**usual | ({} if "flow" in tables else {"step": {"x": step}}) | tables)


def wrap(angle):
    return (angle + math.pi) % (2 * math.pi) - math.pi


# Each with its successor under an action's sign u and a disturbance w in [-1, 1], and its goal or the set it holds.
SYSTEMS = {
    "wind": (
        line("x + 0.1 * u + w", uncertain={"w": [-0.04, 0.04]}, task={"goal": "x >= 0.5"}),
        lambda x, u, w: x + 0.1 * u + 0.04 * w,
        lambda x: x >= 0.5,
    ),
    "obstacle beside a seam": (
        line(state={"x": ANGLE}, task={"goal": "abs(x + 1) <= 0.2", "safe": "abs(x) >= 0.3", "start": {"x": 1}}),
        lambda x, u, w: wrap(x + 0.1 * u),
        lambda x: abs(x + 1) <= 0.2,
    ),
    "switching law": (
        line(actions={"away": {"u": "1 if x >= 0 else -1"}}, task={"goal": "abs(x) >= 0.7"}),
        lambda x, u, w: x + (0.1 if x >= 0 else -0.1),
        lambda x: abs(x) >= 0.7,
    ),
    "saturating": (
        line("x + 0.3 * u", state={"x": {"range": [-1, 1], "saturate": True}}, task={"goal": "x >= 0.99"}),
        lambda x, u, w: min(1, max(-1, x + 0.3 * u)),
        lambda x: x >= 0.99,
    ),
    "three steps": (
        line(timing={"duration": 3}, task={"goal": "x >= 0.5"}),
        lambda x, u, w: x + 0.3 * u,
        lambda x: x >= 0.5,
    ),
    "sampled flow": (
        line(flow={"x": "u - x"}, timing={"period": 0.25}, task={"goal": "x >= 0.8"}),
        lambda x, u, w: u + (x - u) * math.exp(-0.25),
        lambda x: x >= 0.8,
    ),
    "unbounded": (
        line(
            "x / 2 + 0.1 * u", state={"x": ["-inf", "inf"]}, task={"goal": "abs(x) <= 0.1", "start": {"x": [-50, 50]}}
        ),
        lambda x, u, w: x / 2 + 0.1 * u,
        lambda x: abs(x) <= 0.1,
    ),
    "sensor": (
        line(sensor={"x": 0.02}, task={"goal": "abs(x) <= 0.2", "property": "reaches_and_remains"}),
        lambda x, u, w: x + 0.1 * u,
        lambda x: abs(x) <= 0.2,
    ),
    "held flow": (
        line(
            flow={"x": "u"}, timing={"period": 0.1}, task={"goal": "abs(x) <= 0.2", "property": "reaches_and_remains"}
        ),
        lambda x, u, w: x + 0.1 * u,
        lambda x: abs(x) <= 0.2,
    ),
    "returns": (
        line("x + 0.2 + 0.1 * u", state={"x": ANGLE}, task={"goal": "abs(x) <= 0.2", "property": "returns"}),
        lambda x, u, w: wrap(x + 0.2 + 0.1 * u),
        lambda x: abs(x) <= 0.2,
    ),
    "every action": (
        line("x + 0.2 + 0.1 * u", task={"goal": "x >= 0.5", "require": "all"}),
        lambda x, u, w: x + 0.2 + 0.1 * u,
        lambda x: x >= 0.5,
    ),
    "offered by turns": (
        line(
            actions={"left": {"u": -1, "when": "x >= 0.1"}, "right": {"u": 1, "when": "x < 0.1"}},
            task={"goal": "abs(x) >= 0.95 or abs(x - 0.2) <= 0.06 or abs(x) <= 0.06"},
        ),
        lambda x, u, w: x + 0.1 * u,
        lambda x: abs(x) >= 0.95 or abs(x - 0.2) <= 0.06 or abs(x) <= 0.06,
    ),
}


def table_for(formulation, **options):
    return sa.synthesize(formulation, **{"method": "table", "jobs": 1, "refine": 0.05} | options)


def lookup(cells, state):
    tree, node = cells.tree, 0
    while tree.axes[node] >= 0:
        node = 2 * tree.ranks[node] + 1 + (state[tree.axes[node]] > tree.cuts[tree.ranks[node]])
    return tree.ranks[node]


@pytest.mark.parametrize("name", SYSTEMS)
def test_each_row_of_a_table_is_true_of_the_system(name):
    (formulation, step, in_goal), rng = SYSTEMS[name], np.random.default_rng(0)
    verdict = table_for(formulation)
    assert verdict
    sa.check_certificate(verdict.certificate, formulation, jobs=1)
    cells, (state,), ends = verdict.certificate.tasks[0].cells, formulation.core.states, 0
    stops, error = formulation.core.promise.ends_at_goal, float(state.sensor)
    for x in rng.uniform(*np.clip(state.box, -50, 50), 600):
        cell = lookup(cells, [x + error * rng.choice([-1, 1])])
        if cells.rank[cell] < 0 or (stops and in_goal(x)) or ("obstacle" in name and abs(x) < 0.3):
            continue
        assert cells.rank[cell] > 0 or in_goal(x)
        for action in np.flatnonzero(cells.keeps[cell]):
            if name != "offered by turns" or action == (x < 0.1):
                y, ends = step(x, 2 * action - 1, rng.choice([-1, 1])), ends + 1
                later = cells.rank[lookup(cells, [y + error * rng.choice([-1, 1])])]
                assert (stops and in_goal(y)) or (0 <= later <= cells.after[cell, action] and abs(y) <= state.box[1])
    assert ends > 100


def test_the_step_bound_is_close_to_the_worst_case():
    assert 25 <= table_for(SYSTEMS["wind"][0]).step_bound <= 30  # 1.5 to go, at 0.06 a step.


def test_on_whole_numbers_the_count_is_the_shortest_path():
    maze = sa.Formulation(
        state={name: {"range": [0, 9], "integer": True} for name in "xy"},
        input={"dx": [-1, 1], "dy": [-1, 1]},
        step={"x": "x + dx", "y": "y + dy"},
        task={"goal": "x == 9 and y == 0", "safe": "x != 5 or y == 9", "start": {"x": 0, "y": 0}},
        actions={f"{dx} {dy}": {"dx": dx, "dy": dy} for dx, dy in [(1, 0), (-1, 0), (0, 1), (0, -1)]},
    )
    verdict = table_for(maze)
    assert verdict.step_bound == 27
    sa.check_certificate(verdict.certificate, maze)


def counts_by_hand(step, safe, goal, kind):
    """For each state of a 9 by 9 grid that is won, the actions that it needs against the worst w in {0, 1}."""
    states = {s for s in itertools.product(range(9), repeat=2) if safe(*s)}

    def leading_into(target):
        return {s for s in states if any(all(step(*s, u, w) in target for w in (0, 1)) for u in (-1, 1))}

    def counts(target):
        found = dict.fromkeys(target, 0)
        for count in range(1, 82):
            found = dict.fromkeys(leading_into(found), count) | found
        return found

    target = states if kind == "remains" else {s for s in states if goal(*s)}
    while kind != "reaches" and target != (
        kept := target & leading_into(counts(target) if kind == "returns" else target)
    ):
        target = kept
    return dict.fromkeys(target, 0) if kind == "remains" else counts(target)


@pytest.mark.parametrize("kind", ["reaches", "remains", "reaches_and_remains", "returns"])
def test_random_games_on_whole_numbers_get_the_verdict_and_the_count_of_a_plain_solver(kind):
    rng, verdicts = np.random.default_rng(1), Counter()
    for _ in range(12):
        a, b, c, d, x0, y0 = map(int, rng.integers(0, 9, 6))
        texts = [f"({a} * x + y + u + {b}) % 9", f"min(max(y + u * ({c} - x) + {d % 2} * w, 0), 8)"]
        texts = [*texts, f"(x + {c} * y) % 7 != {d}", f"x >= {b} and y >= {d}"]
        step, safe, goal = (
            eval(f"lambda {text}")
            for text in ("x, y, u, w: ({}, {})".format(*texts), *(f"x, y: {t}" for t in texts[2:]))
        )
        game = sa.Formulation(
            state={name: {"range": [0, 8], "integer": True} for name in "xy"},
            input={"u": [-1, 1]},
            uncertain={"w": {"range": [0, 1], "integer": True}},
            step=dict(zip("xy", texts, strict=False)),
            task={"property": kind, "safe": texts[2], "start": {"x": x0, "y": y0}}
            | ({} if kind == "remains" else {"goal": texts[3]}),
            actions=SIDES,
        )
        verdict, count = table_for(game), counts_by_hand(step, safe, goal, kind).get((x0, y0))
        verdicts[verdict.status] += 1
        assert verdict.status != ("proved" if count is None else "refuted")
        if verdict:
            sa.check_certificate(verdict.certificate, game, jobs=1)
            assert kind == "remains" or verdict.step_bound >= count
            assert kind == "remains" or d % 2 or verdict.step_bound == count
    assert verdicts["proved"] and verdicts["refuted"]


def test_a_slow_state_behind_a_delay_needs_few_cells():
    room = sa.load(Path(__file__).parents[2] / "examples" / "thermostat.toml")
    verdict, rng = sa.synthesize(room, jobs=1, refine=0), np.random.default_rng(0)
    assert len(verdict.certificate.tasks[0].cells.tree) < 20_000
    sa.check_certificate(verdict.certificate, room, jobs=1)
    shield, states = sa.Shield(verdict.certificate), rng.uniform([14, 0, 0, 0], [26, 1, 1, 1], (200, 4))
    for step in range(verdict.step_bound + 50):
        assert step < verdict.step_bound or (abs(states[:, 0] - 20.5) <= 1.5).all()
        heat = (shield.allowed(states) * (1 + rng.random((200, 2)))).argmax(1)
        final = rng.choice([0, 10], 200) + 40 * states[:, 3]
        states = np.column_stack([final + (states[:, 0] - final) * math.exp(-0.01), heat, states[:, 1:3]])


def test_a_slow_state_that_does_not_matter_is_not_cut_finely():
    rover = line(
        state={"x": [-1, 1], "charge": [0, 1]},
        flow={"x": "0.1 * u", "charge": -0.0001},
        timing={"period": 1},
        task={"goal": "x >= 0.5", "start": {"x": -0.5, "charge": [0.9, 1]}},
    )
    assert len(table_for(rover, refine=0).certificate.tasks[0].cells.tree) < 20_000


def test_invariance_finds_nearly_all_that_can_be_held():
    verdict = table_for(line("2 * x + 0.3 * u", task={"start": {"x": 0.1}}, actions=SIDES | {"rest": {"u": 0}}))
    assert 0.59 < verdict.volume <= 0.6  # Beyond 0.3, 2 x - 0.3 > x.
    sa.check_certificate(verdict.certificate)


def test_a_table_keeps_to_the_level_set_that_is_stated():
    verdict = table_for(line(task={"lyapunov": "x**2", "level": 0.25, "start": {"x": 0}}))
    assert 0.97 < verdict.volume <= 1


def test_a_function_of_the_users_own_gets_the_bound_under_the_best_actions():
    own = line("x + 0.11 + 0.1 * u", task={"goal": "x >= 0.5", "lyapunov": "1 - x", "require": "all"})
    verdict = sa.synthesize(own, jobs=1, refine=0.05)
    assert 8 <= verdict.step_bound <= 10 < 150 <= sa.verify(own).step_bound  # 1.5 to go, at 0.21 or at 0.01.
    sa.check_certificate(verdict.certificate, own)


@pytest.mark.parametrize(
    ("formulation", "lost"),
    [
        (line("2 * x + 0.3 * u", task={"goal": "abs(x) <= 0.1"}), lambda x: abs(x) >= 0.3),
        (line("2 * x + 0.3 * u", task={}), lambda x: abs(x) > 0.3),
        (line(task={"goal": "x >= 0.5", "safe": "abs(x) >= 0.1"}), lambda x: x < 0),
        (line("x / 2 + 0.1 * u + w", uncertain={"w": [-0.1, 0.1]}, task={"goal": "x >= 0.15"}), lambda x: x < 0.3),
        (line(flow={"x": "0.5 * u - x"}, timing={"period": 0.25}, task={"goal": "x >= 0.8"}), lambda x: x < 0.8),
        (line("x + 0.2 + 0.1 * u", task={"goal": "abs(x) <= 0.5", "property": "reaches_and_remains"}), lambda x: True),
        (
            line(flow={"x": "u"}, timing={"period": 0.01}, task={"goal": "x >= 0.5", "safe": "abs(x) >= 0.1"}),
            lambda x: x < 0,
        ),
        (
            line(flow={"x": "4 * x**3 + u / 2"}, task={"goal": "abs(x) <= 0.1", "start": {"x": [0.4, 0.7]}}),
            lambda x: x >= 0.5,
        ),
    ],
    ids=["unstable", "invariance", "wall", "wind", "flow", "cannot stay", "a wall in a flow", "blows up"],
)
def test_a_goal_out_of_reach_is_refuted_at_a_start_that_is_lost(formulation, lost):
    verdict = sa.synthesize(formulation, jobs=1)
    assert verdict.status == "refuted" and "no sequence of the actions" in verdict.reason
    assert lost(verdict.counterexample["x"])


def test_a_level_that_cannot_be_kept_does_not_rule_out_every_function():
    task = {"property": "reaches_and_remains", "goal": "abs(x) <= 1", "start": {"x": 2}}
    settling = sa.Formulation(state={"x": [-2, 2]}, step={"x": "x / 2 + 0.25"}, task=task)
    assert sa.synthesize(settling, jobs=1, method="table", refine=0)
    verdict = sa.synthesize(settling.replace(task={"lyapunov": "x**2", "hold": 0.01}), jobs=1)
    assert "below the stated level" in verdict.reason and "No Lyapunov function" not in verdict.reason


def test_a_goal_that_is_only_just_in_reach_is_not_refuted():
    verdict = table_for(line("x / 2 + 0.25 * u", task={"goal": "x >= 0.4999999999"}), memory=1e6)
    assert verdict.status == "unknown" and "no start was shown to be out of reach" in verdict.reason


def test_an_unsafe_start_and_a_false_claim_are_refuted():
    assert "start is unsafe" in table_for(line(task={"goal": "x >= 0.5", "safe": "x >= 0", "start": {"x": -1}})).reason
    assert "claim" in table_for(line(task={"goal": "x >= 0.5"}, claims=[{"show": "x**2 < 1"}])).reason


def test_under_gaussian_noise_there_is_no_sure_bound():
    task = {"goal": "x >= 0.5", "property": "reaches_by_chance"}
    verdict = table_for(line("x + 0.1 * u + n", noise={"n": {"normal": 0.01}}, task=task))
    assert verdict.certificate.deviations == 4 and verdict.step_bound is None
    sa.check_certificate(verdict.certificate)


@pytest.mark.parametrize(
    ("gain", "method", "status"), [(0.5, "auto", "proved"), (0.5, "table", "unknown"), (0.9, "auto", "unknown")]
)
def test_where_no_table_is_found_the_users_own_function_serves(monkeypatch, gain, method, status):
    """With the higher gain, the level set is not kept."""
    monkeypatch.setattr("safeagent.prove.synthesis.methods.race", lambda *_: None)
    formulation = sa.Formulation(
        state={"x": [-2, 2]},
        uncertain={"w": [-0.2, 0.2]},
        step={"x": f"{gain} * x + w"},
        task={"lyapunov": "x**2", "level": 1, "start": {"x": 0}},
    )
    verdict = sa.synthesize(formulation, method=method, jobs=1)
    assert verdict.status == status
    assert not verdict or (verdict.method, verdict.checked) == ("own function", True)


def test_running_out_of_time_is_unknown():
    assert "Time ran out" in sa.synthesize(SYSTEMS["wind"][0], timeout=1e-9).reason


@cache
def mountain_car():
    return sa.synthesize(sa.load(CASES / "mountain-car.toml"), refine=10)


def test_a_random_agent_behind_a_deadline_drives_the_mountain_car_to_the_flag():
    assert mountain_car().step_bound <= 120
    shield, rng = sa.Shield(mountain_car().certificate, deadline=200), np.random.default_rng(0)
    x, v = rng.uniform(-0.6, -0.4, 10_000), np.zeros(10_000)
    for step in range(200):
        allowed = shield.allowed(np.column_stack([x, v]), step=step)
        assert allowed.any(1).all()
        push = (allowed * (1 + rng.random(allowed.shape))).argmax(1) - 1
        v = np.clip(v + 0.001 * push - 0.0025 * np.cos(3 * x), -0.07, 0.07)
        x = np.clip(x + v, -1.2, 0.6)
        v = np.where((x <= -1.2) & (v < 0), 0, v)
        x, v = (values[(x < 0.5) | (v < 0)] for values in (x, v))
        if not len(x):
            break
    assert not len(x)


def test_the_pendulum_is_swung_up_within_sixty_steps_and_kept_there():
    tight = sa.load("gym-pendulum").replace(task={"goal": "abs(theta) <= 0.2 and abs(omega) <= 0.5"})
    verdict, rng = sa.synthesize(tight), np.random.default_rng(0)
    assert verdict.step_bound <= 60
    sa.check_certificate(verdict.certificate, tight, jobs=1)
    shield, theta, omega = sa.Shield(verdict.certificate), rng.uniform(-np.pi, np.pi, 2000), rng.uniform(-1, 1, 2000)
    for step in range(120):
        assert step < verdict.step_bound or ((abs(theta) <= 0.2) & (abs(omega) <= 0.5)).all()
        allowed = shield.allowed(np.column_stack([wrap(theta), omega]).astype(np.float32))
        torque = (allowed * (1 + rng.random(allowed.shape))).argmax(1) - 2
        omega = np.clip(omega + 0.75 * np.sin(theta) + 0.15 * torque, -8, 8)
        theta = wrap(theta + 0.05 * omega)


def test_the_pendulum_is_held_on_nearly_all_of_the_true_area():
    task = {"goal": None, "property": None, "safe": "abs(theta) <= 0.3", "start": {"theta": 0, "omega": 0}}
    verdict = sa.synthesize(sa.load("gym-pendulum").replace(task=task))
    grid = np.stack(np.meshgrid(np.linspace(-0.3, 0.3, 401)[1::2], np.linspace(-4, 4, 2001)[1::2]), -1).reshape(-1, 2)
    assert 1.87 <= 4.8 * sa.Shield(verdict.certificate).certified(grid).mean() <= 1.975  # Braking holds 1.97.


def test_the_certificate_does_not_depend_on_the_number_of_threads():
    one, two = (sa.synthesize(sa.load("gym-pendulum"), jobs=jobs, refine=0.1) for jobs in (1, 2))
    assert one.certificate.to_bytes() == two.certificate.to_bytes()
