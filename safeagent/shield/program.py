"""The shield as a few functions on an episode's memory. Each is straight-line code, compiled or printed as C.

To observe a state:                                      To start a sample:

    place    wrap angles, and find the points to look up     act      choose the action, and move the clock and budget
             (then the rows of the tables are looked up)     law      its inputs
    test     the jumps that decide what is allowed           depart   the monitor's forecast, which for a flow
    observe  the status, a breach, and the actions allowed   advance  takes some steps
                                                             arrive   and then the reset and the limits

`test` and `law` are run again, as `retest` and `relaw`, if they leave something open: see exact_values.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from safeagent.numeric.assembly import Code, Value
from safeagent.numeric.compile import evaluate
from safeagent.shield.exact_values import switches_on_inputs, work_out_laws, work_out_tests
from safeagent.shield.forecast import Forecast
from safeagent.shield.observation import observation, without_episode
from safeagent.shield.rule import Rule, Update

# Writes the instructions that lead from the memory's entries to those that change.
Function = Callable[[Code, Sequence[Value]], dict[int, Value]]


class Program(NamedTuple):
    """A function is None where it would have nothing to do."""

    place: Function
    test: Function | None
    retest: Function | None
    observe: Function
    mask: Function  # The part of `observe` that a state with no episode needs.
    act: Function
    law: Function | None
    relaw: Function | None
    depart: Function | None
    advance: Function | None
    arrive: Function | None


def program(rule: Rule) -> tuple[Program, int]:
    """The functions, and how many times `advance` is run for a sample."""

    def from_graphs(update: Update) -> Function:
        def write(code: Code, memory: Sequence[Value]) -> dict[int, Value]:
            known = dict(zip(rule.layout.variables, memory, strict=True))
            return dict(zip(update, evaluate(code, list(update.values()), known, fast=False), strict=True))

        return write

    core, observed = rule.core, observation(rule)
    test = partial(work_out_tests, rule.measurement(acting=False), rule.jumps, rule.offers)
    law = partial(work_out_laws, rule.measurement(acting=True), core, rule.layout.inputs)
    plain = all(u.constant for action in core.actions for u in action.law) and not switches_on_inputs(core)
    forecast = Forecast(rule) if rule.monitored else None
    steps = forecast.steps if forecast else 0
    functions = Program(
        place=from_graphs(rule.place()),
        test=partial(test, False) if rule.layout.tests else None,
        retest=partial(test, True) if rule.layout.tests else None,
        observe=from_graphs(observed),
        mask=from_graphs(without_episode(rule, observed)),
        act=from_graphs(rule.act()),
        law=partial(law, False) if core.inputs else None,
        relaw=None if plain else partial(law, True),
        depart=forecast.depart if forecast else None,
        advance=forecast.advance if forecast and steps else None,
        arrive=forecast.arrive if forecast and steps else None,
    )
    return functions, steps
