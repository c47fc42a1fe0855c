import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import csgraph_from_dense, floyd_warshall

import safeagent as sa
from safeagent.agents.search.cells import cell_heuristic
from safeagent.agents.search.guarantee import ALGORITHMS
from safeagent.agents.search.heuristics import derive
from safeagent.agents.search.space import ModelSpace
from safeagent.cli import run
from safeagent.numeric.simulator import scatter

GRID = str(Path(__file__).parents[1] / "cases" / "grid.toml")
OPTIMAL = [name for name, (_, optimal) in ALGORITHMS.items() if optimal]
SIDE = 6
MOVES = {"east": (1, 0), "west": (-1, 0), "north": (0, 1), "south": (0, -1)}


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def distances(edges, size):
    """Every least cost, by Floyd and Warshall's method, from (from, to, cost) triples."""
    table = np.full((size, size), np.inf)
    for a, b, cost in edges:
        table[a, b] = min(table[a, b], cost)
    return floyd_warshall(csgraph_from_dense(table, null_value=np.inf))


nodes = st.integers(0, 9)


@examples(40)
@given(
    st.lists(st.tuples(nodes, nodes, st.sampled_from([0, 0.1, 1, 1.7, 5])), min_size=10, max_size=40), st.floats(0, 1)
)
def test_every_optimal_algorithm_agrees_with_brute_force_on_a_graph(edges, share):
    least = distances(edges, 10)[:, 9]
    problem = {
        "start": 0,
        "successors": lambda s: [(i, b) for i, (a, b, _) in enumerate(edges) if a == s],
        "goal": lambda s: s == 9,
        "cost": lambda s, i, after: edges[i][2],
    }
    for algorithm in OPTIMAL:
        plan = sa.search(sa.SearchProblem(**problem, lyapunov=lambda s: 9 - s), algorithm)
        assert (plan.cost, plan.lower_bound) == pytest.approx((least[0], least[0]))
        assert plan.optimal == bool(plan) == (least[0] < np.inf)
        assert [edges[i][:2] for i in plan.actions] == list(zip(plan.states, plan.states[1:], strict=False))
        # Admissible, but not consistent.
        informed = sa.SearchProblem(**problem, heuristic=lambda s: min(least[s], 99) * share * (s % 2))
        assert sa.search(informed, algorithm).cost == pytest.approx(least[0])


def maze(walls, **tables):
    return sa.Formulation(
        **{
            "state": {name: {"range": [0, SIDE - 1], "integer": True} for name in "xy"},
            "input": {"dx": [-1, 1], "dy": [-1, 1]},
            "step": {"x": "x + dx", "y": "y + dy"},
            "actions": {name: {"dx": dx, "dy": dy} for name, (dx, dy) in MOVES.items()},
            "task": {
                "lyapunov": "10 - x - y",
                "goal": "x == 5 and y == 5",
                "safe": " and ".join(["x >= 0", *(f"not (x == {x} and y == {y})" for x, y in walls)]),
                "start": {"x": 0, "y": 0},
            },
        }
        | tables
    )


cells = st.tuples(st.integers(0, SIDE - 1), st.integers(0, SIDE - 1))
small = st.integers(0, 3)


@examples(10)
@given(
    st.sets(cells.filter(lambda c: 0 < sum(c) < 10), max_size=9), small, small, st.integers(-9, 9), st.integers(-2, 9)
)
def test_every_optimal_algorithm_agrees_with_brute_force_whatever_heuristic_is_stated(walls, a, b, terminal, boast):
    costs = {"rate": f"0.5 + {a} * x * abs(dy) + (y * {b}) % 4", "terminal": terminal}
    formulation = maze(walls, cost=costs, search={"heuristic": f"{boast} * (5 - x) + 2 * (5 - y)"})
    free = {(x, y) for x in range(SIDE) for y in range(SIDE)} - walls
    edges = [
        (SIDE * x + y, SIDE * (x + dx) + y + dy, 0.5 + a * x * abs(dy) + (y * b) % 4)
        for x, y in free
        for dx, dy in MOVES.values()
        if (x + dx, y + dy) in free
    ]
    least = distances(edges, SIDE**2)[0, -1] + terminal
    runs = [(algorithm, "stated") for algorithm in OPTIMAL] + [("astar", h) for h in ("auto", "lyapunov", "cells")]
    for algorithm, heuristic in runs:
        plan = sa.search(formulation, algorithm, heuristic=heuristic)
        assert (plan.cost, plan.lower_bound, plan.optimal) == (pytest.approx(least), pytest.approx(least), bool(plan))


