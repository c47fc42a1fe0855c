"""One action as the stages that a validated integrator runs for each sample."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from safeagent.check.rules.nagumo import persists
from safeagent.check.rules.switches import by_turns, sharp
from safeagent.model import algebra, calculus
from safeagent.model import graph as g
from safeagent.model.branches import Branch, branches, uses
from safeagent.model.core import Action, Core, Task, Variable, seen
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

_FINE = 4e-5  # A box this narrow, as a share of the ranges, counts as very small.
_MOST_EPOCHS, _SHORTEST_EPOCH = 8, 8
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

    The tally is one more coordinate. It starts at -remainder(state), grows at the last rate in `field`, and gains what
    the stages say. Along a flow a continuous L is all tally, which keeps the cancellations in its rate. Any other L is
    all remainder.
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
        count = min(self.samples // _SHORTEST_EPOCH, _MOST_EPOCHS) if self.loose else 0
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
        noises.append(Variable(noise.name, low, high, noise.integer))
    return (*core.disturbances, *noises)


def within_limits(core: Core, action: Action) -> Expr:
    """The law is defined, and asks for no more than the inputs have."""
    return g.all_of(action.defined, *(u.contains(law) for u, law in zip(core.inputs, action.law, strict=True)))


def near_seams(core: Core, expressions: list[Expr]) -> list[Expr]:
    """`expressions` on a cell, whose margin for sensor error may reach across the seam of an angle."""
    angles = [state for state in core.states if state.periodic and state.sensor]
    return seen(angles, expressions, [angle.measured for angle in angles])


def _reads_seam(core: Core, expression: Expr) -> bool:
    """Whether it tells a measured angle from the same angle a turn further on."""
    return near_seams(core, [expression])[0] is not expression


def can_integrate(core: Core) -> bool:
    """Under continuous feedback a reset falls on the simulator's steps, which are no part of the model."""
    return core.time != "continuous" or core.reset == core.symbols


def _stage(old: Sequence[Variable], new: list[Expr], first: int, require: Expr, gain: Expr = ZERO) -> Stage:
    """The coordinates from `first` on, which are `old`, take the `new` values."""
    changed = [i for i, (v, value) in enumerate(zip(old, new, strict=True)) if v.symbol is not value]
    pieces = branches([new[i] for i in changed]) if changed or require is not TRUE else []
    angles = [k for k, i in enumerate(changed) if old[i].periodic][:SEAMS]
    kinds = [tuple(value for k, value in enumerate(piece.values) if k not in angles) for piece in pieces]
    wraps = [sum(uses([piece.values[k]], "floor") << bit for bit, k in enumerate(angles)) for piece in pieces]
    targets = tuple(first + i for i in changed)
    return Stage(targets, tuple(pieces), require, gain, tuple(map(kinds.index, kinds)), tuple(wraps))


def _reset_reads_a_seam(core: Core) -> bool:
    """Whether [reset] tells an angle from the same angle a turn further on, by more than that turn."""
    pairs = zip(core.symbols, core.reset, strict=True)
    return _reads_seam(core, core.reset_defined) or any(
        _reads_seam(core, after) and _reads_seam(core, after - x) for x, after in pairs
    )


def _law_stage(core: Core, action: Action) -> Stage:
    """The inputs that are held for a sample. Under continuous feedback there are none: the law is in the field."""
    held = () if core.time == "continuous" else core.inputs
    *law, lawful = near_seams(core, [*action.law, within_limits(core, action)]) if held else [TRUE]
    if core.time != "step" and _reset_reads_a_seam(core):  # An angle from a margin past the seam would be a turn off.
        lawful = g.all_of(lawful, *(state.contains() for state in core.states if state.periodic and state.sensor))
    return _stage(held, by_turns(law), len(core.states), sharp(lawful))


def velocity_of(core: Core, action: Action) -> tuple[list[Expr], Expr]:
    """The field of a flow, and where it is defined. Continuous feedback is part of both, with its limits."""
    if core.time == "sampled":
        return list(core.dynamics), core.defined
    *law, lawful = core.seen([*action.law, within_limits(core, action)])
    inputs = {u.symbol: value for u, value in zip(core.inputs, law, strict=True)}
    *velocity, defined = g.substitute([*core.dynamics, core.defined], inputs)
    return velocity, g.all_of(defined, lawful)


