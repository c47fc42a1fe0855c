import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safeagent as sa
from safeagent.agents.finite import FiniteProblem, linear_program, policy_iteration, value_iteration

each_method = pytest.mark.parametrize("solve", [value_iteration, policy_iteration, linear_program])


@each_method
@given(seed=st.integers(0, 10**6), discount=st.sampled_from([0.0, 0.9, 1.0]))
def test_the_values_are_those_of_the_best_of_all_policies(solve, seed, discount):
    rng = np.random.default_rng(seed)
    transitions, costs = rng.dirichlet(np.ones(4), (3, 2))[..., :3], rng.uniform(-1, 2, (3, 2))
    every = [
        np.linalg.solve(np.eye(3) - discount * transitions[range(3), policy], costs[range(3), policy])
        for policy in itertools.product(range(2), repeat=3)
    ]
    solution = solve(FiniteProblem(transitions, costs, discount))
    assert solution.values == pytest.approx(np.min(every, axis=0), abs=1e-7)
    assert every[int("".join(map(str, solution.policy)), 2)] == pytest.approx(solution.values, abs=1e-7)


@each_method
def test_a_state_that_may_fall_into_a_trap_has_infinite_value(solve):
    # State 2 is a trap. State 1 risks it whatever it does, and state 0 can pay to avoid both.
    transitions = [[[0, 1, 0], [0.5, 0, 0]], [[0, 0, 0.1], [0, 1, 0]], [[0, 0, 1], [0, 0, 1]]]
    solution = solve(FiniteProblem(transitions, [[1, 5], [1, 1], [1, 1]]))
    assert solution.values == pytest.approx([10, np.inf, np.inf]) and solution.policy[0] == 1


@each_method
def test_a_cycle_of_negative_cost_is_reported(solve):
    with pytest.raises(sa.ModelError, match="negative cost"):
        solve(FiniteProblem([[[1], [0]]], [[-1, 1]]), **({"sweeps": 100} if solve is value_iteration else {}))


@each_method
def test_on_the_grid_a_safe_cell_is_worth_its_distance(solve):
    problem = FiniteProblem.of(sa.load(Path(__file__).parents[1] / "cases" / "grid.toml"))
    for (x, y), value in zip(problem.states, solve(problem).values, strict=True):
        assert value == (np.inf if x == 2 and y in (1, 2) else pytest.approx(8 - x - y))


def test_rows_that_are_no_probabilities_are_refused():
    with pytest.raises(sa.ModelError, match="more than 1"):
        FiniteProblem([[[1.5]]], [[1]])
    with pytest.raises(sa.ModelError, match="only integer states"):
        FiniteProblem.of(sa.load("pendulum-mixed"))
