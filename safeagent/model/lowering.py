"""From a document to the core model, checking on the way that the question makes sense."""

from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Literal

from safeagent.floating import ieee
from safeagent.model import calculus, document, exact
from safeagent.model import graph as g
from safeagent.model.clock import with_clock
from safeagent.model.core import Action, Claim, Core, Cost, Promise, Variable, apparent, seen
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import Term
from safeagent.model.graph import TRUE, ZERO, Expr
from safeagent.model.parse import identifier
from safeagent.model.reader import Reader
from safeagent.model.tasks import lower_task

MAX_STATES = 100
MAX_ACTIONS = 64
MAX_SAMPLES = 100_000
MAX_DELAY = 16
MAX_TIME = 10**20  # With its inverse: no power of a step that a proof takes can overflow or underflow.
ANYTHING = ("state", "input", "uncertain", "noise")


@ieee()
def lower(doc: document.Document, derivative: calculus.Derivative = calculus.derivative) -> Core:
    """The core model of `doc`, in which every rate is taken with `derivative`."""
    if len(doc.state) > MAX_STATES or len(doc.actions) > MAX_ACTIONS:
        raise ModelError(f"the limits are {MAX_STATES} states and {MAX_ACTIONS} actions.")
    if doc.task is None and not doc.claims:
        raise ModelError("there is nothing to prove. Add a [task] or [[claims]].")
    if doc.flow is not None and doc.step is not None:
        raise ModelError("give [flow] or [step], not both.")
    if doc.task is not None and doc.flow is None and doc.step is None:
        raise ModelError("a [task] needs dynamics. Add [flow] for an ODE or [step] for a map.")
    delay = _delay(doc)
    read = Reader(doc, [f"{name}_{age}" for age in range(1, delay + 1) for name in doc.input])
    inputs = tuple(read.variable(f"input.{name}", name, entry.range) for name, entry in doc.input.items())
    own = [_state(read, doc, name) for name in doc.state]
    queue = [replace(u, name=f"{u.name}_{age}", delayed=True) for age in range(1, delay + 1) for u in inputs]
    queue = [replace(u, sensor=_error(read, f"sensor.{u.name}", doc.sensor.get(u.name, "0"))) for u in queue]
    states = (*own, *queue)
    uncertain = tuple(
        replace(read.variable(f"uncertain.{name}", name, w.range, w.integer), constant=w.constant)
        for name, w in doc.uncertain.items()
    )
    noises = tuple(_noise(read, name, entry) for name, entry in doc.noise.items())
    sensed = [state for state in states if state.sensor]
    _require_states("sensor", doc.sensor, [*states])
    time, period, samples = _timing(read, doc)
    if delay and time == "continuous":
        raise ModelError("timing.delay counts samples, so it needs timing.period or [step].")

    # The plant receives the oldest input in the queue, and the reset moves the queue along.
    applied = {u.symbol: old.symbol for u, old in zip(inputs, queue[-len(inputs) :], strict=False)}
    misses = _actuator_errors(read, doc, inputs)
    applied |= {u: applied.get(u, u) + error.symbol for u, error in misses.items()}
    section, given = ("step", doc.step) if time == "step" else ("flow", doc.flow)
    dynamics: list[Expr] = []
    defined = TRUE
    if given is not None:
        parts = _per_state(read, section, given, own)
        if missing := [state.name for state, part in zip(own, parts, strict=True) if part is None]:
            raise ModelError(f"{section}: the state {missing[0]} has no dynamics. Add a line `{missing[0]} = ...`.")
        found = [part for part in parts if part is not None]
        *dynamics, defined = g.substitute([*(t.value for t in found), g.all_of(*(t.defined for t in found))], applied)
        dynamics += [state.symbol if time == "step" else ZERO for state in queue]
    jumps = _per_state(read, "reset", doc.reset, own)
    reset = g.substitute([s.symbol if t is None else t.value for s, t in zip(own, jumps, strict=True)], applied)
    reset += [v.symbol for v in (*inputs, *queue)][: len(queue)]

    core = Core(
        name=doc.name, time=time, states=states, inputs=inputs,
        disturbances=(*uncertain, *(s.error for s in sensed), *misses.values()), uncertain=uncertain,
        noises=noises, dynamics=tuple(dynamics), defined=defined, reset=tuple(reset),
        reset_defined=g.substitute([g.all_of(*(t.defined for t in jumps if t is not None))], applied)[0],
        actions=(), period=period, samples=samples, property=None, promise=Promise(), by_chance=False,
        within=_within(read, doc, time, period), tasks=(), candidates={}, claims=(),
        cost=_cost(read, doc.cost), heuristic=None, definitions={},
        step=read.optional_positive("simulation.step", doc.simulation.step),
        tolerance=read.optional_positive("simulation.tolerance", doc.simulation.tolerance),
        horizon=read.optional_positive("simulation.horizon", doc.simulation.horizon),
    )  # fmt: skip
    if dynamics:
        read.scope.operators["next" if time == "step" else "rate"] = lambda term: _onward(read, core, term, derivative)
    if doc.task is not None:
        core = lower_task(read, core, doc.task)
    actions = _actions(read, doc, core, derivative)
    core = replace(core, actions=tuple(_through(action, sensed) for action in actions))
    _require_whole(core)
    claims = tuple(_claim(read, core, number, claim) for number, claim in enumerate(doc.claims, 1))
    heuristic = doc.search.heuristic
    if time != "step" and dynamics:
        *dynamics, defined = seen(states, [*dynamics, defined])
    core = replace(
        core, claims=claims, dynamics=tuple(dynamics), defined=defined,
        heuristic=None if heuristic is None else read.number("search.heuristic", heuristic).value,
        definitions={name: term.value for name, term in read.scope.plain_definitions().items()},
    )  # fmt: skip
    return core if read.time is None else with_clock(core, read.time)


