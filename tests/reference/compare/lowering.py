"""The core model, which the prover and the checker both believe, evaluated exactly against the interpreter."""

import math
import re

from flint import arb

from safeagent.model import graph as g
from tests.reference.compare.trial import expect
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.moment import judge, law_of
from tests.reference.meaning.system import TIME, Variable
from tests.reference.meaning.task import perhaps

POINTS = 5
STEPS_AHEAD = 5  # The most that a claim looks ahead, and one.
OPERATIONS = a.CONTINUOUS | {
    "pi": arb.pi,
    "mul": lambda x, y: x * y,
    "inv": lambda x: a.divide(a.ONE, x),
    "min": a.smaller,
    "max": a.larger,
    "floor": a.floor,
    "le": lambda gap: a.sign(gap) <= 0,
    "lt": lambda gap: a.sign(gap) < 0,
}


def evaluate(nodes, value_of):
    """The value of each node of the product's graph. In place of a value there may be Undefined or Undecided."""

    def visit(node, arguments):
        if node.op in ("and", "or") and any(x is (node.op == "or") for x in arguments):
            return node.op == "or"
        if node.op == "ite" and type(arguments[0]) is bool:
            return arguments[1 if arguments[0] else 2]
        for missing in (Undecided, Undefined):
            if any(x is missing for x in arguments):
                return missing
        try:
            match node.op:
                case "and" | "or":
                    return node.op == "and"
                case "var":
                    return value_of(node.data[0])
                case "const":
                    return a.exact(node.data)
                case "sum":
                    return sum(
                        (a.exact(w) * x for w, x in zip(node.data[1], arguments, strict=True)), a.exact(node.data[0])
                    )
                case "pow":
                    return a.power(arguments[0], a.exact(node.data))
            return OPERATIONS[node.op](*arguments)
        except (Undefined, Undecided) as missing:
            return type(missing)

    return g.fold(list(nodes), visit)


def decided(value):
    if value is Undecided:
        raise Undecided
    return value


def place_of(name):
    """What a variable of the core model stands for: its name in the file, whether it is that one's error, its step."""
    base, error, step = re.fullmatch(r"(\S+)( error)?(?: at step (\d+))?", name).groups()
    return base, bool(error), int(step or 1) - 1


def point(values, draws):
    def value_of(name):
        base, error, step = place_of(name)
        if error:
            return (draws[step].sensor | draws[step].actuator)[base]
        return values[base] if base in values else draws[step].values[base]

    return value_of


def same(found, right):
    """Whether two numbers or truths may be equal."""
    if decided(found) is Undefined or type(right) is bool:
        return found is right
    return found == right or arb(found).overlaps(arb(right))


def unless_undefined(function, *arguments):
    try:
        return function(*arguments)
    except Undefined:
        return None


def compare_lowering(trial):
    compare_variables(trial)
    core, probes = trial.formulation.core, trial.probes
    for count in range(POINTS):
        with trial.probe("the lowering at a point"):
            state, draws = probes.state(), probes.draws(STEPS_AHEAD if core.claims else 1)
            compare_claims(trial, state, draws)
            if core.actions:
                compare_action(trial, core.actions[count % len(core.actions)], state, draws[0])
            if core.tasks:
                compare_task(trial, state)


def compare_variables(trial):
    core, system = trial.formulation.core, trial.system
    errors = [
        Variable(f"{name} error", -most, most) for name, most in (system.sensor | system.actuator).items() if most
    ]
    states = [x for x in core.states if not x.clock]
    expect([x.name for x in states] == [x.name for x in system.states], "the states differ", found=states)
    right = {x.name: x for x in (*system.states, *system.inputs, *system.uncertain, *system.noises, *errors)}
    found = [*states, *core.inputs, *core.disturbances, *core.noises]
    expect(
        {x.name for x in found} == set(right), "the variables differ", found=[x.name for x in found], right=list(right)
    )
    for x in found + [x for claim in core.claims for x in claim.variables if x.name != TIME]:
        base, error, _ = place_of(x.name)
        y = right[f"{base} error" if error else base]
        for end, right_end in ((x.low, y.low), (x.high, y.high)):
            agree = end is right_end or (None not in (end, right_end) and same(*evaluate([end], None), right_end))
            expect(agree, "a range differs", found=x, right=y)
        flags = ("integer", "periodic", "saturate", "stops", "constant")
        expect(
            x.hidden != y.measured and all(getattr(x, flag) == getattr(y, flag) for flag in flags),
            "a flag differs",
            found=x,
            right=y,
        )
    expect(a.exact(core.duration) == system.duration, "the duration differs", found=core.duration)
    expect(system.kind == "continuous" or core.samples == system.samples, "the samples differ", found=core.samples)


