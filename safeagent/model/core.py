"""The one model that every formulation is lowered to. Provers, shields and simulators read only this.

One *sample* of an action, from state x:

    "step"        u = law(x);  y = dynamics(x, u, w)
    "sampled"     u = law(x), held;  y = the solution of dx/dt = dynamics(x, u, w) after `period`
    "continuous"  as "sampled", but the law is applied at every instant; `period` is only the simulator's step

then x = settle(reset(y, u, noise)), and the goal is tested. An action lasts `samples` samples, or until the goal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.functions import bounded, unwrapped, wrap
from safeagent.model.graph import TRUE, Expr

LATER = " at step "  # Under nested next(), the disturbance w of the second step is "w at step 2".


@dataclass(frozen=True)
class Variable:
    """A name with a closed range. A bound of None is infinite."""

    name: str
    low: Expr | None
    high: Expr | None
    integer: bool = False
    periodic: bool = False
    saturate: bool = False
    stops: str | None = None  # The state that is zeroed when this one saturates.
    constant: bool = False  # An uncertain value that does not vary in time.
    delayed: bool = False  # A state that holds an earlier input.
    parameter: bool = False  # A state that never changes in an episode: an entry of [parameter] or [setpoint].
    clock: bool = False  # The state `time`. It starts at 0, and its rate, or its change in a step, is 1.
    hidden: bool = False  # A state that is not measured. No law reads it.
    sensor: Fraction = Fraction(0)  # How far a measurement of this state may be from the truth.
    deviation: Fraction | None = None  # Gaussian noise has this, and no bounds. For other noise see `noise.py`.

    @cached_property
    def symbol(self) -> Expr:
        return g.var(self.name, self.integer)

    @cached_property
    def box(self) -> tuple[float, float]:
        """Doubles that enclose the range."""
        low = -math.inf if self.low is None else exact.bounds(self.low)[0]
        high = math.inf if self.high is None else exact.bounds(self.high)[1]
        if self.integer:
            return (low if math.isinf(low) else math.ceil(low)) + 0.0, (high if math.isinf(high) else high // 1)
        return low, high

    @cached_property
    def error(self) -> Variable:
        """The disturbance that a measurement adds."""
        return Variable(f"{self.name} error", g.const(-self.sensor), g.const(self.sensor))

    @cached_property
    def measured(self) -> Expr:
        """What the sensor says. An angle comes wrapped, also from a state as far past the seam as the error reaches."""
        m = self.symbol + self.error.symbol
        if not self.periodic or self.low is None or self.high is None:
            return m
        period = self.high - self.low
        return g.ite(g.le(self.high, m), m - period, g.ite(g.lt(m, self.low), m + period, m))

    @cached_property
    def _in_range(self) -> Expr:
        return self.contains(self.symbol)

    def contains(self, value: Expr | None = None) -> Expr:
        """The predicate that `value`, by default the variable itself, lies in the range."""
        if value is None:
            return self._in_range
        below = TRUE if self.high is None else bounded(value, self.high, 1)
        return g.all_of(TRUE if self.low is None else bounded(value, self.low, -1), below)


@dataclass(frozen=True)
class Rounding(Variable):
    """An uncertain value that laws and `when` read: the error of the device that computes them. It may be zero."""


@dataclass(frozen=True)
class Action:
    """A feedback law. With sensor error it reads state + error, and the errors are among the disturbances."""

    name: str
    law: tuple[Expr, ...]  # One for each input.
    when: Expr = TRUE
    defined: Expr = TRUE


@dataclass(frozen=True)
class Setpoint:
    """A parameter that a shield may choose anew. `when` is also part of every task's safe set and starts."""

    name: str
    states: tuple[str, ...]  # The names of its elements.
    when: Expr  # Reads only parameters and setpoints.
    guess: tuple[Expr, ...]  # Where to look first, or empty. Nothing rests on it.


@dataclass(frozen=True)
class Fitted:
    """An uncertain value whose range was fitted to data, and so holds only as a statistical statement.

    With this confidence, a new transition drawn like those samples has every such value in range with a probability
    of at least `coverage`.
    """

    name: str
    coverage: Fraction
    confidence: Fraction
    samples: int


