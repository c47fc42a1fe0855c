"""One action as the stages that a validated integrator runs for each sample."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from safeagent.check.rules.nagumo import persists
from safeagent.check.rules.switches import by_turns, sharp
from safeagent.model import algebra, calculus
from safeagent.model import graph as g
from safeagent.model.branches import Branch, branches, uses
from safeagent.model.core import Action, Core, Task, Variable, seen
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

_FINE = 4e-5
_MOST_EPOCHS = 8
SEAMS = 3  # This many angles are told apart by `Stage.wraps`.


class Stage(NamedTuple):
    """Coordinates `targets` take the values of whichever branch applies. `require` must hold beforehand."""

    targets: tuple[int, ...]
    branches: tuple[Branch, ...]
    require: Expr
    gain: Expr  # What the tally gains.
    # Hints, by branch, on which pieces to keep apart. Wrapping an angle flips a bit, and is no change of label.
    labels: tuple[int, ...]
    wraps: tuple[int, ...]


class Program(NamedTuple):
    """A sample is: law, flow, jump, then the tests. The change in L so far is `tally + remainder(state)`.

    The tally starts at -remainder(state), grows at the last rate in `field`, and gains what the stages say. Along
    a flow a continuous L is all tally, which keeps the cancellations in its rate. Any other L is all remainder.
    """

    coordinates: tuple[Variable, ...]  # States, held inputs, and unknown constants.
    loose: tuple[Variable, ...]  # What may take a new value at any time.
    states: int
    law: Stage
    field: tuple[Expr, ...]  # Empty for a map.
    along: Expr  # If this holds along a path that starts safe, the path is admissible.
    stays: Expr  # If this holds along a path that starts in range, the path stays in range.
    allowed: Expr  # What each point of an admissible path satisfies.
    jump: Stage
    after: Expr  # Must hold after each jump.
    goal: Expr
    in_range: Expr  # Must hold at the end, outside the goal.
    remainder: Expr
    lyapunov: Expr
    period: Fraction
    samples: int
    fine: tuple[float, ...]  # The pieces of a box no wider than this are never merged.
    interrupts: Expr  # Where a path may end, or meet a limit, between samples.
    entry: tuple[Expr, ...] = ()  # If `shear` has changed the coordinates: each of the first, from the model's states.

    @property
    def epochs(self) -> tuple[int, int]:
        """How many times, and how many samples apart, the error so far is set aside so that it is never boxed again.

        Repeated boxing grows exponentially. Smaller cells make up for that, but not for what disturbances add.
        """
        count = min(self.samples // 8, _MOST_EPOCHS) if self.loose else 0
        return count, self.samples // (count + 1) + 1


def bounded_noise(core: Core, deviations: Fraction | None) -> tuple[Variable, ...]:
    """The disturbances, and each noise as one more: cut to `deviations` times its deviation or its half-width."""
    noises = []
    for noise in core.noises:
        low, high = noise.low, noise.high
        if deviations is not None and noise.deviation is not None:
            low, high = g.const(-deviations * noise.deviation), g.const(deviations * noise.deviation)
        elif deviations is not None and deviations < 1 and low is not None and high is not None:
            trim = (high - low) * ((1 - deviations) / 2)
            low, high = low + trim, high - trim
        noises.append(Variable(noise.name, low, high))
    return (*core.disturbances, *noises)


def within_limits(core: Core, action: Action) -> Expr:
    """The law is defined, and asks for no more than the inputs have."""
    return g.all_of(action.defined, *(u.contains(law) for u, law in zip(core.inputs, action.law, strict=True)))


def near_seams(core: Core, expressions: list[Expr]) -> list[Expr]:
    """`expressions` on a cell, whose margin for sensor error may reach across the seam of an angle."""
    angles = [state for state in core.states if state.periodic and state.sensor]
    return seen(angles, expressions, [angle.measured for angle in angles])


def _reads_seam(core: Core, expression: Expr) -> bool:
    return near_seams(core, [expression])[0] is not expression


def can_integrate(core: Core) -> bool:
    """Under continuous feedback a reset falls on the simulator's steps, which are no part of the model."""
    return core.time != "continuous" or core.reset == core.symbols


