"""The rule for continuous feedback: L falls, and each wall of the region is out of reach or crossed inward only.

Follow a solution from a certified state up to the first moment at which it enters the goal, leaves the region or
ceases to exist. Until then it lies in the closure of the region and outside the goal, so that is where each function
below asks for its hypotheses. Together they leave no way to end but in the goal, and bound the rate of L on the way.

Where the law switches, solutions are Filippov's: a velocity is a mixture of those of the branches whose closures meet
at the state. So a bound on a rate is asked of every branch, on the closure of that branch.
"""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from safeagent.check.rules import obligations as o
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.nagumo import reads_endless
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.switches import with_poles
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.branches import Branch, branches, unkinked, uses
from safeagent.model.calculus import Derivative, differentiable, off_poles
from safeagent.model.core import Core, Variable, apparent, seen
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

Lemmas = dict[str, Obligation]

GROWTH = 10**6  # Any number would do. This one is large, so that the bound is easy to prove.
_MOST_STOPS = 5  # States whose end stops do not act apart. Each triples the lemmas on impacts.
# The band above a level c is this share of |c| wide, plus this much. Any width above zero would do.
_BAND_SHARE, _BAND_WIDTH = Fraction(1, 2**20), Fraction(1, 2**40)


class _NoRule(Exception):
    """The model does not have the form that a theorem needs."""


class _Limit(NamedTuple):
    """A limit at which a state saturates."""

    state: Variable
    sign: int  # The direction in which it is met.
    value: Expr


class _Loop(NamedTuple):
    """A task under one action's law."""

    core: Core
    variables: tuple[Variable, ...]  # The states, then the disturbances.
    derivative: Derivative
    velocity: list[Expr]
    moving: list[Expr]  # Filippov's solutions ignore what the field is on a hyperplane in these states alone.
    fields: list[Branch]  # The branches of the velocity.
    lawful: Expr  # The law is within its limits, and it, the field and L are defined.
    L: Expr
    walls: Expr  # Safe and in range.
    region: Expr  # A closed set that contains the certified region.
    outside: Expr  # Not in the goal.

    @property
    def on_the_way(self) -> list[Expr]:
        """Where a solution is before it ends."""
        return [self.region, self.outside]

    @property
    def up_to_the_goal(self) -> list[Expr]:
        """Those states, and the ones at which a solution enters the goal."""
        return [self.region, _closure(self.outside)]

    @property
    def limits(self) -> list[_Limit]:
        ends = [(s, sign, end) for s in self.core.states if s.saturate for sign, end in ((-1, s.low), (1, s.high))]
        return [_Limit(state, sign, end) for state, sign, end in ends if end is not None]

    def held_by(self, limit: _Limit) -> Expr:
        """What the limit holds still: the velocity that it stops, or else its own state."""
        return self.core.symbols[self.core.names.index(limit.state.stops or limit.state.name)]


def _with_comparisons(predicate: Expr, op: str, if_it_jumps: Expr) -> Expr:
    atoms = {a: if_it_jumps if uses(a.args, "ite", "floor") else g.atom(op, a.args[0]) for a in g.atoms(predicate)}
    return g.substitute([predicate], atoms)[0]


def _closure(predicate: Expr) -> Expr:
    """A closed set that contains the predicate's."""
    return _with_comparisons(predicate, "le", TRUE)


def _interior(predicate: Expr) -> Expr:
    """An open set inside the predicate's."""
    return _with_comparisons(predicate, "lt", FALSE)


def _closed_guards(loop: _Loop, branch: Branch) -> list[Expr]:
    """Conditions that hold on the closure of a branch, wherever the loop is lawful."""
    return [with_poles(_closure(guard), loop.lawful) for guard in branch.guards]


def rule(duty: Duty, delta: Fraction | None, derivative: Derivative) -> Lemmas | None:
    """Obligations that make the action descend, or keep if `delta` is None. None if the model has not the form."""
    core, task, c = duty.core, duty.task, o.level_of(duty.task, duty.level)
    try:
        loop = _closed_loop(duty, derivative)
        found = _solutions_exist(loop)
        if delta is not None:
            found |= _falls(loop, "rate", loop.L, loop.on_the_way, "le", g.const(delta / core.duration))
        elif task.decay is not None:
            found |= _falls(loop, "rate", loop.L, loop.on_the_way, "le", task.decay * loop.L)
        if delta is None and c is not None:
            found |= _level_is_kept(loop, c)
        found |= _walls_hold(loop, level_may_be_met=delta is None and c is not None)
        return found | _seams_are_avoided(loop) | _impacts_do_no_harm(loop)
    except _NoRule:
        return None


