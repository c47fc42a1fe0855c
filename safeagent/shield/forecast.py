"""Where the model can be after one sample, as a box. The monitor holds the plant to it.

A map is one evaluation in intervals. A flow is followed in a few steps of length h, each from a box X:

1. Find a box B with X + [0, h] f(B) strictly inside it. No solution leaves B (Picard), so x(h) is in X + h f(B).
   That holds for kinks, for switches and for Filippov's solutions.
2. Let f0 be the field with each varying disturbance at the middle of its range, g_0 = x, and g_(k+1) the rate of g_k
   along f0. On a true path g_k has the rate g_(k+1) + e_k, where e_k is its rate along f - f0. So if f0 is smooth on B,

       x(h) is in  sum over k <= p of h**k / k! g_k(X)  +  sum over k <= p of h**(k+1) / (k+1)! e_k(B)
                   +  h**(p+1) / (p+1)! g_(p+1)(B).

Where step 1 finds no box, as beside a pole, there is no forecast for that sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property, reduce

import numpy as np

from safeagent.check.steps.derivative import derivative
from safeagent.model import graph as g
from safeagent.model.calculus import difference
from safeagent.model.core import Core, Variable, seen
from safeagent.model.graph import ZERO, Expr
from safeagent.numeric.assembly import Code, Value
from safeagent.numeric.compile import Compiled, evaluate
from safeagent.shield import memory as m
from safeagent.shield.exact_values import middle_of
from safeagent.shield.intervals import Interval, Intervals, size
from safeagent.shield.rule import Rule, bit

Box = list[Interval]

# Any values of these are sound. They trade the width of the box against time.
_MOST_ORDER = 4
_MOST_OPERANDS = 1_500  # In the terms of the series.
_STEPS_IN_A_TIME_CONSTANT = 4
_MOST_STEPS = 1_024
_PROBES = 16
_GROWTHS = 2  # How often a guess at B is grown before it is tested,
_MARGIN = 1 / 64  # and the share of the fastest state's move that every state is given as room.
_TINY = 2.0**-400

_START, _TIME, _SLOPE = (g.var(f"the {name}") for name in ("start", "time", "slope"))


class Forecast:
    """Three functions of the memory: `depart`, then `advance` as often as `steps` says, and then `arrive`."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._core, self._layout = rule, rule.core, rule.layout
        self.steps = 0 if rule.core.time == "step" else max(_steps_needed(rule.core), rule.substeps)

    def depart(self, code: Code, memory: Sequence[Value]) -> dict[int, Value]:
        """The true states that fit the measurement. For a map, which takes no steps, it goes on to their image."""
        rule, core = self._rule, self._core
        held = g.lt(rule[m.ACTION]) if core.time == "continuous" else g.TRUE  # Continuous feedback varies its inputs.
        roots = [rule.here(rule.lenient.radius(x)) for x in core.symbols]
        known = dict(zip(self._layout.variables, memory, strict=True))
        *radii, valid = evaluate(code, [*roots, bit(g.all_of(held, _clear_of_seams(rule)))], known, fast=False)
        box = [Interval(memory[x] - r, memory[x] + r) for x, r in zip(self._layout.state, radii, strict=True)]
        if core.time == "step":
            box = self._after_jumps(code, memory, list(map(self._over(code, memory, box), core.dynamics)))
        return self._stored(box) | {m.FORECAST: valid}

    def advance(self, code: Code, memory: Sequence[Value]) -> dict[int, Value]:
        start, h = self._loaded(memory), self._core.period / self.steps
        reach, valid = self._reach(code, memory, start, h)
        at_start, on_the_way = self._over(code, memory, start), self._over(code, memory, reach)
        end = self._moved(code, start, (h, h), list(map(on_the_way, self._core.dynamics)))
        smooth = on_the_way(self._smooth).sure
        for k, (polynomial, remainders) in self._series.items():
            terms = {_START: at_start(polynomial)} | {
                g.var(f"term {j}"): on_the_way(e) for j, e in enumerate(remainders)
            }
            low, high = Intervals(code, terms)(g.total((1, term) for term in terms))
            end[k] = Interval(end[k].low.at_least(low), end[k].high.at_most(high)).where(smooth, end[k])
        return self._stored(end) | {m.FORECAST: valid.select(memory[m.FORECAST], code.constant(0.0))}

    def arrive(self, code: Code, memory: Sequence[Value]) -> dict[int, Value]:
        return self._stored(self._after_jumps(code, memory, self._loaded(memory)))

    def _loaded(self, memory: Sequence[Value]) -> Box:
        return [Interval(memory[a], memory[b]) for a, b in zip(self._layout.low, self._layout.high, strict=True)]

    def _stored(self, box: Box) -> dict[int, Value]:
        ends = [x.low for x in box] + [x.high for x in box]
        return dict(zip([*self._layout.low, *self._layout.high], ends, strict=True))

    def _over(self, code: Code, memory: Sequence[Value], box: Box) -> Intervals:
        """Over these states, all that is uncertain, and the inputs, which the plant may have rounded to float32."""
        core = self._core
        known = dict(zip(core.symbols, box, strict=True))
        for u, entry in zip(core.inputs, self._layout.inputs, strict=True):
            sent = Interval(memory[entry], memory[entry])
            known[u.symbol] = sent.where(sent.low.equals(sent.low.call("floor")), sent.widened(m.SINGLE))
        known |= {w.symbol: Interval(*map(code.constant, w.box)) for w in (*core.disturbances, *core.noises)}
        return Intervals(code, known)

    def _after_jumps(self, code: Code, memory: Sequence[Value], box: Box) -> Box:
        """After the reset and the limits. Angles are left unwrapped."""
        core = self._core
        limited = [x.symbol if x.periodic else y for x, y in zip(core.states, core.settle, strict=True)]
        for jump in (core.reset, limited):
            box = list(map(self._over(code, memory, box), jump))
        return box

    @cached_property
    def _moving(self) -> list[int]:
        return [k for k, rate in enumerate(self._core.dynamics) if rate is not ZERO]

    def _moved(self, code: Code, start: Box, times: tuple[Fraction, Fraction], slopes: Box) -> Box:
        """start + times * slopes."""
        first, last = (Intervals(code, {})(g.const(time)) for time in times)
        box = list(start)
        for k in self._moving:
            known = {_START: start[k], _TIME: Interval(first.low, last.high), _SLOPE: slopes[k]}
            box[k] = Intervals(code, known)(_START + _TIME * _SLOPE)
        return box

    def _reach(self, code: Code, memory: Sequence[Value], start: Box, h: Fraction) -> tuple[Box, Value]:
        """The box B of step 1, and whether it is one."""

        def image(box: Box, until: Fraction) -> Box:
            slopes = list(map(self._over(code, memory, box), self._core.dynamics))
            return self._moved(code, start, (Fraction(0), until), slopes)

        guess, widths = image(start, 2 * h), [_width(x) for x in self._core.states]
        moves = [size(a - b) * (1 / widths[k]) for k in self._moving for a, b in zip(guess[k], start[k], strict=True)]
        fastest = reduce(lambda a, b: a.at_least(b), moves, code.constant(_TINY))
        for k in self._moving:
            room = fastest * (_MARGIN * widths[k])
            guess[k] = Interval(guess[k].low - room, guess[k].high + room).widened(m.SINGLE)
        for _ in range(_GROWTHS):
            guess = [old.hull(new) for old, new in zip(guess, image(guess, 2 * h), strict=True)]
        inner, valid = image(guess, h), Intervals(code, {})(g.TRUE).sure
        for k in self._moving:
            valid = valid & (guess[k].low < inner[k].low) & (inner[k].high < guess[k].high)
        return image(inner, h), valid

    @cached_property
    def _nominal(self) -> dict[Expr, Expr]:
        """Each varying disturbance's middle. Any point would do."""
        varying = [w for w in self._core.disturbances if not w.constant]
        return {w.symbol: middle_of(w) for w in varying}

    @cached_property
    def _field(self) -> list[Expr]:
        """f0."""
        return g.substitute(self._core.dynamics, self._nominal)

    @cached_property
    def _smooth(self) -> Expr:
        """If this surely holds on a box, f0 has no kink, switch or pole there."""
        moving, parts = {self._core.symbols[k] for k in self._moving}, []
        for node in g.order(self._field):
            moving |= {node} if moving.intersection(node.args) else set()
            parts += [_clear_of_kink(node)] if node in moving and node.args else []
        return g.all_of(*parts)

    @cached_property
    def _series(self) -> dict[int, tuple[Expr, list[Expr]]]:
        """For each state that moves, the polynomial of step 2 and its other terms, each of which has its own time."""
        core, h = self._core, self._core.period / self.steps
        along = dict(zip(core.symbols, self._field, strict=True))
        to_middle = {w: middle - w for w, middle in self._nominal.items()}
        astray = {x: -difference(f, to_middle) for x, f in zip(core.symbols, core.dynamics, strict=True)}
        rates = [list(core.symbols), self._field]
        while len(rates) < _MOST_ORDER + 2 and _operands(rates[-1]) <= _MOST_OPERANDS / 3:
            rates.append([derivative(term, along) for term in rates[-1]])
        weights = [h**k / math.factorial(k) for k in range(len(rates))]
        series = {}
        for k in self._moving:
            *terms, last = (rate[k] for rate in rates)
            strays = [weight * derivative(term, astray) for weight, term in zip(weights[1:], terms, strict=True)]
            remainders = [term for term in (*strays, weights[-1] * last) if term is not ZERO]
            series[k] = g.total(zip(weights, terms, strict=False)), remainders
        return series


