"""The tables that declare variables, with their errors and what is assumed of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from safeagent.model import arrays, assumptions, document, exact
from safeagent.model import graph as g
from safeagent.model.core import Fitted, Rounding, Setpoint, Variable
from safeagent.model.errors import ModelError, located
from safeagent.model.functions import as_number
from safeagent.model.graph import TRUE, Expr
from safeagent.model.noise import noises
from safeagent.model.reader import FIXED, KNOWN, Reader
from safeagent.model.syntax import identifier, spelling


@dataclass(frozen=True)
class Variables:
    own: tuple[Variable, ...]  # Those of [state].
    queue: tuple[Variable, ...]  # The delayed inputs, newest first.
    parameters: tuple[Variable, ...]  # Those of [parameter], then of [setpoint].
    inputs: tuple[Variable, ...]
    uncertain: tuple[Variable, ...]
    noises: tuple[Variable, ...]
    actuator_errors: dict[Expr, Variable]  # By input.

    @property
    def states(self) -> tuple[Variable, ...]:
        return (*self.own, *self.queue, *self.parameters)

    @property
    def sensed(self) -> list[Variable]:
        return [state for state in self.states if state.sensor]

    @property
    def disturbances(self) -> tuple[Variable, ...]:
        return (*self.uncertain, *(state.error for state in self.sensed), *self.actuator_errors.values())


def declare(read: Reader) -> Variables:
    doc = read.doc
    inputs = [u for name, entry in doc.input.items() for u in _declared(read, "input", name, entry)]
    own = _with_stops(read, [x for name, entry in doc.state.items() for x in _states(read, name, entry)])
    queue = [replace(u, name=_aged(u.name, age), delayed=True) for age in range(1, read.delay + 1) for u in inputs]
    parameters, chosen = (
        [replace(x, parameter=True) for name, entry in entries.items() for x in _declared(read, table, name, entry)]
        for table, entries in (("parameter", doc.parameter), ("setpoint", doc.setpoint))
    )
    sensor = _errors(read, "sensor", doc.sensor, [*own, *queue, *parameters], "state")
    actuator = _errors(read, "actuator", doc.actuator, inputs, "input")
    return Variables(
        own=tuple(_with_sensor(x, sensor.get(x.name)) for x in own),
        queue=tuple(_with_sensor(x, sensor.get(x.name)) for x in queue),
        parameters=(*(_with_sensor(x, sensor.get(x.name)) for x in parameters), *chosen),
        inputs=tuple(inputs),
        uncertain=tuple(w for name, entry in doc.uncertain.items() for w in _uncertain(read, name, entry)),
        noises=tuple(z for name, entry in doc.noise.items() for z in noises(read, name, entry)),
        actuator_errors={
            u.symbol: replace(u, sensor=most).error
            for name, most in actuator.items()
            for u in inputs
            if most and u.name == name
        },
    )


def _declared(read: Reader, table: str, name: str, entry: document.Ranged) -> list[Variable]:
    shape = read.shapes[identifier(name)]
    return read.ranges(f"{table}.{name}", read.elements(name), shape, entry, getattr(entry, "integer", False))


def _uncertain(read: Reader, name: str, entry: document.Uncertain) -> list[Variable]:
    declared = _declared(read, "uncertain", name, entry)
    if not entry.rounding:
        return [replace(w, constant=entry.constant) for w in declared]
    if entry.constant or entry.integer or not all(exact.holds(w.contains(g.ZERO)) for w in declared):
        raise ModelError(f"uncertain.{name}: a rounding error is neither constant nor integer, and its range holds 0.")
    return [Rounding(w.name, w.low, w.high) for w in declared]


def _aged(name: str, age: int) -> str:
    """u_1 for u, and u_1[0] for u[0]."""
    array, bracket, index = name.partition("[")
    return f"{array}_{age}{bracket}{index}"


def _states(read: Reader, name: str, entry: document.State) -> list[Variable]:
    states = _declared(read, "state", name, entry)
    saturate = entry.saturate or entry.stops is not None
    with located(f"state.{name}"):
        if entry.periodic and any(x.low is None or x.high is None or x.low is x.high for x in states):
            raise ModelError("a periodic state needs a finite range that is one period long.")
        if entry.periodic and (saturate or entry.integer):
            raise ModelError("a periodic state cannot also saturate or be an integer. For a counter, use %.")
        if entry.integer and saturate and not all(b is None or b.integer for x in states for b in (x.low, x.high)):
            raise ModelError("an integer state that saturates needs whole limits.")
    return [replace(x, periodic=entry.periodic, saturate=saturate, hidden=not entry.measured) for x in states]


def _with_stops(read: Reader, states: list[Variable]) -> list[Variable]:
    named = {state.name: state for state in states}
    for name, entry in read.doc.state.items():
        if entry.stops is None:
            continue
        with located(f"state.{name}: stops names the velocity, and got {entry.stops}"):
            velocities, shape = read.named(entry.stops, named, "state")
            if shape != (wanted := read.shapes[identifier(name)]):
                raise ModelError(f"it has {arrays.spelled(shape)}, and {arrays.spelled(wanted)} is needed.")
            for position, velocity in zip(read.elements(name), velocities, strict=True):
                w = named[velocity]
                if velocity == position:
                    raise ModelError("that is the position itself.")
                if (w.saturate or w.periodic) and not exact.holds(w.contains(g.ZERO)):
                    raise ModelError(f"the stop sets {velocity} to 0, which is outside its limits. Widen them.")
                named[position] = replace(named[position], stops=velocity)
    return list(named.values())


def _errors(
    read: Reader, section: str, table: Mapping[str, document.Source], known: Sequence[Variable], what: str
) -> dict[str, Fraction]:
    found: dict[str, Fraction] = {}
    for key, names, shape, source in read.assignments(section, table, {x.name for x in known}, what):
        if min(errors := read.rationals(key, source, shape), default=0) < 0:
            raise ModelError(f"{key}: an error cannot be negative.")
        found.update(zip(names, errors, strict=True))
    return found


def _with_sensor(state: Variable, error: Fraction | None) -> Variable:
    if not error:
        return state
    with located(f"sensor.{state.name}"):
        if state.integer:
            raise ModelError("a sensor error cannot be given for an integer state.")
        if state.hidden:
            raise ModelError("this state has measured = false, so it has no sensor. Remove one of the two.")
        if state.periodic and state.low and state.high and not exact.holds(g.lt(state.low + 2 * error, state.high)):
            raise ModelError("this error is half a period or more, so a measurement says nothing.")
    return replace(state, sensor=error)


def setpoints(read: Reader) -> tuple[Setpoint, ...]:
    found = []
    for name, entry in read.doc.setpoint.items():
        key, shape = f"setpoint.{name}", read.shapes[identifier(name)]
        when = TRUE if entry.when is None else read.condition(f"{key}.when", entry.when, FIXED)
        guess = [] if entry.guess is None else read.numbers(f"{key}.guess", entry.guess, shape, KNOWN)
        found.append(Setpoint(identifier(name), tuple(read.elements(name)), when, tuple(t.value for t in guess)))
    return tuple(found)


def fitted(read: Reader) -> tuple[Fitted, ...]:
    found = []
    for name, entry in read.doc.uncertain.items():
        key, stated = f"uncertain.{name}", (entry.coverage, entry.confidence, entry.samples)
        if stated == (None, None, None):
            continue
        if None in stated:
            raise ModelError(f"{key}: a range that was fitted states all of coverage, confidence and samples.")
        coverage, confidence, samples = (read.rational(key, str(text)) for text in stated)
        if not (0 < coverage <= 1 and 0 < confidence <= 1 and samples.denominator == 1 and samples > 0):
            raise ModelError(f"{key}: coverage and confidence are above 0 and at most 1, and samples is a count.")
        found += [Fitted(element, coverage, confidence, int(samples)) for element in read.elements(name)]
    return tuple(found)


def assumed(read: Reader, declared: Variables) -> list[Expr]:
    """The conditions of [assume] that may fail outside the ranges. All of them hold inside."""
    movable = (*declared.own, *declared.queue, *declared.inputs)
    variables = {x.symbol: x for x in (*movable, *declared.parameters, *declared.uncertain, *declared.noises)}
    if read.time is not None:
        variables[read.time] = Variable(read.time.data[0], g.ZERO, None, read.time.integer)
    found = []
    for written, facts in read.doc.assume.items():
        assumptions.require_known(written, facts)
        if read.scope.declares(name := spelling(written)) or (read.time is not None and name == read.time.data[0]):
            with located(f"assume.{written}"):
                values = [as_number(term).value for term in arrays.items_of(read.scope.value(name))]
            found += [assumptions.on_ranges(name, fact, value, variables) for value in values for fact in facts]
    return assumptions.reading(found, {x.symbol for x in movable})
