"""The menu of actions: each law as it runs, on measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from safeagent.model import assumptions, document
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable, apparent, seen
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import Term
from safeagent.model.graph import TRUE, ZERO, Expr
from safeagent.model.operators import Operators
from safeagent.model.reader import LAW, Reader

MAX_ACTIONS = 64


def lower_actions(read: Reader, core: Core, operators: Operators, assumed: Sequence[Expr]) -> tuple[Action, ...]:
    entries = read.doc.actions
    if len(entries) > MAX_ACTIONS:
        raise ModelError(f"actions: the limit is {MAX_ACTIONS}.")
    if not entries:
        return () if core.inputs else (Action("run", ()),)
    menu = {name: _as_written(read, core, name, entry) for name, entry in entries.items()}
    sensed = [state for state in core.states if state.sensor]
    of_measurements = assumptions.reading(assumed, {state.symbol for state in sensed})
    actions = []
    for name, action in menu.items():
        if (rule := entries[name].descend) is not None:
            with located(f"actions.{name}.descend"):
                action = _descending(read, core, action, rule, menu, operators)
        actions.append(_through(replace(action, defined=g.all_of(action.defined, *of_measurements)), sensed))
    return tuple(actions)


def _as_written(read: Reader, core: Core, name: str, entry: document.Action) -> Action:
    section, inputs = f"actions.{name}", [u.name for u in core.inputs]
    laws: dict[str, Term] = {}
    for key, names, shape, source in read.assignments(section, entry.laws, inputs, "input"):
        laws.update(zip(names, read.numbers(key, source, shape, LAW), strict=True))
    if missing := [u for u in inputs if u not in laws]:
        raise ModelError(f"{section}: no law for the input {missing[0]}. Add `{missing[0].partition('[')[0]} = ...`.")
    when = TRUE if entry.when is None else read.condition(f"{section}.when", entry.when, LAW)
    return Action(name, tuple(laws[u].value for u in inputs), when, g.all_of(*(laws[u].defined for u in inputs)))


def _descending(
    read: Reader, core: Core, action: Action, rule: document.Descend, menu: Mapping[str, Action], operators: Operators
) -> Action:
    """LD[C] (Perkins 2002, section 6.3): the law C where it lowers L fast enough, and the fallback elsewhere."""
    if rule.fallback not in menu:
        raise ModelError(f"there is no action {rule.fallback}. {suggest(rule.fallback, menu)}")
    if not core.tasks or (L := core.tasks[0].lyapunov) is None:
        raise ModelError("this needs task.lyapunov.")
    operator = operators.next if core.time == "step" else operators.free_rate
    onward, defined = core.closed(action, operator(Term(L, core.tasks[0].defined)))
    change = onward
    if core.time == "step":
        change, defined = onward - L, g.all_of(defined, core.tasks[0].defined)
    calm = {n.symbol: ZERO if n.low is None or n.high is None else (n.low + n.high) / 2 for n in core.noises}
    change, defined = g.substitute([change, defined], calm | {u.error.symbol: ZERO for u in core.inputs})
    use = g.lt(change, -read.constant("rate", rule.rate))
    if rule.above is not None:
        use = g.all_of(g.lt(read.constant("above", rule.above), L), use)
    read.require_only([use], LAW)
    fallback = menu[rule.fallback]
    law = tuple(g.ite(use, own, other) for own, other in zip(action.law, fallback.law, strict=True))
    return replace(action, law=law, defined=g.all_of(action.defined, g.any_of(use, fallback.defined), defined))


def _through(action: Action, sensed: list[Variable]) -> Action:
    """The action as it runs on measurements. A measured angle that has passed the seam is wrapped."""
    measured = {state.symbol: state.symbol + state.error.symbol for state in sensed}
    angles = [state for state in sensed if state.periodic]
    measured |= {wrapped: state.measured for state, wrapped in zip(angles, apparent(angles).values(), strict=True)}
    *law, when, defined = g.substitute(seen(angles, [*action.law, action.when, action.defined]), measured)
    return Action(action.name, tuple(law), when, defined)
