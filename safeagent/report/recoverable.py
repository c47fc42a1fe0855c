"""The map of a shield with recovery: where it finds a plan."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from safeagent.model.errors import ModelError
from safeagent.report.plots import At, Plane, draw_map
from safeagent.report.slices import Paint, Slice, as_verdict, slice_of
from safeagent.shield import Shield

Array = np.ndarray
_PIXELS = 35  # Each takes a tube or two.


def plot_recoverable(shield: Shield, axes: Axes | None = None, *, plane: Plane = None, at: At = None) -> Axes:
    """The states from which `shield` verifies a plan, around its certified region, as in `plot_region`.

    It is an estimate, since only the middle of each pixel is tried. The shield chooses the setpoints.
    """
    if not isinstance(shield, Shield) or shield.certificate is None or shield.recovery is None:
        raise ModelError("plot_recoverable needs a Shield with recovery. For a certificate alone, use plot_region.")
    near = slice_of(as_verdict(shield), plane, at)
    view = Slice(near.verdict, tuple(near.shown), tuple(near.through))
    if unseen := [x.name for x in view.variables if x.name not in shield.states]:
        raise ModelError(
            f"plane: the shield is not told {unseen[0]} as a state. Choose from {', '.join(shield.states)}."
        )
    ranges = np.array([x.box for x in view.variables]) + [[-x.integer / 2, x.integer / 2] for x in view.variables]
    view.window = np.where(np.isfinite(ranges), ranges, near.window)
    chosen = {name for setpoint in view.core.setpoints for name in setpoint.states}
    view.held = {name: value for name, value in view.held.items() if name not in chosen}

    paint, found = view.region(), _recoverable(shield, view)
    paint[paint == Paint.REGION] = Paint.DESCENDS if shield.plain else Paint.OUTSIDE
    paint[found & (paint == Paint.OUTSIDE)] = Paint.KEEPS
    words = {Paint.DESCENDS: "certified", Paint.KEEPS: "recoverable", Paint.OUTSIDE: "no plan is found"}
    return draw_map(axes, view, f"Recoverable within {shield.recovery} samples: estimate", paint, words)


def _recoverable(shield: Shield, view: Slice) -> Array:
    """For each pixel of the slice, the shield's answer at the nearest point of a coarser grid."""
    (ticks, points), fine = view.grid(_PIXELS), view.grid()[0]
    states = points[:, [view.core.names.index(name) for name in shield.states]]
    parameters = {name: view.held[name] for name in shield.parameters if name in view.held}
    found = shield.certified(states, parameters).reshape(-1, len(ticks[0]))
    nearest = [abs(many[:, None] - few).argmin(axis=1) for few, many in zip(ticks, fine, strict=True)]
    columns, rows = (*nearest, [0])[:2]
    return np.asarray(found[np.ix_(rows, columns)])
