"""In float32 an observation is a rounded state, and an action a rounded law. The proof has to cover both.

The sizes of these errors are guessed here, in part by the prover. No promise rests on a guess: `Cover` says how much
rounding the certificate does cover, and the wrappers hold what really happens to that.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from safeagent.certificate import Certificate, Ranks
from safeagent.certificate.proof import CellProof, Cells
from safeagent.certify import NotProved, certify
from safeagent.check.rules.obligations import in_need
from safeagent.check.rules.program import bounded_noise
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.extremes import upper_bound
from safeagent.shield.memory import SINGLE

Array = np.ndarray
Errors = tuple[tuple[Variable, float], ...]  # How far each state or input may be rounded.

_TIMEOUT = 120
_ROOM = 4  # How many times its size a state may grow to during an action. The new proof shows that it stays so.
_WHOLE = 2**24  # float32 holds every whole number up to this.


class Wiring(NamedTuple):
    """Where numbers pass through float32 between the shield and the plant, and what they are used for."""

    single_states: bool
    single_parameters: bool  # Known only from the first observation.
    single_inputs: bool
    direct: bool  # The observation is the state, with no `state=` in between.
    runs_laws: bool  # The wrapper computes the menu's laws, and sends their inputs.
    filters: bool  # The agent proposes inputs.
    command_errors: tuple[float, ...] | None  # For each input, the rounding of what `command=` makes of it.


class Cover(NamedTuple):
    """A state x may be rounded by min(`most`, `absolute` + `relative` |x|). Each is an array by state."""

    most: Array
    absolute: Array
    relative: Array
    outgrown: bool  # Some state that matters has no range to bound its size, and so its rounding.
    largest_inputs: Array  # By input: the size up to which its rounding is covered.

    def allowance(self, state: Array) -> Array:
        allowed: Array = np.minimum(self.most, self.absolute + self.relative * np.abs(state))
        return allowed


def covering(shield: Any, wiring: Wiring) -> Any:
    """`shield`, or if its proof leaves out the rounding, one with the same settings whose checked proof does not.

    Raises ModelError if there is none.
    """
    if (certificate := shield.certificate) is None:
        return shield
    seen = _uncovered_in_states(certificate, wiring) if wiring.single_states or wiring.single_parameters else ()
    sent = _uncovered_in_inputs(certificate, wiring)
    if not seen and not sent:
        return shield
    try:
        shield = shield.with_certificate(_proved_with(certificate, seen, sent, wiring.runs_laws))
    except ModelError as error:
        tables = " and ".join(["[sensor]"] * bool(seen) + ["[actuator]"] * bool(sent))
        raise ModelError(
            f"this environment rounds {', '.join(v.name for v, _ in seen + sent)} to float32, and the proof does not "
            f"cover that. Declare the error under {tables} and prove it again, or have the environment use float64. "
            f"With the rounding added: {error}"
        ) from None
    return covering(shield, wiring)  # The new proof may look up cells where the old one did not.


def cover_of(certificate: Certificate, wiring: Wiring, observed: Sequence[str]) -> Cover:
    """How much rounding a shield over this certificate can bear, in the `observed` states and in the inputs."""
    core = certificate.formulation.core
    sensors = np.array([float(x.sensor) for x in core.states])
    likely = np.maximum(sensors, list(_state_errors(certificate, wiring).values()))
    most = likely if _within_margins(certificate, likely) else sensors
    if not _cells(certificate):
        most = np.full(len(sensors), np.inf)
    exactly, warily = _read_exactly(certificate, wiring), _read_warily(certificate, wiring)
    absolute = np.where([x.symbol in exactly | warily for x in core.states], sensors, np.inf)
    for k, x in enumerate(core.states):
        if _is_exact(x, core, wiring):
            most[k] = absolute[k] = np.inf
        elif x.integer:  # A whole number that is off by no more than a half was not rounded at all.
            most[k], absolute[k] = max(most[k], 0.5), max(absolute[k], 0.5)
    relative = np.array([0.0 if x.symbol in exactly else SINGLE for x in core.states])
    straying = _straying(core) if wiring.runs_laws else []
    loose = np.array([x in straying or not np.isfinite(x.box).all() for x in core.states])
    rounded = _rounded_laws(core, wiring)
    largest = [_size_within(declared_error(core, u)) if u in rounded else np.inf for u in core.inputs]
    told = np.array([x.name in observed for x in core.states])
    outgrown = bool((told & loose & np.isfinite(np.minimum(most, absolute))).any())
    return Cover(most[told], absolute[told], relative[told], outgrown, np.array(largest))


def spacing(size: float) -> float:
    """The widest gap between singles of at most this size."""
    return 2.0 ** (math.frexp(math.nextafter(max(size, 2.0**-125), 0))[1] - 24) if size < 1e38 else np.inf


def _size_within(gap: float) -> float:
    """The size up to which singles are no more than `gap` apart."""
    return 2.0 ** (math.frexp(gap)[1] + 23) if gap else 0.0


def _gap(certificate: Certificate, variable: Variable, values: tuple[g.Expr, ...]) -> float:
    """The widest gap between singles in the range of `variable`, or if that is endless, among its certified values."""
    size = float(np.abs(variable.box).max())
    return spacing(size if size < np.inf else _largest(certificate, values))


@lru_cache(32)
def _largest(certificate: Certificate, values: tuple[g.Expr, ...]) -> float:
    core = certificate.formulation.core
    variables = (*core.states, *bounded_noise(core, certificate.deviations))
    sets = [(variables, [in_need(core, t, p.level)]) for t, p in zip(core.tasks, certificate.tasks, strict=False)]
    bounds = [upper_bound(sets, g.call("abs", value), Effort(), 2).value for value in values]
    return max(np.inf if bound is None else float(bound) for bound in bounds)


def _straying(core: Core) -> list[Variable]:
    """The states that may leave their ranges, or the certified region, during an action."""
    if core.samples == 1:
        return []
    walls = set(g.conjuncts(core.tasks[0].safe))

    def confined(x: Variable) -> bool:
        if x.periodic or x.saturate or x.delayed or x.parameter or x.clock:
            return True
        counted = x.integer and g.le(g.call("abs", x.symbol), _WHOLE) in walls
        return counted or bool(x.low and x.high and walls.issuperset(g.conjuncts(x.contains())))

    return [x for x in core.states if not confined(x)]


def _read_exactly(certificate: Certificate, wiring: Wiring) -> set[g.Expr]:
    """The states that decide something with no allowance but their sensor error."""
    core = certificate.formulation.core
    if not all(isinstance(proof, CellProof) for proof in certificate.tasks):
        return set(core.symbols)
    parts = [part for action in core.actions for part in (action.when, *(action.law if wiring.runs_laws else ()))]
    if len(certificate.tasks) > 1:  # The goal then decides which task applies.
        parts += [task.goal for task in core.tasks if task.goal]
    return set(g.variables(*parts))


def _read_warily(certificate: Certificate, wiring: Wiring) -> set[g.Expr]:
    """The states for which the shield allows their own rounding to float32, which `state=` may have magnified."""
    core = certificate.formulation.core
    task = core.tasks[0]
    read = core.symbols if wiring.filters else g.variables(task.goal, task.lyapunov or g.ZERO) if task.goal else ()
    return {x.symbol for x in core.states if x.symbol in read and (x.parameter or not wiring.direct)}


def _cells(certificate: Certificate) -> list[Cells]:
    """The tables in which the state is looked up."""
    return [proof.cells for proof in certificate.tasks if isinstance(proof, CellProof) and len(proof.cells.tree) > 1]


def _within_margins(certificate: Certificate, errors: Array) -> bool:
    """Whether each cell was proved with a margin of at least these errors, by state."""
    each = errors.clip(max=1e300)
    return all(((each if c.axes is None else abs(c.axes) @ each) <= c.slack).all() for c in _cells(certificate))


def _is_exact(x: Variable, core: Core, wiring: Wiring) -> bool:
    """Whether a state is not observed at all, or holds only earlier inputs that float32 holds exactly."""
    if x.delayed and wiring.single_states:
        return not _inexact_laws(core) and (wiring.single_inputs or not wiring.filters)
    if x.parameter:  # A setpoint is whatever the shield takes it to be.
        return not wiring.single_parameters or any(x.name in point.states for point in core.setpoints)
    return x.clock or x.hidden or not wiring.single_states


def _state_errors(certificate: Certificate, wiring: Wiring) -> dict[Variable, float]:
    """The rounding to expect: half a gap, and a whole one behind `state=`, which may pick, scale or take an angle."""
    core, errors = certificate.formulation.core, {}
    straying = _straying(core) if wiring.runs_laws else []
    for x in core.states:
        gap = 0.0 if _is_exact(x, core, wiring) else _gap(certificate, x, (x.symbol,))
        if x in straying and not x.integer:
            gap *= _ROOM
        errors[x] = (
            0.0 if x.integer and gap <= 1 else gap / 2 if wiring.direct and not (x.delayed or x.parameter) else gap
        )
    return errors


def _uncovered_in_states(certificate: Certificate, wiring: Wiring) -> Errors:
    """The rounding that neither the sensor errors cover, nor the cells' margins while nothing else reads the state.

    Behind `state=`, or with no bound on the state, the user may know better. A declared error then stands as it is,
    and each observation is held to it.
    """
    core = certificate.formulation.core
    parameters = {x.symbol for x in core.states if x.parameter}  # They are watched where they are read warily.
    read = _read_exactly(certificate, wiring) | (_read_warily(certificate, wiring) - parameters)
    if not read and not _cells(certificate):
        return ()
    errors = {
        x: 0.0 if x.sensor and not (wiring.direct and np.isfinite(x.box).all()) else error
        for x, error in _state_errors(certificate, wiring).items()
    }
    straying = _straying(core) if wiring.runs_laws else []
    counters = [x for x in straying if x.integer and x.symbol in read]  # They are exact only once they have a bound.
    harmless = not any(error for x, error in errors.items() if x.symbol in read)
    if harmless and not counters and _within_margins(certificate, np.array(list(errors.values()))):
        return ()
    return tuple((x, error) for x, error in errors.items() if error > x.sensor or x in counters)


def _uncovered_in_inputs(certificate: Certificate, wiring: Wiring) -> Errors:
    """The rounding of the laws that no actuator error covers. At a limit it is inward, and so by a whole gap."""
    core = certificate.formulation.core
    commanded = dict(zip(core.inputs, wiring.command_errors or (), strict=False))
    rounded = _rounded_laws(core, wiring)
    errors = [(u, max(_gap(certificate, u, laws), commanded.get(u, 0))) for u, laws in rounded.items()]
    return tuple((u, error) for u, error in errors if error > declared_error(core, u))


def declared_error(core: Core, variable: Variable) -> float:
    """The sensor error of a state, or the actuator error of an input."""
    return next((w.box[1] for w in core.disturbances if w.name == variable.error.name), 0.0)


def _laws(core: Core) -> dict[Variable, tuple[g.Expr, ...]]:
    return {u: tuple(action.law[k] for action in core.actions) for k, u in enumerate(core.inputs)}


def _inexact_laws(core: Core) -> dict[Variable, tuple[g.Expr, ...]]:
    """The laws of each input that float32 may not hold exactly."""
    return {
        u: laws
        for u, laws in _laws(core).items()
        if not all(_is_single(law, np.abs(u.box).max() <= _WHOLE) for law in laws)
    }


def _rounded_laws(core: Core, wiring: Wiring) -> dict[Variable, tuple[g.Expr, ...]]:
    """The laws of each input that the wrapper rounds. What `command=` makes of an exact one need not be exact."""
    if not (wiring.single_inputs and wiring.runs_laws):
        return {}
    return _inexact_laws(core) if wiring.command_errors is None else _laws(core)


def _is_single(law: g.Expr, small: bool) -> bool:
    """Whether the law only chooses among numbers that float32 holds exactly, as it does `small` whole ones."""

    def visit(node: g.Expr, parts: list[bool]) -> bool:
        if node.op == "const":
            return bool(abs(node.data) < 1e38 and Fraction(float(np.float32(node.data))) == node.data)
        return all(parts[1:]) if node.op == "ite" else node.integer and small

    return g.fold([law], visit, lambda node: node.op != "ite")[0]


def _safe_set(formulation: Formulation) -> list[str]:
    """The conditions of `safe`, as text. By default they are the ranges that can be left."""
    written = formulation.written
    if written.safe is not None:
        return [f"({written.safe})"]
    return [
        f"{x.name} {relation} ({end})"
        for x in formulation.core.states
        if x.name in written.ranges and not (x.periodic or x.saturate)
        for relation, end in zip((">=", "<="), written.ranges[x.name], strict=True)
        if end is not None
    ]


@lru_cache(8)
def _proved_with(certificate: Certificate, seen: Errors, sent: Errors, runs_laws: bool) -> Certificate:
    """The same task, with at least the same δ, under these further errors."""
    formulation, proof = certificate.formulation, certificate.tasks[0]
    if endless := [v.name for v, error in seen + sent if error == np.inf]:
        raise ModelError(f"{endless[0]} has no known bound, and so its rounding has none.")
    errors = {
        table: {v.name: Fraction(declared_error(formulation.core, v)) + Fraction(error) for v, error in found}
        for table, found in (("sensor", seen), ("actuator", sent))
    }
    task: dict[str, Any] = {"min_drop": proof.delta} if proof.delta and proof.uses_lyapunov else {}
    straying = [x for x in _straying(formulation.core) if runs_laws and x.name in errors["sensor"]]
    gaps = {x.name: 1 if x.integer else _ROOM * Fraction(_gap(certificate, x, (x.symbol,))) for x in straying}
    if bounds := [f"abs({name}) <= {_WHOLE * gap}" for name, gap in gaps.items()]:
        task["safe"] = " and ".join([*_safe_set(formulation), *bounds])
    try:
        stronger = certify(formulation.replace(**errors, task=task), _TIMEOUT, table=isinstance(proof, Ranks))
    except NotProved as failure:
        raise ModelError(str(failure.verdict)) from None
    if stronger.deviations is not None and certificate.deviations is None:
        raise ModelError("the task holds only by chance.")
    return stronger
