"""Which plans are put to the tube, and the nearest input that passes. Only `follow_plan` is believed."""

from typing import NamedTuple

import numpy as np

from safeagent.check.realtime.follow import HELD, Ending, Model, follow_plan
from safeagent.check.steps.intervals import INF
from safeagent.compiling.jit import inline, subroutine
from safeagent.shield.recovery.clock import Ceiling, Clock, fits, highest_start, value_of
from safeagent.shield.recovery.nearest import Polyhedron, add_face, dot, new_polyhedron, next_normal, shortest
from safeagent.shield.recovery.search import NO_ACTION, Search, search
from safeagent.shield.recovery.state import copy, fill

Array = np.ndarray

MOST_TAILS = 2  # Tubes for one action, or for one value of the inputs.
_PROJECTIONS, _BISECTIONS = 6, 4  # Values of the inputs that one decision tries, each way.
_WORK = 1.3e5  # What the tubes of one decision may do: see `allowance_of`.
_LEAST_PLANS = 1.35  # They may always follow so many of the longest plans.
_OVERSHOOT = 0.01  # A projection aims past each condition by this share of what it exceeded, doubling each time,
_LEAST_STEP = 2.0**-18  # and by this share of the inputs' ranges.

TALLY = np.dtype(
    [
        ("end", np.float64),  # Of the plan that was last verified: at least L at its end, or -inf in the goal,
        ("length", np.int64),  # and its actions, not counting held inputs.
        ("left", np.int64),  # The samples that tubes may still compute.
        ("faces", np.int64),  # Those of the polyhedron that came from earlier tries.
    ]
)


class Planner(NamedTuple):
    """Plans for one task, from the box on the model's sheet."""

    model: Model
    clock: Clock
    search: Search
    most: int  # Samples in a plan.
    allowance: int  # Samples that the tubes of one decision may compute.
    limits: Array  # Of the inputs: the lowest and the highest doubles, and then singles.
    tally: Array  # One TALLY. With it go
    inputs: Array  # the plan's inputs,
    actions: Array  # its actions,
    first: Array  # and its Sheet's `first`.
    wanted: Array  # The inputs that were proposed, within their limits,
    safe: Array  # and some that are known to be allowed.
    faces: Polyhedron  # Around `wanted`, in units of the model's `scales`.
    ranking: Array  # The laws that come back soonest, and when.


def allowance_of(model: Model, most: int) -> int:
    """A sample costs about one unit for each node that it evaluates, and one for each entry of a Jacobian."""
    jump, field, between = (stage.last - stage.first for stage in (model.jump.stage, model.flow.field, model.between))
    entries = len(model.forms.set.about) * model.forms.set.width
    cost = np.diff(model.menu.spans).max() + jump + model.substeps * (field + between) + 100
    cost += max(model.substeps, 1) * entries
    return int(max(_WORK / cost, _LEAST_PLANS * most))


def most_work(p: Planner) -> int:
    """The samples that the tubes of one call compute, at most. The last are those of the action that starts."""
    return max(p.allowance, MOST_TAILS * p.most) + p.model.samples


def new_planner(model: Model, clock: Clock, search: Search, most: int, limits: Array) -> Planner:
    sheet, count = model.sheet, len(model.scales)
    return Planner(
        model, clock, search, most, allowance_of(model, most), limits, np.zeros(1, TALLY), np.zeros(count),
        np.zeros(len(sheet.actions)), np.zeros(sheet.first.size), np.zeros(count), np.zeros(count),
        new_polyhedron(count, 2 * count + _PROJECTIONS * len(sheet.cuts)), np.zeros((MOST_TAILS, 2), np.int64),
    )  # fmt: skip


@subroutine
def make_legal(p: Planner, inputs: Array, single: bool) -> bool:
    """Put them within their limits, and round them to float32 if they are `single`. False unless they are finite."""
    low, high, finite = p.limits[2 if single else 0], p.limits[3 if single else 1], True
    for j in range(len(inputs)):
        value = low[j] if inputs[j] < low[j] else high[j] if inputs[j] > high[j] else inputs[j]
        inputs[j] = float(np.float32(value)) if single else value
        finite &= abs(inputs[j]) < INF
    return finite


@subroutine
def read_first(model: Model, boxes: Array) -> None:
    first = model.sheet.first
    for sample in range(len(first)):
        for row in range(model.own):
            copy(boxes[2 * (sample * model.own + row) :], first[sample, row])


@inline
def _note_cuts(p: Planner, tries: int) -> None:
    """A tube that fails says by how much it broke each condition, and how that changes with the inputs."""
    sheet, scales = p.model.sheet, p.model.scales
    for k in range(len(sheet.cuts)):
        normal, excess = next_normal(p.faces), sheet.cuts[k, 0]
        bound, margin = -excess, _OVERSHOOT / 2 * excess
        for j in range(len(normal)):
            normal[j] = sheet.cuts[k, 1 + j]
            bound += normal[j] * (sheet.inputs[j] - p.wanted[j]) / scales[j]
            margin += _LEAST_STEP * abs(normal[j])
        if excess >= 0.0:
            add_face(p.faces, bound - (2 << tries) * margin)


