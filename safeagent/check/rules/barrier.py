"""Invariance of a region along whose edge the field may run, or on which the state may come to rest.

Theorem. Let the region be where each of some differentiable gaps g_i is at most 0, and let h be the greatest of them.
Suppose that wherever 0 < h <= BAND, each gap that attains h has rate(g_i) <= GROWTH g_i. Then h' <= GROWTH h at almost
every moment at which 0 < h <= BAND. So by Gronwall's inequality h never rises above 0: the region is kept.

Unlike Nagumo's condition, this looks just outside the region, and so asks nothing of the field but to be bounded. It
holds for continuous feedback, and for held inputs that do not depend on the state, which are the same thing. The gaps
read a saturating state as clipped, and that moves either as the field says or, at a limit, not at all.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from safeagent.check.rules import obligations as o
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.switches import with_poles
from safeagent.check.steps.enclosure import enclose_ranges
from safeagent.model import graph as g
from safeagent.model.branches import branches, uses
from safeagent.model.calculus import Derivative, differentiable, off_poles
from safeagent.model.core import Action, Core, Task, Variable, apparent, seen
from safeagent.model.graph import TRUE, ZERO, Expr

BAND = Fraction(1, 2**20)
GROWTH = 2**10
_MOST_LIMITS = 3  # States that saturate and that one gap reads. Each triples its lemmas.


def _applies(core: Core, task: Task, action: Action, region: Expr) -> bool:
    """A flow without jumps, on bounded ranges, and a region of closed comparisons that no seam of an angle cuts."""
    continuous = core.time == "continuous" or (core.time == "sampled" and all(law.constant for law in action.law))
    jumps = core.reset != core.symbols or core.reset_defined is not TRUE or any(s.stops for s in core.states)
    bounded = all(state.low is not None and state.high is not None for state in core.states)
    angles = [state for state in core.states if state.periodic]
    closed = all(wall.op == "le" and not uses(wall.args, "ite", "floor") for wall in g.conjuncts(region))
    invariance = task.goal is None and task.decay is None and core.clock is None
    return continuous and not jumps and bounded and closed and seen(angles, [region]) == [region] and invariance


def _with_band(state: Variable) -> Variable:
    """Where a state can be while h <= BAND. Each end of its range is a wall, unless it wraps or saturates."""
    if state.periodic or state.saturate or state.integer or state.low is None or state.high is None:
        return state
    return replace(state, low=state.low - BAND, high=state.high + BAND)


def limits_met(state: Variable, rate: Expr, variables: tuple[Variable, ...]) -> list[Expr]:
    """The limits on which a saturating state can rest: all but those at which its rate always points inward."""
    ends = [(sign, end) for sign, end in ((-1, state.low), (1, state.high)) if end is not None and state.saturate]
    inward = [g.lt(sign * g.substitute([rate], {state.symbol: end})[0]) for sign, end in ends]
    found = enclose_ranges(inward, variables) if ends else []
    return [end for (_, end), always in zip(ends, found, strict=True) if not always.sure]


def _rests(limits: dict[Expr, list[Expr]]) -> Iterator[dict[Expr, Expr]]:
    """Each way in which some states rest on one of their limits."""
    for choice in itertools.product(*([None, *ends] for ends in limits.values())):
        yield {x: end for x, end in zip(limits, choice, strict=True) if end is not None}


def barrier_rule(duty: Duty, derivative: Derivative) -> dict[str, Obligation] | None:
    """Obligations that make the action keep. None if the model has not the form."""
    core, task, action, level, disturbances = duty
    region = o.region(core, task, level)
    if not _applies(core, task, action, region):
        return None
    # The lemmas speak only of values that angles and saturating states can appear to have.
    *f, defined = g.substitute([*core.dynamics, core.defined], {v: x for x, v in apparent(core.states).items()})
    velocity = core.closed(action, f)
    fields = branches(velocity)
    gaps = [wall.args[0] for wall in g.conjuncts(region)]
    if any(uses(field.values, "ite", "floor") for field in fields) or uses(gaps, "abs", "min", "max"):
        return None
    variables, near = (*map(_with_band, core.states), *disturbances), [g.le(gap, BAND) for gap in gaps]
    lawful = g.all_of(within_limits(core, action), *core.closed(action, [defined]), task.defined)
    regular = g.all_of(*map(differentiable, gaps), *off_poles(gaps))
    limits = {
        state.symbol: limits_met(state, rate, variables) for state, rate in zip(core.states, velocity, strict=True)
    }
    moving = {x for x, rate in zip(core.symbols, velocity, strict=True) if rate is not ZERO}
    found = {"lawful": obligation(variables, near, lawful), "regular": obligation(variables, [], regular)}
    for j, field in enumerate(fields):
        # Filippov's solutions mix the branches that meet, so each counts on its closure.
        on_branch = [with_poles(g.le(guard.args[0]), lawful) for guard in field.guards]
        if uses(on_branch, "ite", "floor"):
            return None
        found[f"poles {j}"] = obligation(variables, near + on_branch, g.all_of(*off_poles(field.values)))
        for i, gap in enumerate(gaps):
            read = [x for x in g.variables(gap) if x in moving]
            attains = [g.lt(-gap), g.le(gap, BAND), *(g.le(other, gap) for other in gaps)]
            if sum(bool(limits[x]) for x in read) > _MOST_LIMITS:
                return None
            for k, resting in enumerate(_rests({x: limits[x] for x in read}) if read else ()):  # Or it stays <= 0.
                rates = dict(zip(core.symbols, field.values, strict=True)) | dict.fromkeys(resting, ZERO)
                bound = g.le(derivative(gap, rates), GROWTH * gap)
                *given, bound = g.substitute([*attains, *on_branch, bound], resting)
                found[f"gap {i} {j} {k}"] = obligation(variables, given, bound)
    return found
