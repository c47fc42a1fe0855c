"""The kinematics and dynamics of a tree of hinges and slides, as series in x = (positions, velocities, controls).

Each joint has a frame that moves with it. With all joints at their reference positions, its origin is the joint's
anchor and its axes are the world's. Motions and forces are spatial vectors, angular part first, and the algorithms
are the composite-rigid-body and the recursive Newton-Euler one.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from safeagent.budget import consult
from safeagent.importers.mujoco.reading import WORLD, Mechanism
from safeagent.importers.mujoco.series import CANCELLED, Definitions, Series

_MOST_TERMS = 64  # In one entry of a vector or a matrix, when all is multiplied out.


class TooLong(Exception):
    """Multiplied out, these equations would be longer than with every intermediate result named."""


def coordinate(index: int) -> Series:
    return Series.of(f"x[{index}]")


def cleaned(array: np.ndarray) -> np.ndarray:
    """Without the rounding that stands where a rotation by a right angle should have left zero."""
    return np.where(np.abs(array) > CANCELLED * np.abs(array).max(), array, 0.0)


def _cross(v: Any) -> np.ndarray:
    return np.array([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])


def _spatial(diagonal: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.block([[diagonal, np.zeros((3, 3))], [below, diagonal]])


class Tree:
    def __init__(self, mechanism: Mechanism, definitions: Definitions, multiplied_out: bool) -> None:
        self.mechanism, self.joints = mechanism, mechanism.joints
        self._definitions, self._multiplied_out = definitions, multiplied_out
        self._names: dict[str, Series] = {}
        self._rotations, self._origins, self._axes = [], [], []  # Each joint's frame in its parent's, and its motion.
        for k, joint in enumerate(self.joints):
            axis, origin = cleaned(joint.axis), cleaned(joint.anchor - self._anchor(joint.parent))
            if joint.is_hinge:
                cosine, sine = (Series.cosine(k, joint.reference + lag) for lag in (0, math.pi / 2))
                rotation = np.outer(axis, axis) + _cross(axis) * sine - _cross(axis) @ _cross(axis) * cosine
            else:
                rotation, origin = np.eye(3), origin + axis * (coordinate(k) - joint.reference)
            self._rotations.append(self.kept(rotation))
            self._origins.append(self.kept(origin))
            self._axes.append(np.concatenate([axis * joint.is_hinge, axis * (not joint.is_hinge)]))

    def _anchor(self, joint: int) -> np.ndarray:
        return np.zeros(3) if joint == WORLD else self.joints[joint].anchor

    def kept(self, array: np.ndarray) -> np.ndarray:
        """An intermediate result, ready to be multiplied further."""
        consult()
        entries = [Series.of(entry) for entry in array.ravel()]
        if self._multiplied_out and max(len(entry.terms) for entry in entries) > _MOST_TERMS:
            raise TooLong
        return np.array(entries if self._multiplied_out else list(map(self._named, entries))).reshape(array.shape)

    def _named(self, entry: Series) -> Series:
        if len(entry.terms) < 2:
            return entry
        if (text := str(entry)) not in self._names:
            self._names[text] = self._definitions.add(f"_part_{len(self._names) + 1}", text)
        return self._names[text]

    def _lineage(self, joint: int) -> list[int]:
        """`joint`, its parent, and so on."""
        return [] if joint == WORLD else [joint, *self._lineage(self.joints[joint].parent)]

    def seen_from(self, observer: int, joint: int, point: np.ndarray) -> np.ndarray:
        """Where a point that moves with `joint` is, if the tree is moved as a whole to put `observer` at reference."""
        up, down = self._lineage(joint), self._lineage(observer)
        place = cleaned(point - self._anchor(joint))
        for k in (k for k in up if k not in down):
            place = self.kept(self._rotations[k] @ place + self._origins[k])
        for k in (k for k in reversed(down) if k not in up):
            place = self.kept(self._rotations[k].T @ (place - self._origins[k]))
        return np.asarray(place + self._anchor(observer))

    @cached_property
    def _transforms(self) -> list[np.ndarray]:
        """From motions in the frame of each joint's parent to its own. The transpose carries forces back."""
        pairs = zip(self._rotations, self._origins, strict=True)
        return [self.kept(_spatial(rotation.T, -rotation.T @ _cross(origin))) for rotation, origin in pairs]

    @cached_property
    def _inertias(self) -> list[np.ndarray]:
        inertias = [np.zeros((6, 6)) for _ in self.joints]
        for body in self.mechanism.bodies:
            arm = _cross(cleaned(body.centre - self._anchor(body.joint)))
            moments = cleaned(body.inertia) - body.mass * arm @ arm
            inertias[body.joint] += np.block([[moments, body.mass * arm], [-body.mass * arm, body.mass * np.eye(3)]])
        return [cleaned((inertia + inertia.T) / 2) for inertia in inertias]

    def mass(self) -> np.ndarray:
        count, composite = len(self.joints), list(self._inertias)
        mass = np.full((count, count), Series.of(0))
        for k, joint in reversed(list(enumerate(self.joints))):
            force = composite[k] @ self._axes[k]
            for above in self._lineage(k):
                mass[k, above] = mass[above, k] = Series.of(self._axes[above] @ force)
                if self.joints[above].parent != WORLD:
                    force = self.kept(self._transforms[above].T @ force)
            mass[k, k] = mass[k, k] + joint.armature if joint.fixed_inertia is None else Series.of(joint.fixed_inertia)
            if joint.parent != WORLD:
                carried = self._transforms[k].T @ self.kept(composite[k] @ self._transforms[k])
                upper = np.triu_indices(6)
                composite[joint.parent] = total = composite[joint.parent] + carried
                total[upper] = total.T[upper] = self.kept(total[upper])
        return mass

    def bias(self, velocities: np.ndarray) -> np.ndarray:
        """The force at each joint that would hold off gravity, and the centrifugal and Coriolis forces."""
        motion = {WORLD: np.zeros(6)}
        acceleration = {WORLD: np.concatenate([np.zeros(3), -self.mechanism.gravity])}
        forces = []
        for k, (joint, transform, inertia) in enumerate(
            zip(self.joints, self._transforms, self._inertias, strict=True)
        ):
            own = self._axes[k] * velocities[k]
            motion[k] = self.kept(transform @ motion[joint.parent] + own)
            turning = _spatial(_cross(motion[k][:3]), _cross(motion[k][3:]))
            acceleration[k] = self.kept(transform @ acceleration[joint.parent] + turning @ own)
            forces.append(inertia @ acceleration[k] - turning.T @ self.kept(inertia @ motion[k]))
        for k, joint in reversed(list(enumerate(self.joints))):
            if joint.parent != WORLD:
                forces[k] = self.kept(forces[k])
                forces[joint.parent] = forces[joint.parent] + self._transforms[k].T @ forces[k]
        return np.array([Series.of(axis @ force) for axis, force in zip(self._axes, forces, strict=True)])
