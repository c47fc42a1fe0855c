"""The order of the methods: the cheap ones before the dear ones. The first proof is the answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from safeagent import budget
from safeagent.certificate import Certificate
from safeagent.model.core import Core
from safeagent.prove import schedule
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.risk.choice import prove_risk
from safeagent.prove.rows import dimension
from safeagent.prove.synthesis.formulas import Answer
from safeagent.prove.synthesis.menus import held_inputs
from safeagent.prove.synthesis.methods import Methods
from safeagent.prove.synthesis.policies import by_the_deadline, falsify, runs_a_policy
from safeagent.prove.synthesis.shares import is_small_for_a_table

Turns = Iterator[Answer | None]

_SHARE_OF_A_TUBE = 0.5  # The least volume at which a function is preferred to one.
_GLANCE = 1500 * schedule.MILLISECOND  # Of a table, before a barrier or plans.


def find(methods: Methods) -> Answer:
    """Raises Refutation or Undecided."""
    designs = methods.options.controller or not methods.core.actions
    turns = _with_new_laws(methods) if designs else _with_actions(methods)
    try:
        if answer := next(filter(None, turns), None):
            return answer
    except budget.OutOfBudget as stop:
        if _is_small(methods.core) or (tube := methods.failures.tube) is None:
            raise
        raise Undecided(f"{stop} {tube.reason}", tube.advice, tube.region) from None
    raise _why_not(methods)


def _size(core: Core) -> int:
    return dimension(core) - sum(state.delayed for state in core.states)


def _is_small(core: Core) -> bool:
    return _size(core) <= schedule.MOST_TABLE_STATES


def _why_not(methods: Methods) -> Undecided:
    """In few states a table says best what is wrong, and in many a tube."""
    table, other = methods.failures.table, methods.failures.tube or methods.failures.formula
    if table is None or other is None or _is_small(methods.core):
        return table or other or Undecided("No regulator was found.", "Write the laws as [actions].")
    return Undecided(f"{other.reason} {table.reason}", other.advice or table.advice, table.region)


def _with_actions(methods: Methods) -> Turns:
    formulation, core, method = methods.formulation, methods.core, methods.options.method
    if core.risk is not None:
        yield _as_it_is(prove_risk(formulation, methods.effort, methods.findings, only_table=method == "table"))
    if runs_a_policy(formulation):
        falsify(core, methods.effort)
    if core.within is not None:
        yield _as_it_is(by_the_deadline(formulation, methods.effort, methods.findings))
    if core.tasks[0].require == "all" and core.tasks[0].lyapunov is not None and not core.noises:
        methods.prove_own_function()
    if methods.options.or_own:
        yield from _table_or_own_function(methods)
    elif method == "table":
        yield methods.table(methods.effort.patience)
    elif method == "template":
        yield from _formulas_alone(methods)
    elif method == "network":
        methods.require_safe_starts()
        yield methods.network()
    else:
        yield from _tables_first(methods) if _suits_a_table(methods) else _functions_first(methods)
        yield from _dear_methods(methods)


def _as_it_is(certificate: Certificate) -> Answer:
    return Answer(certificate, {}, None)


def _table_or_own_function(methods: Methods) -> Turns:
    """A table that is not found soon must leave the time for what `verify` would prove, and for its check."""
    yield _table_within(methods, schedule.FIRST_TURN_OF_A_TABLE, schedule.template_share(other_ways=True))
    if (own := methods.by_own_function()) is None:
        yield methods.table(methods.effort.patience)
        return
    yield _table_within(methods, methods.effort.patience, schedule.improving(methods.effort.check))
    vars(methods.findings).update(vars(own[1]))
    yield own[0]


def _table_within(methods: Methods, work: float, share_of_the_time: float) -> Answer | None:
    with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(share_of_the_time)):
        return methods.table(work)
    methods.effort.stuck.clear()
    budget.consult()
    return None


def _suits_a_table(methods: Methods) -> bool:
    """A choice among held inputs, or a network's, in few states."""
    core = methods.core
    menu = _size(core) < schedule.MOST_TABLE_STATES and len(core.actions) > 1
    return core.time != "continuous" and (menu or (is_small_for_a_table(core) and runs_a_policy(methods.formulation)))


def _formulas_alone(methods: Methods) -> Turns:
    yield _grown(methods, methods.convex())
    methods.require_safe_starts()
    yield methods.template()


def _tables_first(methods: Methods) -> Turns:
    if not methods.core.by_chance:
        yield methods.table(_GLANCE)
        yield methods.barrier()
        yield methods.table(schedule.FIRST_TURN_OF_A_TABLE / 2)
        yield methods.led_into_table(only_if_blurred=True)
    yield methods.convex()
    yield methods.table(schedule.FIRST_TURN_OF_A_TABLE)
    yield methods.led_into_table(only_if_blurred=True)


