"""Matrix inequalities, against answers in closed form."""

import numpy as np
import pytest
from scipy import linalg

from safeagent.prove.semidefinite import Program, block

A = np.array([[0.0, 1, 0], [0, 0, 1], [-1, -3, -2]])


def least_lyapunov_matrix(A):
    program = Program()
    P = program.symmetric(3)
    program.require_semidefinite(P)
    program.require_semidefinite(-(A.T @ P + P @ A) - np.eye(3))
    solution = program.minimise(P.trace())
    return None if solution is None else P.at(solution)


def test_the_least_solution_of_the_inequality_solves_lyapunovs_equation():
    assert least_lyapunov_matrix(A) == pytest.approx(linalg.solve_continuous_lyapunov(A.T, -np.eye(3)), abs=1e-5)


def test_an_unstable_system_has_no_solution():
    assert least_lyapunov_matrix(-A) is None


def test_the_least_ellipse_around_a_rectangle_is_its_own_stretched_by_root_two():
    program = Program()
    P = program.symmetric(2)
    for corner in np.array([[1.0, 3], [1, -3]]):
        program.require_semidefinite(block([[1.0, corner[None] @ P], [P @ corner[:, None], P]]))
    assert P.at(program.minimise(-program.log_det(P))) == pytest.approx(np.diag([1 / 2, 1 / 18]), abs=1e-4)
