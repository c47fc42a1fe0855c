"""The states and draws at which the product and the interpreter are compared. They favour ends and round numbers."""

import math
from fractions import Fraction

from flint import fmpq

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.expressions import Sides
from tests.reference.meaning.system import TIME, Draw, Variable

FAR = 3  # Stands for an infinite end.


def as_doubles(values):
    """Each value rounded to a double, and exact from there on."""
    return {name: a.exact(float(value)) for name, value in values.items()}


class Probes:
    def __init__(self, system, rng):
        self.system, self.rng = system, rng

    def value(self, variable, ends=20):
        """A rational in the range: an end for `ends` draws in a hundred, and else often a round number."""
        if variable.deviation is not None:
            return variable.deviation * self.rng.randint(-3, 3)
        low, high = _inner(variable.low, -FAR, math.ceil), _inner(variable.high, FAR, math.floor)
        roll = self.rng.randrange(100)
        if roll < ends:
            return self.rng.choice([low, high])
        parts = 1 if variable.integer else self.rng.choice([2, 10, 10, 20, 1009, 1009])
        first, last = int((low * parts).ceil()), int((high * parts).floor())
        return fmpq(self.rng.randint(first, last), parts) if first <= last else low

    def state(self, spans=None):
        """A state in range at time 0, or one within `spans`."""
        state = {TIME: a.ZERO}
        for x in self.system.states:
            within = Variable(x.name, *spans[x.name], x.integer) if x.name in (spans or ()) else x
            state[x.name] = x.wrapped(self.value(within))
        return state

    def start(self, task):
        """A start of the task. Raises Undecided if a few tries find none."""
        starts = task.keys.get("start", "True")
        for _ in range(6):
            start = self.rng.choice(starts) if isinstance(starts, list) else starts
            if task.is_start(state := self.state(task.spans(start) if isinstance(start, dict) else None)):
                return state
        raise Undecided

    def draw(self, constants=None, calm=False):
        """Unknown constants are those of the draw `constants`. With `calm`, noise is in the middle of its range."""
        system = self.system
        values = {w.name: self.value(w, ends=70) for w in (*system.uncertain, *system.noises)}
        values |= {w.name: constants.values[w.name] for w in system.uncertain if w.constant and constants}
        values |= {n.name: a.ZERO if n.deviation else (n.low + n.high) / 2 for n in system.noises if calm}
        return Draw(values, *(self.errors(table) for table in (system.sensor, system.actuator)))

    def errors(self, table):
        return {name: self.value(Variable(name, -most, most), ends=70) for name, most in table.items()}

    def draws(self, count, calm=False):
        first = self.draw(calm=calm)
        return [first, *(self.draw(first, calm) for _ in range(count - 1))]

    def beside_a_jump(self, evaluate):
        """Two states, as doubles, that are neighbours across a jump of `evaluate(state, sides)`. Or none."""

        def sides(state):
            evaluate(state, found := Sides())
            return found

        reals = [x.name for x in self.system.states if not x.integer]
        near = as_doubles(self.state())
        far = near | {name: value for name, value in as_doubles(self.state()).items() if name in reals}
        try:
            first = sides(near)
            for _ in range(60 * (first != sides(far))):
                middle = as_doubles({name: (near[name] + far[name]) / 2 for name in near})
                near, far = (middle, far) if sides(middle) == first else (near, middle)
            return [near, far] if first != sides(far) else []
        except (Undefined, Undecided):
            return []


def _inner(end, infinite, inward):
    """The end itself if it is rational, and else a rational just inside."""
    if end is None or type(end) is fmpq:
        return fmpq(infinite) if end is None else end
    return a.exact(Fraction(inward(float(end) * 10**6), 10**6))