def _function_or_tube(methods: Methods) -> Turns:
    """Under a period a set that returns is the quicker to prove, but a function gives a shield that allows more."""
    core, size = methods.core, _size(methods.core)
    if core.time == "continuous":
        yield _grown(methods, methods.convex())
    if not _is_small(core):
        yield methods.polytope()
    tube = methods.tubes() if size >= schedule.MOST_TABLE_STATES and not core.promise.has_goal else None
    if tube is None and not _is_small(core):
        yield methods.ellipsoid()
    if core.time == "continuous" or size > schedule.MOST_TEMPLATE_STATES or any(x.parameter for x in core.states):
        yield tube
    if core.time != "continuous" and (function := _grown(methods, methods.convex(patient=tube is None))):
        yield tube if tube and (function.volume or 0) < _SHARE_OF_A_TUBE * (tube.volume or 0) else function
    yield tube


def _functions_first(methods: Methods) -> Turns:
    core, size = methods.core, _size(methods.core)
    yield from _function_or_tube(methods)
    methods.look_for_a_lost_start()
    if len(core.actions) > 1 and not core.promise.has_goal:
        yield methods.table(0)  # Carved cells may have held the starts at once.
    if _is_small(core):
        yield methods.barrier()
    one_law = core.time == "continuous" or len(core.actions) == 1
    if core.promise.ends_at_goal and not methods.has_equilibrium and one_law:
        yield methods.tubes()
    if core.promise.ends_at_goal and size >= schedule.MOST_TABLE_STATES and len(core.actions) > 1:
        yield None if methods.table_is_far_off else methods.table(_GLANCE)
        yield methods.plans()


def _dear_methods(methods: Methods) -> Turns:
    core = methods.core
    yield methods.safe_set()
    tube = None if _is_small(core) else methods.tubes()
    yield methods.template(schedule.template_share(_is_small(core) or bool(tube)), patient=not tube)
    if _is_small(core):
        yield methods.table(schedule.FIRST_TURN_OF_A_TABLE)
    if _size(core) < schedule.MOST_TABLE_STATES:
        yield methods.plans()
    yield tube or methods.tubes()
    if _is_small(core):
        yield methods.network(schedule.template_share(other_ways=True))
    yield methods.table(methods.effort.patience)
    yield methods.led_into_table(only_if_blurred=False)


def _grown(methods: Methods, first: Answer | None) -> Answer | None:
    """If a larger region is wanted, the fits to samples may better a first answer."""
    if first is None or not methods.may_grow:
        return first
    answers, share = [first], schedule.improving(methods.effort.check)
    with suppress(budget.OutOfBudget), budget.limited(budget.seconds_left(share)):
        barrier = methods.barrier() if methods.options.method == "auto" else None
        answers += filter(None, [barrier or methods.template(patient=False)])
    methods.effort.stuck.clear()
    return max(answers, key=lambda answer: answer.volume or 0)


def _with_new_laws(methods: Methods) -> Turns:
    """A regulator, or else a menu: the file's own, or a grid of held inputs."""
    core, method = methods.core, methods.options.method
    for_ever = core.risk is None and core.within is None
    regulates = for_ever and method != "table" and not any(state.hidden for state in core.states)
    if regulates:
        yield _grown(methods, methods.convex())
    methods.require_safe_starts()
    if regulates and method == "auto" and not _is_small(core):
        yield _regulator_by_tubes(methods)
    menus = [] if method == "template" else [{}] if core.actions else held_inputs(core)
    turns = [partial(_under_menu, methods, keys, methods.with_menu(keys)) for keys in menus]
    if for_ever and core.time != "continuous" and _is_small(core):
        yield from (turn(lambda under: under.table(schedule.FIRST_TURN_OF_A_TABLE)) for turn in turns)
    if regulates and methods.has_equilibrium:
        yield methods.template(schedule.template_share(bool(menus)))
    yield from (turn(find) for turn in turns)


def _regulator_by_tubes(methods: Methods) -> Answer | None:
    """In many states, a set may be shown to return where no function is shown to fall."""
    from safeagent.prove.synthesis.templates import regulator_keys

    if (keys := regulator_keys(methods.formulation)) is None:
        return None
    regulated = methods.with_menu(keys)
    answer = _under_menu(methods, keys, regulated, lambda under: under.tubes() or under.ellipsoid())
    methods.failures.tube = regulated.failures.tube
    return answer


def _under_menu(
    methods: Methods, keys: dict[str, Any], under: Methods, method: Callable[[Methods], Answer | None]
) -> Answer | None:
    """What one menu cannot do another law may, so that refutes nothing."""
    try:
        answer = method(under)
    except Refutation:
        methods.failures.table = Undecided("No law that was tried serves every start.", "Write other [actions].")
    except Undecided as failure:
        methods.failures.table = failure.with_traceback(None)
    else:
        return answer and answer._replace(keys=keys | answer.keys)
    return None