def _jump_stage(core: Core, gain: Expr) -> Stage:
    """The end of a sample: for a map its step, then [reset], then wrapping and saturation."""
    reset, defined = list(core.reset), core.reset_defined
    if core.time == "step":
        *stepped, step_defined = near_seams(core, [*core.dynamics, core.defined])
        *reset, defined = core.at(stepped, [*reset, defined])
        defined = g.all_of(step_defined, defined)
    return _stage(core.states, core.at(reset, core.settle), 0, defined, gain)


class _Tally(NamedTuple):
    """How the change in L is split between a coordinate and a function of the state. See `Program`."""

    remainder: Expr
    rate: Expr = ZERO
    gain: Expr = ZERO


def _tally(core: Core, task: Task, rates: Mapping[Expr, Expr], derivative: calculus.Derivative) -> _Tally:
    """The change in L is the integral of its rate, plus its jumps at resets, if nothing else makes it jump."""
    L = task.lyapunov or ZERO
    (apparent,) = core.seen([L])
    lipschitz = task.defined is TRUE and calculus.differentiable(apparent) is TRUE
    if core.time == "step" or not lipschitz or uses([apparent], "ite", "floor") or any(s.stops for s in core.states):
        return _Tally(near_seams(core, [L])[0])
    jumps = {x: after - x for x, after in zip(core.symbols, core.reset, strict=True)}
    return _Tally(ZERO, algebra.shortened(derivative(apparent, rates)), calculus.difference(apparent, jumps))


def _jumps(core: Core) -> bool:
    """Whether the end of a sample can move a state, other than by wrapping, clipping or the queue of inputs."""
    pairs = zip(core.states, core.reset, strict=True)
    return core.time == "step" or any(s.stops or not (s.delayed or after is s.symbol) for s, after in pairs)


def program(
    core: Core,
    task: Task,
    action: Action,
    disturbances: tuple[Variable, ...],
    derivative: calculus.Derivative = calculus.derivative,
) -> Program:
    """What must hold, and when, for `action` to be admissible from a safe state in range."""
    # A delayed input is in range because every input was held to its limits.
    queued = {atom: TRUE for state in core.states if state.delayed for atom in g.atoms(state.contains())}
    safe, in_range = g.substitute([task.safe, core.in_range], queued)
    L, continuous = task.lyapunov or ZERO, core.time == "continuous"
    reads_queue = any(state.delayed and state.symbol in g.variables(safe, L) for state in core.states)
    # Under continuous feedback a limit acts at every instant, so only paths that stay clear of it are followed.
    clear = g.all_of(*(state.contains() for state in core.states if state.saturate and continuous))

    if core.time == "step":
        tally, field, along, stays, allowed = _tally(core, task, {}, derivative), [], FALSE, FALSE, FALSE
    else:
        velocity, defined = velocity_of(core, action)
        rates = dict(zip(core.symbols, velocity, strict=True))
        tally = _tally(core, task, rates, derivative)
        field = [*velocity, tally.rate]
        seen_safe, seen_in_range = core.seen([safe, in_range])
        along = g.all_of(defined, persists(seen_safe, rates, disturbances, derivative), clear)
        stays = FALSE if _jumps(core) else persists(seen_in_range, rates, disturbances, derivative)
        allowed = g.all_of(defined, seen_safe)

    return Program(
        coordinates=(*core.states, *(() if continuous else core.inputs), *(w for w in disturbances if w.constant)),
        loose=tuple(w for w in disturbances if not w.constant),
        states=len(core.states),
        law=_law_stage(core, action),
        field=tuple(field),
        along=along,
        stays=stays,
        allowed=allowed,
        jump=_jump_stage(core, tally.gain),
        after=safe if _jumps(core) or reads_queue else TRUE,  # Otherwise `along` has shown it.
        goal=task.goal or FALSE,
        in_range=in_range,
        remainder=sharp(tally.remainder),
        lyapunov=sharp(L),
        period=core.period,
        samples=core.samples,
        fine=tuple(_FINE * (s.box[1] - s.box[0] if s.low and s.high else 1) for s in core.states),
        interrupts=g.any_of(g.negate(clear), *core.seen([task.goal] if task.goal and continuous else [])),
    )
