"""Maps of a verdict, on matplotlib axes.

Each function draws on `axes`, or on those of a new Figure, and returns them. `plane` names the one or two states to
show. Any others are held at their values in `at`, or else where the trouble is, or in the middle of the region.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation
from scipy.ndimage import binary_erosion

from safeagent.certificate import Certificate
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError, suggest
from safeagent.numeric.trajectory import Trajectory
from safeagent.prove.verdict import Boxes, Proved, Refuted, Unknown, Verdict
from safeagent.regions import regions_of
from safeagent.report.slices import (
    PIXELS,
    Paint,
    Slice,
    as_verdict,
    centre_of,
    failing_runs,
    limits_on,
    planes,
    proved_runs,
    slice_of,
)
from safeagent.report.tubes import tubes_of

Array = np.ndarray
Plane = Sequence[Any] | None
At = Mapping[Any, Any] | None

PANEL = (4.2, 3.9)  # Inches.
RED, PURPLE, INK, TUBE = "#b3122b", "#6a2c91", "#1c2733", "#7fb0de"
_COLOURS = {
    Paint.OUTSIDE: "#f1f1ee",
    Paint.UNSAFE: "#6f747b",
    Paint.GOAL: "#a9dcae",
    Paint.REGION: "#b7d3ee",
    Paint.DESCENDS: "#5b9bd5",
    Paint.KEEPS: "#d3e4f5",
    Paint.FAILS: "#f5b971",
    Paint.WITHHELD: "#d9d0c3",
}
_SPECKS = {Paint.GOAL: "#2e9447", Paint.UNSAFE: _COLOURS[Paint.UNSAFE]}
_WORDS = {Paint.GOAL: "goal", Paint.UNSAFE: "unsafe", Paint.OUTSIDE: "outside", Paint.WITHHELD: "not offered"}
PALETTE = to_rgba_array([_COLOURS[paint] for paint in Paint])
_RANKS = LinearSegmentedColormap.from_list("ranks", ["#cfe2f6", "#5b9bd5", "#123a68"])
_MOST_STARTS = 50


def plot_region(
    verdict: Verdict | Certificate, axes: Axes | None = None, *, plane: Plane = None, at: At = None
) -> Axes:
    """The certified region with the contours of L, the goal, the unsafe states and the starts.

    A counterexample and its trajectory, the undecided boxes, or a proof's tubes are drawn on top.
    """
    view, axes = slice_of(as_verdict(verdict), plane, at), axes or _new_axes()
    if not view.core.tasks:
        raise ModelError("this formulation has only claims, so it has no region. Use plot_claim.")
    if isinstance(view.verdict, Proved) and view.regions.by_tubes:
        return _tubes_in_plane(axes, view, view.verdict)
    proved, paint, height = view.regions.proof is not None, view.region(), view.height()
    height[paint != Paint.REGION] = np.nan
    proved |= view.regions.risky is not None
    colours, words = PALETTE[paint], {Paint.REGION: "certified" if proved else "to be certified"}
    title = "Certified region" if proved else "Region to be certified"
    if not proved and view.regions.task.lyapunov is None:
        title, words = "The task", {Paint.REGION: "within the limits"}
    if view.regions.risky is not None and (paint == Paint.REGION).any():
        allowed = float(view.core.risk or 0)
        scale = ScalarMappable(LogNorm(view.regions.risky.risk / 100 or allowed / 100, allowed, clip=True), _RANKS)
        colours[paint == Paint.REGION] = scale.to_rgba(view.risk()[paint == Paint.REGION])
        axes.figure.colorbar(scale, ax=axes, pad=0.02, aspect=30).set_label("chance of failure, at most")
        title, words = "The risk of starting at each state", {Paint.OUTSIDE: "not certified"}
    elif view.regions.by_table and view.regions.task.goal is not None and np.isfinite(height).any():
        scale = ScalarMappable(Normalize(0, np.nanmax(height)), _RANKS)
        colours[paint == Paint.REGION] = scale.to_rgba(height[paint == Paint.REGION])
        bar = axes.figure.colorbar(scale, ax=axes, ticks=MaxNLocator(integer=True), pad=0.02, aspect=30)
        bar.set_label("actions to the goal, at most")
    elif not view.regions.by_table and np.isfinite(height).any():
        _contours(axes, view, height)
    _image(axes, view, colours)
    _starts(axes, view)
    _thin_sets(axes, view, paint, view.regions.task.safe)
    return _finish(axes, view, title, paint, words, None)


def _thin_sets(axes: Axes, view: Slice, paint: Array, safe: g.Expr) -> None:
    for key, predicate in ((Paint.GOAL, view.regions.task.goal or g.FALSE), (Paint.UNSAFE, g.negate(safe))):
        if not (paint == key).any() and len(points := view.specks(predicate)):  # It is thinner than a pixel.
            y = points[:, 1] if len(view.shown) == 2 else np.full(len(points), np.mean(axes.get_ylim()))
            axes.plot(points[:, 0], y, "s", color=_SPECKS[key], markersize=5, zorder=4, label=_WORDS[key])


def _tubes_in_plane(axes: Axes, view: Slice, verdict: Proved) -> Axes:
    (ticks, points), safe = view.grid(), limits_on(verdict, [x.name for x in view.variables])
    in_goal, tubes = view.regions.in_goal(points), tubes_of(verdict.certificate)
    sets = [~view.regions.holds(safe, points), in_goal & ~in_goal.all()]  # Else the goal is about other states.
    paint = np.select(sets, [Paint.UNSAFE, Paint.GOAL], Paint.OUTSIDE).reshape(-1, len(ticks[0]))
    _image(axes, view, PALETTE[paint])
    _boxes(axes, view, Boxes(view.core.names, *tubes.boxes()), TUBE, "tubes", 1)
    if min(paint.shape) > 1 and (paint == Paint.GOAL).any():  # The tubes may hide it.
        axes.contour(*ticks, paint == Paint.GOAL, levels=[0.5], colors=_SPECKS[Paint.GOAL], linewidths=1.2)
    for run in proved_runs(verdict) if len(view.shown) == 2 else ():
        plot_path(run, axes, plane=[x.name for x in view.variables], linewidth=0.6, label="simulated runs")
    _starts(axes, view)
    _thin_sets(axes, view, np.where(in_goal.all(), Paint.GOAL, paint), safe)
    some = "" if len(tubes.from_starts) == tubes.total else f"{len(tubes.from_starts):,} of "
    title = f"Bounds on {some}{tubes.total:,} tubes" if tubes.total > 1 else "Bounds on the tube"
    return _finish(axes, view, title, paint, {Paint.OUTSIDE: ""}, None)


def plot_action(
    verdict: Verdict | Certificate, action: str, axes: Axes | None = None, *, plane: Plane = None, at: At = None
) -> Axes:
    """Where `action` descends, where it only stays in the region, and where it does neither.

    With a proof this is what the certificate says, and so what a shield allows. Otherwise it is an estimate, from
    one simulation for each pixel and each of a few extreme disturbances.
    """
    view, axes = slice_of(as_verdict(verdict), plane, at), axes or _new_axes()
    if not view.core.tasks:
        raise ModelError("this formulation has only claims, so no action has to descend. Use plot_claim.")
    if view.regions.by_tubes:
        raise ModelError("a proof by tubes follows one action from the starts, and has no map of it. Use plot_tubes.")
    paint = view.action(index_of("action", action, view.regions.formulation.actions))
    aim = "stays in the region" if view.regions.task.goal is None else "descends"
    aim = aim if view.regions.task.decay is None else "decays at the rate"
    proved = view.regions.proof is not None
    words = {Paint.DESCENDS: aim, Paint.KEEPS: "only stays in the region"}
    words[Paint.FAILS] = "not allowed" if proved else "fails"
    _image(axes, view, PALETTE[paint])
    return _finish(axes, view, f"{shortened(action)}: {'as proved' if proved else 'estimate'}", paint, words, action)


def plot_claim(
    verdict: Verdict | Certificate, claim: str, axes: Axes | None = None, *, plane: Plane = None, at: At = None
) -> Axes:
    """Where the claim of this name applies, and where it holds. Without a proof this is an estimate."""
    view, axes = slice_of(as_verdict(verdict), plane, at), axes or _new_axes()
    paint = view.claim(view.core.claims[index_of("claim", claim, [each.name for each in view.core.claims])])
    words = {Paint.DESCENDS: "holds", Paint.FAILS: "fails", Paint.OUTSIDE: "does not apply"}
    _image(axes, view, PALETTE[paint])
    kind = "as proved" if isinstance(view.verdict, Proved) else "estimate"
    return _finish(axes, view, f"{shortened(claim)}: {kind}", paint, words, None)


def plot_path(trajectory: Trajectory, axes: Axes | None = None, *, plane: Plane = None, **style: Any) -> Axes:
    """A trajectory in the plane of two states, broken where an angle wraps. `style` goes to `Axes.plot`."""
    core, names = trajectory.formulation.core, trajectory.formulation.core.names
    shown = [index_of("state", str(name), names) for name in plane or planes(core)[0]]
    if len(shown) != 2:
        raise ModelError("a path needs a plane of two states. For states against time, use trajectory.plot().")
    axes, path = axes or _new_axes(), trajectory.rows[:, shown]
    style = {"color": INK, "linewidth": 1.2, **style}
    turns = np.array([np.ptp(core.states[j].box) if core.states[j].periodic else np.inf for j in shown])
    with np.errstate(invalid="ignore"):
        seams = np.flatnonzero((np.abs(np.diff(path, axis=0)) > turns / 2).any(1)) + 1
    axes.plot(*np.insert(path, seams, np.nan, axis=0).T, **style)
    axes.set(xlabel=names[shown[0]], ylabel=names[shown[1]])
    return axes


def plot_verdict(verdict: Verdict | Certificate, *, plane: Plane = None, at: At = None) -> Figure:
    """One figure with the region, a map for each action, and a map for each claim."""
    verdict = as_verdict(verdict)
    core = regions_of(verdict).core
    panels: list[tuple[Any, ...]] = [(plot_claim, claim.name) for claim in core.claims]
    if core.tasks:
        panels = [(plot_region,), *((plot_action, name) for name in mapped_actions(verdict)), *panels]
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows + 0.3), layout="constrained")
    for number, (draw, *name) in enumerate(panels, 1):
        draw(verdict, *name, figure.add_subplot(rows, columns, number), plane=plane, at=at)
    figure.suptitle(f"{shortened(core.name)}: {verdict.status}", parse_math=False)
    return figure


def mapped_actions(verdict: Verdict) -> tuple[str, ...]:
    """The actions that get a map. None does if the question is about whole runs, and not about each state."""
    regions = regions_of(verdict)
    whole_runs = regions.by_tubes or (regions.core.within and regions.task.lyapunov is None and not regions.proof)
    whole_runs = whole_runs or (regions.task.goal is not None and regions.task.lyapunov is None and not regions.proof)
    return () if whole_runs or regions.core.risk or not regions.core.tasks else regions.formulation.actions


def states_of_the_task(core: Core) -> set[str]:
    """The names that the goal and the safe set read, apart from the ranges."""
    parts = [part for task in core.tasks for each in (task.goal or g.TRUE, task.safe) for part in g.conjuncts(each)]
    ranges = set(g.conjuncts(core.in_range))
    return {x.data[0] for x in g.variables(*(part for part in parts if part not in ranges))}


def index_of(kind: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise ModelError(f"there is no {kind} {name}. {suggest(str(name), names)}")
    return names.index(name)


def shortened(name: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in name)
    return line if len(line) <= 30 else f"{line[:29]}…"


def draw_map(axes: Axes | None, view: Slice, title: str, paint: Array, words: dict[Paint, str]) -> Axes:
    """The pixels of a slice, with a legend in which each paint has its `words`."""
    _image(axes := axes or _new_axes(), view, PALETTE[paint])
    return _finish(axes, view, title, paint, words, None)


def _new_axes() -> Axes:
    return Figure(figsize=PANEL, layout="constrained").add_subplot()


def _image(axes: Axes, view: Slice, colours: Array) -> None:
    """Paint the window. A single state gets bands of colour, behind the graph of L if that is drawn."""
    (left, right), *rest = view.window
    bottom, top = rest[0] if rest else axes.get_ylim()
    axes.imshow(colours, extent=(left, right, bottom, top), origin="lower", aspect="auto", interpolation="none")
    axes.set_xlabel(view.variables[0].name)
    if rest:
        axes.set_ylabel(view.variables[1].name)
    elif not axes.lines:
        axes.set_yticks([])
    for x, axis in zip(view.variables, (axes.xaxis, axes.yaxis), strict=False):
        axis.set_major_locator(MaxNLocator(6, integer=x.integer, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(scilimits=(-3, 4), axis="both" if rest else "x")
    axes.set_autoscale_on(False)


def _contours(axes: Axes, view: Slice, height: Array) -> None:
    ticks = view.grid()[0]
    if len(ticks) == 1:
        axes.plot(ticks[0], height[0], color="#24598f", label="L")
        axes.set_ylabel("L")
    elif min(height.shape) > 1 and np.nanmin(height) < np.nanmax(height):
        low, high = np.nanmin(height), np.nanmax(height)
        levels = np.array(MaxNLocator(5).tick_values(low, high))
        levels = levels[(levels > low) & (levels < high - (high - low) / 12)]  # One at the edge would be in pieces.
        levels = levels if len(levels) else np.array([low / 2 + high / 2])
        lines = axes.contour(*ticks, height, levels=levels, colors="#3f77b0", linewidths=0.6)
        axes.clabel(lines, fontsize=7, fmt="%.3g")
        axes.plot([], [], color="#3f77b0", linewidth=0.6, label="contours of L")


def _starts(axes: Axes, view: Slice) -> None:
    """Boxes of starts are projected on the plane. Those given by a predicate are cut by it."""
    starts = view.regions.task.starts or ()
    if len(starts) > _MOST_STARTS:  # Their outlines would hide the map.
        low, high = np.moveaxis(np.array([[x.box for x in start.ranges] for start in starts]), 2, 0)
        _boxes(axes, view, Boxes(view.core.names, low.min(0)[None], high.max(0)[None]), INK, "box around the starts", 0)
        return
    for start in starts:
        box = np.array([start.ranges[j].box for j in view.shown]).clip(-1e300, 1e300)
        if start.condition is not g.TRUE:
            ticks, points = view.grid()
            inside = view.regions.holds(start.condition, points).reshape(-1, len(ticks[0]))
            if min(inside.shape) > 1 and inside.any() and not inside.all():
                axes.contour(*ticks, inside, levels=[0.5], colors=INK, linewidths=1.2, linestyles="dashed")
                axes.plot([], [], color=INK, linewidth=1.2, linestyle="dashed", label="start")
        elif len(box) == 1:
            floor = axes.get_xaxis_transform()
            axes.plot(box[0], [0.04, 0.04], "|-", color=INK, transform=floor, label="start")
        elif (np.ptp(box, axis=1) < np.ptp(view.window, axis=1) / 100).all():
            axes.plot(*box[:, 0], "o", color=INK, markersize=5, clip_on=False, label="start")
        else:
            (left, right), (bottom, top) = box
            x, y = [left, right, right, left, left], [bottom, bottom, top, top, bottom]
            line = "solid" if left == right or bottom == top else "dashed"
            axes.plot(x, y, color=INK, linewidth=1.2, linestyle=line, label="start")


def _counterexample(axes: Axes, view: Slice, verdict: Refuted, action: str | None) -> None:
    point = centre_of(verdict)[view.shown]
    style: dict[str, Any] = {"color": RED, "markeredgecolor": "white", "markersize": 10, "clip_on": False, "zorder": 5}
    if len(point) == 1:
        axes.plot(point[0], 0.5, "X", transform=axes.get_xaxis_transform(), label="counterexample", **style)
        return
    plane = [x.name for x in view.variables]
    for name, run in failing_runs(verdict).items():
        if action in (None, name):
            plot_path(run, axes, plane=plane, color=RED, linewidth=1.1, label="its trajectory")
    axes.plot(*point, "X", label="counterexample", **style)


def _boxes(axes: Axes, view: Slice, boxes: Boxes, colour: str, label: str, shade: float = 0.25) -> None:
    """The union of the boxes, projected on the plane, with an edge so that the thinnest is seen."""
    if not len(boxes):
        return
    window = np.vstack([view.window, axes.get_ylim()])[:2]
    low, high = np.tile(window[:, 0], (len(boxes), 1)), np.tile(window[:, 1], (len(boxes), 1))
    for k, x in enumerate(view.variables):
        if x.name in boxes.names:
            column, half = boxes.names.index(x.name), x.integer / 2
            low[:, k] = (boxes.low[:, column] - half).clip(*window[k])
            high[:, k] = (boxes.high[:, column] + half).clip(*window[k])
    covered = _covered(*((corners - window[:, 0]) / np.ptp(window, axis=1) for corners in (low, high)))
    opacity = np.where(binary_erosion(covered), shade, covered)
    pixels = np.dstack([np.broadcast_to(to_rgb(colour), (*covered.shape, 3)), opacity])
    axes.imshow(pixels, extent=tuple(window.ravel()), origin="lower", aspect="auto", interpolation="none", zorder=1)
    axes.add_artist(Rectangle((np.nan, 0), 0, 0, facecolor=(colour, shade), edgecolor=colour, label=label))
    if (high.max(0) - low.min(0) < np.ptp(window, axis=1) / 25).all():
        axes.plot(*(low.min(0) / 2 + high.max(0) / 2), "o", color=colour, fillstyle="none", markersize=16)


def _covered(low: Array, high: Array) -> Array:
    """(rows, columns): which pixels of the unit square some box touches. Its corners mark a table that is summed."""
    first = np.floor(low * PIXELS).clip(0, PIXELS - 1).astype(int)
    after = np.maximum(np.ceil(high * PIXELS).clip(0, PIXELS).astype(int), first + 1)
    marks = np.zeros((PIXELS + 1, PIXELS + 1), int)
    for rows, columns, sign in ((first, first, 1), (first, after, -1), (after, first, -1), (after, after, 1)):
        np.add.at(marks, (rows[:, 1], columns[:, 0]), sign)
    return marks.cumsum(0).cumsum(1)[:-1, :-1] > 0


def _finish(axes: Axes, view: Slice, title: str, paint: Array, words: dict[Paint, str], action: str | None) -> Axes:
    verdict = view.verdict
    if isinstance(verdict, Refuted):
        _counterexample(axes, view, verdict, action)
    elif isinstance(verdict, Unknown) and verdict.undecided and action is None:
        _boxes(axes, view, verdict.undecided, PURPLE, "undecided")
    held = [f"{name}={value:.3g}" for name, value in view.held.items()]
    if view.regions.by_tubes:  # All but the goal is projected, so only what that reads is held.
        read = [x.data[0] for x in g.variables(view.regions.task.goal or g.TRUE) if (paint == Paint.GOAL).any()]
        held = [text for text, name in zip(held, view.held, strict=True) if name in read]
    where = textwrap.wrap(f"at {', '.join(held)}", 46, max_lines=2, placeholder=" …") if held else []
    axes.set_title("\n".join([title, *where]), fontsize=10, parse_math=False)
    entries: dict[str, Any] = {
        word: Patch(facecolor=_COLOURS[key], edgecolor="#999", linewidth=0.5)
        for key, word in (words | _WORDS | words).items()
        if word and (paint == key).any()
    }
    return legend_below(axes, entries)


def legend_below(axes: Axes, entries: dict[str, Any]) -> Axes:
    """With these entries, and then all that is labelled on the axes."""
    entries = entries | {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    below = axes.transAxes + ScaledTranslation(0, -0.42, axes.figure.dpi_scale_trans)
    axes.legend(
        entries.values(), entries.keys(), loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below,
        ncols=3 if sum(sorted(map(len, entries))[-3:]) < 40 else 2, fontsize=8, frameon=False, columnspacing=1,
        handlelength=1.4, handletextpad=0.5,
    )  # fmt: skip
    return axes
