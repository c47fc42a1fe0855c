"""From a document to the core model, checking on the way that the question makes sense."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from safeagent.floating import ieee
from safeagent.model import assumptions, calculus, document, variables
from safeagent.model import graph as g
from safeagent.model.actions import lower_actions
from safeagent.model.claims import lower_claim
from safeagent.model.clock import with_clock
from safeagent.model.core import Action, Core, Cost, Promise, seen
from safeagent.model.errors import ModelError
from safeagent.model.functions import Term
from safeagent.model.graph import TRUE, ZERO, Expr
from safeagent.model.operators import Operators
from safeagent.model.reader import COST, PLANT, Reader
from safeagent.model.tasks import lower_task
from safeagent.model.timing import lower_timing
from safeagent.model.variables import Variables


def lower(doc: document.Document, derivative: calculus.Derivative = calculus.derivative) -> Core:
    """The core model of `doc`, in which every rate is taken with `derivative`."""
    return lower_with_reader(doc, derivative)[0]


@ieee()
def lower_with_reader(doc: document.Document, derivative: calculus.Derivative) -> tuple[Core, Reader]:
    _require_question(doc)
    read = Reader(doc)
    declared = variables.declare(read)
    assumed = variables.assumed(read, declared)
    varying = {x.symbol for x in (*declared.inputs, *declared.uncertain, *declared.noises)}
    of_states = [part for part in assumed if not assumptions.reading([part], varying)]
    core = _plant(read, declared, assumed, of_states)
    operators = Operators(core, read.time, of_states, derivative)
    if core.dynamics:
        read.scope.operators = {"next": operators.next} if core.time == "step" else {"rate": operators.rate}
    if doc.task is not None:
        core = lower_task(read, core, doc.task, of_states)
    core = replace(core, actions=lower_actions(read, core, operators, of_states))
    _require_whole(core)
    claims = [lower_claim(read, core, operators, assumed, *numbered) for numbered in enumerate(doc.claims, 1)]
    if core.time != "step" and core.dynamics:
        *field, defined = seen(core.states, [*core.dynamics, core.defined])
        core = replace(core, dynamics=tuple(field), defined=defined)
    heuristic = doc.search.heuristic
    core = replace(
        core,
        claims=tuple(claims),
        heuristic=None if heuristic is None else read.number("search.heuristic", heuristic).value,
    )
    read.scope.require_valid_definitions()
    return core if read.time is None else with_clock(core, read.time), read


def _require_question(doc: document.Document) -> None:
    if doc.task is None and not doc.claims:
        raise ModelError("there is nothing to prove. Add a [task] or [[claims]].")
    if doc.flow is not None and doc.step is not None:
        raise ModelError("give [flow] or [step], not both.")
    if doc.task is not None and doc.flow is None and doc.step is None:
        raise ModelError("a [task] needs dynamics. Add [flow] for an ODE or [step] for a map.")


def _plant(read: Reader, declared: Variables, assumed: Sequence[Expr], of_states: Sequence[Expr]) -> Core:
    """The core model with no task, actions or claims yet."""
    doc, timing = read.doc, lower_timing(read)
    inputs, queue = declared.inputs, declared.queue
    # The plant receives the oldest input in the queue, and the reset moves the queue along.
    applied = {u.symbol: old.symbol for u, old in zip(inputs, queue[-len(inputs) :], strict=False)}
    applied |= {u: applied.get(u, u) + error.symbol for u, error in declared.actuator_errors.items()}
    shifted = [x.symbol for x in (*inputs, *queue)][: len(queue)]

    dynamics: list[Expr] = []
    defined = TRUE
    section, lines = ("step", doc.step) if timing.time == "step" else ("flow", doc.flow)
    if lines is not None:
        given = _by_state(read, section, lines, declared)
        if missing := [state.name for state in declared.own if state.name not in given]:
            line = missing[0].partition("[")[0]
            raise ModelError(f"{section}: the state {missing[0]} has no dynamics. Add a line `{line} = ...`.")
        terms = [given[state.name] for state in declared.own]
        defined = g.all_of(*(term.defined for term in terms), *(part for part in assumed if part not in of_states))
        *dynamics, defined = g.substitute([*(term.value for term in terms), defined], applied)
        dynamics += [x.symbol if timing.time == "step" else ZERO for x in (*queue, *declared.parameters)]

    given = _by_state(read, "reset", doc.reset, declared)
    jumps = [given.get(state.name, Term(state.symbol)) for state in declared.own]
    reset_defined = g.all_of(*(term.defined for term in jumps), *(assumed if given else ()))
    *reset, reset_defined = g.substitute([*(term.value for term in jumps), reset_defined], applied)

    return Core(
        name=doc.name,
        time=timing.time,
        states=declared.states,
        inputs=inputs,
        disturbances=declared.disturbances,
        uncertain=declared.uncertain,
        noises=declared.noises,
        shapes=tuple(read.shapes.items()),
        setpoints=variables.setpoints(read),
        fitted=variables.fitted(read),
        dynamics=tuple(dynamics),
        defined=defined,
        reset=(*reset, *shifted, *(x.symbol for x in declared.parameters)),
        reset_defined=reset_defined,
        actions=(),
        period=timing.period,
        samples=timing.samples,
        promise=Promise(),
        by_chance=False,
        within=timing.within,
        risk=None,
        tasks=(),
        candidates={},
        claims=(),
        cost=_cost(read, doc.cost),
        heuristic=None,
        step=read.optional_positive("simulation.step", doc.simulation.step),
        tolerance=read.optional_positive("simulation.tolerance", doc.simulation.tolerance),
        horizon=read.optional_positive("simulation.horizon", doc.simulation.horizon),
    )


def _by_state(read: Reader, section: str, lines: Mapping[str, document.Source], declared: Variables) -> dict[str, Term]:
    found: dict[str, Term] = {}
    for key, names, shape, source in read.assignments(section, lines, {x.name for x in declared.own}, "state"):
        found.update(zip(names, read.numbers(key, source, shape, PLANT), strict=True))
    return found


def _require_whole(core: Core) -> None:
    """The graph has simplified with the fact that an integer state is whole, so it must stay so."""
    any_input = Action("any input", tuple(u.symbol for u in core.inputs))
    for state, change, jump in zip(core.states, core.dynamics, core.reset, strict=False):
        for action in (core.actions or [any_input]) if state.integer else ():
            closed, after = core.closed(action, [change, jump])
            if not (after.integer and (closed.integer if core.time == "step" else closed is ZERO)):
                raise ModelError(
                    f"the next value of the integer state {state.name} may not be whole under {action.name}. "
                    f"Round it with floor(), or declare what it reads as integer. Under [flow] its rate must be 0."
                )


def _cost(read: Reader, cost: document.Cost) -> Cost:
    discount = read.rational("cost.discount", cost.discount)
    if not 0 < discount <= 1:
        raise ModelError(f"cost.discount: got {float(discount):g}. It must be above 0 and at most 1.")
    rate, sample = read.number("cost.rate", cost.rate, COST), read.number("cost.sample", cost.sample, COST)
    return Cost(rate.value, sample.value, read.number("cost.terminal", cost.terminal).value, discount)