def _stage(old: Sequence[Variable], new: list[Expr], first: int, require: Expr, gain: Expr = ZERO) -> Stage:
    changed = [i for i, (v, value) in enumerate(zip(old, new, strict=True)) if v.symbol is not value]
    pieces = branches([new[i] for i in changed]) if changed or require is not TRUE else []
    angles = [k for k, i in enumerate(changed) if old[i].periodic][:SEAMS]
    kinds = [tuple(value for k, value in enumerate(piece.values) if k not in angles) for piece in pieces]
    wraps = [sum(uses([piece.values[k]], "floor") << bit for bit, k in enumerate(angles)) for piece in pieces]
    targets = tuple(first + i for i in changed)
    return Stage(targets, tuple(pieces), require, gain, tuple(map(kinds.index, kinds)), tuple(wraps))


def program(
    core: Core,
    task: Task,
    action: Action,
    disturbances: tuple[Variable, ...],
    derivative: calculus.Derivative = calculus.derivative,
) -> Program:
    # A delayed input is in range because every input was held to its limits.
    queued = {atom: TRUE for state in core.states if state.delayed for atom in g.atoms(state.contains())}
    safe, in_range = g.substitute([task.safe, core.in_range], queued)
    L, x, limits = task.lyapunov or ZERO, list(core.symbols), within_limits(core, action)
    held = core.inputs if core.time != "continuous" else ()
    *law, lawful = near_seams(core, [*action.law, limits]) if held else [TRUE]
    f, defined, reset, reset_defined = list(core.dynamics), core.defined, list(core.reset), core.reset_defined
    if core.time == "step":
        *f, defined = near_seams(core, [*f, defined])
    elif any(_reads_seam(core, y) and _reads_seam(core, y - s) for s, y in zip(x, reset, strict=True)) or _reads_seam(
        core, reset_defined
    ):  # [reset] reads an angle as it stands, and one from a margin past the seam is a period off.
        lawful = g.all_of(lawful, *(s.contains() for s in core.states if s.periodic and s.sensor))
    if core.time == "continuous":
        *applied, limits = core.seen([*action.law, limits])
        *f, defined = g.substitute([*f, defined], {u.symbol: v for u, v in zip(core.inputs, applied, strict=True)})
        defined = g.all_of(defined, limits)

    pairs = zip(core.states, reset, strict=True)
    jumps = core.time == "step" or any(s.stops or not (s.delayed or y is s.symbol) for s, y in pairs)
    reads_queue = any(s.delayed and s.symbol in g.variables(safe, L) for s in core.states)
    field: list[Expr] = []
    along = stays = allowed = FALSE
    gain = ZERO
    # Under continuous feedback a limit acts at every instant, so only paths that stay clear of it are followed.
    clear = g.all_of(*(s.contains() for s in core.states if s.saturate and core.time == "continuous"))
    remainder = near_seams(core, [L])[0]
    if core.time == "step":
        *reset, reset_defined = core.at(f, [*reset, reset_defined])
        reset_defined = g.all_of(defined, reset_defined)
    else:
        field, rates, (apparent,) = [*f, ZERO], dict(zip(x, f, strict=True)), core.seen([L])
        rough = task.defined is not TRUE or calculus.differentiable(apparent) is not TRUE
        if not (rough or any(s.stops for s in core.states) or uses([apparent], "ite", "floor")):
            remainder, field[-1] = ZERO, algebra.shortened(derivative(apparent, rates))
            gain = calculus.difference(apparent, {s: y - s for s, y in zip(x, reset, strict=True)})
        seen_safe, seen_in_range = core.seen([safe, in_range])
        along = g.all_of(defined, persists(seen_safe, rates, disturbances, derivative), clear)
        allowed = g.all_of(defined, seen_safe)
        stays = FALSE if jumps else persists(seen_in_range, rates, disturbances, derivative)
    return Program(
        coordinates=(*core.states, *held, *(w for w in disturbances if w.constant)),
        loose=tuple(w for w in disturbances if not w.constant),
        states=len(x),
        law=_stage(held, by_turns(law), len(x), sharp(lawful)),
        field=tuple(field),
        along=along,
        stays=stays,
        allowed=allowed,
        jump=_stage(core.states, core.at(reset, core.settle), 0, reset_defined, gain),
        after=safe if jumps or reads_queue else TRUE,
        goal=task.goal or FALSE,
        in_range=in_range,
        remainder=sharp(remainder),
        lyapunov=sharp(L),
        period=core.period,
        samples=core.samples,
        fine=tuple(_FINE * (s.box[1] - s.box[0] if s.low and s.high else 1) for s in core.states),
        interrupts=g.any_of(
            g.negate(clear), *core.seen([task.goal] if task.goal and core.time == "continuous" else [])
        ),
    )
