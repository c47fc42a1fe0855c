"""One step of each of MuJoCo's integrators, as definitions over x = (positions, velocities, controls)."""

from __future__ import annotations

from typing import Any

import numpy as np

from safeagent.importers.mujoco.reading import Mechanism, Range
from safeagent.importers.mujoco.series import Definitions, Series
from safeagent.importers.mujoco.tree import Tree, coordinate
from safeagent.model.errors import ModelError

_RUNGE_KUTTA = {
    "stage_2": "rates(x + timestep / 2 * rates(x))",
    "stage_3": "rates(x + timestep / 2 * stage_2(x))",
    "stage_4": "rates(x + timestep * stage_3(x))",
    "substep": "x + timestep / 6 * (rates(x) + 2 * stage_2(x) + 2 * stage_3(x) + stage_4(x))",
}


def define_substep(tree: Tree, definitions: Definitions) -> list[Series]:
    """Define `substep(x)`, which is undefined wherever MuJoCo would evaluate forces at an x where `free(x)` is.

    Returns the accelerations.
    """
    mechanism, count = tree.mechanism, len(tree.joints)
    velocities = np.array([coordinate(count + k) for k in range(count)])
    forces = _joint_forces(mechanism, definitions) - _each_named("bias", tree.bias(velocities), definitions)
    mass = tree.mass()
    for i, j in zip(*np.triu_indices(count), strict=True):
        mass[i, j] = mass[j, i] = definitions.named(f"mass_{i}_{j}", mass[i, j])
    accelerations = _solve(mass + mechanism.timestep * _implicit_terms(tree, velocities), forces, definitions)
    runge_kutta = mechanism.integrator == "RK4"
    # The other integrators move each position by the new velocity.
    speeds = velocities if runge_kutta else velocities + np.array(accelerations) * Series.of("timestep")
    rates = [*speeds, *accelerations, *[0] * len(mechanism.actuators)]
    definitions.add("rates", f"[{', '.join(map(str, rates))}] + free(x)")
    for name, text in (_RUNGE_KUTTA if runge_kutta else {"substep": "x + timestep * rates(x)"}).items():
        definitions.add(name, text)
    return accelerations


def _each_named(name: str, values: Any, definitions: Definitions) -> np.ndarray:
    return np.array([definitions.named(f"{name}_{k}", value) for k, value in enumerate(values)])


def _clipped(force: Series, limits: Range | None) -> Series:
    return force if limits is None else Series.of(f"clip({force}, {limits[0]!r}, {limits[1]!r})")


def _joint_forces(mechanism: Mechanism, definitions: Definitions) -> np.ndarray:
    """Those of the actuators, springs and dampers."""
    count = len(mechanism.joints)
    driven = [Series.of(0)] * count
    for index, actuator in enumerate(mechanism.actuators):
        k = actuator.joint
        transmission = np.array([Series.of(1), coordinate(k) * actuator.gear, coordinate(count + k) * actuator.gear])
        force = (transmission @ actuator.gain) * coordinate(2 * count + index) + transmission @ actuator.bias
        driven[k] += _clipped(force, actuator.force_range) * actuator.gear
    forces = [
        _clipped(driven[k], joint.force_range)
        - (coordinate(k) - joint.spring_rest) * joint.stiffness
        - coordinate(count + k) * joint.damping
        for k, joint in enumerate(mechanism.joints)
    ]
    return _each_named("force", forces, definitions)


def _implicit_terms(tree: Tree, velocities: np.ndarray) -> np.ndarray:
    """How the forces fall as the velocities rise, for those forces that the integrator treats implicitly."""
    mechanism, count = tree.mechanism, len(velocities)
    slopes = np.full((count, count), Series.of(0))
    if mechanism.integrator == "RK4" or (mechanism.integrator == "EULER" and not mechanism.implicit_damping):
        return slopes
    slopes += np.diag([joint.damping for joint in mechanism.joints])
    if mechanism.integrator == "EULER":
        return slopes
    for index, actuator in enumerate(mechanism.actuators):
        k, slope = actuator.joint, coordinate(2 * count + index) * actuator.gain[2] + actuator.bias[2]
        if slope.terms and (actuator.force_range or mechanism.joints[k].force_range):
            raise ModelError(
                f"the actuator {actuator.name} has both velocity feedback and a limit on its force, which is not "
                f"supported under the integrator {mechanism.integrator.lower()}. Use Euler or RK4."
            )
        slopes[k, k] -= slope * actuator.gear**2
    if mechanism.integrator == "IMPLICIT":
        for k, unit in enumerate(np.eye(count)):  # The bias is quadratic in them, so this difference is exact.
            slopes[:, k] += (tree.bias(velocities + unit) - tree.bias(velocities - unit)) * 0.5
    return slopes


def _solve(matrix: np.ndarray, forces: np.ndarray, definitions: Definitions) -> list[Series]:
    """Gaussian elimination from the last joint inward, which keeps the zeros between the branches of a tree."""
    count = len(forces)
    rows, inverses = np.column_stack([matrix, forces]), {}
    for k in reversed(range(count)):
        pivot = rows[k, k]
        if pivot.constant == 0:
            raise ModelError(f"nothing with inertia moves with joint {k}. Give it a mass, or armature.")
        inverses[k] = (
            Series.of(1 / pivot.constant) if pivot.constant else definitions.add(f"inverse_{k}", f"1 / ({pivot})")
        )
        for i in (i for i in range(k) if rows[i, k].terms):
            for j in (j for j in (*range(k), count) if rows[k, j].terms):
                reduced = rows[i, j] - rows[i, k] * inverses[k] * rows[k, j]
                rows[i, j] = definitions.named(f"reduced_{k}_{i}_{j}", reduced)
    accelerations: list[Series] = []
    for k in range(count):
        rest = rows[k, count] - sum(entry * known for entry, known in zip(rows[k], accelerations, strict=False))
        if len(rest.terms) > 1 and inverses[k].constant is None:
            rest = Series.of(f"({rest})")
        accelerations.append(definitions.named(f"acceleration_{k}", rest * inverses[k]))
    return accelerations
