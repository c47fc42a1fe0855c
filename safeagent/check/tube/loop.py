"""A model under one action, and what is asked of its paths, laid out for the kernels.

The coordinates of a tube are the states, the unknown constants, the inputs that are held, and the number of samples so
far if the model reads the time. All other disturbances, and noise, are loose: they may take any value at any time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.tube.evaluate import formulas
from safeagent.check.tube.flow import Field
from safeagent.check.tube.sample import Assignment, Stages
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable, seen
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

_COUNT = g.var("samples so far", integer=True)
_HALF = Fraction(1, 2)


class Unsupported(ValueError):
    """No tube can follow this model, or serve this task. The message says why."""


class Conditions(NamedTuple):
    """What a tube tests. Each is a predicate, and those on a flow's path read saturating states as clipped."""

    law: Expr = TRUE  # When a sample begins. It may read the errors of the sensors.
    between: Expr = TRUE  # At every time of a flow.
    after: Expr = TRUE  # When a sample has ended.
    goal: Expr = FALSE  # Then too. The tube stops once this is sure.
    assumed: Expr = TRUE  # Unless this surely holds at every time of a flow, the tube is lost.


class Loop(NamedTuple):
    stages: Stages
    given: tuple[Variable, ...]  # The first coordinates, which a start gives: the states and the unknown constants.
    coordinates: int
    loose: tuple[Variable, ...]
    period: Fraction
    flows: bool
    symbols: tuple[Expr, ...]  # Of the coordinates.
    goal: Expr  # As the tube tests it.

    @property
    def reads_the_time(self) -> bool:
        """If so, the last coordinate counts the samples."""
        return self.symbols[-1] is _COUNT


def period_of(core: Core) -> Fraction:
    """Under continuous feedback samples are no part of the model, so they are made to divide `within`."""
    return core.within / core.within_samples if core.within and core.within_samples else core.period


def at_stride(core: Core, stride: int) -> Core:
    """The same model under continuous feedback, with samples so many times as long."""
    if stride == 1:
        return core
    if stride < 1 or core.time != "continuous" or core.within is not None:
        raise Unsupported("A tube chooses its own samples only under continuous feedback, with no end in time.")
    return replace(core, period=core.period * stride)


def _timed(core: Core, predicate: Expr, during: bool) -> Expr:
    """The same predicate, with each comparison of the time with a number also put to the count of samples.

    That decides it exactly. The time is count * period or, `during` a sample, up to a period more. If nothing jumps,
    the end of a sample is left to the test that follows it.
    """
    if core.clock is None:
        return predicate
    open_ended = core.reset == core.symbols and not any(state.stops for state in core.states)
    exact = {}
    for atom in g.atoms(predicate):
        offset, weights = g.terms(atom.args[0])
        if list(weights) != [core.clock.symbol]:
            continue
        moment = -offset / weights[core.clock.symbol] / period_of(core)
        if weights[core.clock.symbol] < 0:  # From that moment on.
            first = math.ceil(moment) if atom.op == "le" else math.floor(moment) + 1
            sure = g.lt(first - _HALF - _COUNT)
        else:
            last = math.floor(moment) if atom.op == "le" or (during and open_ended) else math.ceil(moment) - 1
            sure = g.lt(_COUNT - (last - during) - _HALF)
        exact[atom] = g.any_of(sure, atom) if during else sure
    return g.substitute([predicate], exact)[0]


def _assignment(new: dict[Expr, Expr], defined: Expr, condition: Expr, inputs: Sequence[Expr]) -> Assignment:
    changed = {symbol: value for symbol, value in new.items() if value is not symbol}
    targets = np.array([inputs.index(symbol) for symbol in changed], np.int64)
    return Assignment(formulas(list(changed.values()), [defined, condition], inputs), targets)


def _held_exactly(core: Core, laws: Sequence[Expr]) -> list[Expr]:
    """`laws`, in which a switch at a given time falls on the right sample."""
    switches = {atom: _timed(core, atom, False) for atom in g.order(laws) if g.is_atom(atom)} if core.clock else {}
    return g.substitute(laws, {old: new for old, new in switches.items() if new is not old})


