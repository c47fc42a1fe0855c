"""In float32 an observation is a rounded state, and an action a rounded law. The proof has to cover both."""

from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

import safeagent
from safeagent.certificate import Certificate
from safeagent.check.obligations import in_need
from safeagent.gym.adapter import Adapter, as_it_is
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError
from safeagent.model.program import bounded_noise

_TIMEOUT = 120
Errors = tuple[tuple[Variable, float], ...]  # How far each state or input may be rounded.


def covering(shield: Any, adapter: Adapter) -> Any:
    """`shield`, or if its proof leaves out the rounding, one with the same settings whose proof does not.

    Raises ModelError if there is none.
    """
    if (certificate := shield.certificate) is None:
        return shield
    # Under continuous feedback no proof is about a law that the wrapper runs.
    drives = adapter.takes_inputs and certificate.formulation.core.time != "continuous"
    seen = _in_states(certificate, adapter.state is as_it_is, drives) if adapter.single else ()
    sent = _in_inputs(certificate) if adapter.rounds_inputs and drives else ()
    if not seen and not sent:
        return shield
    try:
        return shield.with_certificate(_proved_with(certificate, seen, sent))
    except ModelError as error:
        tables = " and ".join(["[sensor]"] * bool(seen) + ["[actuator]"] * bool(sent))
        raise ModelError(
            f"this environment rounds {', '.join(v.name for v, _ in seen + sent)} to float32, and the proof does not "
            f"cover that. Declare the error under {tables} and prove it again, or have the environment use float64. "
            f"With the rounding added: {error}"
        ) from None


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
    return float(np.spacing(np.float32(size * (1 - 2.0**-23)))) if size < 1e38 else np.inf


def _in_states(certificate: Certificate, direct: bool, drives: bool) -> Errors:
    """The rounding that neither the sensor errors cover, nor the cells' margins while nothing else reads the state.

    Unless the observation is `direct`, or on an endless range, a declared sensor error is taken on trust.
    """
    core = certificate.formulation.core
    parts = [part for action in core.actions for part in (action.when, *(action.law if drives else ()))]
    looked_up = [proof.cells for proof in certificate.tasks if len(proof.cells.tree) > 1]
    if not (read := not all(x.integer for x in g.variables(*parts))) and not looked_up:
        return ()
    errors = {}
    for x in core.states:
        trusted = x.integer or (x.sensor and not (direct and np.isfinite(x.box).all()))
        errors[x] = 0.0 if trusted else _spacing(certificate, x, [x.symbol]) / (2 if direct else 1)
    each = np.array(list(errors.values())).clip(max=1e300)
    if not read and all(((each if c.axes is None else abs(c.axes) @ each) <= c.slack).all() for c in looked_up):
        return ()
    return tuple((x, error) for x, error in errors.items() if error > x.sensor and not x.delayed)


def _in_inputs(certificate: Certificate) -> Errors:
    """The rounding of the laws that no actuator error covers. At a limit it is inward, and so by a whole gap."""
    core = certificate.formulation.core
    declared, found = {w.name: w.box[1] for w in core.disturbances}, []
    for u, *laws in zip(core.inputs, *(action.law for action in core.actions), strict=True):
        exact = all(_is_single(law, np.abs(u.box).max() <= 2**24) for law in laws)
        if not exact and (error := _spacing(certificate, u, laws)) > declared.get(u.error.name, 0):
            found.append((u, error))
    return tuple(found)


def _is_single(law: g.Expr, small: bool) -> bool:
    """Whether the law only chooses among numbers that float32 holds exactly, as it does `small` whole ones."""

    def visit(node: g.Expr, parts: list[bool]) -> bool:
        if node.op == "const":
            return bool(abs(node.data) < 1e38 and Fraction(float(np.float32(node.data))) == node.data)
        return all(parts[1:]) if node.op == "ite" else node.integer and small

    return g.fold([law], visit, lambda node: node.op != "ite")[0]


@lru_cache(8)
def _proved_with(certificate: Certificate, seen: Errors, sent: Errors) -> Certificate:
    """The same task, with at least the same δ, under these further errors."""
    formulation, proof = certificate.formulation, certificate.tasks[0]
    if endless := [v.name for v, error in seen + sent if error == np.inf]:
        raise ModelError(f"{endless[0]} has no bound on the certified region, and so its rounding has none.")
    declared = {w.name: Fraction(w.box[1]) for w in formulation.core.disturbances if np.isfinite(w.box[1])}
    errors = {
        table: {v.name: declared.get(v.error.name, 0) + Fraction(error) for v, error in found}
        for table, found in (("sensor", seen), ("actuator", sent))
    }
    if proof.method == "table":
        verdict = safeagent.synthesize(formulation.replace(**errors), timeout=_TIMEOUT)
    else:
        task = {"min_drop": proof.delta} if proof.delta else {}
        verdict = safeagent.verify(formulation.replace(**errors, task=task), timeout=_TIMEOUT)
    if not isinstance(verdict, safeagent.Proved):
        raise ModelError(str(verdict))
    return verdict.certificate
