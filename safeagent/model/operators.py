"""next(e) and rate(e): an expression one step on, and its rate along the flow. The inputs are left open."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from safeagent.model import calculus
from safeagent.model import graph as g
from safeagent.model.core import LATER, Action, Core, Variable
from safeagent.model.errors import ModelError
from safeagent.model.functions import Term
from safeagent.model.graph import ONE, TRUE, ZERO, Expr
from safeagent.model.noise import Finite


class Operators:
    def __init__(self, core: Core, time: Expr | None, assumed: Sequence[Expr], derivative: calculus.Derivative) -> None:
        """`assumed` must hold at a state for anything to be defined there."""
        self._core, self._assumed, self._derivative = core, assumed, derivative
        self._clock = [] if time is None else [time]
        # Each step has its own inputs, disturbances and noise. This has the original of each, and the step.
        fresh = (*core.inputs, *(w for w in core.disturbances if not w.constant), *core.noises)
        self._fresh = {variable.symbol: (variable, 1) for variable in fresh}

    @cached_property
    def _step(self) -> tuple[dict[Expr, Expr], Expr]:
        """The state and the time after one step, and where that step is defined."""
        core, later = self._core, {t: t + 1 for t in self._clock}
        *reset, reset_defined = core.at(core.dynamics, g.substitute([*core.reset, core.reset_defined], later))
        after = {x: y for x, y in zip(core.symbols, core.at(reset, core.settle), strict=True) if x is not y}
        return after | later, g.all_of(core.defined, reset_defined, *g.substitute(self._assumed, after | later))

    def next(self, term: Term) -> Term:
        value, defined = self._one_step_on(term)
        return Term(value, g.all_of(self._step[1], defined))

    def _one_step_on(self, nodes: Sequence[Expr]) -> list[Expr]:
        later = {}
        for symbol in g.variables(*nodes):
            if symbol in self._fresh:
                variable, step = self._fresh[symbol]
                later[symbol] = _at_step(variable, step + 1).symbol
                self._fresh[later[symbol]] = (variable, step + 1)
        return g.substitute(nodes, self._step[0] | later)

    def inputs_in(self, nodes: Sequence[Expr]) -> list[tuple[Variable, int]]:
        """Each input that `nodes` read, and the step at which they do."""
        read = [self._fresh[x] for x in g.variables(*nodes) if x in self._fresh]
        return [(variable, step) for variable, step in read if variable in self._core.inputs]

    def later_variables(self, nodes: Sequence[Expr]) -> tuple[Variable, ...]:
        """The variables of steps after the first that `nodes` read."""
        read = [self._fresh[x] for x in g.variables(*nodes) if x in self._fresh]
        return tuple(_at_step(variable, step) for variable, step in read if step > 1)

    def under(self, action: Action, nodes: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """`nodes` with the action's law for the inputs of every step, and where that law is defined at them all."""
        inputs = self._core.inputs
        steps = max((step for _, step in self.inputs_in(nodes)), default=1)
        values: dict[Expr, Expr] = {}
        open_law, lawful = [*action.law, action.defined], []
        for step in range(1, steps + 1):
            open_law = open_law if step == 1 else self._one_step_on(open_law)
            *law, defined = g.substitute(open_law, values)
            values |= {_at_step(u, step).symbol: value for u, value in zip(inputs, law, strict=True)}
            lawful.append(defined)
        return g.substitute(nodes, values), g.all_of(*lawful)

    def rate(self, term: Term) -> Term:
        """The rate forward in time, in which a state that meets its limit is held there."""
        core = self._core
        rates = dict(zip(core.symbols, core.dynamics, strict=True))
        read, steady = set(g.variables(term.value)), [TRUE]
        for position in core.states if core.time == "continuous" else ():
            if position.stops is not None:
                velocity = next(x.symbol for x in core.states if x.name == position.stops)
                rates, no_jump = _stopped(position, velocity, rates)
                steady += [no_jump] if velocity in read else []
        rates |= {x.symbol: _held(x, rates[x.symbol]) for x in core.states if x.saturate}
        value, defined = self._along(term, rates)
        return Term(value, g.all_of(defined, *steady))

    def free_rate(self, term: Term) -> Term:
        """The rate along the field as it is written, with no regard to limits."""
        return self._along(term, dict(zip(self._core.symbols, self._core.dynamics, strict=True)))

    def _along(self, term: Term, field: dict[Expr, Expr]) -> Term:
        rates = field | dict.fromkeys(self._clock, ONE)
        known = {*rates, *(w.symbol for w in self._core.disturbances if w.constant)}
        if moving := [x.data[0] for x in g.variables(term.value) if x not in known]:
            raise ModelError(f"rate() of an expression in {moving[0]}, whose own rate is unknown. Use states only.")
        smooth = calculus.differentiable(term.value, [x for x in known if rates.get(x, ZERO) is ZERO])
        return Term(self._derivative(term.value, rates), g.all_of(term.defined, smooth, self._core.defined))


def _at_step(variable: Variable, step: int) -> Variable:
    if step == 1:
        return variable
    name = f"{variable.name}{LATER}{step}"
    if isinstance(variable, Finite):  # Its range does not say which values it takes.
        return replace(variable, name=name)
    return Variable(name, variable.low, variable.high, variable.integer)


def _limits(state: Variable) -> list[tuple[Expr, int]]:
    """For each finite limit: the condition that the state is at it, and the sign of the way out."""
    high = [] if state.high is None else [(g.le(state.high, state.symbol), 1)]
    return high + ([] if state.low is None else [(g.le(state.symbol, state.low), -1)])


def _inward(rate: Expr, outward: int) -> Expr:
    return g.extreme("min" if outward > 0 else "max", rate, ZERO)


def _held(state: Variable, rate: Expr) -> Expr:
    for at_limit, outward in _limits(state):
        rate = g.ite(at_limit, _inward(rate, outward), rate)
    return rate


def _stopped(position: Variable, velocity: Expr, rates: dict[Expr, Expr]) -> tuple[dict[Expr, Expr], Expr]:
    """The rates once a stop has acted, and where the velocity has a rate: it has none where it drops to zero."""
    speed, limits = rates[position.symbol], _limits(position)
    hits = g.any_of(*(g.all_of(at_limit, g.lt(-outward * speed)) for at_limit, outward in limits))
    rests = [(g.all_of(at_limit, g.le(-outward * speed)), outward) for at_limit, outward in limits]
    after = dict(zip(rates, g.substitute(list(rates.values()), {velocity: g.ite(hits, ZERO, velocity)}), strict=True))
    after[position.symbol] = speed
    offset, weights = g.terms(speed)
    if offset or list(weights) != [velocity]:  # Then the field does not say whether a position at rest will be held.
        return after, g.negate(g.any_of(*(at_rest for at_rest, _ in rests)))
    for at_rest, outward in rests:
        pushed = _inward(after[velocity], outward if weights[velocity] > 0 else -outward)
        after[velocity] = g.ite(at_rest, pushed, after[velocity])
    return after, g.negate(hits)
