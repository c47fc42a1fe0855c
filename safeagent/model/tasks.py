"""The five properties of Perkins (2002, chapter 3), lowered to descent and invariance."""

import itertools
import math
from dataclasses import replace

from safeagent.model import document, exact
from safeagent.model import graph as g
from safeagent.model.core import PROMISES, Core, Start, Task, Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.functions import Term, decide
from safeagent.model.graph import TRUE, Expr
from safeagent.model.parse import identifier
from safeagent.model.reader import Reader

MAX_STARTS = 10_000
BY_CHANCE = "_by_chance"


def lower_task(read: Reader, core: Core, task: document.Task) -> Core:
    def condition(key: str, text: str) -> Expr:
        """A state where the condition is undefined does not satisfy it."""
        value, defined = read.predicate(f"task.{key}", text)
        return g.all_of(defined, value)

    asked = task.property or ("reaches" if task.goal is not None else "remains" if task.decay is None else "approaches")
    name = asked.removesuffix(BY_CHANCE)
    if name not in PROMISES:
        known = [*PROMISES, *(each + BY_CHANCE for each in PROMISES if core.noises)]
        raise ModelError(f"task.property: there is no property {asked:.80}. {suggest(asked, known)}")
    if asked != name and not core.noises:
        raise ModelError(f'task.property: "{asked}" is a statement about [noise], and there is none. Write "{name}".')
    if asked != name and task.within is not None:
        raise ModelError(f'task.within: "{asked}" is about one action, so it has no end. Remove one of the two.')
    _require_keys(task, name)
    candidates = {key: read.number(f"task.candidates.{key}", text) for key, text in task.candidates.items()}
    function: Term | None = next(iter(candidates.values()), None)
    if task.lyapunov is not None:
        function = read.number("task.lyapunov", task.lyapunov)
    L = None if function is None else function.value
    safe = core.in_range if task.safe is None else condition("safe", task.safe)
    goal = None if task.goal is None else condition("goal", task.goal)
    level = None if task.level is None else read.constant("task.level", task.level)
    distance = None if task.distance is None else read.number("task.distance", task.distance)
    first = Task(
        safe=safe,
        goal=goal,
        lyapunov=L,
        defined=g.all_of(*(term.defined for term in (function, distance) if term is not None)),
        level=level,
        starts=None if task.start is None else _starts(read, core, task.start),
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
        tasks = (replace(first, goal=g.all_of(goal, core.in_range, below)), second)
    return replace(
        core, property=name, promise=PROMISES[name], by_chance=asked != name, tasks=tasks,
        candidates={key: term.value for key, term in candidates.items()},
    )  # fmt: skip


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
            and (name == "remains" or (name == "returns" and task.start is not None))
        ),
        "start is empty. Give at least one state, or leave it out to mean every safe state.": task.start == [],
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ModelError(f"task: {found[0]}")


def _starts(read: Reader, core: Core, entries: list[dict[str, tuple[str, str]]]) -> tuple[Start, ...]:
    def require_room(count: int) -> None:
        if count > MAX_STARTS:
            raise ModelError(
                f"task.start: this is more than the limit of {MAX_STARTS} boxes; an angle across its seam counts "
                f"twice. Give a condition instead."
            )

    require_room(len(entries))
    starts = []
    for entry in entries:
        if "" in entry:
            value, defined = read.predicate("task.start", entry[""][0])
            starts.append(Start(core.states, g.all_of(defined, value)))
            continue
        spans = {identifier(name): ends for name, ends in entry.items()}
        known = [state.name for state in core.states]
        if unknown := [name for name in spans if name not in known]:
            raise ModelError(f"task.start.{unknown[0]}: there is no such state. {suggest(unknown[0], known)}")
        choices = [_span(read, state, spans[state.name]) if state.name in spans else [state] for state in core.states]
        require_room(len(starts) + math.prod(map(len, choices)))
        starts += [Start(ranges) for ranges in itertools.product(*choices)]
    return tuple(starts)


def _span(read: Reader, state: Variable, ends: tuple[str, str]) -> list[Variable]:
    """The part of a state's range that a start names: two parts, if it lies across the seam of an angle."""
    given = read.variable(f"task.start.{state.name}", state.name, ends, state.integer)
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
