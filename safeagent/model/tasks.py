"""The five properties of Perkins (2002, chapter 3), lowered to descent and invariance."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from safeagent.model import assumptions, document, exact
from safeagent.model import graph as g
from safeagent.model.core import PROMISES, Core, Start, Task, Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.functions import Term, decide
from safeagent.model.graph import TRUE, Expr
from safeagent.model.reader import LEVEL, Reader

MAX_STARTS = 10_000
BY_CHANCE = "_by_chance"
LEAST_RISK = Fraction(1, 10**50)


def lower_task(read: Reader, core: Core, task: document.Task, assumed: Sequence[Expr]) -> Core:
    """`core` with its tasks. A state that breaks one of `assumed`, which hold within the ranges, is unsafe."""
    asked = task.property or ("reaches" if task.goal is not None else "remains" if task.decay is None else "approaches")
    name = asked.removesuffix(BY_CHANCE)
    if name not in PROMISES:
        known = [*PROMISES, *(each + BY_CHANCE for each in PROMISES if core.noises)]
        raise ModelError(f"task.property: there is no property {asked:.80}. {suggest(asked, known)}")
    if asked != name and not core.noises:
        raise ModelError(f'task.property: "{asked}" is a statement about [noise], and there is none. Write "{name}".')
    if asked != name and task.within is not None:
        raise ModelError(f'task.within: "{asked}" is about one action, so it has no end. Remove one of the two.')
    risk = _risk(read, core, task, by_chance=asked != name)
    _require_keys(task, name)
    candidates = {key: read.number(f"task.candidates.{key}", text, LEVEL) for key, text in task.candidates.items()}
    function: Term | None = next(iter(candidates.values()), None)
    if task.lyapunov is not None:
        function = read.number("task.lyapunov", task.lyapunov, LEVEL)
    L = None if function is None else function.value
    chosen = g.all_of(*(setpoint.when for setpoint in core.setpoints))  # It never changes, so it is trivially kept.
    safe = g.all_of(core.in_range, chosen)
    if task.safe is not None:
        leaving = {x.symbol for x in core.states if not (x.periodic or x.saturate or x.delayed)}
        safe = g.all_of(read.condition("task.safe", task.safe), *assumptions.reading(assumed, leaving), chosen)
    goal = None if task.goal is None else read.condition("task.goal", task.goal)
    level = None if task.level is None else read.constant("task.level", task.level)
    distance = None if task.distance is None else read.number("task.distance", task.distance, LEVEL)
    first = Task(
        safe=safe,
        goal=goal,
        lyapunov=L,
        defined=g.all_of(*(term.defined for term in (function, distance) if term is not None)),
        level=level,
        starts=None if task.start is None else _starts(read, core, task.start, chosen),
        require=task.require,
        min_drop=read.optional_positive("task.min_drop", task.min_drop) or g.ONE.data,
        decay=read.optional_positive("task.decay", task.decay),
        distance=None if distance is None else distance.value,
    )
    if first.decay is not None and core.time == "step" and first.decay > 1:
        raise ModelError("task.decay: for a map this is the share of L lost in a step, so it is at most 1.")
    tasks: tuple[Task, ...] = (first,)
    if goal is not None and name != "reaches":
        # The first task must end in the region of the second, which takes over there.
        if name == "returns":
            second = replace(first, goal=None, starts=(), where=goal)
        else:
            hold = None if task.hold is None else read.constant("task.hold", task.hold)
            second = replace(first, goal=None, starts=(), safe=g.all_of(safe, goal), level=hold)
        below = TRUE if L is None or second.level is None else g.all_of(first.defined, g.le(L, second.level))
        if second.level is None and first.defined is not TRUE:  # Nothing reads L in the goal, so it need have no value.
            second = replace(second, lyapunov=None, defined=TRUE)
        tasks = (replace(first, goal=g.all_of(goal, core.in_range, below)), second)
    return replace(
        core, promise=PROMISES[name], by_chance=asked != name, risk=risk, tasks=tasks,
        candidates={key: term.value for key, term in candidates.items()},
    )  # fmt: skip


def _risk(read: Reader, core: Core, task: document.Task, by_chance: bool) -> Fraction | None:
    if task.risk is None:
        return None
    if not LEAST_RISK <= (risk := read.rational("task.risk", task.risk)) < 1:
        raise ModelError(
            f"task.risk: got {task.risk:.80}. It is a probability below 1, and at least {float(LEAST_RISK):g}. "
            f"For a sure promise, leave it out."
        )
    if not core.noises:
        raise ModelError(
            "task.risk: this is a statement about [noise], and there is none. Remove it, or add the noise."
        )
    if by_chance:
        raise ModelError(
            f'task.risk: "{task.property}" is about one action, and risk about all. Remove one of the two.'
        )
    return risk


def _require_keys(task: document.Task, name: str) -> None:
    has_function = task.lyapunov is not None or bool(task.candidates)
    faults = {
        "give lyapunov or candidates, not both.": task.lyapunov is not None and bool(task.candidates),
        f'the property "{name}" needs a goal.': task.goal is None and name not in ("remains", "approaches"),
        f'the property "{name}" has no goal. Remove it.': task.goal is not None and name in ("remains", "approaches"),
        'decay, with a Lyapunov function, is what "approaches" needs, and no other property takes it.': (
            (name == "approaches") != (task.decay is not None) or (name == "approaches" and not has_function)
        ),
        'distance belongs to the property "approaches".': task.distance is not None and name != "approaches",
        'hold is a level of the Lyapunov function, for the property "reaches_and_remains".': (
            task.hold is not None and (name != "reaches_and_remains" or not has_function)
        ),
        "a level needs a Lyapunov function.": task.level is not None and not has_function,
        "state the level c of the set L <= c that is to be kept.": (
            has_function
            and task.level is None
            and task.within is None
            and task.risk is None
            and (name == "remains" or (name == "returns" and task.start is not None))
        ),
        "start is empty. Give at least one state, or leave it out to mean every safe state.": task.start == [],
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ModelError(f"task: {found[0]}")


def _starts(read: Reader, core: Core, entries: list[dict[str, document.Ranged]], chosen: Expr) -> tuple[Start, ...]:
    def require_room(count: int) -> None:
        if count > MAX_STARTS:
            raise ModelError(
                f"task.start: this is more than the limit of {MAX_STARTS} boxes; an angle across its seam counts "
                f"twice. Give a condition instead."
            )

    require_room(len(entries))
    states, starts = {state.name: state for state in core.states}, []
    for entry in entries:
        if "" in entry:
            starts.append(Start(core.states, g.all_of(read.condition("task.start", entry[""].ends[0], LEVEL), chosen)))
            continue
        spans: dict[str, Variable] = {}
        for key, names, shape, place in read.assignments("task.start", entry, states, "state"):
            integer = any(states[name].integer for name in names)
            spans |= {given.name: given for given in read.ranges(key, names, shape, place, integer)}
        choices = [_span(state, spans[state.name]) if state.name in spans else [state] for state in core.states]
        require_room(len(starts) + math.prod(map(len, choices)))
        starts += [Start(ranges, chosen) for ranges in itertools.product(*choices)]
    return tuple(starts)


def _span(state: Variable, given: Variable) -> list[Variable]:
    """The part of a state's range that a start names: two parts, if it lies across the seam of an angle."""
    low, high = given.low, given.high
    if not state.periodic or state.low is None or state.high is None:
        return [replace(state, low=low, high=high)]
    period = state.high - state.low
    if low is None or high is None or decide(g.le(period, high - low)) is TRUE:
        return [state]
    if decide(g.all_of(state.contains(low), state.contains(high))) is not TRUE:
        turns = math.floor(exact.nearest((low - state.low) / period))
        low, high = low - turns * period, high - turns * period
    if decide(g.le(high, state.high)) is TRUE:
        return [replace(state, low=low, high=high)]
    return [replace(state, low=low), replace(state, high=high - period)]