def _delay(doc: document.Document) -> int:
    if doc.timing.delay == "0":
        return 0
    delay = Reader(doc, []).rational("timing.delay", doc.timing.delay)
    if delay.denominator != 1 or not 0 <= delay <= MAX_DELAY:
        raise ModelError(f"timing.delay: got {delay}. Give a whole number of samples, at most {MAX_DELAY}.")
    return int(delay)


def _state(read: Reader, doc: document.Document, name: str) -> Variable:
    entry = doc.state[name]
    state = read.variable(f"state.{name}", name, entry.range, entry.integer)
    sensor = read.rational(f"sensor.{name}", doc.sensor.get(name, "0"))
    with located(f"state.{name}"):
        if entry.periodic and (state.low is None or state.high is None or state.low is state.high):
            raise ModelError("a periodic state needs a finite range that is one period long.")
        if entry.periodic and (entry.saturate or entry.stops or entry.integer):
            raise ModelError("a periodic state cannot also saturate or be an integer. For a counter, use %.")
        if entry.stops is not None and (entry.stops not in doc.state or entry.stops == name):
            raise ModelError(f"stops names the velocity, and got {entry.stops}. {suggest(entry.stops, doc.state)}")
        if sensor < 0 or (sensor and entry.integer):
            raise ModelError("a sensor error cannot be negative, or be given for an integer state.")
        if entry.periodic and state.low and state.high and not exact.holds(g.lt(state.low + 2 * sensor, state.high)):
            raise ModelError("its sensor error is half a period or more, so a measurement says nothing.")
        if entry.integer and entry.saturate and not all(b is None or b.integer for b in (state.low, state.high)):
            raise ModelError("an integer state that saturates needs whole limits.")
    stops = None if entry.stops is None else identifier(entry.stops)
    return replace(state, periodic=entry.periodic, saturate=entry.saturate or bool(stops), stops=stops, sensor=sensor)


def _error(read: Reader, key: str, text: str) -> Fraction:
    if (most := read.rational(key, text)) < 0:
        raise ModelError(f"{key}: an error cannot be negative.")
    return most


def _actuator_errors(read: Reader, doc: document.Document, inputs: tuple[Variable, ...]) -> dict[Expr, Variable]:
    """For each input that has one, the disturbance that is added to it on its way to the plant."""
    named = {u.name: u for u in inputs}
    errors: dict[Expr, Variable] = {}
    for name, text in doc.actuator.items():
        if (u := named.get(identifier(name))) is None:
            raise ModelError(f"actuator.{name}: there is no such input. {suggest(name, named)}")
        if most := _error(read, f"actuator.{name}", text):
            errors[u.symbol] = replace(u, sensor=most).error
    return errors


def _noise(read: Reader, name: str, entry: document.Noise) -> Variable:
    key = f"noise.{name}"
    if entry.uniform is not None and entry.normal is None:
        noise = read.variable(key, name, entry.uniform)
        if noise.low is not None and noise.high is not None:
            return noise
    elif entry.uniform is None and entry.normal is not None:
        return Variable(identifier(name), None, None, deviation=read.optional_positive(key, entry.normal))
    raise ModelError(f"{key}: give either normal = deviation, or uniform = [low, high] with finite bounds.")


