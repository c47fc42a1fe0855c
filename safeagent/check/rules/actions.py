"""Pointwise conditions under which an action does its job on the whole certified region."""

from fractions import Fraction

from safeagent.check.rules import obligations as o
from safeagent.check.rules.nagumo import reads_endless
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.rules.program import within_limits
from safeagent.check.rules.sampled import as_map
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.branches import branches, unkinked, uses
from safeagent.model.calculus import Derivative, differentiable, off_poles
from safeagent.model.core import Action, Core, Task, Variable, apparent, seen
from safeagent.model.graph import TRUE, ZERO, Expr

GROWTH = 10**6


def rule(
    core: Core, task: Task, action: Action, level: Fraction | None, delta: Fraction | None,
    disturbances: tuple[Variable, ...], derivative: Derivative,
) -> dict[str, Obligation] | None:  # fmt: skip
    """Obligations that make `action` descend, or keep if `delta` is None. None if no such rule applies."""
    if core.time != "continuous":
        return _by_samples(core, task, action, level, delta, disturbances, derivative)
    if core.reset == core.symbols and core.reset_defined is TRUE:
        return _continuous(core, task, action, level, delta, (*core.states, *disturbances), derivative)
    return None


def _by_samples(
    core: Core, task: Task, action: Action, level: Fraction | None, delta: Fraction | None,
    disturbances: tuple[Variable, ...], derivative: Derivative,
) -> dict[str, Obligation] | None:  # fmt: skip
    """Each sample does its share of the job, and so ends in the goal or where the same holds again."""
    if core.samples > 1 and task.where is not TRUE:
        return None
    given = [o.in_need(core, task, level), action.when if core.samples == 1 else TRUE]
    variables, found = (*core.states, *disturbances), {}
    if core.time == "sampled":
        if task.decay is not None or (sample := as_map(core, disturbances, derivative)) is None:
            return None
        between = core.closed(action, core.at(sample.path, core.seen([task.safe])))[0]
        core, variables = sample.core, (*variables, *sample.errors)
        for k, part in enumerate(g.conjuncts(between)):
            found[f"between samples {k}"] = obligation((*variables, sample.moment), given, part)
    share = None if delta is None else delta / core.samples
    step = o.step_conditions(core, task, action, level, share, task.lyapunov or ZERO, o.change_of(core, task, action))
    parts = enumerate(g.conjuncts(step.descends))
    return {f"part {k}": obligation(variables, given, part) for k, part in reversed(list(parts))} | found


def _relaxed(predicate: Expr, op: str) -> Expr:
    """With "le", a closed set that contains the predicate's; with "lt", an open set inside it."""
    anything = TRUE if op == "le" else g.FALSE  # For a comparison of something that jumps.
    atoms = {a: anything if uses(a.args, "ite", "floor") else g.atom(op, a.args[0]) for a in g.atoms(predicate)}
    return g.substitute([predicate], atoms)[0]


