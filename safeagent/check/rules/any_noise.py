"""That no noise, however large, makes an action inadmissible or takes a safe state to one that is not."""

from dataclasses import replace
from fractions import Fraction

from safeagent.check.rules import obligations as o
from safeagent.check.rules.program import bounded_noise, velocity_of, within_limits
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable

_MARGIN = Fraction(1, 2**20)  # As a share of a range. Any margin above zero would do.

Lemmas = dict[str, o.Obligation]


def _known_lawful(core: Core, action: Action) -> g.Expr:
    """A law that is applied only once, where its action is certified, is within its limits there."""
    return within_limits(core, action) if core.samples == 1 and core.time != "continuous" else g.TRUE


def _of_a_map(core: Core, action: Action, safe: g.Expr) -> Lemmas:
    """From each safe state, a step is defined, and ends safe and in range."""
    task = replace(core.tasks[0], safe=safe, goal=None, lyapunov=None, level=None, decay=None)
    keeps, lawful = o.step_conditions(core, task, action, None, None, g.ZERO, g.ZERO).keeps, _known_lawful(core, action)
    keeps = g.all_of(*(part for part in g.conjuncts(keeps) if part not in g.conjuncts(lawful)))
    return {"step": o.obligation((*core.states, *bounded_noise(core, None)), [core.tasks[0].safe, lawful], keeps)}


def _around(state: Variable) -> Variable:
    """A range that holds the state until just after it has left its own."""
    assert state.low is not None and state.high is not None
    if state.periodic or state.saturate:
        return replace(state, low=None, high=None)
    margin = 0 if state.delayed or state.parameter else _MARGIN * (state.high - state.low)
    return replace(state, low=state.low - margin, high=state.high + margin)


def _of_a_flow(core: Core, action: Action, safe: g.Expr) -> Lemmas:
    """Every state in range is safe. Just past each end of a range the field does not point away, so no path gets there,
    whichever inputs are held. And [reset] keeps the ranges."""
    others = (*core.inputs, *bounded_noise(core, None))
    around, (velocity, defined) = (*map(_around, core.states), *others), velocity_of(core, action)
    lawful = within_limits(core, action) if _known_lawful(core, action) is g.TRUE else g.TRUE
    lemmas = {
        "safe": o.obligation(core.states, [], safe),
        "law": o.obligation((*core.states, *others), [], lawful),
        "field": o.obligation(around, [], defined),
    }
    for state, rate in zip(core.states, velocity, strict=True):
        if state.low and state.high and not (state.periodic or state.saturate or state.clock):
            for end, sign in ((state.low, -1), (state.high, 1)):
                past = g.le(sign * (end - state.symbol))
                lemmas[f"{state.name} {sign}"] = o.obligation(around, [past], g.le(sign * rate))
    kept = g.all_of(core.reset_defined, *core.at(core.at(core.reset, core.settle), [core.in_range]))
    return lemmas | {"reset": o.obligation(around, [core.in_range], kept)}


def any_noise_lemmas(core: Core) -> Lemmas | None:
    """None unless every safe state is a start, and a flow is bounded, so that it cannot escape in finite time."""
    unbounded = any(state.low is None or state.high is None for state in core.states)
    if core.tasks[0].starts is not None or (core.time != "step" and unbounded):
        return None
    safe, rule = g.all_of(*(task.safe for task in core.tasks)), _of_a_map if core.time == "step" else _of_a_flow
    return {
        f"any noise, {action.name}: {name}": ob
        for action in core.actions
        for name, ob in rule(core, action, safe).items()
        if ob.show is not g.TRUE
    }


def covers_any_input(core: Core) -> bool:
    """Whether `any_noise_lemmas` also hold when any inputs within their limits take the place of the laws."""
    held = Action("held", tuple(u.symbol for u in core.inputs))
    free = replace(core, time="step" if core.time == "step" else "sampled", actions=(held,), samples=1)
    proved, needed = any_noise_lemmas(core), any_noise_lemmas(free)
    return proved is not None and needed is not None and set(needed.values()) <= set(proved.values())