def _closed_loop(duty: Duty, derivative: Derivative) -> _Loop:
    """L and the walls must be continuous, the field must have few branches, and nothing may be reset."""
    core, task, action, level, _ = duty
    # The lemmas speak only of states in range, which appear as they are.
    *f, defined = g.substitute([*core.dynamics, core.defined], {v: x for x, v in apparent(core.states).items()})
    velocity, L, walls = core.closed(action, f), task.lyapunov or ZERO, g.all_of(core.in_range, task.safe)
    rates, stopped = zip(core.states, velocity, strict=True), {state.stops for state in core.states}
    moving = [x.symbol for x, v in rates if not (v is ZERO or x.saturate or x.integer or x.name in stopped)]
    fields = branches(velocity, moving)
    resets = core.reset != core.symbols or core.reset_defined is not TRUE
    jumps = uses([L, walls], "ite", "floor") or uses(velocity, "floor") or any(uses(b.values, "ite") for b in fields)
    if resets or jumps:
        raise _NoRule
    lawful = g.all_of(within_limits(core, action), *core.closed(action, [defined]), task.defined)
    region, outside = _closure(o.region(core, task, level)), g.negate(task.goal or FALSE)
    return _Loop(core, duty.variables, derivative, velocity, moving, fields, lawful, L, walls, region, outside)


def _solutions_exist(loop: _Loop) -> Lemmas:
    """A solution goes on as long as the field is defined and locally bounded, and the state stays finite.

    A pole that an `if` only just avoids would leave the field unbounded, so each branch must be free of poles on its
    closure. And x . x' <= GROWTH (1 + |x|**2), over the states that have no bound, rules out escape in finite time.
    """
    variables, found = loop.variables, {"limits": obligation(loop.variables, loop.up_to_the_goal, loop.lawful)}
    for j, field in enumerate(loop.fields):
        poles = [part for part in off_poles(field.values) if part not in g.conjuncts(loop.lawful)]
        on_branch = loop.up_to_the_goal + _closed_guards(loop, field)
        found[f"poles {j}"] = obligation(variables, on_branch, g.all_of(*poles))
    rates = zip(loop.core.states, loop.velocity, strict=True)
    if unbounded := [(state, v) for state, v in rates if None in (state.low, state.high)]:
        growth = g.total((1, _growth_of(loop, state, v)) for state, v in unbounded)
        for k, branch in enumerate(branches([growth], loop.moving)):
            given = loop.on_the_way + _closed_guards(loop, branch)
            found[f"growth {k}"] = obligation(variables, given, g.le(branch.values[0], GROWTH))
    return found


def _growth_of(loop: _Loop, state: Variable, rate: Expr) -> Expr:
    """A bound on x x' - GROWTH x**2 that also holds while the state is held still.

    So x is measured from where it can be held: its limit, or zero for a velocity. With both, x x' may always be zero.
    """
    x = state.symbol - (state.low or state.high or ZERO) if state.saturate else state.symbol
    held_elsewhere = x is not state.symbol and any(other.stops == state.name for other in loop.core.states)
    return (g.extreme("max", x * rate, ZERO) if held_elsewhere else x * rate) - GROWTH * x**2


def _falls(loop: _Loop, name: str, function: Expr, given: list[Expr], op: str, margin: Expr) -> Lemmas:
    """Along every solution, rate(function) + margin <= 0 ("le") or < 0 ("lt") wherever `given` holds.

    The function is continuous, and made of pieces. Each piece must be differentiable on its closure, and satisfy the
    bound there along each branch of the field. A limit takes away the outward part of a velocity: it holds a state
    still, or its velocity at zero. That lowers the rate if the piece does not fall in the outward direction.
    """
    symbols, variables, found = loop.core.symbols, loop.variables, {}
    for i, piece in enumerate(branches([unkinked(function)], symbols)):
        if uses(piece.values, "ite"):
            raise _NoRule
        (smooth,), on_piece = piece.values, given + _closed_guards(loop, piece)
        found[f"{name} smooth {i}"] = obligation(variables, on_piece, differentiable(smooth))
        for j, field in enumerate(loop.fields):
            rate = loop.derivative(smooth, dict(zip(symbols, field.values, strict=True)))
            # Along a branch on which it is constant, a function cannot cross a wall either.
            bound = TRUE if rate is ZERO and margin is ZERO else g.atom(op, rate + margin)
            found[f"{name} {i} {j}"] = obligation(variables, on_piece + _closed_guards(loop, field), bound)
        for limit in loop.limits:
            (state, sign, value), held = limit, loop.held_by(limit)
            outward_slope = sign * loop.derivative(smooth, {held: g.ONE})
            *there, outward_slope = g.substitute([*on_piece, outward_slope], {held: ZERO} | {state.symbol: value})
            found[f"{name} held {i} {state.name} {sign}"] = obligation(variables, there, g.le(-outward_slope))
    return found


def _level_is_kept(loop: _Loop, c: Expr) -> Lemmas:
    """To pass above c, L would have to rise in a thin band above it. There the loop is lawful, and L does not."""
    top = c + _BAND_SHARE * g.call("abs", c) + _BAND_WIDTH
    band = [_closure(loop.walls), g.le(c, loop.L), g.le(loop.L, top)]
    found = _falls(loop, "level", loop.L, band, "le", ZERO)
    return found | {"limits in the band": obligation(loop.variables, band, loop.lawful)}