def _settled(core: Core, after: list[Expr], readers: list[Expr], wrap_all: bool) -> list[Expr]:
    """`after`, with limits applied and angles wrapped.

    Wrapping tears a set that lies across the seam. So an angle is left to run on if nothing can tell: `readers`, the
    other states' values and its own change do not notice whole turns of it. The tube then holds it up to whole turns.
    """
    settled = core.at(after, core.settle)
    for row, state in enumerate(core.states):
        if state.periodic and not wrap_all and not any(other.stops == state.name for other in core.states):
            blind = [*readers, *settled[:row], after[row] - state.symbol, *settled[row + 1 :]]
            if seen([state], blind) == blind:
                settled[row] = after[row]
    return settled


def closed_loop(core: Core, action: Action, conditions: Conditions, wrap_all: bool = False) -> Loop:
    """Raises Unsupported for a reset under continuous feedback, where no sample says when it falls."""
    continuous, flows = core.time == "continuous", core.time != "step"
    if continuous and (core.reset != core.symbols or core.reset_defined is not TRUE):
        raise Unsupported("Under continuous feedback a tube cannot follow [reset].")
    given = (*core.states, *(w for w in core.disturbances if w.constant))
    loose = (*(w for w in core.disturbances if not w.constant), *core.noises)
    held = [] if continuous else [u.symbol for u in core.inputs]
    coordinates = [*(v.symbol for v in given), *held, *([_COUNT] if core.clock else [])]
    inputs = [*coordinates, *(w.symbol for w in loose)]

    rates, defined, between, lawful = list(core.dynamics), core.defined, conditions.between, conditions.law
    after = list(core.reset)
    if continuous:
        # A limit acts at once, which the field does not say. So only paths that stay clear of the limits are followed.
        *laws, law_defined, lawful = core.seen([*action.law, action.defined, lawful])
        applied = {u.symbol: law for u, law in zip(core.inputs, laws, strict=True)}
        *rates, defined = g.substitute([*rates, defined], applied)
        defined = g.all_of(law_defined, defined, *(state.contains() for state in core.states if state.saturate))
        between, law = g.all_of(between, lawful), _assignment({}, TRUE, TRUE, inputs)
    else:
        *laws, law_defined, lawful = _held_exactly(core, [*action.law, action.defined, lawful])
        law = _assignment(dict(zip(held, laws, strict=True)), law_defined, lawful, inputs)
    jump_defined = core.reset_defined
    if not flows:
        *after, jump_defined = core.at(rates, [*after, jump_defined])
        jump_defined, rates, defined, between = g.all_of(defined, jump_defined), [ZERO] * len(rates), TRUE, TRUE
    readers = [*action.law, action.defined, jump_defined, conditions.law, conditions.after, conditions.goal]
    new = dict(zip(core.symbols, _settled(core, after, readers, wrap_all), strict=True)) | dict.fromkeys(held, ZERO)
    if core.clock:
        new |= {_COUNT: _COUNT + 1, core.clock.symbol: (_COUNT + 1) * period_of(core)}
    moving = [row for row, rate in enumerate(rates) if rate is not ZERO]
    goal = _timed(core, conditions.goal, False)
    stages = Stages(
        law=law,
        field=Field(
            formulas([rates[row] for row in moving], [g.all_of(defined, conditions.assumed)], inputs),
            np.array(moving, np.int64),
            any(node.op in ("ite", "floor") for node in g.order(rates)),
        ),
        between=formulas([], [_timed(core, between, True)], inputs),
        jump=_assignment(new, jump_defined, TRUE, inputs),
        after=formulas([], [_timed(core, conditions.after, False), goal], inputs),
    )
    return Loop(stages, given, len(coordinates), loose, period_of(core), flows, tuple(coordinates), goal)


def with_sloped_switches(loop: Loop) -> Loop:
    """The same loop, to suit a relay: its tubes are tighter where runs chatter on a switch, and wider elsewhere."""
    stages = loop.stages
    law, jump = (part._replace(code=part.code._replace(sloped=True)) for part in (stages.law, stages.jump))
    field = stages.field._replace(code=stages.field.code._replace(sloped=True))
    return loop._replace(stages=stages._replace(law=law, field=field, jump=jump))
