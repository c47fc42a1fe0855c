"""Polytopes and ellipsoids that are found, against sets that are known."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from scipy.spatial import ConvexHull, HalfspaceIntersection

import safeagent as sa
from safeagent.certificate import InvalidCertificate
from safeagent.prove.outcomes import Undecided
from safeagent.prove.tube.images import find_image
from safeagent.prove.tube.kept_sets import find_ellipsoid, find_polytope
from safeagent.prove.tube.polytopes import kept_polytope
from safeagent.prove.tube.returning import find_returning
from safeagent.prove.verification import attempting
from tests.tube.test_invariance import confirm


def found_by(find, formulation):
    with attempting(formulation, None, 1, "auto", 10**9, True, None) as effort:
        found = find(formulation, effort)
    assert found is None or sa.check_certificate(found.certificate)
    return found


A, K = np.array([[1, 0.2], [0, 1]]), np.array([-1.0, -1.5])


def carts(count, push=0.01):
    each = {"shape": [count], "range": [-1, 1]}
    return sa.Formulation(
        state={"x": each, "v": each}, input={"u": each}, uncertain={"w": each | {"range": [-push, push]}},
        step={"x": "x + 0.2 * v", "v": "v + 0.2 * u + w"}, actions={"pd": {"u": "0.1 - x - 1.5 * v"}},
        task={"start": {"x": [-0.2, 0.2], "v": 0}},
    )  # fmt: skip


def largest_area(push=0.01):
    """Of the states from which one cart's limits hold at each of 200 steps, whatever the pushes."""
    rows, rooms = np.array([[1, 0], [-1, 0], [0, 1], [0, -1], K, -K]), np.array([0.9, 1.1, 1, 1, 1, 1])
    faces = []
    for _ in range(200):
        faces.append(np.column_stack([rows, -rooms]))
        rows, rooms = rows @ (A + np.outer([0, 0.2], K)), rooms - push * abs(rows[:, 1])
    return ConvexHull(HalfspaceIntersection(np.vstack(faces), np.zeros(2)).intersections).volume


def test_the_polytope_found_in_six_states_is_nearly_the_largest_and_has_duals():
    verdict = sa.synthesize(carts(3), jobs=1)
    assert verdict.certificate.tasks[0].images[0].duals is not None and sa.verify(carts(3).replace(**verdict.keys))
    assert 0.9 < verdict.volume / largest_area() ** 3 < 1.03
    assert sa.Shield(verdict.certificate).certified([0.9, 0.1, 0.1, 0, 0, 0])


def test_no_polytope_is_found_where_none_is_kept_or_it_misses_a_start():
    core = carts(1, push=0.2).core
    assert kept_polytope(core, core.actions[0]) is None
    assert found_by(find_polytope, carts(1).replace(task={"start": {"x": 0.9, "v": 0.9}})) is None


def turning(shrink=0.9):
    """Three planes, each turned by an angle that may change at every step. Lengths are multiplied by `shrink`."""
    each = {"shape": [3], "range": [-1, 1]}
    return sa.Formulation(
        state={"x": each, "y": each}, uncertain={"a": [0.3, 0.9], "w": [-0.001, 0.001]},
        step={"x": f"{shrink} * (x * cos(a) - 2 * y * sin(a)) + w", "y": f"{shrink} * (x * sin(a) / 2 + y * cos(a))"},
        task={"start": {"x": [-0.1, 0.1], "y": 0}},
    )  # fmt: skip


def test_matrix_inequalities_find_the_ellipsoid_of_a_varying_parameter_which_no_tube_does():
    with pytest.raises(Undecided):
        find_returning(turning().core)
    known = np.pi**3 / 6 / 2**3  # Of x @ x + 4 y @ y <= 1, which is kept with a tenth to spare.
    assert known < found_by(find_ellipsoid, turning()).volume
    assert found_by(find_ellipsoid, turning(1.01)) is None


def swaying(damping=0.2, most=1):
    """Three planes, each turned at a rate that varies in time. x @ x + 4 y @ y shrinks unless the push outweighs it."""
    each = {"shape": [3], "range": [-1, 1]}
    return sa.Formulation(
        state={"x": each, "y": each}, uncertain={"a": [0.1, 1], "w": [-0.002, 0.002]},
        flow={"x": f"w - 2 * a * y - {damping} * x", "y": f"a * x / 2 - {damping} * y"},
        task={"start": {"x": [-0.1, 0.1], "y": 0}, "safe": f"x[0] <= {most}"},
    )  # fmt: skip


def test_under_continuous_feedback_an_euler_step_shows_that_the_field_points_inward():
    found = found_by(find_ellipsoid, swaying())
    true = swaying().replace(**found.keys)
    confirm(true, image := find_image(true.core, true.core.tasks[0], Fraction(1), 0))
    assert found.volume > 0.7 * np.pi**3 / 6 / 2**3 and len(image.tree) > 1
    for false in (swaying(damping=0.001), swaying(most=0.9)):
        with pytest.raises(InvalidCertificate, match="may not be within"):
            confirm(false.replace(**found.keys), image)
    for euler in (None, 0 * image.euler, -image.euler):
        with pytest.raises(InvalidCertificate, match="length of its step"):
            confirm(true, replace(image, euler=euler))
    with pytest.raises(InvalidCertificate, match="a disturbance may vary"):
        confirm(true.replace(timing={"period": 0.1}), image)
    with pytest.raises(InvalidCertificate, match="no reset"):
        confirm(true.replace(reset={"x": "2 * x"}), image)
