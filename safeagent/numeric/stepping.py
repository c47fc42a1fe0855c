"""The machine code that runs one action in each lane, as the docstring of `model.core` defines it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.graph import FALSE, TRUE, Expr
from safeagent.model.noise import Finite, Triangular, TruncatedNormal
from safeagent.numeric import vectormath
from safeagent.numeric.assembly import REAL, TRUTH, WHOLE, Code, MachineCode, Rows, Value, register_lanes
from safeagent.numeric.compile import evaluate
from safeagent.numeric.sampling import ends_of, nominal
from safeagent.numeric.vectormath import fused

GOAL, UNSAFE, INPUT_LIMIT, UNDEFINED, OUT_OF_RANGE, NOT_OFFERED = (1 << bit for bit in range(6))
INADMISSIBLE = UNSAFE | INPUT_LIMIT | UNDEFINED | OUT_OF_RANGE | NOT_OFFERED
HOLDING = 1 << 8
_CUT_BIT = 9
CUT_AFTER = 1 << _CUT_BIT

_PARAMETERS = (
    "ptr %states, ptr %actions, ptr %uncertain, ptr %seeds, ptr %ends, ptr %costs, ptr %counts, ptr %flags, "
    "i64 %n, i64 %samples, i64 %substeps, i64 %alarm"
)
_ACTION, _HOLDING = g.var("the action", True), g.var("the task", True)  # No user's name has a space.
_TICK = 1e-9  # A clock this close to a whole number of periods, relative to that number, differs by rounding.
_ERF_IS_ONE, _HALVINGS = 6.0, 32
_SMALL = 200  # Below this many nodes a sample waits on latency, which more registers of lanes hide.


def write_simulator(core: Core, rows: int | None) -> tuple[MachineCode, int]:
    """The code, and how many lanes it runs at once. That suits batches of `rows`."""
    unread: Any = dict.fromkeys(("name", "samples", "candidates", "claims", "heuristic"))
    size = len(g.order([*core.dynamics, *(u for action in core.actions for u in action.law)], lambda n: n.constant))
    wanted = 2 if rows is None else rows / register_lanes()
    registers = 1 if size >= _SMALL or wanted <= 1 else 2 if wanted <= 2 else 4
    # Narrower code is quicker for one row or two: a quarter, on the pendulum.
    return _write(replace(core, **unread), rows if rows in (1, 2) else registers * register_lanes())


@lru_cache(maxsize=16)
def _write(core: Core, width: int) -> tuple[MachineCode, int]:
    code = Code(_PARAMETERS, width)
    with code.rows("%n") as rows:
        _Lanes(core, code, rows).run()
    return code.finish(), code.width


def _by_action(choices: Sequence[Expr]) -> Expr:
    result = choices[-1]
    for index in range(len(choices) - 2, -1, -1):
        result = g.ite(g.le(_ACTION, index), choices[index], result)
    return result


def _draw(variable: Variable, seed: Value) -> tuple[Value, Value]:
    if variable.deviation is not None:
        draw, seed = vectormath.normal(seed)
        return draw * float(variable.deviation), seed
    low, high = ends_of(variable)
    if not math.isfinite(high - low):
        return seed.code.constant(nominal(variable)), seed
    draw, seed = vectormath.uniform(seed)
    if isinstance(variable, Finite | Triangular | TruncatedNormal):
        return _quantile(variable, draw).at_least(low).at_most(high), seed
    value = fused(draw, high - low + variable.integer, low)
    return (value.call("floor") if variable.integer else value).at_most(high), seed


def _quantile(noise: Finite | Triangular | TruncatedNormal, share: Value) -> Value:
    """The value that this share of the draws lie below."""
    low, high = ends_of(noise)
    if isinstance(noise, Finite):
        value = share.like(low)
        for below, higher in zip(accumulate(noise.probabilities), noise.values[1:], strict=False):
            value = (share > float(below)).select(share.like(float(higher)), value)
        return value
    if isinstance(noise, Triangular):
        width, mode = high - low, float(noise.mode)
        rising = (share * (width * (mode - low))).call("sqrt") + low
        falling = -((-share + 1) * (width * (high - mode))).call("sqrt") + high
        return (share < (mode - low) / width).select(rising, falling)
    unit = float(noise.scale) * math.sqrt(2)  # Solve erf(t) = target by bisection.
    first, last = max(low / unit, -_ERF_IS_ONE), min(high / unit, _ERF_IS_ONE)
    target, t = share * (math.erf(last) - math.erf(first)) + math.erf(first), share.like(first)
    for halving in range(1, _HALVINGS + 1):
        further = t + (last - first) / 2**halving
        t = (further.call_library("erf") < target).select(further, t)
    return t * unit


class _Lanes:
    """Writes the body for one block of rows. A lane that has finished keeps its values while the others go on."""

    def __init__(self, core: Core, code: Code, rows: Rows) -> None:
        self.core, self.code, self.rows = core, code, rows
        action = rows.load("%actions", WHOLE)
        self.holding = (action & HOLDING) > 0
        self.known = {
            _ACTION: (action & (HOLDING - 1)).cast("sitofp", REAL),
            _HOLDING: self.holding.cast("uitofp", REAL),
        }
        cut, whole = action >> _CUT_BIT, code.spread("%samples")
        self.samples = (cut > 0).select(cut.at_most(whole), whole)
        self.alarm = code.write("inttoptr i64 %alarm to ptr")
        self.flags = code.slot(code.constant(0, WHOLE))
        self.running = code.slot(self.samples > 0)
        laws = [(*a.law, g.all_of(*map(Variable.contains, core.inputs, a.law)), a.defined) for a in core.actions]
        self.law = [_by_action(choices) for choices in zip(*laws, strict=True)]
        self.law = core.seen(self.law) if core.time == "continuous" else self.law
        first, last = (core.tasks[0].safe, core.tasks[-1].safe) if core.tasks else (TRUE, TRUE)
        self.safe = g.ite(g.le(_HOLDING), first, last)
        self.goal = (core.tasks[0].goal if core.tasks else None) or FALSE

    def at(self, state: Sequence[Value], roots: Sequence[Expr]) -> list[Value]:
        return evaluate(self.code, roots, self.known | dict(zip(self.core.symbols, state, strict=True)))

    def require(self, truth: Value, flag: int) -> None:
        flags = self.flags.get()
        self.flags.set((self.running.get() & ~truth).select(flags | flag, flags))

    def run(self) -> None:
        core, code, rows = self.core, self.code, self.rows
        d, uncertain = len(core.states), (*core.disturbances, *core.noises)
        state = [code.slot(rows.load("%states", REAL, j, d)) for j in range(d)]
        given = [rows.load("%uncertain", REAL, j, len(uncertain)) for j in range(len(uncertain))]
        seed = code.slot(rows.load("%seeds", WHOLE) if uncertain else code.constant(0, WHOLE))
        cost, count = code.slot(code.constant(0)), code.slot(code.constant(0, WHOLE))
        arrived = code.slot(code.constant(False, TRUTH))
        self.require(self.at([x.get() for x in state], [self.safe])[0], UNSAFE)
        with code.repeat(self.running):
            code.return_if(self.alarm)
            running, x = self.running.get(), [slot.get() for slot in state]
            for variable, value in zip(uncertain, given, strict=True):
                draw, following = _draw(variable, seed.get())
                seed.set(running.select(following, seed.get()))
                self.known[variable.symbol] = value.equals(value).select(value, draw)
            offered = self.at(x, [_by_action([action.when for action in core.actions])])[0]
            self.require(offered | (count.get() > 0), NOT_OFFERED)
            y, spent = self.sample(x)
            for slot, old, new in zip(state, x, y, strict=True):
                slot.set(new if code.width == 1 else running.select(new, old))
            cost.set(running.select(cost.get() + spent, cost.get()))
            count.set(count.get() + running.cast("zext", WHOLE))
            arrived.set(running.select(self.at(y, [self.goal])[0], arrived.get()))
            self.running.set(running & (self.holding | ~arrived.get()) & (count.get() < self.samples))

        end, stopped = [slot.get() for slot in state], arrived.get() & ~self.holding
        self.running.set(code.constant(True, TRUTH))
        terminal, inside = self.at(end, [core.cost.terminal, core.in_range])
        total = cost.get() + stopped.select(terminal, 0)
        if core.cost.rate.constant:  # One product, so that equal times cost exactly the same.
            total = total + count.get().cast("sitofp", REAL) * exact.nearest(core.cost.rate * core.period)
        self.require(inside | stopped, OUT_OF_RANGE)
        for j, value in enumerate(end):
            self.require(value.call("fabs") < math.inf, UNDEFINED)
            rows.store("%ends", value, j, d)
        rows.store("%costs", total)
        rows.store("%counts", count.get())
        rows.store("%flags", self.flags.get() | arrived.get().cast("zext", WHOLE))
        if uncertain:
            rows.store("%seeds", seed.get())

    def sample(self, x: list[Value]) -> tuple[list[Value], Value]:
        """The state after one sample, and its cost apart from a constant rate."""
        core = self.core
        rate = g.ZERO if core.cost.rate.constant else core.cost.rate
        if core.time != "continuous":
            self.apply_law(x, check=True)
        if core.time == "step":
            *y, spent, defined = self.at(x, [*core.dynamics, rate, core.defined])
            self.require(defined, UNDEFINED)
        else:
            y, spent = self.integrate(x, rate)
            y[-1] = self.on_the_tick(y[-1]) if core.clock else y[-1]
        if core.time == "continuous":
            self.apply_law(y, check=True)
        *y, defined = self.at(y, [*core.reset, core.reset_defined])
        self.require(defined, UNDEFINED)
        y = self.settled(y)
        safe, extra = self.at(y, [self.safe, core.cost.sample])
        self.require(safe, UNSAFE)
        return y, spent + extra

    def settled(self, y: list[Value]) -> list[Value]:
        """Few samples cross a seam or a limit. The others skip this, and the next sample need not wait for it."""
        inside = g.all_of(*(x.contains() for x in self.core.states if x.periodic or x.saturate))
        if inside is TRUE:
            return y
        slots = [self.code.slot(value) for value in y]
        with self.code.if_some(~self.at(y, [inside])[0]):
            for slot, value in zip(slots, self.at(y, self.core.settle), strict=True):
                slot.set(value)
        return [slot.get() for slot in slots]

    def on_the_tick(self, time: Value) -> Value:
        """The double nearest to a whole number of periods, so that `time >= 0.3` holds after three samples of 0.1."""
        top, bottom = map(float, self.core.period.as_integer_ratio())
        periods = time * (bottom / top)
        whole = (periods + 0.5).call("floor")
        return ((periods - whole).call("fabs") <= whole * _TICK).select(whole * top / bottom, time)

    def apply_law(self, x: Sequence[Value], check: bool) -> None:
        core = self.core
        *inputs, within, defined = self.at(x, self.law)
        self.known |= {u.symbol: value for u, value in zip(core.inputs, inputs, strict=True)}
        if check:
            self.require(within, INPUT_LIMIT)
            self.require(defined, UNDEFINED)

    def integrate(self, start: list[Value], rate: Expr) -> tuple[list[Value], Value]:
        """Classical Runge-Kutta over one period, with the cost as one more state."""
        core, code = self.core, self.code
        rate, safe = core.seen([rate, self.safe])
        h = code.constant(float(core.period)) / code.spread("%substeps").cast("sitofp", REAL)
        half, sixth = h * 0.5, h / 6
        slots = [code.slot(value) for value in (*start, code.constant(0))]

        def slope(x: Sequence[Value], first: bool = False) -> list[Value]:
            if core.time == "continuous":
                self.apply_law(x[:-1], check=first)
            if first:
                self.require(self.at(x[:-1], [core.defined])[0], UNDEFINED)
            return self.at(x[:-1], [*core.dynamics, rate])

        with code.count("%substeps"):
            code.return_if(self.alarm)
            x = [slot.get() for slot in slots]
            slopes = [slope(x, first=True)]
            for step in (half, half, h):
                slopes.append(slope([fused(k, step, old) for k, old in zip(slopes[-1], x, strict=True)]))
            y = [fused(fused(b + c, 2, a) + d, sixth, old) for old, a, b, c, d in zip(x, *slopes, strict=True)]
            for slot, value in zip(slots, y, strict=True):
                slot.set(value)
            self.require(self.at(y[:-1], [safe])[0], UNSAFE)
        *end, spent = [slot.get() for slot in slots]
        return end, code.constant(0) if rate is g.ZERO else spent
