"""Why a counterexample fails, and what to try when nothing was decided."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from safeagent.check.refutation import Defeat
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task
from safeagent.prove import wording
from safeagent.prove.outcomes import Undecided
from safeagent.prove.verdict import Boxes

Point = Mapping[g.Expr, Fraction]

_LONGEST_QUOTE = 24  # Nodes of an expression that a message spells out.
_OUTSIDE_DOMAIN = {
    "inv": lambda x: g.equal(x, g.ZERO),
    "log": g.le,
    "sqrt": g.lt,
    "asin": lambda x: g.lt(g.ONE, x**2),
}


def _quoted(node: g.Expr) -> str:
    from safeagent.model.symbolic import to_sympy  # sympy takes a while to import.

    return str(to_sympy(node)) if len(g.order([node])) <= _LONGEST_QUOTE else "..."


def _failing_power(node: g.Expr, point: Point) -> str | None:
    """If `node` is base**exponent as the lowering writes it, with a negative base and a fractional exponent."""
    if node.op != "ite" or node.args[1].op != "exp":
        return None
    logarithms = [part for part in g.order([node.args[1]]) if part.op == "log"]
    if not logarithms or node.args[0] is not g.lt(-(base := logarithms[-1].args[0])):
        return None
    exponent = g.substitute([node.args[1].args[0]], {logarithms[-1]: g.ONE})[0]
    if not exact.holds(g.all_of(g.lt(base), g.lt(g.call("floor", exponent), exponent)), point):
        return None
    x, p = _quoted(base), _quoted(exponent)
    found = f"The power {x if base.op == 'var' else f'({x})'}**({p}) has a negative base there."
    if exponent.op != "const" or exponent.data.denominator % 2 == 0:
        return found
    return f"{found} For the real root, write {f'sign({x}) * ' * (exponent.data.numerator % 2)}abs({x})**({p})."


def why_undefined(expressions: Sequence[g.Expr], point: Point) -> str:
    """A sentence on the first operation that has no value at `point`. Empty if that was simplified away."""
    reached, pending = set(), list(expressions)
    while pending:  # A branch that is not taken need not be defined.
        if (node := pending.pop()) not in reached:
            reached.add(node)
            taken = exact.holds(node.args[0], point) if node.op == "ite" else None
            pending += node.args if taken is None else (node.args[0], node.args[1 if taken else 2])
    for node in (node for node in g.order(expressions) if node in reached):
        if power := _failing_power(node, point):
            return power
        if node.op in _OUTSIDE_DOMAIN and exact.holds(_OUTSIDE_DOMAIN[node.op](node.args[0]), point):
            if node.op == "inv":
                return f"It divides by {_quoted(node.args[0])}, which is zero there."
            return f"The argument of {node.op}({_quoted(node.args[0])}) is outside its domain there."
    return ""


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def bad_start(core: Core, task: Task, level: Fraction | None, point: Point) -> str:
    """Which of the conditions on a start fails at `point`."""
    for state in core.states:
        if exact.holds(state.contains(), point) is False:
            return f"This start is out of range: it needs {wording.box({state.name: state.box})}."
    if exact.holds(task.safe, point) is False:
        return sentences("This start is unsafe.", why_undefined([task.safe], point))
    L = task.lyapunov or g.ZERO
    if exact.holds(task.defined, point) is False:
        return sentences("The Lyapunov function is undefined at this start.", why_undefined([L], point))
    value = exact.bounds(L, point)[0]
    return sentences(
        f"This start is above the level: L = {value:.7g}, and the level is {float(level or 0):.7g}.",
        'With no `start`, every safe state is one: try start = "L <= level".' * (task.starts is None),
    )


def _cause(core: Core, task: Task, action: Action, defeat: Defeat, point: Point) -> str:
    if defeat.kind == "undefined":
        return why_undefined([*action.law, *core.closed(action, core.dynamics)], point)
    if defeat.kind == "beyond limits":
        for u, law in zip(core.inputs, action.law, strict=True):
            if exact.holds(u.contains(law), point) is False:
                asked = exact.bounds(law, point)[0]
                return f"{action.name} asks for {u.name} = {asked:.7g}, and needs {wording.box({u.name: u.box})}."
    if defeat.kind == "falls too little":
        return (
            f"That least drop is task.min_drop. If L does fall there, but slowly, lower min_drop or lengthen "
            f"timing.duration, which is {float(core.duration):g}."
        )
    return ""


def defeated(core: Core, task: Task, defeats: Sequence[tuple[Action, Defeat, Point]]) -> str:
    """How each action fails from one state, at the values of what is uncertain that defeat it."""
    told = "; ".join(f"{action.name} {defeat.words}" for action, defeat, _ in defeats)
    causes = dict.fromkeys(_cause(core, task, *each) for each in defeats)
    moral = (
        "So this Lyapunov function and level fail. The system itself may still be safe."
        if task.lyapunov
        else "So this set cannot be kept. A smaller one may be."
    )
    return sentences(f"From this certified state, {told}.", *causes, moral)


def room_to_give(core: Core) -> list[str]:
    """The ways in which this formulation can ask for less."""
    task = core.tasks[0] if core.tasks else None
    ways = {
        "a wider goal": task is not None and task.goal is not None,
        "a lower level": task is not None and task.lyapunov is not None,
        "a slower decay": task is not None and task.decay is not None,
        "a safe set that the system crosses inward": task is not None and task.goal is task.lyapunov is None,
        "a margin in the claim": bool(core.claims),
        "smaller ranges": True,
    }
    return [way for way, applies in ways.items() if applies]


def if_tight(core: Core) -> str:
    return (
        f"It may hold with no margin there, or fail on a very thin set. Give it room: "
        f"{wording.either(room_to_give(core))}. If the region is large, allow more time with --timeout."
    )


def too_coarse(task: Task, region: Boxes) -> Undecided:
    return Undecided(
        "From some single states no action could be shown to work, nor to fail.",
        f"Simulate from there. If it works, uncertainty or switching blurs the proof: shorten `duration`"
        f"{' or widen the goal' * (task.goal is not None)}. If a state touches a limit past which the flow is "
        f"undefined, such as a root's, give it `saturate = true`.",
        region,
    )


def too_noisy(region: Boxes | None = None) -> Undecided:
    return Undecided(
        "From some state no action could be shown to work, however small the noise.",
        "Verify it with the noise removed, to see the state that fails.",
        region,
    )
