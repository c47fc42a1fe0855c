"""In float32 an observation is a rounded state, and an action a rounded law. The proof has to cover both."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

import safeagent
from safeagent.certificate import Certificate
from safeagent.check.rules.obligations import in_need
from safeagent.check.rules.program import bounded_noise
from safeagent.gym.adapter import Adapter, as_it_is
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation

_TIMEOUT = 120
_ROOM = 4  # How many times its size a state may grow to during an action. The new proof shows that it stays so.
_WHOLE = 2**24  # float32 holds every whole number up to this.
Errors = tuple[tuple[Variable, float], ...]  # How far each state or input may be rounded.


def covering(shield: Any, adapter: Adapter) -> Any:
    """`shield`, or if its proof leaves out the rounding, one with the same settings whose proof does not.

    Raises ModelError if there is none.
    """
    if (certificate := shield.certificate) is None:
        return shield
    # Under continuous feedback no proof is about a law that the wrapper runs.
    drives = adapter.takes_inputs and certificate.formulation.core.time != "continuous"
    seen = _in_states(certificate, adapter, drives) if adapter.single else ()
    sent = _in_inputs(certificate) if adapter.rounds_inputs and drives else ()
    if not seen and not sent:
        return shield
    try:
        shield = shield.with_certificate(_proved_with(certificate, seen, sent, drives))
    except ModelError as error:
        tables = " and ".join(["[sensor]"] * bool(seen) + ["[actuator]"] * bool(sent))
        raise ModelError(
            f"this environment rounds {', '.join(v.name for v, _ in seen + sent)} to float32, and the proof does not "
            f"cover that. Declare the error under {tables} and prove it again, or have the environment use float64. "
            f"With the rounding added: {error}"
        ) from None
    return covering(shield, adapter)  # The new proof may look up cells where the old one did not.


def _spacing(certificate: Certificate, variable: Variable, values: list[g.Expr]) -> float:
    """The widest gap between singles in the range of `variable`, or if that is endless, among its certified values."""
    size = float(np.abs(variable.box).max())
    if size == np.inf:
        from safeagent.prove.effort import Effort
        from safeagent.prove.extremes import upper_bound

        core = certificate.formulation.core
        variables = (*core.states, *bounded_noise(core, certificate.deviations))
        sets = [(variables, [in_need(core, t, p.level)]) for t, p in zip(core.tasks, certificate.tasks, strict=False)]
        bounds = [upper_bound(sets, g.call("abs", value), Effort(), 2).value for value in values]
        size = max(np.inf if bound is None else float(bound) for bound in bounds)
    return 2.0 ** (math.frexp(math.nextafter(max(size, 2.0**-125), 0))[1] - 24) if size < 1e38 else np.inf


def _straying(core: Core) -> list[Variable]:
    """The states that may leave their ranges, or the certified region, during an action."""
    walls = set(g.conjuncts(core.tasks[0].safe))
    return [
        x
        for x in core.states
        if core.samples > 1
        and not (
            x.periodic or x.saturate or x.delayed or (x.integer and g.le(g.call("abs", x.symbol), _WHOLE) in walls)
        )
        and not (x.low and x.high and walls.issuperset(g.conjuncts(x.contains())))
    ]


def _in_states(certificate: Certificate, adapter: Adapter, drives: bool) -> Errors:
    """The rounding that neither the sensor errors cover, nor the cells' margins while nothing else reads the state.

    Behind `state=`, or on an endless range, a declared sensor error is taken on trust.
    """
    core, direct = certificate.formulation.core, adapter.state is as_it_is
    parts = [part for action in core.actions for part in (action.when, *(action.law if drives else ()))]
    if len(certificate.tasks) > 1:  # The goal then decides which task applies.
        parts += [task.goal for task in core.tasks if task.goal]
    looked_up = [proof.cells for proof in certificate.tasks if len(proof.cells.tree) > 1]
    if not (read := g.variables(*parts)) and not looked_up:
        return ()
    queue_is_exact = not _rounded_laws(core) and (adapter.rounds_inputs or not adapter.continuous)
    errors, straying = {}, _straying(core) if drives else []
    for x in core.states:
        trusted = (x.delayed and queue_is_exact) or (x.sensor and not (direct and np.isfinite(x.box).all()))
        gap = 0.0 if trusted else _spacing(certificate, x, [x.symbol])
        if x in straying and not x.integer:
            gap *= _ROOM
        errors[x] = 0.0 if x.integer and gap <= 1 else gap / 2 if direct and not x.delayed else gap
    each = np.array(list(errors.values())).clip(max=1e300)
    within = all(((each if c.axes is None else abs(c.axes) @ each) <= c.slack).all() for c in looked_up)
    counters = [x for x in straying if x.integer and x.symbol in read]  # They are exact only once they have a bound.
    if within and not counters and not any(error for x, error in errors.items() if x.symbol in read):
        return ()
    return tuple((x, error) for x, error in errors.items() if error > x.sensor or x in counters)


def _in_inputs(certificate: Certificate) -> Errors:
    """The rounding of the laws that no actuator error covers. At a limit it is inward, and so by a whole gap."""
    core = certificate.formulation.core
    errors = [(u, _spacing(certificate, u, laws)) for u, laws in _rounded_laws(core).items()]
    return tuple((u, error) for u, error in errors if error > _declared(core, u))


def _declared(core: Core, variable: Variable) -> float:
    """The sensor error of a state, or the actuator error of an input."""
    return next((w.box[1] for w in core.disturbances if w.name == variable.error.name), 0.0)


def _rounded_laws(core: Core) -> dict[Variable, list[g.Expr]]:
    """The laws of each input that float32 may not hold exactly."""
    rows = zip(core.inputs, *(action.law for action in core.actions), strict=True)
    return {u: laws for u, *laws in rows if not all(_is_single(law, np.abs(u.box).max() <= _WHOLE) for law in laws)}


def _is_single(law: g.Expr, small: bool) -> bool:
    """Whether the law only chooses among numbers that float32 holds exactly, as it does `small` whole ones."""

    def visit(node: g.Expr, parts: list[bool]) -> bool:
        if node.op == "const":
            return bool(abs(node.data) < 1e38 and Fraction(float(np.float32(node.data))) == node.data)
        return all(parts[1:]) if node.op == "ite" else node.integer and small

    return g.fold([law], visit, lambda node: node.op != "ite")[0]


def _safe_set(formulation: Formulation) -> list[str]:
    """The conditions of `safe`, as text. By default they are the ranges that can be left."""
    if (stated := formulation.tables()["task"].get("safe")) is not None:
        return [f"({stated})"]
    return [
        f"{x.name} {relation} ({text})"
        for x, entry in zip(formulation.core.states, formulation.document.state.values(), strict=False)
        for end, relation, text in zip((x.low, x.high), (">=", "<="), entry.range, strict=True)
        if end and not (x.periodic or x.saturate)
    ]


@lru_cache(8)
def _proved_with(certificate: Certificate, seen: Errors, sent: Errors, drives: bool) -> Certificate:
    """The same task, with at least the same δ, under these further errors."""
    formulation, proof = certificate.formulation, certificate.tasks[0]
    if endless := [v.name for v, error in seen + sent if error == np.inf]:
        raise ModelError(f"{endless[0]} has no known bound, and so its rounding has none.")
    errors = {
        table: {v.name: Fraction(_declared(formulation.core, v)) + Fraction(error) for v, error in found}
        for table, found in (("sensor", seen), ("actuator", sent))
    }
    task: dict[str, Any] = {"min_drop": proof.delta} if proof.delta and proof.method != "table" else {}
    straying = [x for x in _straying(formulation.core) if drives and x.name in errors["sensor"]]
    gaps = {x.name: 1 if x.integer else _ROOM * Fraction(_spacing(certificate, x, [x.symbol])) for x in straying}
    if bounds := [f"abs({name}) <= {_WHOLE * gap}" for name, gap in gaps.items()]:
        task["safe"] = " and ".join([*_safe_set(formulation), *bounds])
    prove = safeagent.synthesize if proof.method == "table" else safeagent.verify
    verdict = prove(formulation.replace(**errors, task=task), timeout=_TIMEOUT)
    if not isinstance(verdict, safeagent.Proved):
        raise ModelError(str(verdict))
    if verdict.certificate.deviations is not None and certificate.deviations is None:
        raise ModelError("the task holds only by chance.")
    return verdict.certificate
