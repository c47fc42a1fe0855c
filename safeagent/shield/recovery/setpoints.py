"""Where to move the setpoints: to their guess, or as near to it as their ranges and `when` allow."""

from fractions import Fraction

import numpy as np

from safeagent.check.rules.recovery import gap_of
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import Expr
from safeagent.numeric.compile import Compiled
from safeagent.shield.recovery.nearest import shortest

Array = np.ndarray

_ROUNDS = 6
_WARY = Fraction(9, 8)
_STEP = 1e-7  # Of the differences that give slopes, and
_MARGIN = 1e-5  # how far inside a condition to aim, both as shares of the range.


def _blurred(core: Core, gap: Expr) -> Expr:
    """About the most that a gap can be, within the errors of the sensors."""
    moves = [{x.symbol: x.symbol + x.sensor} for x in core.states if x.sensor and x.parameter]
    return gap + g.total((_WARY, g.call("abs", g.substitute([gap], move)[0] - gap)) for move in moves)


class Setpoints:
    def __init__(self, core: Core) -> None:
        names = [name for setpoint in core.setpoints for name in setpoint.states]
        self.columns = np.array([core.names.index(name) for name in names], np.int64)  # In a row of states.
        states = [core.states[column] for column in self.columns]
        guesses = {x: y for own in core.setpoints for x, y in zip(own.states, own.guess, strict=False)}
        allowed = g.all_of(*(own.when for own in core.setpoints), *(x.contains() for x in states))
        exact = {x.error.symbol: g.ZERO for x in core.states}
        self._guess = Compiled(g.substitute([guesses.get(x.name, x.symbol) for x in states], exact), core.symbols)
        self._gaps = Compiled([_blurred(core, gap_of(part)) for part in g.conjuncts(allowed)], core.symbols)
        widths = np.array([x.box[1] - x.box[0] for x in states])
        self._scale = widths[(widths > 0) & (widths < np.inf)].max(initial=0.0) or 1.0
        self._probes = np.zeros((1 + len(names), len(core.states)))
        self._probes[1 + np.arange(len(names)), self.columns] = _STEP * self._scale
        # By action, whether what it does depends on a setpoint.
        symbols = {x.symbol for x in states}
        self.read_by = [not symbols.isdisjoint(g.variables(*action.law, action.when)) for action in core.actions]
        if names:  # Compiled now, and not in the loop.
            self._guess(self._probes[0]), self._gaps(self._probes[0]), self._gaps(self._probes)

    @np.errstate(all="ignore")
    def moved(self, row: Array) -> Array:
        """`row` with new setpoints, or as it is if none are found."""
        if not len(self.columns):
            return row
        moved, guess = row.copy(), self._guess(row)
        moved[self.columns] = guess
        for _ in range(_ROUNDS):
            if (self._gaps(moved) < 0).all():
                return moved
            gaps = self._gaps(moved + self._probes)
            slopes, away = (gaps[1:] - gaps[0]).T / _STEP, (moved[self.columns] - guess) / self._scale
            step = shortest(slopes, slopes @ away - gaps[0] - _MARGIN * abs(slopes).sum(axis=1))
            if step is None:
                break
            moved[self.columns] = guess + self._scale * step
        return row
