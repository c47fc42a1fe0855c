"""What a verdict promises and assumes, in plain sentences."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from safeagent.certificate import CellProof, Certificate
from safeagent.certificate.risk import RiskProof
from safeagent.certificate.tube import TubeProof
from safeagent.check.rules.chance import chance_of
from safeagent.model import exact
from safeagent.model.core import Core
from safeagent.prove.risk import wording as risk_wording
from safeagent.prove.tube import wording as tube_wording

_SYSTEMS = {
    "step": "the system is the map under [step].",
    "sampled": "the system is the exact solution of [flow], with inputs held for {period:g} at a time.",
    "continuous": "feedback is continuous (Filippov's solutions). A sampled controller needs timing.period.",
}


def point(values: Mapping[str, Fraction] | Mapping[str, float]) -> str:
    def spell(value: Fraction | float) -> str:
        short = isinstance(value, Fraction) and (value.denominator == 1 or not 1e-300 < abs(value) < 1e300)
        return str(value) if short else f"{float(value):.10g}"

    return ", ".join(f"{name} = {spell(value)}" for name, value in values.items())


def box(ranges: Mapping[str, tuple[float, float]]) -> str:
    """Elements of an array that all have one range are named together."""
    arrays: dict[str, dict[str, tuple[float, float]]] = {}
    for name, ends in ranges.items():
        arrays.setdefault(name.partition("[")[0], {})[name] = ends
    named: dict[str, tuple[float, float]] = {}
    for array, elements in arrays.items():
        alike = len(elements) > 1 and len(set(elements.values())) == 1
        named |= {f"{array}[...]": next(iter(elements.values()))} if alike else elements
    return ", ".join(f"{name} in [{low:.6g}, {high:.6g}]" for name, (low, high) in named.items())


def either(options: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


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
    if core.noises:
        lines.append("each draw of noise is independent, and has its stated distribution.")
    return lines


def promises(certificate: Certificate) -> list[str]:
    core = certificate.formulation.core
    lines = [f"The claim {claim.name!r} holds." for claim in core.claims]
    if not certificate.tasks:
        return lines
    task, proof = core.tasks[0], certificate.tasks[0]
    if isinstance(proof, RiskProof):
        return [*lines, *risk_wording.promises(core, proof)]
    if isinstance(proof, TubeProof):
        return [*lines, *tube_wording.promises(core, proof)]
    region = "the safe states in range" + ("" if proof.level is None else f" with L <= {float(proof.level):.7g}")
    region = proof.region_in_words or region
    who = "every action" if task.require == "all" and not certificate.own else "some action"
    chance = chance_of(certificate)
    if chance is not None:
        lines.append(
            f"This is no sure guarantee: what follows holds for each action with probability p, "
            f"and log10 p >= {chance.log10_p:.6g}."
        )
    lines.append(f"The certified region is {region}. It holds every start.")
    if task.goal is None:
        lines.append(f"From each certified state, {who} stays safe and in the region.")
        if task.decay is not None:
            factor = f"(1 - {float(task.decay):g})**steps" if core.time == "step" else f"exp(-{float(task.decay):g} t)"
            lines.append(f"L approaches zero: it is at most its first value times {factor}.")
        return lines
    lines.append(
        f"From each certified state, {who} stays safe and enters the goal or lowers L by {float(proof.delta or 0):.4g}."
    )
    if chance is not None:
        return [*lines, *chance.tail()]
    steps = certificate.step_bound
    bound = (
        "L is unbounded on the starts, so each has its own step bound"
        if steps is None
        else f"it takes at most {steps} actions"
    )
    return [*lines, f"The goal is reached: {bound}. {_afterwards(certificate)}"]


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
    hold = core.tasks[-1].level
    return "the goal" if hold is None else f"the part of the goal with L <= {exact.nearest(hold):.7g}"


def _afterwards(certificate: Certificate) -> str:
    promise = certificate.formulation.core.promise
    if promise.returns_to_goal:
        return "From the goal some action keeps the state certified, so it returns to the goal for ever."
    if not promise.keeps_goal:
        return "The promise ends on entering the goal."
    if not certificate.tasks[0].uses_lyapunov or certificate.formulation.core.tasks[-1].level is not None:
        return (
            f"Here that means the set that is kept: {kept_set(certificate)}. On the way there, the state may pass "
            f"through the rest of the goal and leave it. From then on, some action always keeps it in the goal."
        )
    return "From then on, some action always keeps the state in the goal."


def survey(core: Core, shares: Mapping[str, float], failures: Mapping[str, Mapping[str, float]]) -> list[str]:
    verb = "keeps" if core.tasks and core.tasks[0].goal is None else "descends"
    lines = []
    for name, share in shares.items():
        example = f"; not from {point(failures[name])}" if name in failures else ""
        lines.append(f"Estimate: {name} {verb} on {share:.1%} of the region{example}.")
    return lines
