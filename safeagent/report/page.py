"""The report: one HTML file that needs no network and runs no script."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

from safeagent.certificate import CellProof, Certificate
from safeagent.check.rules.chance import chance_of
from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically
from safeagent.prove import wording
from safeagent.prove.risk.wording import rounded
from safeagent.prove.verdict import Proved, Refuted, Unknown, Verdict
from safeagent.regions import regions_of
from safeagent.report import formulas, plots
from safeagent.report.against_time import MOST_GRAPHS, plot_failure, plot_noisy_runs, plot_tubes
from safeagent.report.recoverable import plot_recoverable
from safeagent.report.shares import plot_share, share_planes
from safeagent.report.slices import as_verdict, failing_runs, planes
from safeagent.report.tubes import tubes_of
from safeagent.shield import Shield

_MOST_PLANES = 3
_MOST_MAPS = 18  # Of actions, and of claims.
_MOST_RUNS = 4
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "safeagent", "font.size": 9}


class Picture(NamedTuple):
    description: str
    source: str | None  # A data URL. None if it could not be drawn, and then the description says why.


def save_report(verdict: Verdict | Certificate | Shield, path: str | Path) -> None:
    """Write the report. A certificate is checked first, and raises InvalidCertificate if it proves nothing."""
    write_atomically(path, report_html(verdict).encode(errors="replace"))


def report_html(verdict: Verdict | Certificate | Shield) -> str:
    """The whole page: the verdict and its assumptions in words, the maps, and the formulas.

    A shield's page is that of its certificate, with maps of what it can recover from.
    """
    shield = verdict if isinstance(verdict, Shield) and verdict.recovery is not None else None
    verdict = as_verdict(verdict)
    regions = regions_of(verdict)
    core, read = regions.core, plots.states_of_the_task(regions.core)
    shown = sorted(planes(core), key=read.isdisjoint)[:_MOST_PLANES]
    actions = list(plots.mapped_actions(verdict))
    share, sections = _share(verdict), formulas.sections(regions.formulation)
    one_risk = regions.from_starts and not regions.by_tubes  # It is the same for all starts, so it has no map.
    claims, states = [claim.name for claim in core.claims], len(regions.formulation.states)
    runs = list(failing_runs(verdict).items())[:_MOST_RUNS] if isinstance(verdict, Refuted) else []

    def maps(draw: Callable[..., Any], names: list[str]) -> list[Picture]:
        count = max(1, _MOST_MAPS // max(1, len(names)))
        return [_map(draw, verdict, plane, name) for name in names[:_MOST_MAPS] for plane in shown[:count]]

    return _template("page.html").render(
        **_words(verdict),
        regions=[_map(plots.plot_region, verdict, plane) for plane in shown if core.tasks and not (share or one_risk)],
        actions=maps(plots.plot_action, actions),
        claims=maps(plots.plot_claim, claims),
        omitted=[*actions[_MOST_MAPS:], *claims[_MOST_MAPS:]],
        runs=[_picture(f"The run of {name}", partial(plot_failure, verdict, name, run)) for name, run in runs],
        noisy=_picture("Runs under noise", partial(plot_noisy_runs, verdict)) if one_risk else None,
        graphs=f"These are {MOST_GRAPHS} of the {states} states." * (states > MOST_GRAPHS),
        tubes=_tubes(verdict) if isinstance(verdict, Proved) and regions.by_tubes else None,
        share=share,
        recoverable=[] if shield is None else _recoverable(shield),
        by_table=regions.by_table,
        sliced=len(core.states) > 2,
        task=sections.pop("Task", []),
        sections=sections,
        fingerprint=regions.formulation.fingerprint[:16],
        version=version("safeagent"),
    )


def summary_html(verdict: Verdict | Certificate) -> str:
    """The verdict in words, with one map: a fragment for a notebook."""
    verdict = as_verdict(verdict)
    core = regions_of(verdict).core
    draw, *name = (plots.plot_region,) if core.tasks else (plots.plot_claim, core.claims[0].name)
    if verdict.share and not verdict:
        picture = _share_map(verdict, share_planes(verdict.share)[0])
    else:
        picture = _map(draw, verdict, planes(core)[0], *name)
    return _template("summary.html").render(**_words(verdict), picture=picture)


@cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("safeagent.report")
    settings: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    return jinja2.Environment(loader=loader, autoescape=True, **settings).get_template(f"{name}.jinja")


def _words(verdict: Verdict) -> dict[str, Any]:
    core = regions_of(verdict).core
    chance = chance_of(verdict.certificate) if isinstance(verdict, Proved) else None
    return {
        "verdict": verdict,
        "name": core.name,
        "status": "chance" if chance else verdict.status,
        "facts": list(_facts(verdict)),
        "sentences": _sentences(verdict),
        "assumptions": [line[0].upper() + line[1:].replace("`", '"') for line in wording.assumptions(core)],
        "verb": "descends" if core.tasks and core.tasks[0].goal is not None else "stays in the region",
        "failures": dict.fromkeys(verdict.disturbances if isinstance(verdict, Refuted) else (), "the counterexample")
        | {name: wording.point(state) for name, state in verdict.failures.items()},
        "candidates": {name: (each.status, _sentences(each)[-1]) for name, each in verdict.candidates.items()},
    }


def _sentences(verdict: Verdict) -> list[str]:
    if isinstance(verdict, Proved):
        return wording.promises(verdict.certificate)
    if isinstance(verdict, Refuted):
        return [f"At {wording.point(verdict.counterexample)}:", verdict.reason]
    assert isinstance(verdict, Unknown)
    where = [f"What is undecided lies within {wording.box(verdict.undecided.hull())}."] if verdict.undecided else []
    return [*where, verdict.reason]


def _facts(verdict: Verdict) -> Iterator[tuple[str, str]]:
    if isinstance(verdict, Proved):
        certificate = verdict.certificate
        if (chance := chance_of(certificate)) is not None:
            yield "log₁₀ p for each action, at least", f"{chance.log10_p:.6g}"
        if verdict.risk is not None:
            yield "chance of failure, at most", f"{rounded(verdict.risk):.3g}"
        if verdict.expected_steps is not None and verdict.formulation.core.tasks[0].goal is not None:
            yield "expected actions, at most", f"{rounded(verdict.expected_steps):g}"
        if (within := certificate.formulation.core.within) is not None:
            unit = "steps" if verdict.formulation.core.time == "step" else "time"
            yield f"{unit} that the promise covers", f"{float(within):g}"
        if verdict.step_bound is not None:
            yield "actions to the goal, at most", f"{verdict.step_bound:,}"
        if verdict.delta is not None and certificate.tasks[0].uses_lyapunov:
            yield "δ, the drop in L for each action", f"{verdict.delta:.4g}"
        if certificate.level is not None:
            yield "certified level of L", f"{float(certificate.level):.7g}"
        if (cells := sum(len(proof.cells.tree) for proof in certificate.tasks if isinstance(proof, CellProof))) > 1:
            yield "cells in the certificate", f"{cells:,}"
    if verdict.share and not verdict:
        yield "of the starts are proved, at least", wording.percentage(verdict.share.at_least)
    elif isinstance(verdict, Unknown) and verdict.undecided:
        yield "undecided boxes", f"{len(verdict.undecided):,}"
    if verdict.share_sought and not (verdict or verdict.share):
        yield "of the starts are proved", "none"
    if verdict.largest_level is not None:
        yield "highest level that might hold (estimate)", f"{verdict.largest_level:.4g}"


def _share(verdict: Verdict) -> dict[str, Any] | None:
    if verdict or not (share := verdict.share):
        return None
    maps = [_share_map(verdict, plane) for plane in share_planes(share)[:_MOST_PLANES]]
    proof = Proved(formulation=share.certificate.formulation, certificate=share.certificate)
    region = _map(plots.plot_region, proof, planes(verdict.formulation.core)[0])
    return {"maps": [*maps, region], "sentences": wording.promises(share.certificate), "boxes": len(share.proved)}


def _share_map(verdict: Verdict, plane: tuple[str, ...]) -> Picture:
    def figure() -> Any:
        return plot_share(verdict, plane=plane).figure

    return _picture(f"Map of the starts that are proved, over {' and '.join(plane)}", figure)


def _recoverable(shield: Shield) -> list[Picture]:
    told = [tuple(name for name in plane if name in shield.states) for plane in planes(shield.formulation.core)]
    return [
        _map(plot_recoverable, shield, plane, what="what is recoverable")
        for plane in [*filter(None, told)][:_MOST_PLANES]
    ]


def _tubes(verdict: Proved) -> dict[str, Any]:
    tubes, setpoints = tubes_of(verdict.certificate), verdict.formulation.core.setpoints
    setpoint = [f"{name} = {tubes.start[name]:.3g}" for each in setpoints for name in each.states if tubes.start]
    return {
        "picture": _picture("The tubes against time", partial(plot_tubes, verdict)),
        "drawn": len(tubes.from_starts),
        "total": tubes.total,
        "led": len(tubes.hull().low) > 0,
        "returns": bool(tubes.returning),
        "setpoint": ", ".join(setpoint),
    }


def _map(
    draw: Callable[..., Any], verdict: Any, plane: tuple[str, ...], *name: str, what: str = "the region"
) -> Picture:
    def figure() -> Figure:
        return draw(verdict, *name, plane=plane).figure

    return _picture(f"Map of {name[0] if name else what} over {' and '.join(plane)}", figure)


def _picture(description: str, figure: Callable[[], Figure]) -> Picture:
    """An SVG inside an <img>, where a browser lets it run nothing."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser sets the text, in fonts of its own.
        try:
            figure().savefig(svg := io.BytesIO(), format="svg", dpi=200, metadata={"Date": None})
        except ModelError as error:  # A verdict can be sure of a model that the simulator refuses.
            return Picture(f"{description} is missing: {error}", None)
    return Picture(description, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")