def brute_force(space, row, depth):
    """The least cost of the plans with at most `depth` actions."""
    rows, costs, least = row[None], np.zeros(1), np.inf
    for _ in range(depth):
        children = space.expand(rows)
        costs = costs[children.parent] + children.cost
        least = min(least, costs[children.goal].min(initial=np.inf))
        rows, costs = children.rows[~children.goal], costs[~children.goal]
    return least


@pytest.mark.parametrize("time", ["step", "sampled", "continuous"])
def test_no_derived_heuristic_overestimates_on_a_circle_with_a_limited_speed(time):
    dynamics = {
        "step": {"step": {"a": "a + 0.5 * w", "w": "w + 0.5 * u"}, "timing": {"duration": 2}},
        "sampled": {"flow": {"a": "w", "w": "u"}, "timing": {"period": 0.1, "duration": 1}},
        "continuous": {"flow": {"a": "w", "w": "u - w / 4"}, "timing": {"duration": 1}, "simulation": {"step": 0.1}},
    }
    formulation = sa.Formulation(
        state={
            "a": {"range": ["-pi", "pi"], "periodic": True},
            "w": {"range": [-2, 2], "saturate": time != "continuous"},
        },
        input={"u": [-1, 1]},
        actions={"left": {"u": -1}, "right": {"u": 1}, "brake": {"u": "-w / 2"}},
        task={"lyapunov": "1 - cos(a - 3)", "goal": "cos(a - 3) >= 0.9"},
        cost={"rate": "1 + u**2 / 2", "sample": "0.01 * w**2", "terminal": "0.3 * w"},
        search={"heuristic": "5 * (1 - cos(a - 3)) + w"},
        **dynamics[time],
    )
    space, derivation = ModelSpace(formulation), derive(formulation)
    rows = scatter(formulation.core.states, np.random.default_rng(0), 150)
    rows = rows[~space.in_goal(rows)]
    least = np.array([brute_force(space, row, 6) for row in rows])
    graph = cell_heuristic(derivation, space.simulator, 5e7, lambda: None)
    for estimate in (
        space.compiled(derivation.lyapunov.expression),
        space.compiled(derivation.stated.expression),
        graph,
    ):
        assert (estimate(rows) <= least + 1e-9).all()
        assert np.corrcoef(estimate(rows), least)[0, 1] > 0.3
    assert graph(rows).mean() > space.compiled(derivation.lyapunov.expression)(rows).mean() or time == "step"


@pytest.mark.parametrize("heuristic", ["a", "9 * floor(abs(a))", "9 if abs(a) > 1 else 0", "log(abs(a) - 1)"])
def test_a_heuristic_that_jumps_or_is_undefined_is_not_proved_from_its_rate(heuristic):
    formulation = sa.Formulation(
        state={"a": {"range": [-3, 3], "periodic": True}},
        flow={"a": "1"},
        timing={"period": 0.1},
        task={"goal": "abs(a) <= 0.2"},
        search={"heuristic": heuristic},
    )
    assert derive(formulation).stated is None


def test_theorem_7_8_gives_the_thesis_heuristic_for_the_pendulum():
    found = derive(sa.load("pendulum-mixed")).lyapunov
    assert 0.98 <= found.scale * 2 * 0.2222 <= 1


