"""States against time: a proof's tubes, runs under noise, and the run from a counterexample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from safeagent.certificate import Certificate
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.numeric.trajectory import Trajectory
from safeagent.prove.verdict import Proved, Refuted, Verdict
from safeagent.regions import regions_of
from safeagent.report.plots import INK, PALETTE, PANEL, RED, TUBE, index_of, shortened, states_of_the_task
from safeagent.report.slices import Paint, as_verdict, centre_of, limits_on, noisy_runs, proved_runs
from safeagent.report.tubes import tubes_of

MOST_GRAPHS = 12
_RETURNING = "#b7d3ee"
_UNSAFE = PALETTE[Paint.UNSAFE] * [1, 1, 1, 0.6]  # Light enough for a run to show on it.


def plot_tubes(verdict: Verdict | Certificate, states: Sequence[Any] | None = None) -> Figure:
    """For a proof by tubes: the proved bounds on `states` against time, around a few simulated runs.

    By default there are up to 12, with those that the task reads. The tube of an ellipsoid that returns into itself
    follows those of the starts.
    """
    if not isinstance(verdict := as_verdict(verdict), Proved):
        raise ModelError(f"only a proof has tubes, and this verdict is {verdict.status}.")
    formulation, tubes = verdict.certificate.formulation, tubes_of(verdict.certificate)
    bands = [(tubes.hull(), TUBE, "tubes of the starts")]
    bands += [(tubes.returning, _RETURNING, "tube of the ellipsoid")] if tubes.returning else []
    figure, graphs = _graphs(formulation, list(map(str, states or _chief_states(formulation))))
    is_map = formulation.core.time == "step"
    for name, axes in graphs.items():
        j, first = index_of("state", name, formulation.core.names), 0
        for (low, high), colour, label in bands:
            edges, first = (first + np.arange(len(low) + 1) + is_map / 2) * tubes.period, first + len(low)
            if len(low):
                axes.stairs(high[:, j], edges, baseline=low[:, j], fill=True, color=colour, label=label)
        for run in proved_runs(verdict):
            axes.plot(run.times, run.rows[:, j], color=INK, linewidth=0.5, label="simulated runs")
    return _finish(figure, graphs, verdict)


def plot_noisy_runs(verdict: Verdict) -> Figure:
    """For a proof of the risk of one action: a few runs of it, each with its own draws of the noise."""
    figure, graphs = _graphs(verdict.formulation, _chief_states(verdict.formulation))
    for run in noisy_runs(verdict):
        columns = run.columns()
        for name, axes in graphs.items():
            axes.plot(run.times, columns[name], color=INK, linewidth=0.5, alpha=0.7, label="simulated runs")
    return _finish(figure, graphs, verdict)


def plot_failure(verdict: Verdict, action: str, run: Trajectory) -> Figure:
    """The run of one action from a counterexample, with its inputs and L if there is room."""
    columns, states = run.columns(), verdict.formulation.states
    names = [*_chief_states(verdict.formulation), *list(columns)[len(states) :]][:MOST_GRAPHS]
    figure, graphs = _graphs(verdict.formulation, names, across=1 if len(names) <= 4 else 3)
    figure.suptitle(f"{shortened(action)}, from the counterexample", fontsize=10, parse_math=False)
    for name, axes in graphs.items():
        axes.plot(run.times, columns[name], color=RED, marker="o" if len(run.times) < 20 else "", markersize=3)
        low, high = axes.get_ylim()
        room = max(0, 1e-3 * max(abs(low), abs(high), 1e-3) - (high - low))  # So that a stall looks like one.
        axes.set_ylim(low - room, high + room)
    return _finish(figure, graphs, verdict)


def _chief_states(formulation: Formulation) -> list[str]:
    """As many as get a graph, in their own order. Those that the task reads are chosen first."""
    read = states_of_the_task(formulation.core)
    chosen = sorted(formulation.states, key=lambda name: name not in read)[:MOST_GRAPHS]
    return [name for name in formulation.states if name in chosen]


def _graphs(formulation: Formulation, names: list[str], across: int = 3) -> tuple[Figure, dict[str, Axes]]:
    """A figure with empty axes for each name."""
    across = min(len(names), across)
    rows, is_map = -(-len(names) // across), formulation.core.time == "step"
    figure = Figure(figsize=(PANEL[0] * max(across, 1.4), 0.9 + 1.3 * rows), layout="constrained")
    graphs = {name: figure.add_subplot(rows, across, number) for number, name in enumerate(names, 1)}
    for name, axes in graphs.items():
        axes.set(ylabel=name.replace(" ", "\n"), xlabel=("step" if is_map else "time") * (name in names[-across:]))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_map, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(scilimits=(-3, 4), useOffset=False)
        axes.use_sticky_edges = False
    return figure, graphs


def _finish(figure: Figure, graphs: dict[str, Axes], verdict: Verdict) -> Figure:
    names, entries = verdict.formulation.core.names, dict[str, Any]()
    for name, axes in graphs.items():
        if name in names and _shade_unsafe(axes, verdict, names.index(name)):
            entries["unsafe"] = Patch(facecolor=_UNSAFE)
        entries |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if entries:
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.align_ylabels()
    return figure


def _shade_unsafe(axes: Axes, verdict: Verdict, j: int) -> bool:
    """Behind a graph of state j against time, shade what its own limits forbid. Returns whether any is in view."""
    core, extent = verdict.formulation.core, (*axes.get_xlim(), *axes.get_ylim())
    clocks, centre = [k for k, x in enumerate(core.states) if x.clock], centre_of(verdict)
    times, values = np.meshgrid(np.linspace(*extent[:2], 200 if clocks else 1), np.linspace(*extent[2:], 200))
    points = np.tile(centre, (times.size, 1))
    began = centre[clocks] if isinstance(verdict, Refuted) else 0
    points[:, j], points[:, clocks] = (
        values.ravel(),
        (began + times.reshape(-1, 1)).clip(0, float(core.within or np.inf)),
    )
    safe = limits_on(verdict, [core.names[k] for k in (j, *clocks)])
    unsafe = ~regions_of(verdict).holds(safe, points).reshape(times.shape)
    if unsafe.any():
        shade = _UNSAFE * unsafe[..., None]
        axes.set_autoscale_on(False)
        axes.imshow(shade, extent=extent, origin="lower", aspect="auto", interpolation="none", zorder=0)
    return bool(unsafe.any())