def _timing(read: Reader, doc: document.Document) -> tuple[Literal["step", "sampled", "continuous"], Fraction, int]:
    period = read.optional_positive("timing.period", doc.timing.period)
    duration = read.optional_positive("timing.duration", doc.timing.duration)
    for key, span in (("period", period), ("duration", duration)):
        if span is not None and max(span, 1 / span) > MAX_TIME:
            raise ModelError(f"timing.{key}: it must be between {1 / MAX_TIME:g} and {MAX_TIME:g}. Rescale time.")
    time: Literal["step", "sampled", "continuous"]
    if doc.step is not None:
        if period is not None:
            raise ModelError("timing.period: a [step] map has no period. Remove it, or write the ODE under [flow].")
        time, period = "step", Fraction(1)
    elif period is not None:
        time = "sampled"
    else:
        time, duration = "continuous", duration or Fraction(1)
        step = read.optional_positive("simulation.step", doc.simulation.step) or min(Fraction(1, 100), duration / 10)
        period = duration / min(-(-duration // step), MAX_SAMPLES)
    samples = (duration or period) / period
    if samples.denominator != 1:
        unit = "a whole number of steps" if time == "step" else f"a multiple of the period {float(period):g}"
        nearest = max(1, round(samples)) * period
        raise ModelError(f"timing.duration: {float(samples * period):g} is not {unit}. Try {float(nearest):g}.")
    if samples > MAX_SAMPLES:
        raise ModelError(f"timing.duration: an action may last at most {MAX_SAMPLES} samples. Shorten it.")
    return time, period, int(samples)


def _within(read: Reader, doc: document.Document, time: str, period: Fraction) -> Fraction | None:
    within = read.optional_positive("task.within", doc.task and doc.task.within)
    if within is not None and within > MAX_TIME:
        raise ModelError(f"task.within: it may be at most {MAX_TIME:g}. For a promise with no end, leave it out.")
    if within is not None and time != "continuous" and (within / period).denominator != 1:
        unit = "a whole number of steps" if time == "step" else f"a multiple of the period {float(period):g}"
        nearest = max(1, round(within / period)) * period
        raise ModelError(f"task.within: {float(within):g} is not {unit}. Try {float(nearest):g}.")
    return within


def _require_states(section: str, names: Iterable[str], states: list[Variable]) -> None:
    known = [state.name for state in states]
    for name in names:
        if identifier(name) not in known:
            raise ModelError(f"{section}.{name}: there is no such state. {suggest(name, known)}")


def _per_state(read: Reader, section: str, lines: dict[str, str], states: list[Variable]) -> list[Term | None]:
    _require_states(section, lines, states)
    found = {identifier(name): read.number(f"{section}.{name}", text, ANYTHING) for name, text in lines.items()}
    return [found.get(state.name) for state in states]


def _onward(read: Reader, core: Core, term: Term, derivative: calculus.Derivative) -> Term:
    """next(term) for a map, rate(term) for a flow, with the inputs still open."""
    clock = [] if read.time is None else [read.time]
    if core.time == "step":
        later = {t: t + 1 for t in clock}
        *reset, reset_defined = core.at(core.dynamics, g.substitute([*core.reset, core.reset_defined], later))
        value, defined = core.at(core.at(reset, core.settle), g.substitute(term, later))
        return Term(value, g.all_of(core.defined, reset_defined, defined))
    steady = {*core.symbols, *clock, *(w.symbol for w in core.disturbances if w.constant)}
    if moving := [x.data[0] for x in g.variables(term.value) if x not in steady]:
        raise ModelError(f"rate() of an expression in {moving[0]}, whose own rate is unknown. Use states only.")
    rates = dict(zip(core.symbols, core.dynamics, strict=True)) | dict.fromkeys(clock, g.ONE)
    smooth = calculus.differentiable(term.value, [x for x in steady if rates.get(x, ZERO) is ZERO])
    return Term(derivative(term.value, rates), g.all_of(term.defined, smooth, core.defined))


def _actions(read: Reader, doc: document.Document, core: Core, derivative: calculus.Derivative) -> list[Action]:
    if not doc.actions and core.inputs and doc.task is not None:
        raise ModelError("actions: this system has inputs, so it needs at least one action that sets them.")
    plain = {}
    for name, entry in doc.actions.items():
        key, known = f"actions.{name}", [u.name for u in core.inputs]
        with located(key):
            laws = {identifier(u): text for u, text in (entry.model_extra or {}).items()}
        if unknown := [u for u in laws if u not in known]:
            raise ModelError(f"{key}.{unknown[0]}: there is no such input. {suggest(unknown[0], [*known, 'when'])}")
        if missing := [u for u in known if u not in laws]:
            raise ModelError(f"{key}: no law for the input {missing[0]}. Add `{missing[0]} = ...`.")
        terms = [read.number(f"{key}.{u}", laws[u]) for u in known]
        when = TRUE if entry.when is None else g.all_of(*reversed(read.predicate(f"{key}.when", entry.when)))
        plain[name] = Action(name, tuple(t.value for t in terms), when, g.all_of(*(t.defined for t in terms)))
    actions = []
    for name, entry in doc.actions.items():
        action = plain[name]
        if entry.descend is not None:
            with located(f"actions.{name}.descend"):
                action = _descending(read, core, action, entry.descend, plain, derivative)
        actions.append(action)
    return actions or ([] if core.inputs else [Action("run", ())])


def _descending(
    read: Reader,
    core: Core,
    action: Action,
    rule: document.Descend,
    menu: dict[str, Action],
    derivative: calculus.Derivative,
) -> Action:
    """LD[C] (Perkins 2002, section 6.3): the law C where it lowers L fast enough, and the fallback elsewhere."""
    if rule.fallback not in menu:
        raise ModelError(f"there is no action {rule.fallback}. {suggest(rule.fallback, menu)}")
    if not core.tasks or (L := core.tasks[0].lyapunov) is None:
        raise ModelError("this needs task.lyapunov.")
    onward, defined = core.closed(action, _onward(read, core, Term(L, core.tasks[0].defined), derivative))
    change = onward - L if core.time == "step" else onward
    calm = {n.symbol: ZERO if n.low is None or n.high is None else (n.low + n.high) / 2 for n in core.noises}
    change, defined = g.substitute([change, defined], calm | {u.error.symbol: ZERO for u in core.inputs})
    read.require_only(change, ("state",))
    use = g.lt(change, -read.constant("rate", rule.rate))
    if rule.above is not None:
        use = g.all_of(g.lt(read.constant("above", rule.above), L), use)
    fallback = menu[rule.fallback]
    law = tuple(g.ite(use, own, other) for own, other in zip(action.law, fallback.law, strict=True))
    return replace(action, law=law, defined=g.all_of(action.defined, fallback.defined, defined))


def _through(action: Action, sensed: list[Variable]) -> Action:
    """The action as it runs on measurements. A measured angle that has passed the seam is wrapped."""
    measured = {state.symbol: state.symbol + state.error.symbol for state in sensed}
    angles = [state for state in sensed if state.periodic]
    measured |= {wrapped: state.measured for state, wrapped in zip(angles, apparent(angles).values(), strict=True)}
    *law, when, defined = g.substitute(seen(angles, [*action.law, action.when, action.defined]), measured)
    return Action(action.name, tuple(law), when, defined)


def _require_whole(core: Core) -> None:
    for state, change, jump in zip(core.states, core.dynamics, core.reset, strict=False):
        for action in core.actions if state.integer else ():
            closed, after = core.closed(action, [change, jump])
            if not (after.integer and (closed.integer if core.time == "step" else closed is ZERO)):
                raise ModelError(
                    f"the next value of the integer state {state.name} may not be whole under {action.name}. "
                    f"Round it with floor(), or declare what it reads as integer. Under [flow] its rate must be 0."
                )


def _claim(read: Reader, core: Core, number: int, claim: document.Claim) -> Claim:
    key, kinds = f"claims.{claim.name or number}", ANYTHING
    terms = [read.predicate(f"{key}.given", text, kinds) for text in claim.given]
    show = read.predicate(f"{key}.show", claim.show, kinds)
    # A condition that is undefined excuses nothing: there the claim must be shown, and cannot be.
    parts = [g.implies(term.defined, term.value) for term in terms]
    parts += [g.all_of(*(term.defined for term in (*terms, show))), show.value]
    menu = {action.name: action for action in core.actions}
    if claim.action is not None:
        if claim.action not in menu:
            raise ModelError(f"{key}.action: there is no action {claim.action}. {suggest(claim.action, menu)}")
        lawful, closed = menu[claim.action].defined, core.closed(menu[claim.action], parts)
        given = [new if new is old else g.implies(lawful, new) for old, new in zip(parts[:-2], closed, strict=False)]
        parts = [*given, g.all_of(lawful, closed[-2]), closed[-1]]
    elif core.inputs and {u.symbol for u in core.inputs} & set(g.variables(*parts)):
        raise ModelError(f'{key}: this depends on an input. Say which law sets it, with action = "...".')
    return Claim(claim.name or f"claim {number}", tuple(parts[:-2]), g.all_of(*parts[-2:]), parts[-2], claim.action)


def _cost(read: Reader, cost: document.Cost) -> Cost:
    discount = read.rational("cost.discount", cost.discount)
    if not 0 < discount <= 1:
        raise ModelError(f"cost.discount: got {float(discount):g}. It must be above 0 and at most 1.")
    kinds = ("state", "input", "uncertain")
    rate, sample = read.number("cost.rate", cost.rate, kinds), read.number("cost.sample", cost.sample, kinds)
    return Cost(rate.value, sample.value, read.number("cost.terminal", cost.terminal).value, discount)