def _continuous(
    core: Core, task: Task, action: Action, level: Fraction | None, delta: Fraction | None,
    variables: tuple[Variable, ...], derivative: Derivative,
) -> dict[str, Obligation] | None:  # fmt: skip
    """L falls, and each wall of the region is either out of reach or crossed inward only (Nagumo's argument).

    A Filippov velocity is a mixture of the branches whose closures meet at the state. So a bound on a rate is asked
    of every branch of the field, against every branch of the function, wherever both closures meet.
    """
    L, c, walls = task.lyapunov or ZERO, o.level_of(task, level), g.all_of(core.in_range, task.safe)
    *f, defined = g.substitute([*core.dynamics, core.defined], {v: x for x, v in apparent(core.states).items()})
    loop = core.closed(action, f)
    # Filippov's solutions ignore the field on a hyperplane, unless the system is confined to it.
    moving = [
        s.symbol for s, v in zip(core.states, loop, strict=True) if v is not ZERO and not s.saturate and not s.integer
    ]
    fields = branches(loop, moving)
    if uses([L, walls], "ite", "floor") or uses(loop, "floor") or any(uses(b.values, "ite") for b in fields):
        return None
    outside = g.negate(task.goal or g.FALSE)
    near = [_relaxed(o.region(core, task, level), "le"), outside]
    lawful = g.all_of(within_limits(core, action), *core.closed(action, [defined]), task.defined)
    reached = [near[0], _relaxed(outside, "le")]  # With the states at which a path enters the goal.
    found = {"limits": obligation(variables, reached, lawful)}
    for j, field in enumerate(fields):  # A pole that an `if` only just avoids would leave the field unbounded.
        poles = [part for part in off_poles(field.values) if part not in g.conjuncts(lawful)]
        guards = [_relaxed(guard, "le") for guard in field.guards]
        found[f"poles {j}"] = obligation(variables, reached + guards, g.all_of(*poles))
    if unbounded := [(s.symbol, v) for s, v in zip(core.states, loop, strict=True) if s.low is None or s.high is None]:
        growth = g.total((1, x * v - GROWTH * x**2) for x, v in unbounded)  # No escape in finite time.
        for k, branch in enumerate(branches([growth], moving)):
            found[f"growth {k}"] = obligation(
                variables, [*near, *(_relaxed(t, "le") for t in branch.guards)], g.le(branch.values[0], GROWTH)
            )

    def falls(name: str, function: Expr, given: list[Expr], op: str, margin: Expr) -> bool:
        pieces = branches([unkinked(function)], core.symbols)
        for i, piece in enumerate(pieces):
            (smooth,), on_piece = piece.values, [*given, *(_relaxed(guard, "le") for guard in piece.guards)]
            found[f"{name} smooth {i}"] = obligation(variables, on_piece, differentiable(smooth))
            for j, field in enumerate(fields):
                rate = derivative(smooth, dict(zip(core.symbols, field.values, strict=True)))
                guards = [_relaxed(guard, "le") for guard in field.guards]
                found[f"{name} {i} {j}"] = obligation(
                    variables, on_piece + guards, TRUE if rate is ZERO is margin else g.atom(op, rate + margin)
                )
            # A limit holds a state still, or its velocity at zero. That must not raise the rate.
            for state, sign, limit in limits_of(core):
                held = core.symbols[[s.name for s in core.states].index(state.stops or state.name)]
                slope = sign * derivative(smooth, {held: g.ONE})
                *there, slope = g.substitute([*on_piece, slope], {held: ZERO} | {state.symbol: limit})
                found[f"{name} held {i} {state.name} {sign}"] = obligation(variables, there, g.le(-slope))
        return not any(uses(piece.values, "ite") for piece in pieces)

    possible = True
    if delta is not None or task.decay is not None:
        margin = g.const(delta / core.duration) if delta is not None else (task.decay or 0) * L
        possible = falls("rate", L, near, "le", margin)
    if delta is None and c is not None:  # L does not rise in a band just outside the region.
        band = [_relaxed(walls, "le"), g.le(c, L), g.le(L, c + g.call("abs", c) / 2**20 + Fraction(1, 2**40))]
        possible &= falls("level", L, band, "le", ZERO)
        found["limits in the band"] = obligation(variables, band, lawful)
    # A Lipschitz field may also run along the faces of a closed polyhedron, if all else that ends a path is strict.
    lipschitz = len(fields) == 1 and not limits_of(core) and all(differentiable(v) is TRUE for v in loop)
    lipschitz &= not reads_endless(loop, variables[len(core.states) :])
    flat = all(wall.op == "le" and g.is_affine(wall.args[0]) for wall in g.conjuncts(walls))
    strict = (c is None or delta is not None) and outside is _relaxed(outside, "lt")
    inward = "le" if lipschitz and flat and strict else "lt"
    for k, wall in enumerate(g.conjuncts(walls)):
        met = near if wall is _relaxed(wall, "le") else reached  # To touch an open wall is unsafe, even in the goal.
        if g.is_atom(wall):
            possible &= falls(f"wall {k}", wall.args[0], [*met, g.le(-wall.args[0])], inward, ZERO)
        else:
            found[f"wall {k}"] = obligation(variables, met, _relaxed(wall, "lt"))
    for state in core.states:  # What jumps at the seam of an angle must stay away from it.
        if state.periodic and seen([state], [L, walls]) != [L, walls]:
            found[f"seam {state.name}"] = obligation(variables, near, _relaxed(state.contains(), "lt"))
    for state, sign, limit in limits_of(core):
        if state.stops is not None:  # An impact leaves the state within the walls, and L no higher.
            velocity = core.symbols[[s.name for s in core.states].index(state.stops)]
            speed = loop[core.states.index(state)]  # The joint moves as its velocity says: at some multiple of it.
            pace = derivative(speed, {velocity: g.ONE})
            possible &= algebra.identical(speed, pace * velocity)
            found[f"pace {state.name}"] = obligation(variables, [], g.lt(-pace))
            stopped, inside = g.substitute([L, walls], {velocity: ZERO})
            *there, calm, inside = g.substitute(
                [*near, g.le(-sign * velocity), g.le(stopped, L), inside], {state.symbol: limit}
            )
            found[f"impact {state.name} {sign}"] = obligation(variables, there, calm)
            found[f"impact walls {state.name} {sign}"] = obligation(variables, there, inside)
    return found if possible else None


def limits_of(core: Core) -> list[tuple[Variable, int, Expr]]:
    """Each limit at which a state saturates, with the direction in which it is met."""
    ends = [(s, sign, end) for s in core.states if s.saturate for sign, end in ((-1, s.low), (1, s.high))]
    return [(state, sign, end) for state, sign, end in ends if end is not None]
