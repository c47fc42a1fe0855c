"""How far a mechanism is from each joint limit and each contact. While all are positive, MuJoCo adds no force."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from safeagent.importers.mujoco.reading import Geom, Pair
from safeagent.importers.mujoco.series import Series
from safeagent.importers.mujoco.tree import Tree, cleaned, coordinate
from safeagent.model.errors import ModelError

MAX_PAIRS = 200
_MOST_BALLS = 8


class Clearance(NamedTuple):
    text: str  # An expression in x.
    event: str  # What happens where it is not positive.


def clearances(tree: Tree) -> list[Clearance]:
    found = []
    for k, joint in enumerate(tree.joints):
        if joint.free_range is not None:
            low, high = joint.free_range
            for gap, end in ((coordinate(k) - low, low), (high - coordinate(k), high)):
                found.append(Clearance(str(gap), f"the joint {joint.name} is past its limit of {end:g}"))
    if len(tree.mechanism.pairs) > MAX_PAIRS:
        raise ModelError(
            f"contact is possible between more than {MAX_PAIRS} pairs of geoms. "
            "Switch off those that do not matter, with contype and conaffinity."
        )
    for pair in tree.mechanism.pairs:
        event = f"the geoms {pair.first.name} and {pair.second.name} may be in contact"
        found += [Clearance(gap, event) for gap in _gaps(tree, pair)]
    return list(dict.fromkeys(found))


def _gaps(tree: Tree, pair: Pair) -> list[str]:
    """Balls stand in for one geom, and each must keep its distance from the other."""
    small, large = sorted((pair.first, pair.second), key=lambda geom: (geom.is_plane, np.linalg.norm(geom.box)))
    if small.is_plane:
        raise ModelError(f"contact between the planes {small.name} and {large.name} is not supported.")
    centres, radius = _corners(small) if large.is_plane else _covering(small)
    reach, gaps = radius + large.radius + pair.margin, []
    for centre in centres:
        place = tree.seen_from(large.joint, small.joint, small.centre + small.axes @ centre)
        local = [Series.of(entry) for entry in cleaned(large.axes).T @ (place - large.centre)]
        if not large.is_plane:
            outside = [f"max(abs({p}) - {h:.15g}, 0)" if h else f"({p})" for p, h in zip(local, large.box, strict=True)]
            gaps.append(f"sqrt({' + '.join(f'{part}**2' for part in outside)}) - {reach:.15g}")
        elif not (local[2] - reach).least > 0:
            gaps.append(str(local[2] - reach))
    return gaps


def _corners(geom: Geom) -> tuple[np.ndarray, float]:
    """Balls whose convex hull holds the geom, which is all that a plane needs."""
    return np.array(list(itertools.product(*(sorted({-half, half}) for half in geom.box)))), geom.radius


def _covering(geom: Geom) -> tuple[np.ndarray, float]:
    """Balls in a row, whose union holds the geom."""
    longest = int(np.argmax(geom.box))
    thickness = np.sort(geom.box)[1] + geom.radius
    count = max(1, min(math.ceil(geom.box[longest] / thickness), _MOST_BALLS))
    piece = geom.box / np.where(np.arange(3) == longest, count, 1)
    centres = np.outer(np.arange(1 - count, count, 2), np.eye(3)[longest]) * piece
    return centres, geom.radius + float(np.linalg.norm(piece))
