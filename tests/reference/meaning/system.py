"""Which system a formulation is: its variables, what laws see, and one sample of it."""

from dataclasses import dataclass, field

import numpy as np

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided
from tests.reference.meaning.expressions import Scope, boxed, parse, read_definitions, spelled

TIME = "time"
ASSUMPTIONS = {
    "positive": lambda x: a.sign(x) > 0,
    "nonnegative": lambda x: a.sign(x) >= 0,
    "nonzero": lambda x: a.sign(x) != 0,
    "integer": a.is_whole,
    "even": lambda x: a.is_whole(x / 2),
}


@dataclass(frozen=True)
class Variable:
    """One number: a scalar, or an element such as p[0]. An end that is None is infinite."""

    name: str
    low: object
    high: object
    integer: bool = False
    periodic: bool = False
    saturate: bool = False
    stops: str | None = None
    constant: bool = False
    measured: bool = True
    rounding: bool = False
    deviation: object = None

    def contains(self, x):
        above, below = self.low is None or a.sign(x - self.low) >= 0, self.high is None or a.sign(self.high - x) >= 0
        return above and below and (not self.integer or a.is_whole(x))

    def is_pressed(self, x, slope):
        """Whether x is on an end of the range, and the slope points out."""
        ends = ((self.low, -1), (self.high, 1))
        return any(end is not None and a.sign(x - end) != -out and a.sign(slope) == out for end, out in ends)

    def clipped(self, x):
        x = x if self.low is None else a.larger(x, self.low)
        return x if self.high is None else a.smaller(x, self.high)

    def wrapped(self, x):
        if not self.periodic or self.contains(x):
            return x
        turns = (x - self.low) / (self.high - self.low)
        if a.is_whole(turns):
            raise Undecided  # Both ends of the closed range stand for the seam.
        return x - (self.high - self.low) * a.floor(turns)


@dataclass(frozen=True)
class Draw:
    """All that the agent does not choose, for one sample. What is left out of the errors is zero."""

    values: dict = field(default_factory=dict)  # Of [uncertain] and [noise].
    sensor: dict = field(default_factory=dict)
    actuator: dict = field(default_factory=dict)