@subroutine
def _verify(p: Planner, length: int, ceiling: Ceiling, tries: int) -> bool:
    """Whether some of the first `length` actions on the sheet are a plan under the ceiling. It is then written down."""
    sheet, tally, clock, samples = p.model.sheet, p.tally[0], p.clock, p.model.samples
    held = int(sheet.actions[0] == HELD)
    length = min(length, held + (min(p.most, tally.left) - held) // samples)
    if length < 1 or tally.left < 1:
        return False
    result = follow_plan(p.model, length, highest_start(clock, ceiling), clock.least_delta / samples)
    tally.left -= result.samples
    if held and result.ending == Ending.FAULT and tally.faces == p.faces.used[0] and tries < _PROJECTIONS:
        _note_cuts(p, tries)
    value = value_of(clock, result.value, (result.actions - held) * samples + held)
    if not (result.ending <= Ending.ARRIVED and fits(clock, value, ceiling)):
        return False
    tally.end, tally.length = result.value, result.actions - held
    for k in range(tally.length):
        p.actions[k] = sheet.actions[held + k]
    copy(p.inputs, sheet.inputs)
    read_first(p.model, p.first)
    return True


@inline
def _rank_laws(p: Planner, row: Array, first: int) -> None:
    best, second = p.ranking[0], p.ranking[1]
    best[0] = second[0] = NO_ACTION
    for action in range(len(p.search.laws)):
        entered = search(p.search, row, p.model.sheet.inputs, first, action)[1]
        if entered >= 0 and (best[0] < 0 or entered < best[1]):
            second[0], second[1], best[0], best[1] = best[0], best[1], action, entered
        elif entered >= 0 and (second[0] < 0 or entered < second[1]):
            second[0], second[1] = action, entered


@subroutine
def attempt(p: Planner, row: Array, first: int, ceiling: Ceiling, tries: int) -> bool:
    """Look for a plan that begins with this action, or with the sheet's inputs, after so many other values of those.

    What follows is the law that is certified soonest in simulation, a mixture of laws, or the next law.
    """
    actions, start, tubes = p.model.sheet.actions, int(first != NO_ACTION), 0
    searches = len(p.search.laws) > 0 and p.most > 1
    actions[0], p.tally[0].faces = first, p.faces.used[0]
    if searches:
        _rank_laws(p, row, first)
    for turn in range(3 if searches else 1):
        law, length = p.ranking[turn // 2, 0] if searches else 0, len(actions) - start
        if turn == 1:
            length, entered = search(p.search, row, p.model.sheet.inputs, first, NO_ACTION)
            law, length = 0 if entered >= 0 else NO_ACTION, min(length, len(actions) - start)
        if law != NO_ACTION:
            for k in range(length):
                actions[start + k] = p.search.found[k] if turn == 1 else law
            if _verify(p, start + length, ceiling, tries):
                return True
            tubes += 1
            if tubes == MOST_TAILS:
                break
    return False


@subroutine
def attempt_action(p: Planner, row: Array, first: int, ceiling: Ceiling) -> bool:
    p.tally[0].left = MOST_TAILS * p.most
    return attempt(p, row, first, ceiling, 0)


@subroutine
def attempt_wanted(p: Planner, row: Array, ceiling: Ceiling) -> bool:
    """Begin a decision, with the inputs `wanted`."""
    p.tally[0].left, p.faces.used[0] = p.allowance, 0
    for side in range(2):
        for j in range(len(p.wanted)):
            fill(next_normal(p.faces), 0.0)
            next_normal(p.faces)[j] = 2 * side - 1
            add_face(p.faces, abs(p.limits[side, j] - p.wanted[j]) / p.model.scales[j])
    copy(p.model.sheet.inputs, p.wanted)
    return attempt(p, row, HELD, ceiling, 0)


@subroutine
def distance(p: Planner, inputs: Array) -> float:
    """From those wanted, squared."""
    away = p.faces.point
    for j in range(len(away)):
        away[j] = (inputs[j] - p.wanted[j]) / p.model.scales[j]
    return dot(away, away)


@subroutine
def attempt_nearby(p: Planner, row: Array, ceiling: Ceiling, single: bool, usual: int) -> bool:
    """After `attempt_wanted` has failed, look for a plan that begins with inputs near those, and nearer than `safe`.

    The next try is the nearest point that satisfies all the cuts so far. If that leads nowhere, the line from the last
    try to `safe` is bisected. A plan is expected to take the `usual` number of samples. So no projection is tried
    without that much of the allowance left, and no bisection, which fails half of the time, without twice as much.
    """
    inputs, tally, furthest = p.model.sheet.inputs, p.tally[0], distance(p, p.safe)
    for tries in range(1, _PROJECTIONS):
        if tally.faces == p.faces.used[0] or tally.left < usual or not shortest(p.faces):
            break
        for j in range(len(inputs)):
            inputs[j] = p.wanted[j] + p.model.scales[j] * p.faces.point[j]
        if not make_legal(p, inputs, single) or distance(p, inputs) > furthest:
            return False
        if attempt(p, row, HELD, ceiling, tries):
            return True
    found, passed = False, False
    for _ in range(_BISECTIONS):
        for j in range(len(inputs)):  # The last try replaces one end of the line.
            half = (p.safe[j] - inputs[j]) / 2 if not passed else (inputs[j] - p.safe[j]) / 2
            if passed:
                p.safe[j] = inputs[j]
            inputs[j] += half
        if not make_legal(p, inputs, single) or tally.left < 2 * max(usual, 1):
            break
        passed = attempt(p, row, HELD, ceiling, _PROJECTIONS)
        found |= passed
    return found