@dataclass(frozen=True)
class Start:
    """The states within `ranges`, one for each state, that satisfy `condition`."""

    ranges: tuple[Variable, ...]
    condition: Expr = TRUE


@dataclass(frozen=True)
class Task:
    """Descent to a goal or, with no goal, invariance. The five properties are made of one or two of these."""

    safe: Expr
    goal: Expr | None
    lyapunov: Expr | None
    defined: Expr  # Where the Lyapunov function has a value.
    level: Expr | None
    starts: tuple[Start, ...] | None  # None: every safe state.
    require: Literal["some", "all"]
    min_drop: Fraction
    where: Expr = TRUE  # Only certified states that satisfy this need an action.
    decay: Fraction | None = None  # dL/dt <= -decay * L, or next(L) <= (1 - decay) * L.
    distance: Expr | None = None  # With `decay`: what must lie between 0 and L.


@dataclass(frozen=True)
class Claim:
    """`show` holds, and all of it is defined, wherever every `given` does."""

    name: str
    given: tuple[Expr, ...]
    show: Expr
    defined: Expr  # The part of `show` that says so.
    action: str | None = None
    # What it ranges over besides the model's own variables: the time, and the disturbances of later steps.
    variables: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Promise:
    """Which of the five properties is asked for, as what it demands. With no task, it demands nothing."""

    name: str = ""  # For messages.
    has_goal: bool = False
    ends_at_goal: bool = False  # Nothing is promised once the goal is entered.
    keeps_goal: bool = False  # Once entered, the goal is never left.
    returns_to_goal: bool = False  # The goal may be left, and is then entered again.
    decays: bool = False  # L shrinks at a stated rate.


PROMISES = {
    promise.name: promise
    for promise in (
        Promise("remains"),
        Promise("reaches", has_goal=True, ends_at_goal=True),
        Promise("reaches_and_remains", has_goal=True, keeps_goal=True),
        Promise("returns", has_goal=True, returns_to_goal=True),
        Promise("approaches", decays=True),
    )
}


@dataclass(frozen=True)
class Cost:
    """An action costs the integral of `rate`, `sample` after each sample, and `terminal` on entering the goal."""

    rate: Expr
    sample: Expr
    terminal: Expr
    discount: Fraction


