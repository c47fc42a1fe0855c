"""Ranks, and what the freedom settings leave to a new plan.

A plan's *value* is the bound on L at its end, plus δ for each action in it. That is a Lyapunov function again: it falls
by δ with each action of the plan, and does not rise when the certificate takes over. Its *rank*, `steps_from` the
value, is its length plus the certificate's bound from its end. So the rule of freedom.py, and its bounds, carry over.

Values are compared with rounding against the new plan, but exactly where doubles allow, since ranks often tie.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from safeagent.check.steps.intervals import EPS, INF, up
from safeagent.compiling.jit import inline, subroutine
from safeagent.model import exact
from safeagent.shield import memory as m
from safeagent.shield.freedom import Freedom, Progress

Array = np.ndarray

_SPLIT = 2.0**27 + 1  # Veltkamp's, which leaves a double 26 bits.
_FURTHEST = 2**40  # A deadline counts as at most so many samples away, so that counts stay exact.
_LENIENT = 2.0**-40


class Clock(NamedTuple):
    """It keeps its counts in an episode's memory, where the certificate's own rule keeps them."""

    has_goal: bool
    samples: int  # In an action.
    least_delta: float
    most_delta: float
    least_floor: float
    most_floor: float
    height: float  # At least the most by which L exceeds its floor.
    always_free: bool
    free_steps: int
    probability: float  # Of a forced descent.
    budget: float
    deadline: float


class Value(NamedTuple):
    """The floor, plus `end`, plus δ for each action that so many samples make."""

    end: float
    samples: int


class Ceiling(NamedTuple):
    """A plan's value, its first action included, may exceed `kept` by `spare`, and must fit so many samples."""

    kept: Value
    spare: float
    latest: int


NO_DEADLINE = 2 * _FURTHEST


def _above(number: Fraction) -> float:
    return -exact.float_below(-number)


def height_of(progress: Progress) -> float:
    return np.inf if progress.highest is None else _above(max(progress.highest - progress.floor, Fraction(0)))


def exact_value(progress: Progress, end: float, actions: int) -> Fraction:
    """Of a plan, with its end rounded as `value_of` rounds it, since later plans are compared with that."""
    height = 0.0 if end == -np.inf else end - exact.float_below(progress.floor)
    if end > -np.inf and Fraction(height) < Fraction(end) - Fraction(exact.float_below(progress.floor)):
        height += EPS * abs(height)
    return progress.floor + Fraction(min(max(height, 0.0), height_of(progress))) + actions * progress.delta


def new_clock(freedom: Freedom, progress: Progress | None, samples: int) -> Clock:
    delta, floor = (progress.delta, progress.floor) if progress else (Fraction(0), Fraction(0))
    return Clock(
        progress is not None, samples, exact.float_below(delta), _above(delta), exact.float_below(floor), _above(floor),
        height_of(progress) if progress else 0.0,
        freedom.deadline is not None and freedom == Freedom(deadline=freedom.deadline), int(freedom.free_steps),
        float(freedom.probability or 1), float(freedom.budget or 0),
        np.inf if freedom.deadline is None else float(freedom.deadline),
    )  # fmt: skip


@subroutine
def _plus(a: float, b: float) -> float:
    """At least a + b. Knuth's sum finds the error of the rounding."""
    total = a + b
    share = total - a
    return total if (a - (total - share)) + (b - share) <= 0.0 or total == -INF else up(total)


@subroutine
def _times(a: float, count: int) -> float:
    """At least a * count."""
    short = _SPLIT * a - (_SPLIT * a - a) == a and abs(count) < 2**26
    return a * count if short else up(a * count)


@subroutine
def value_of(clock: Clock, end: float, samples: int) -> Value:
    """Of a plan of so many samples that ends certified with L <= `end`."""
    return Value(min(max(_plus(end, -clock.least_floor), 0.0), clock.height), samples)


@inline
def least_value(clock: Clock, lowest: float) -> Value:
    """Of a certified state with L >= `lowest`."""
    return Value(max(-_plus(-lowest, clock.most_floor), 0.0) if abs(lowest) < INF else 0.0, 0)


@subroutine
def rise(clock: Clock, new: Value, old: Value) -> float:
    """At least new - old, times the samples in an action."""
    longer = new.samples - old.samples
    delta = clock.most_delta if longer > 0 else clock.least_delta
    return _plus(_times(_plus(new.end, -old.end), clock.samples), _times(delta, longer))


@inline
def actions_begun(clock: Clock, memory: Array, actions: int, held: int) -> int:
    """With so many more, or with inputs held for so many more samples."""
    return int(memory[m.STEP]) + actions + (int(memory[m.SAMPLES_HELD]) + held + clock.samples - 1) // clock.samples


@inline
def _coin(clock: Clock, memory: Array, holds: bool) -> float:
    """An action that starts among held inputs forfeits their toss."""
    return memory[m.COIN] if holds or int(memory[m.SAMPLES_HELD]) % clock.samples == 0 else 0.0


@subroutine
def _is_free(clock: Clock, memory: Array, holds: bool) -> bool:
    lucky = clock.probability < 1.0 and clock.probability <= _coin(clock, memory, holds)
    return clock.always_free or lucky or actions_begun(clock, memory, int(not holds), int(holds)) <= clock.free_steps


@subroutine
def samples_left(clock: Clock, actions: int) -> int:
    """Until the deadline, after so many actions."""
    return int(min((clock.deadline - actions) * clock.samples, _FURTHEST)) if clock.deadline < INF else NO_DEADLINE


@subroutine
def ceiling_over(clock: Clock, memory: Array, kept: Value, holds: bool) -> Ceiling:
    """For a plan that would replace one of the value `kept`."""
    spare = INF if _is_free(clock, memory, holds) else max(-_plus(memory[m.SPENT], -clock.budget), 0.0)
    left = samples_left(clock, actions_begun(clock, memory, int(not holds), int(holds)))
    return Ceiling(kept, spare, left + (1 if holds else clock.samples))


@inline
def highest_start(clock: Clock, ceiling: Ceiling) -> float:
    """A little more than the highest value that `fits`, as one number."""
    if not clock.has_goal:
        return INF
    fall = clock.most_delta / clock.samples
    height = ceiling.kept.end + fall * ceiling.kept.samples + ceiling.spare
    height = min(height, fall * ceiling.latest) if ceiling.latest < NO_DEADLINE else height
    return clock.most_floor + height + _LENIENT * (abs(clock.most_floor) + abs(height))


@inline
def fits(clock: Clock, value: Value, ceiling: Ceiling) -> bool:
    affordable = ceiling.spare == INF or rise(clock, value, ceiling.kept) <= -_times(-ceiling.spare, clock.samples)
    in_time = ceiling.latest >= NO_DEADLINE or rise(clock, value, Value(0.0, ceiling.latest)) <= 0.0
    return not clock.has_goal or (affordable and in_time)


@subroutine
def count_action(clock: Clock, memory: Array, holds: bool, added: float) -> None:
    """Count an action, and charge the budget for the `rise` that it has added to the value."""
    if clock.has_goal and added > 0.0 and not _is_free(clock, memory, holds):
        memory[m.SPENT] = _plus(memory[m.SPENT], added if clock.samples == 1 else up(added / clock.samples))
    memory[m.COIN] = _coin(clock, memory, holds)
    memory[m.SAMPLES_HELD if holds else m.STEP] += 1