def compare_claims(trial, state, draws):
    for lowered, claim in zip(trial.formulation.core.claims, trial.tables.get("claims", ()), strict=True):
        if any(x.name == TIME for x in lowered.variables) or trial.formulation.core.clock:
            state = state | {TIME: a.exact(trial.rng.randint(0, math.floor(trial.task.within or 3)))}
        right = judge(trial.system, claim, state, draws)
        fails = g.all_of(*lowered.given, g.negate(lowered.show))
        (found,) = evaluate([fails], point(state, draws))
        agree = same(found, right in ("false", "undefined"))
        expect(agree, "a claim differs", fails=found, right=right, state=state, draws=draws[:3])


def compare_action(trial, action, state, draw):
    core, system = trial.formulation.core, trial.system
    evidence = {"action": action.name, "state": state, "draw": draw}

    def agree(what, nodes, defined, values, right):
        """`right` is a dict by name, or None where it is undefined."""
        has_value, *found = evaluate([defined, *nodes.values()], point(values, [draw]))
        expect(same(has_value, right is not None), f"where {what} is defined differs", right=right, **evidence)
        for name, value in zip(nodes, found, strict=True) if right else ():
            expect(same(value, right[name]), f"{what} differs", name=name, found=value, right=right, **evidence)
        return dict(zip(nodes, found, strict=True))

    measured, names = system.measure(state, draw), [x.name for x in core.states]
    agree("when", {"when": action.when}, g.TRUE, state, {"when": system.offered(action.name, measured)})
    asked = unless_undefined(law_of(system, action.name), measured)
    agree("a law", dict(zip(system.queues, action.law, strict=True)), action.defined, state, asked)
    if asked is None:
        return
    received, dynamics = system.received(state, asked, draw), dict(zip(names, core.dynamics, strict=True))
    # A flow and a reset are also read past the ends of the ranges.
    past = state | {x.name: state[x.name] * trial.rng.choice([1, 2, -3]) for x in system.own_states if not x.integer}
    evidence["past"] = past
    if system.kind == "map":
        moved = unless_undefined(
            lambda: system.by_element(trial.tables["step"], system.scope(state | draw.values | received))
        )
        agree("the map", dynamics, core.defined, state | asked, moved and state | moved | {TIME: state[TIME] + 1})
        past = trial.rng.choice([past, state | (moved or {})])
    else:
        field = unless_undefined(system.field, past, received, draw)
        agree("the field", dynamics, core.defined, past | asked, field and dict.fromkeys(names, a.ZERO) | field)
    settled = core.at(core.reset, core.settle)
    right = unless_undefined(system.settle, past, asked, received, draw)
    for x in system.own_states if right else ():
        expect(
            not x.saturate or perhaps(x.contains, right[x.name]), "a sample ends past a limit", end=right, **evidence
        )
    agree("the end of a sample", dict(zip(names, settled, strict=True)), core.reset_defined, past | asked, right)


def compare_task(trial, state):
    core, task, system = trial.formulation.core, trial.task, trial.system
    first, last = core.tasks[0], core.tasks[-1]
    beyond = state | {x.name: 2 * state[x.name] for x in system.own_states if not (x.periodic or x.saturate)}

    def agree(what, node, at, right):
        (found,) = evaluate([node], point(at, []))
        expect(same(found, right), f"{what} differs", found=found, right=right, state=at)

    for at in (state, beyond):
        agree("safe", first.safe, at, task.safe(at))
        agree("safe, once in the goal", last.safe, at, task.safe(at, holding=True))
        agree("the goal", first.goal or g.FALSE, at, task.arrived(at, task.level))
        agree("the ranges", core.in_range, at, system.in_range(at))
    if first.lyapunov is not None and (value := unless_undefined(task.lyapunov, state)) is not None:
        agree("L", first.lyapunov, state, value)
    elif first.lyapunov is not None:
        agree("where L is defined", first.defined, state, False)
    if first.starts is not None:
        among = g.any_of(*(g.all_of(s.condition, *(x.contains() for x in s.ranges)) for s in first.starts))
        agree("the starts", among, state, task.is_start(state))
        if system.in_range(start := trial.probes.start(task)):
            agree("the starts", among, start, True)