@dataclass(frozen=True)
class Core:
    name: str
    time: Literal["step", "sampled", "continuous"]
    states: tuple[Variable, ...]  # Those of [state], then delayed inputs, parameters, setpoints and the clock.
    inputs: tuple[Variable, ...]
    disturbances: tuple[Variable, ...]  # Those of [uncertain], then the errors of sensors and actuators.
    uncertain: tuple[Variable, ...]  # Those of [uncertain] alone.
    noises: tuple[Variable, ...]  # Drawn afresh for each sample, and held for it.
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # Each declared name. An array p is the variables p[0], p[1], ...
    setpoints: tuple[Setpoint, ...]
    fitted: tuple[Fitted, ...]
    dynamics: tuple[Expr, ...]  # Empty in a file that has only claims about functions.
    defined: Expr  # Where the dynamics have a value.
    reset: tuple[Expr, ...]
    reset_defined: Expr
    actions: tuple[Action, ...]
    period: Fraction
    samples: int
    promise: Promise
    by_chance: bool  # Only this is asked: that each action does its part with some probability above zero.
    within: Fraction | None  # The promise covers the times from 0 to this, inclusive. A map counts steps.
    risk: Fraction | None  # The highest chance, from any start, that the promise may fail.
    tasks: tuple[Task, ...]  # The second, if any, applies once the first one's goal is entered.
    candidates: dict[str, Expr]
    claims: tuple[Claim, ...]
    cost: Cost
    heuristic: Expr | None
    step: Fraction | None  # The simulator's integration step, tolerance and time-out, if stated.
    tolerance: Fraction | None
    horizon: Fraction | None

    @cached_property
    def duration(self) -> Fraction:
        return self.period * self.samples

    @cached_property
    def within_samples(self) -> int | None:
        """How many samples the promise covers. Under continuous feedback the last may end after `within`."""
        return None if self.within is None else math.ceil(self.within / self.period)

    @cached_property
    def clock(self) -> Variable | None:
        """The last state, if anything but a claim reads `time`."""
        return self.states[-1] if self.states[-1].clock else None

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of all the states. Those that users give as a state vector come first."""
        return tuple(state.name for state in self.states)

    @cached_property
    def symbols(self) -> tuple[Expr, ...]:
        return tuple(state.symbol for state in self.states)

    @cached_property
    def law_errors(self) -> tuple[Expr, ...]:
        """The disturbances that laws and `when` read. With these at zero, they are functions of the measurement."""
        rounding = (w for w in self.uncertain if isinstance(w, Rounding))
        return tuple(w.symbol for w in (*(x.error for x in self.states if x.sensor), *rounding))

    @cached_property
    def in_range(self) -> Expr:
        return in_range(self.states)

    @cached_property
    def settle(self) -> tuple[Expr, ...]:
        """The state after angles are wrapped, limits applied and stopped velocities zeroed."""
        result = {}
        for state in self.states:
            x = result[state.name] = state.symbol
            if state.saturate:
                result[state.name] = g.clip(x, state.low, state.high)
            elif state.periodic and state.low is not None and state.high is not None:
                period = state.high - state.low
                down, up = (
                    period * g.extreme("max", g.ONE, -g.call("floor", gap / period))
                    for gap in (state.high - x, x - state.low)
                )
                wrapped = g.ite(g.lt(state.high, x), x - down, g.ite(g.lt(x, state.low), x + up, x))
                result[state.name] = wrapped
        for state in self.states:
            if state.stops is not None:
                result[state.stops] = g.ite(state.contains(), result[state.stops], g.ZERO)
        return tuple(result.values())

    def closed(self, action: Action, expressions: Sequence[Expr]) -> list[Expr]:
        """`expressions` with the action's law in place of the inputs."""
        return g.substitute(expressions, {u.symbol: law for u, law in zip(self.inputs, action.law, strict=True)})

    def at(self, state: Sequence[Expr], expressions: Sequence[Expr]) -> list[Expr]:
        """`expressions` at another state."""
        return g.substitute(expressions, {x: y for x, y in zip(self.symbols, state, strict=True) if x is not y})

    def seen(self, expressions: Sequence[Expr]) -> list[Expr]:
        """`expressions` as they read between samples, while a state may be past its seam or its limit."""
        return seen(self.states, expressions)


def in_range(states: Sequence[Variable]) -> Expr:
    """The ranges that can be left. Periodic and saturating states are always in theirs, and so is the clock."""
    return g.all_of(*(state.contains() for state in states if not (state.periodic or state.saturate or state.clock)))


def apparent(states: Sequence[Variable]) -> dict[Expr, Expr]:
    """The value that each saturating or periodic state appears to have while it is out of range."""
    replacement = {}
    for state in states:
        if state.saturate:
            replacement[state.symbol] = g.clip(state.symbol, state.low, state.high)
        elif state.periodic and state.low is not None and state.high is not None:
            replacement[state.symbol] = wrap(state.symbol, state.low, state.high)
    return replacement


def seen(states: Sequence[Variable], expressions: Sequence[Expr], unchanged: Sequence[Expr] = ()) -> list[Expr]:
    replacement = apparent(states) | {node: node for node in unchanged}
    circles = {s.symbol for s in states if s.periodic and s.high is not None and s.high - (s.low or 0) is 2 * g.PI}
    for node in g.order(expressions) if circles else ():
        if (angle := node.args[0] if node.op in ("sin", "cos") else unwrapped(node)) is not None:
            weights = g.terms(angle)[1]  # These functions do not notice whole turns.
            rest = [term for term, weight in weights.items() if term not in circles or weight.denominator != 1]
            if not any(x in replacement for x in g.variables(*rest)):
                replacement[node] = node
    return g.substitute(expressions, replacement)