def _may_run_along_walls(loop: _Loop, level_may_be_met: bool) -> bool:
    """The hypotheses of Nagumo's theorem, under which a field may be tangent to a wall and still not cross it.

    The field is Lipschitz, the walls make a closed polyhedron, and whatever else ends a path does so strictly, so
    that the lemmas hold on all of the polyhedron's edge that is near the path.
    """
    smooth = len(loop.fields) == 1 and not loop.limits and all(differentiable(v) is TRUE for v in loop.velocity)
    lipschitz = smooth and not reads_endless(loop.velocity, loop.variables[len(loop.core.states) :])
    polyhedron = all(wall.op == "le" and g.is_affine(wall.args[0]) for wall in g.conjuncts(loop.walls))
    return lipschitz and polyhedron and not level_may_be_met and loop.outside is _interior(loop.outside)


def _walls_hold(loop: _Loop, level_may_be_met: bool) -> Lemmas:
    """A wall gap <= 0 is not crossed if the gap falls wherever it is zero. Any other wall must be out of reach."""
    inward = "le" if _may_run_along_walls(loop, level_may_be_met) else "lt"
    found: Lemmas = {}
    for k, wall in enumerate(g.conjuncts(loop.walls)):
        # To touch an open wall is unsafe, even at the moment of entering the goal.
        met = loop.on_the_way if wall is _closure(wall) else loop.up_to_the_goal
        if g.is_atom(wall):
            found |= _falls(loop, f"wall {k}", wall.args[0], [*met, g.le(-wall.args[0])], inward, ZERO)
        else:
            found[f"wall {k}"] = obligation(loop.variables, met, _interior(wall))
    return found


def _seams_are_avoided(loop: _Loop) -> Lemmas:
    """If L or a wall may jump where an angle wraps, the region must stay away from that seam."""
    return {
        f"seam {state.name}": obligation(loop.variables, loop.on_the_way, _interior(state.contains()))
        for state in loop.core.states
        if state.periodic and seen([state], [loop.L, loop.walls]) != [loop.L, loop.walls]
    }


def _stopped(loop: _Loop, stops: Sequence[_Limit], expressions: list[Expr]) -> list[Expr]:
    return g.substitute(expressions, {loop.held_by(stop): ZERO for stop in stops})


def _act_apart(loop: _Loop, stops: list[_Limit]) -> bool:
    """Whether several impacts at once change L by the sum of what each does, and each wall as one of them does."""
    drops = [algebra.shortened(loop.L - _stopped(loop, [stop], [loop.L])[0]) for stop in stops]
    velocities = set(map(loop.held_by, stops))
    return all(len(velocities.intersection(g.variables(part))) <= 1 for part in (*drops, *g.conjuncts(loop.walls)))


def _impacts(loop: _Loop, stops: list[_Limit]) -> tuple[list[tuple[_Limit, ...]], Expr]:
    """The sets of stops, met at once, that stand for all such sets; and the goal, as far as it excuses a rise in L."""
    count, goal = len({stop.state for stop in stops}), g.negate(loop.outside)
    if count > 1 and _act_apart(loop, stops):  # What one impact puts in the goal, another might take out of it.
        unaffected = _stopped(loop, stops, [goal]) == [goal]
        return [(stop,) for stop in stops], goal if unaffected else FALSE
    if count > _MOST_STOPS:
        raise _NoRule
    sets = (some for size in range(count) for some in itertools.combinations(stops, size + 1))
    return [some for some in sets if len({stop.state for stop in some}) == len(some)], goal


def _impacts_do_no_harm(loop: _Loop) -> Lemmas:
    """At an end stop the velocity drops to zero. The state must then be within the walls, and in the goal or no higher.

    The stop acts at once, so also where it is met at the very instant of entering the goal. The position must move
    at a positive multiple of the velocity, so that a stop is only met with the velocity pointing into it.
    """
    found, stops = {}, [limit for limit in loop.limits if limit.state.stops]
    for stop in stops:
        velocity, speed = loop.held_by(stop), loop.velocity[loop.core.states.index(stop.state)]
        pace = loop.derivative(speed, {velocity: g.ONE})
        if not algebra.identical(speed, pace * velocity):
            raise _NoRule
        found[f"pace {stop.state.name}"] = obligation(loop.variables, [], g.lt(-pace))
    impacts, goal = _impacts(loop, stops)
    for met in impacts:
        stopped, inside, in_goal = _stopped(loop, met, [loop.L, loop.walls, goal])
        hits = [*loop.up_to_the_goal, *(g.le(-stop.sign * loop.held_by(stop)) for stop in met)]
        no_setback, at_stops = g.any_of(in_goal, g.le(stopped, loop.L)), {stop.state.symbol: stop.value for stop in met}
        *there, no_setback, inside = g.substitute([*hits, no_setback, inside], at_stops)
        name = ", ".join(f"{stop.state.name} {stop.sign}" for stop in met)
        found[f"impact {name}"] = obligation(loop.variables, there, no_setback)
        found[f"impact walls {name}"] = obligation(loop.variables, there, inside)
    return found
