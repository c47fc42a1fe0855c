"""What a certificate assumes, and which set it keeps, in plain words."""

import re
from collections.abc import Mapping
from decimal import ROUND_DOWN, Context, Decimal

import numpy as np

from safeagent.certificate import CellProof, Certificate
from safeagent.certificate.tube import Returning
from safeagent.model import exact
from safeagent.model.core import Core
from safeagent.model.graph import TRUE

_SYSTEMS = {
    "step": "the system is the map under [step].",
    "sampled": "the system is the exact solution of [flow], with inputs held for {period:g} at a time.",
    "continuous": "feedback is continuous (Filippov's solutions). A sampled controller needs timing.period.",
}


def box(ranges: Mapping[str, tuple[float, float]]) -> str:
    """Elements of an array that all have one range are named together."""
    arrays: dict[str, dict[str, tuple[float, float]]] = {}
    for name, ends in ranges.items():
        arrays.setdefault(re.sub(r"\[[\d,]+\]", "[...]", name), {})[name] = ends
    named: dict[str, tuple[float, float]] = {}
    for array, elements in arrays.items():
        alike = len(elements) > 1 and len(set(elements.values())) == 1
        named |= {array: next(iter(elements.values()))} if alike else elements
    return ", ".join(f"{name} in [{low:.6g}, {high:.6g}]" for name, (low, high) in named.items())


def percentage(share: float) -> str:
    """Rounded down, to four digits."""
    return f"{Context(4, ROUND_DOWN).multiply(Decimal(share), 100).normalize():f} %"


def assumptions(core: Core) -> list[str]:
    lines = [_SYSTEMS[core.time].format(period=float(core.period))] if core.dynamics else []
    if core.disturbances:
        lines.append(f"what is uncertain stays in range: {box({w.name: w.box for w in core.disturbances})}.")
    for coverage, confidence, runs in dict.fromkeys((w.coverage, w.confidence, w.samples) for w in core.fitted):
        names = [w.name for w in core.fitted if (w.coverage, w.confidence, w.samples) == (coverage, confidence, runs)]
        lines.append(
            f"the model was fitted to data. With {float(100 * confidence):.12g}% confidence, the ranges of "
            f"{', '.join(names)} hold throughout at least {float(100 * coverage):.12g}% of runs like the {runs} that "
            f"were held out, taken as independent. Elsewhere only the shield's monitor watches them."
        )
    if chosen := [setpoint.name for setpoint in core.setpoints if setpoint.when is not TRUE]:
        lines.append(
            f"the setpoint {', '.join(chosen)} satisfies its `when`. Nothing is promised where no value of it does."
        )
    if core.noises:
        lines.append("each draw of noise is independent, and has its stated distribution.")
    return lines


def kept_set(certificate: Certificate) -> str | None:
    """The set that is entered and then never left, if the task has one. It may be less than the goal."""
    core = certificate.formulation.core
    if not core.promise.keeps_goal:
        return None
    proof = certificate.tasks[0]
    if isinstance(proof, CellProof) and not proof.uses_lyapunov:
        low, high = proof.cells.tree.leaves(np.array([state.integer for state in core.states]))
        held = (proof.cell_values == 0) & proof.cells.keeps.any(1)
        hull = zip(low[held].min(0, initial=np.inf), high[held].max(0, initial=-np.inf), strict=True)
        ranges = box({state.name: ends for state, ends in zip(core.states, hull, strict=True)})
        return f"the part of the goal where the table has rank 0, which lies within {ranges}"
    if isinstance(proof, Returning):
        return "the tube of an ellipsoid, which lies in the goal"
    hold = core.tasks[-1].level
    return "the goal" if hold is None else f"the part of the goal with L <= {exact.nearest(hold):.7g}"