class System:
    """A state is a dict of numbers by name. It includes delayed inputs, parameters, setpoints and the time."""

    def __init__(self, tables, rounding=0.0):
        self.tables, self.rounding = tables, rounding
        self.assumed = {spelled(name): words for name, words in tables.get("assume", {}).items()}
        self.definitions, self.elements = read_definitions(tables), {}
        self.constants = Scope(self.definitions, {})
        timing = {key: self.constants.number(entry) for key, entry in tables.get("timing", {}).items()}
        self.kind = "map" if "step" in tables else "sampled" if "period" in timing else "continuous"
        self.duration = timing.get("duration", timing.get("period", a.ONE))
        self.period = a.ONE if self.kind == "map" else timing.get("period", self.duration)
        self.samples, self.delay = int(self.duration / self.period), int(timing.get("delay", 0))

        self.own_states, self.inputs = self.variables("state"), self.variables("input")
        self.uncertain, self.noises = self.variables("uncertain"), self.variables("noise")
        self.parameters = self.variables("parameter") + self.variables("setpoint")
        self.queues = {u.name: [] for u in self.inputs}  # For each input, its states from the newest to the oldest.
        self.states = list(self.own_states)
        for age in range(1, self.delay + 1):
            for name, entry in tables.get("input", {}).items():
                delayed = self.declare(f"{name}_{age}", entry)
                self.states += delayed
                for u, x in zip(self.elements[spelled(name)].flat, delayed, strict=True):
                    self.queues[u].append(x.name)
        self.states += self.parameters
        self.sensor = self.by_element(tables.get("sensor", {}), self.constants)
        self.actuator = self.by_element(tables.get("actuator", {}), self.constants)
        self.actions = tables.get("actions") or ({} if self.inputs else {"run": {}})

    def variables(self, table):
        return [x for name, entry in self.tables.get(table, {}).items() for x in self.declare(name, entry)]

    def declare(self, name, entry):
        name, entry = spelled(name), entry if isinstance(entry, dict) else {"range": entry}
        low, high = entry.get("range") or entry.get("uniform") or (entry.get("low", "-inf"), entry.get("high", "inf"))
        if listed := entry.get("finite") or entry.get("triangular") or entry.get("truncate"):
            low, high = (pick(listed, key=self.constants.number) for pick in (min, max))
        shape = entry.get("shape") or np.broadcast_shapes(np.shape(low), np.shape(high))
        names = [f"{name}[{','.join(map(str, index))}]" if index else name for index in np.ndindex(*shape)]
        self.elements[name] = np.array(names, object).reshape(shape)
        keys = ("integer", "periodic", "saturate", "constant", "measured", "rounding")
        flags = {key: entry[key] for key in keys if key in entry}
        if "normal" in entry:
            flags["deviation"] = self.constants.number(entry["normal"])
        stopped = [None] * len(names)
        if "stops" in entry:
            flags["saturate"] = True
            stopped = [spelled(entry["stops"]) + element.removeprefix(name) for element in names]
        lows, highs = self.ends(low, shape), self.ends(high, shape)
        return [Variable(*row, stops=w, **flags) for *row, w in zip(names, lows, highs, stopped, strict=True)]

    def ends(self, entry, shape):
        """One end of the range of each element."""
        return np.broadcast_to(boxed(None if entry in ("inf", "-inf") else self.constants.number(entry)), shape).flat

    def named(self, key):
        """The names of the elements that a key stands for. It may be a part of an array, such as x[:2]."""
        return boxed(Scope({}, self.elements).value(parse(key), {}))

    def by_element(self, table, scope):
        """The value of each entry of a table, for each element of what its key names."""
        values = {}
        for name, entry in table.items():
            names = self.named(name)
            values.update(zip(names.flat, np.broadcast_to(boxed(scope.number(entry)), names.shape).flat, strict=True))
        return values

    def gathered(self, values):
        """The values by element, and also as the arrays that they form."""
        if not self.as_assumed(values):
            raise Undecided  # What is read there depends on how sympy has simplified.
        arrays = {name: names for name, names in self.elements.items() if names.ndim and names.flat[0] in values}
        return values | {name: np.frompyfunc(values.get, 1, 1)(names) for name, names in arrays.items()}

    def as_assumed(self, values):
        assumed = [(values[name], word) for name, words in self.assumed.items() if name in values for word in words]
        return all(ASSUMPTIONS[word](x) for x, word in assumed)

    def scope(self, values, sides=None):
        """A rounding error that `values` leaves out is zero, as it is for a shield."""
        unrounded = {w.name: a.ZERO for w in self.uncertain if w.rounding}
        return Scope(self.definitions, self.gathered(unrounded | values), self.rounding, sides)

    def setpoints_fit(self, state):
        return all(self.scope(state).satisfies(e.get("when", True)) for e in self.tables.get("setpoint", {}).values())

    def in_range(self, state):
        return all(x.periodic or x.saturate or x.contains(state[x.name]) for x in self.states)

    def seen(self, state):
        """Within a sample, everything reads a saturating state as clipped, and an angle as wrapped."""
        clipped = {x.name: x.clipped(state[x.name]) for x in self.states if x.saturate}
        return state | clipped | {x.name: x.wrapped(state[x.name]) for x in self.states if x.periodic}

    def measure(self, state, draw):
        """The state plus its sensor error, with angles wrapped, and the rounding errors that laws read."""
        measured = state | {name: state[name] + error for name, error in draw.sensor.items()}
        measured |= {w.name: draw.values.get(w.name, a.ZERO) for w in self.uncertain if w.rounding}
        for x in self.states:
            if x.periodic and self.sensor.get(x.name):
                if measured[x.name] == x.high:
                    raise Undecided
                measured[x.name] = x.wrapped(measured[x.name])
        return measured

    def offered(self, action, measurement):
        return self.scope(measurement).satisfies(self.actions[action].get("when", True))

    def own_law(self, action, measurement, sides=None):
        entries = {name: entry for name, entry in self.actions[action].items() if name not in ("when", "descend")}
        return self.by_element(entries, self.scope(measurement, sides))

    def within_limits(self, asked):
        return all(u.contains(asked[u.name]) for u in self.inputs)

    def received(self, state, asked, draw):
        """The inputs that reach the plant: late by the delay, and off by the actuator's error."""
        sent = {u: state[queue[-1]] if queue else asked[u] for u, queue in self.queues.items()}
        return {u: value + draw.actuator.get(u, 0) for u, value in sent.items()}

    def field(self, state, received, draw, sides=None):
        """The derivative of each state that the file declares, and of the time."""
        if any(x.periodic and state[x.name] == x.high for x in self.states):
            raise Undecided  # A solution does not depend on which end the seam is read as.
        scope = self.scope(self.seen(state) | draw.values | received, sides)
        return self.by_element(self.tables["flow"], scope) | {TIME: a.ONE}

    def step(self, state, asked, draw):
        """One step of a map."""
        received = self.received(state, asked, draw)
        moved = self.by_element(self.tables["step"], self.scope(state | draw.values | received))
        return self.settle(state | moved | {TIME: state[TIME] + 1}, asked, received, draw)

    def settle(self, state, asked, received, draw):
        """After each sample comes [reset], then wrapping and saturation, and delayed inputs move up."""
        state = state | self.by_element(self.tables.get("reset", {}), self.scope(state | draw.values | received))
        for u, queue in self.queues.items():
            state |= dict(zip(queue, [asked[u], *(state[name] for name in queue)], strict=False))
        return self.limited(state)

    def limited(self, state):
        stopped = [x.stops for x in self.states if x.stops and not x.contains(state[x.name])]
        return {name: a.shortened(x) for name, x in (self.seen(state) | dict.fromkeys(stopped, a.ZERO)).items()}
