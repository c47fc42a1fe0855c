"""Why a counterexample fails, and what to try when nothing was decided."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from safeagent.check.refutation import Defeat
from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Task
from safeagent.model.formulation import Formulation
from safeagent.prove import wording
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.verdict import Boxes

Point = Mapping[g.Expr, Fraction]


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def bad_start(core: Core, task: Task, level: Fraction | None, point: Point) -> str:
    """Which of the conditions on a start fails at `point`."""
    for state in core.states:
        if exact.holds(state.contains(), point) is False:
            return f"This start is out of range: it needs {wording.box({state.name: state.box})}."
    if exact.holds(task.safe, point) is False:
        return "This start is unsafe."
    L = task.lyapunov or g.ZERO
    if exact.holds(task.defined, point) is False:
        return "The Lyapunov function is undefined at this start."
    value = exact.bounds(L, point)[0]
    return sentences(
        f"This start is above the level: L = {value:.7g}, and the level is {float(level or 0):.7g}.",
        'With no `start`, every safe state is one: try start = "L <= level".' * (task.starts is None),
    )


def _cause(core: Core, action: Action, defeat: Defeat, point: Point) -> str:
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
    causes = dict.fromkeys(_cause(core, *each) for each in defeats)
    moral = (
        "So this Lyapunov function and level fail. The system itself may still be safe."
        if task.lyapunov
        else "So this set cannot be kept. A smaller one may be."
    )
    return sentences(f"From this certified state, {told}.", *causes, moral)


def what_is_undefined(formulation: Formulation, found: Refutation, values: dict[str, Fraction]) -> str:
    """Sentences that name each operation that has no value at a counterexample, as the file spells it."""
    if not found.undefined:
        return ""
    places: list[tuple[str | None, dict[str, Fraction]]]
    places = [(action, values | more) for action, more in found.disturbances.items()] or [(found.action, values)]
    causes = (formulation.why_undefined(point, action, found.claim) for action, point in places)
    return sentences(*dict.fromkeys(cause or "" for cause in causes))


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