def _operands(roots: list[Expr]) -> int:
    return sum(len(node.args) for node in g.order(roots))


def _clear_of_kink(node: Expr) -> Expr:
    x = node.args[0]
    match node.op:
        case "le" | "lt" | "abs" | "inv":
            return g.any_of(g.lt(x), g.lt(-x))
        case "min" | "max":
            return g.any_of(g.lt(x, node.args[1]), g.lt(node.args[1], x))
        case "floor":
            return g.lt(node, x)
        case "sqrt" | "log":
            return g.lt(-x)
        case "asin":
            return g.lt(g.call("abs", x), 1)
        case "sum" | "mul" | "pow" | "exp" | "sin" | "cos" | "tanh" | "atan" | "erf" | "ite" | "and" | "or":
            return g.TRUE
    raise NotImplementedError(f"the monitor does not know where {node!r} is smooth")


def _width(state: Variable) -> float:
    width = state.box[1] - state.box[0]
    return width if 0 < width < math.inf else 1.0


def _steps_needed(core: Core) -> int:
    """A power of two, from an estimate of the fastest time constant at some points in range."""
    variables, n = (*core.states, *core.inputs, *core.disturbances, *core.noises), len(core.states)
    low = np.array([v.box[0] if v.low else v.box[1] - 1 if v.high else -0.5 for v in variables])
    widths = np.array([_width(v) if v.low is not v.high or not v.low else 0.0 for v in variables])
    points = low + widths * np.random.default_rng(0).random((_PROBES, 1, len(variables)))
    nudges = 1e-6 * np.array([_width(x) for x in core.states])
    moved = points + np.eye(n + 1, len(variables)) * np.append(nudges, 0)[:, None]
    rates = Compiled(core.dynamics, [v.symbol for v in variables])(moved.reshape(-1, len(variables)))
    with np.errstate(all="ignore"):
        rates = rates.reshape(_PROBES, n + 1, n)
        slopes = np.nan_to_num(np.abs(rates[:, :n] - rates[:, n:]) / nudges[:, None], posinf=0)
    fastest = np.quantile(np.abs(np.linalg.eigvals(slopes)).max(axis=1), 0.75)
    wanted = min(_MOST_STEPS, max(1.0, _STEPS_IN_A_TIME_CONSTANT * fastest * float(core.period)))
    return int(2 ** math.ceil(math.log2(wanted) - 0.01))  # A rate that is a power of two must not hang on rounding.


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