@examples(3)
@given(st.sets(st.sampled_from([(1, 1), (3, 1), (1, 4), (4, 3)])), small, st.integers(0, 4))
def test_a_shielded_search_ends_within_the_certificates_bound(walls, toll, freedom):
    # Going back is nearly free, so that an unshielded look-ahead would dither for ever.
    formulation = maze(walls, cost={"rate": f"0.01 if dx + dy < 0 else 1 + {toll} * x * dy"})
    certificate = sa.verify(formulation).certificate
    assert not sa.search(formulation, "rfds-zero", depth=1)
    best = sa.search(formulation).cost
    for setting in ({"free_steps": freedom}, {"budget": freedom}, {"deadline": certificate.step_bound + freedom}):
        shield = sa.Shield(certificate, **setting)
        for algorithm in ALGORITHMS:
            plan = sa.search(shield, algorithm)
            assert plan.guarantee.terminates
            assert best - 1e-9 <= plan.cost < math.inf
            assert len(plan.actions) <= shield.step_bound
            episode = shield.start(plan.states[0])
            for action, state in zip(plan.actions, plan.states[1:], strict=True):
                assert episode.filter(shield.index(action)) == shield.index(action)
                episode.observe(state)


def test_freedom_buys_a_cheaper_plan_and_the_theorems_follow_the_evidence():
    task = maze([]).tables()["task"] | {"start": {"x": 1, "y": 0}, "level": 10}
    formulation = maze([], task=task, cost={"rate": "1 + 9 * min(x, 1) * abs(dy)"})
    certificate = sa.verify(formulation).certificate
    problems = [formulation, certificate, sa.Shield(certificate), sa.Shield(certificate, free_steps=1)]
    plans = [sa.search(problem) for problem in problems]
    assert [plan.cost for plan in plans] == [11, 11, 54, 11]
    assert [plan.guarantee.theorems for plan in plans] == [(), ("7.1", "7.3", "7.5"), ("7.2", "7.4"), ("7.2", "7.4")]
    assert not sa.search(certificate, "rfds-zero").guarantee.terminates
    assert not sa.search(certificate, "rfds-rollout", rollout="west").guarantee.terminates
    assert sa.search(certificate, "rfds-scaled").guarantee.theorems == ("7.1", "7.9")


@pytest.mark.parametrize(
    ("name", "cost"), [("descending", 20.80), ("mixed", 19.33), ("torques", 19.33), ("lqr", 18.07)]
)
def test_the_pendulums_optima_are_found_and_proved(name, cost):
    plan = sa.search(sa.load(f"pendulum-{name}"))
    assert (plan.cost, plan.optimal) == (pytest.approx(cost), True)
    assert (plan.replay().cost, plan.replay().outcome) == (pytest.approx(cost), "goal")


@pytest.mark.parametrize(
    ("algorithm", "options", "costs"),
    [
        ("rfds-zero", {}, [24.19, 24.18, 23.67, 23.11]),
        ("rfds-scaled", {"guide": "(2 - energy) / (2 * u_max)"}, [24.19, 22.46, 22.68, 23.11]),
        ("rfds-rollout", {"rollout": "full"}, [21.50, 20.80, 20.80, 20.80]),
    ],
)
def test_look_ahead_gives_the_costs_of_table_7_2(algorithm, options, costs):
    formulation = sa.load("pendulum-descending")
    found = [sa.search(formulation, algorithm, depth=depth, **options) for depth in (1, 2, 3, 4)]
    assert [plan.cost for plan in found] == pytest.approx(costs)
    assert not any(plan.optimal for plan in found)


def test_look_ahead_acts_step_by_step_as_it_plans():
    formulation = sa.load("pendulum-mixed")
    plan, agent = sa.search(formulation, "rfds-scaled", depth=3), sa.Lookahead(formulation, 3, "scaled")
    assert tuple(formulation.actions[agent.act(state)] for state in plan.states[:-1]) == plan.actions


@pytest.mark.parametrize("algorithm", OPTIMAL)
def test_a_limit_returns_a_plan_and_a_bound_around_the_optimum(algorithm):
    def interrupt(lower, cost, calls=iter(range(150))):  # noqa: B008
        if next(calls, None) is None:
            raise KeyboardInterrupt

    plan = sa.search(sa.load("pendulum-mixed"), algorithm, progress=interrupt)
    assert (plan.stopped, plan.optimal) == ("interrupt", False)
    assert 0 <= plan.lower_bound < 19.33 <= plan.cost + 1e-9 < 25


