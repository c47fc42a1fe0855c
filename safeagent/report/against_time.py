"""States against time: the bounds of a proof's tubes, and the run from a counterexample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from safeagent.certificate import Certificate
from safeagent.model.errors import ModelError
from safeagent.numeric.trajectory import Trajectory
from safeagent.prove.verdict import Proved, Verdict
from safeagent.regions import regions_of
from safeagent.report.plots import INK, PALETTE, PANEL, RED, TUBE, index_of, shortened
from safeagent.report.slices import Paint, as_verdict, centre_of, limits_on, proved_runs
from safeagent.report.tubes import tubes_of

_RETURNING = "#b7d3ee"
_MOST_BANDS = 12


def plot_tubes(verdict: Verdict | Certificate, states: Sequence[Any] | None = None) -> Figure:
    """For a proof by tubes: the proved bounds on `states` against time, around a few simulated runs.

    By default these are the first 12. The tube of an ellipsoid that returns into itself follows those of the starts.
    """
    if not isinstance(verdict := as_verdict(verdict), Proved):
        raise ModelError(f"only a proof has tubes, and this verdict is {verdict.status}.")
    formulation, tubes = verdict.certificate.formulation, tubes_of(verdict.certificate)
    names = list(map(str, states or formulation.states[:_MOST_BANDS]))
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(PANEL[0] * columns, 0.9 + 1.5 * rows), layout="constrained")
    bands = [(tubes.hull(), TUBE, "tubes of the starts")]
    bands += [(tubes.returning, _RETURNING, "tube of the ellipsoid")] if tubes.returning else []
    is_map, entries = formulation.core.time == "step", {}
    for number, name in enumerate(names, 1):
        axes, j, first = figure.add_subplot(rows, columns, number), index_of("state", name, formulation.core.names), 0
        for (low, high), colour, label in bands:
            edges, first = (first + np.arange(len(low) + 1) + is_map / 2) * tubes.period, first + len(low)
            if len(low):
                axes.stairs(high[:, j], edges, baseline=low[:, j], fill=True, color=colour, label=label)
        for run in proved_runs(verdict):
            axes.plot(run.times, run.rows[:, j], color=INK, linewidth=0.5, label="simulated runs")
        axes.use_sticky_edges = False
        if _shade_unsafe(axes, verdict, j):
            entries["unsafe"] = Patch(facecolor=PALETTE[Paint.UNSAFE])
        axes.set(ylabel=name, xlabel=("step" if is_map else "time") * (number > len(names) - columns))
        axes.ticklabel_format(scilimits=(-3, 4), useOffset=False)
    entries |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.align_ylabels()
    return figure


def _shade_unsafe(axes: Axes, verdict: Proved, j: int) -> bool:
    """Behind a graph of state j against time, shade what its own limits forbid. Returns whether any is in view."""
    core, extent = verdict.formulation.core, (*axes.get_xlim(), *axes.get_ylim())
    clocks = [k for k, x in enumerate(core.states) if x.clock]
    times, values = np.meshgrid(np.linspace(*extent[:2], 200), np.linspace(*extent[2:], 200))
    points = np.tile(centre_of(verdict), (times.size, 1))
    points[:, j], points[:, clocks] = values.ravel(), times.clip(0, float(core.within or np.inf)).reshape(-1, 1)
    safe = limits_on(verdict, [core.names[k] for k in (j, *clocks)])
    unsafe = ~regions_of(verdict).holds(safe, points).reshape(times.shape)
    if unsafe.any():
        shade = PALETTE[Paint.UNSAFE] * unsafe[..., None]
        axes.set_autoscale_on(False)
        axes.imshow(shade, extent=extent, origin="lower", aspect="auto", interpolation="none", zorder=0)
    return bool(unsafe.any())


def plot_failure(action: str, run: Trajectory) -> Figure:
    """The run of one action from a counterexample."""
    figure: Figure = run.plot()
    figure.set_size_inches(PANEL[0] * 1.4, 0.6 + 0.95 * len(figure.axes))
    figure.suptitle(f"{shortened(action)}, from the counterexample", fontsize=10, parse_math=False)
    for axes in figure.axes:
        low, high = axes.get_ylim()
        room = max(0, 1e-3 * max(abs(low), abs(high), 1e-3) - (high - low))  # So that a stall looks like one.
        axes.set_ylim(low - room, high + room)
        axes.ticklabel_format(useOffset=False)
        axes.lines[0].set(color=RED, marker="o" if len(run.times) < 20 else "", markersize=3)
    figure.align_ylabels()
    return figure
