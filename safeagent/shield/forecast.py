"""The inputs for the next sample, and where the model says that they lead. The monitor holds the plant to that."""

from safeagent.model import graph as g
from safeagent.model.core import Variable, seen
from safeagent.model.graph import ZERO, Expr
from safeagent.shield import memory as m
from safeagent.shield.doubt import Doubt, size
from safeagent.shield.rule import HUGE, Rule, Update, bit, pick

_WIDE = 2.0**300  # Stands for an infinite range.


def drive(rule: Rule) -> Update:
    """The law of the action under way at the measured state, unless an input is held, and the forecast."""
    core, layout, action = rule.core, rule.layout, rule[m.ACTION]
    inputs = []
    for index, (u, held) in enumerate(zip(core.inputs, layout.read(layout.inputs), strict=True)):
        law = pick(action, [rule.here(choice.law[index]) for choice in core.actions])
        inputs.append(g.ite(g.lt(action), held, g.clip(law, u.low, u.high)))  # The clip only undoes rounding.
    update = dict(zip(layout.inputs, inputs, strict=True))
    if not rule.monitored:
        return update
    known = dict(zip(core.symbols, rule.state, strict=True))
    known |= {u.symbol: value for u, value in zip(core.inputs, inputs, strict=True)}
    radii = {x: rule.here(rule.lenient.radius(x)) for x in core.symbols}
    radii |= {u.symbol: g.const(m.SINGLE) * size(known[u.symbol]) for u in core.inputs}
    for w in (*core.disturbances, *core.noises):
        known[w.symbol], radii[w.symbol] = _ball(w)

    def through(functions: list[Expr], centre: list[Expr], spread: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        names = {x: g.var(f"radius {x.data[0]}") for x in radii}
        doubt = Doubt({x: ZERO if radii[x] is ZERO and x.integer else names[x] for x in radii})
        values = known | dict(zip(core.symbols, centre, strict=True))
        values |= {names[x]: r for x, r in (radii | dict(zip(core.symbols, spread, strict=True))).items()}
        results = g.substitute(rule.sharpened([*functions, *map(doubt.radius, functions)]), values)
        return results[: len(functions)], results[len(functions) :]

    centre, spread, valid = rule.state, [radii[x] for x in core.symbols], g.TRUE
    if core.time == "step":
        centre, spread = through(list(core.dynamics), centre, spread)
    else:
        # If no slope within `reach` of the state carries it that far in a period, the solution stays within it.
        reach, h = spread, core.period
        for _ in range(3):
            tried, (slopes, widths) = reach, through(list(core.dynamics), centre, reach)
            moves = [h * (size(slope) + width) for slope, width in zip(slopes, widths, strict=True)]
            reach = [r + 2 * move for r, move in zip(spread, moves, strict=True)]
        valid = g.all_of(*(g.le(r + move, far) for r, move, far in zip(spread, moves, tried, strict=True)))
        if core.time == "continuous":  # Only a held input is constant over the period.
            valid = g.all_of(valid, g.lt(action))
        centre = [x + h * slope for x, slope in zip(centre, slopes, strict=True)]
        spread = [r + h * width for r, width in zip(spread, widths, strict=True)]
    centre, spread = through(list(core.reset), centre, spread)
    limited = [x.symbol if x.periodic else y for x, y in zip(core.states, core.settle, strict=True)]
    centre, spread = through(limited, centre, spread)
    update |= dict(zip(layout.expected, centre, strict=True))
    update |= {entry: g.ite(g.le(r, HUGE), r, HUGE) for entry, r in zip(layout.spread, spread, strict=True)}
    return update | {m.FORECAST: bit(g.all_of(valid, _clear_of_seams(rule)))}


def _clear_of_seams(rule: Rule) -> Expr:
    """No angle may be across its seam, unless a whole turn makes no difference to where the model leads."""
    core, clear = rule.core, []
    for angle in (x for x in core.states if x.periodic):
        maps = (core.dynamics, core.reset) if core.time == "step" else (core.reset,)
        moves = [y - x.symbol if x is angle else y for each in maps for x, y in zip(core.states, each, strict=True)]
        if seen([angle], moves) != moves:
            reach = rule.lenient.radius(angle.symbol)
            clear += [angle.contains(angle.symbol - reach), angle.contains(angle.symbol + reach)]
    return rule.here(g.all_of(*clear))


def _ball(variable: Variable) -> tuple[Expr, Expr]:
    low, high = (g.const(min(max(end, -_WIDE), _WIDE)) for end in variable.box)
    return (low + high) / 2, (high - low) / 2
