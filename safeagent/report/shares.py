"""The map of a share: which starts are proved, and which are not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from safeagent.certificate.wording import percentage
from safeagent.model.errors import ModelError
from safeagent.prove.verdict import Boxes, Refuted, Share, Verdict
from safeagent.report.plots import PANEL, RED, legend_below
from safeagent.report.slices import planes, read_plane

_PIXELS = 400
_BOXES_AT_ONCE = 5000
_PROVED, _REST = "#5b9bd5", "#f5b971"
# Only a point whose starts are all proved has the colour of a proof.
_SHADES = LinearSegmentedColormap.from_list("share", [_REST, "#f3ead9", "#bcd6ef"]).with_extremes(over=_PROVED)


def _extents(share: Share) -> tuple[list[Boxes], np.ndarray, np.ndarray]:
    """The proved boxes and the rest, with whole numbers a unit wide, and the corners of their hull."""
    half = np.array([x.integer for x in share.certificate.formulation.core.states]) / 2
    both = [Boxes(each.names, each.low - half, each.high + half) for each in (share.proved, share.rest)]
    return both, np.vstack([each.low for each in both]).min(0), np.vstack([each.high for each in both]).max(0)


def share_planes(share: Share) -> list[tuple[str, ...]]:
    """The coordinates that vary among the starts, in pairs."""
    _, least, most = _extents(share)
    core = share.certificate.formulation.core
    varying = [name for name, a, b in zip(core.names, least, most, strict=True) if np.nextafter(a, np.inf) < b]
    pairs = [pair for pair in planes(core) if len(pair) == 2 and set(pair) <= set(varying)]
    left = [name for name in varying if not any(name in pair for pair in pairs)]
    return [*pairs, *(tuple(left[k : k + 2]) for k in range(0, len(left), 2))] or planes(core)[:1]


def _density(boxes: Boxes, shown: list[int], edges: list[np.ndarray], scale: np.ndarray) -> np.ndarray:
    """(rows, columns): the volume of the boxes over each pixel. A side that has no width counts as a whole one."""
    found = np.zeros((len(edges[-1]) - 1 if len(shown) == 2 else 1, len(edges[0]) - 1))
    for first in range(0, len(boxes), _BOXES_AT_ONCE):
        low, high = boxes.low[first : first + _BOXES_AT_ONCE], boxes.high[first : first + _BOXES_AT_ONCE]
        thin = np.nextafter(low, np.inf) >= high
        depth = np.delete(np.where(thin, 1, (high - low) / scale), shown, axis=1).prod(1, keepdims=True)
        low, high = low - thin * scale / 100, high + thin * scale / 100
        across = [np.diff(edge.clip(low[:, [j]], high[:, [j]])) for j, edge in zip(shown, edges, strict=True)]
        found += (depth * across[1] if len(shown) == 2 else depth).T @ across[0]
    return found


def plot_share(verdict: Verdict, axes: Axes | None = None, *, plane: Sequence[Any] | None = None) -> Axes:
    """The starts that a verdict's share proves, and the rest, over one or two states.

    If more vary, the colour of a point says what part of the starts that project on it is proved.
    """
    if (share := getattr(verdict, "share", None)) is None:
        raise ModelError("this verdict has no share of the starts. Ask for one with share=1.")
    names, (both, least, most) = share.proved.names, _extents(share)
    chosen = share_planes(share)[0] if plane is None else read_plane(plane, names)
    shown, varies = [names.index(name) for name in chosen], np.nextafter(least, np.inf) < most
    scale = np.where(varies, most - least, 1)
    edges = [np.linspace(least[j] - scale[j] / 50, most[j] + scale[j] / 50, _PIXELS + 1) for j in shown]
    proved, rest = (_density(boxes, shown, edges, scale) for boxes in both)
    part = np.divide(proved, proved + rest, out=np.full_like(proved, np.nan), where=proved + rest > 0)

    axes = axes or Figure(figsize=PANEL, layout="constrained").add_subplot()
    extent = (*edges[0][[0, -1]], *(edges[1][[0, -1]] if len(shown) == 2 else (0, 1)))
    colours = _SHADES(np.where(part == 1, np.inf, part))
    axes.imshow(colours, extent=extent, origin="lower", aspect="auto", interpolation="none")
    upright: dict[str, object] = {"ylabel": chosen[1]} if len(shown) == 2 else {"yticks": []}
    axes.set(xlabel=chosen[0], **upright)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.set_title(f"Starts: at least {percentage(share.at_least)} are proved", fontsize=10)
    if isinstance(verdict, Refuted):
        point = [*(float(verdict.counterexample[name]) for name in chosen), 0.5][:2]
        axes.plot(*point, "X", color=RED, markeredgecolor="white", markersize=10, clip_on=False, label="counterexample")
    if np.delete(varies, shown).any():
        parts = ScalarMappable(Normalize(0, 1), _SHADES)
        axes.figure.colorbar(parts, ax=axes, format=PercentFormatter(1), label="part proved, over the other states")
        return legend_below(axes, {"all proved": Patch(facecolor=_PROVED), "none proved": Patch(facecolor=_REST)})
    return legend_below(axes, {"proved": Patch(facecolor=_PROVED), "not proved": Patch(facecolor=_REST)})