def test_time_memory_and_gap_each_stop_a_search():
    formulation = sa.load("pendulum-mixed")
    assert sa.search(formulation, timeout=0).stopped == "time"
    plan = sa.search(formulation, "uniform-cost", memory=1e6)
    assert plan.stopped == "memory"
    assert 5 < plan.lower_bound < 19.33 < plan.cost < 25
    plan = sa.search(formulation, gap=0.1)
    assert not plan.optimal
    assert plan.lower_bound <= 19.33 <= plan.cost + 1e-9 <= 1.1 * plan.lower_bound + 1e-6


def test_an_endless_problem_of_functions_stops_at_the_memory_limit():
    endless = sa.SearchProblem(1, lambda n: {"a": 2 * n, "b": 2 * n + 1}, lambda n: False)
    for algorithm in ("astar", "dfbnb", "idastar"):
        plan = sa.search(endless, algorithm, memory=1e6)
        assert (plan.stopped, bool(plan)) == ("memory", False)


def test_a_heuristic_without_proof_is_never_called_optimal():
    roads = {"a": {"b": "b", "z": "z"}, "b": {"z": "z"}}
    problem = sa.SearchProblem(
        "a", roads.get, "z".__eq__, lambda s, _, t: 5 if s + t == "az" else 1, heuristic=lambda s: 9 * (s == "b")
    )
    plan = sa.search(problem)
    assert (plan.cost, plan.optimal, plan.rests_on) == (5, False, "the stated heuristic never overestimating")
    assert plan.lower_bound <= sa.search(problem, "uniform-cost").cost == 2


def test_a_negative_cost_is_refused_if_it_is_met_and_is_an_assumption_if_not():
    with pytest.raises(sa.ModelError, match="costs -1"):
        sa.search(maze([], cost={"rate": "x - 1"}))
    plan = sa.search(maze([], cost={"rate": "-99 if x == 0 else 1"}), start=[5, 4])
    assert (plan.cost, plan.optimal, plan.rests_on) == (1, False, "no cost being negative")


def test_the_command_saves_a_plan_that_simulate_replays(tmp_path, capsys):
    saved = str(tmp_path / "plan.json")
    assert run(["search", "pendulum-torques", "--duration", "3.01", "--json", "--out", saved]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert (result["cost"], result["optimal"], "Theorem 7.5" in output.err) == (pytest.approx(21.22), True, True)
    assert run(["simulate", "pendulum-torques", "--start", saved, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cost"] == pytest.approx(21.22)


def test_the_command_searches_with_the_files_costs_behind_a_saved_certificate(tmp_path, capsys):
    sa.verify(maze([])).certificate.save(proof := tmp_path / "maze.cert")
    maze([], cost={"rate": 3}).save(file := tmp_path / "maze.toml")
    assert run(["search", str(file), "--certificate", str(proof), "--free-steps", "2"]) == 0
    assert "30, optimal among the plans that the shield allows" in capsys.readouterr().out


def test_the_command_tells_no_plan_from_none_found(tmp_path):
    maze([(0, 1), (1, 0)]).save(file := tmp_path / "shut.toml")
    assert run(["search", str(file)]) == 1
    assert run(["search", str(file), "--algorithm", "quickest-descent"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([GRID, "--algorithm", "a-star"], "Did you mean astar"),
        ([GRID, "--start", "x=2", "y=1"], "unsafe"),
        ([GRID, "--duration", "1.5"], "whole number"),
        ([GRID, "--heuristic", "stated"], "no [search] heuristic"),
        ([GRID, "--algorithm", "rfds-zero", "--depth", "0"], "depth"),
        ([GRID, "--timeout", "nan"], "timeout"),
        (["pendulum-noisy-descending"], "deterministic"),
        ([GRID.replace("grid", "cartpole-v1")], "needs a goal"),
    ],
)
def test_the_command_explains_bad_input(arguments, message, capsys):
    assert run(["search", *arguments]) == 2
    assert message in capsys.readouterr().err
