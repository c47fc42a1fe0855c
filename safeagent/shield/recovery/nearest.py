"""The shortest vector that satisfies linear inequalities, by the dual method of Goldfarb and Idnani (1983)."""

import math
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine

Array = np.ndarray

_SATISFIED = 1e-10
_PARALLEL = 1e-14  # The squared sine of the angle between a face and the span of others.
_STEPS_PER_AXIS = 16


class Polyhedron(NamedTuple):
    """The points z with normals @ z <= bounds, in the first used[0] rows."""

    normals: Array
    bounds: Array
    used: Array
    point: Array  # The answer. The rest is room to work in.
    faces: Array  # The active ones, and then the one being added,
    multipliers: Array  # with one of these for each.
    basis: Array  # Their normals, made orthogonal,
    shares: Array  # and [k, j]: how much of basis[j] was taken out of normal k.


def new_polyhedron(axes: int, faces: int) -> Polyhedron:
    return Polyhedron(
        np.zeros((faces + 1, axes)), np.zeros(faces + 1), np.zeros(1, np.int64), np.zeros(axes),
        np.zeros(axes + 1, np.int64), np.zeros(axes + 1), np.zeros((axes + 1, axes)), np.zeros((axes + 1, axes + 1)),
    )  # fmt: skip


@subroutine
def dot(a: Array, b: Array) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inline
def next_normal(p: Polyhedron) -> Array:
    """To be filled, and then given to `add_face`."""
    return p.normals[p.used[0]]


@subroutine
def add_face(p: Polyhedron, bound: float) -> None:
    """One that z cannot change is left out."""
    normal = next_normal(p)
    length = math.sqrt(dot(normal, normal))
    if 0.0 < length < INF and abs(bound) < INF and p.used[0] + 1 < len(p.bounds):
        for j in range(len(normal)):
            normal[j] /= length
        p.bounds[p.used[0]] = bound / length
        p.used[0] += 1


@inline
def _most_violated(p: Polyhedron) -> int:
    face, most = -1, _SATISFIED
    for k in range(p.used[0]):
        excess = dot(p.normals[k], p.point) - p.bounds[k]
        if excess > most:
            face, most = k, excess
    return face


@inline
def _resolve(p: Polyhedron, active: int) -> None:
    """Write the new normal as basis[active], plus shares[active] of the active normals, to which that is orthogonal."""
    for k in range(active + 1):
        rest = p.basis[k]
        for i in range(len(rest)):
            rest[i] = p.normals[p.faces[k], i]
        for j in range(k):
            p.shares[k, j] = dot(rest, p.basis[j]) / dot(p.basis[j], p.basis[j])
            for i in range(len(rest)):
                rest[i] -= p.shares[k, j] * p.basis[j, i]
    for k in range(active - 1, 0, -1):
        for j in range(k):
            p.shares[active, j] -= p.shares[active, k] * p.shares[k, j]


@subroutine
def shortest(p: Polyhedron) -> bool:
    """Fill `point`. False if none is found."""
    for i in range(len(p.point)):
        p.point[i] = 0.0
    active, adding = 0, False
    for _ in range(_STEPS_PER_AXIS * len(p.point)):
        if not adding:
            p.faces[active], p.multipliers[active] = _most_violated(p), 0.0
            if p.faces[active] < 0:
                return True
        _resolve(p, active)
        face, along, shares = p.faces[active], p.basis[active], p.shares[active]
        free = active < len(along) and dot(along, along) > _PARALLEL
        step, dropped = (dot(p.normals[face], p.point) - p.bounds[face]) / dot(along, along) if free else INF, -1
        for j in range(active):
            if shares[j] > 0.0 and p.multipliers[j] < step * shares[j]:
                step, dropped = p.multipliers[j] / shares[j], j
        if not step < INF:
            return False
        for i in range(len(along)):
            p.point[i] -= step * along[i]
        for j in range(active + 1):
            p.multipliers[j] += step if j == active else -step * shares[j]
        adding = dropped >= 0
        for j in range(dropped if adding else active, active):
            p.faces[j], p.multipliers[j] = p.faces[j + 1], p.multipliers[j + 1]
        active += -1 if adding else 1
    return False
