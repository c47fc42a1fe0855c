"""A neural controller's choice among actions, written as the one feedback law of a formulation."""

from collections.abc import Mapping
from typing import Any

from safeagent.agents.neural.lookahead import PREFIX, plain_names, score
from safeagent.model.errors import ModelError
from safeagent.model.formulation import Formulation
from safeagent.model.graph import TRUE


def close_loop(question: Formulation, networks: Mapping[str, str], guard: float | None) -> Formulation:
    core, written, count = question.core, question.written, len(question.actions)
    if core.samples != 1 or core.time == "continuous":
        raise ModelError("a law chooses afresh at each sample, so it can stand only for actions of one sample.")
    if len(written.laws) < count or any(action.when is not TRUE for action in core.actions):
        raise ModelError("a law cannot stand for a choice among actions that have `when` or `descend`.")
    if taken := [name for name in (*written.definitions, *question.states) if name.startswith(PREFIX)]:
        raise ModelError(f"names that begin with {PREFIX} are the networks'. Rename {taken[0]}.")
    define: dict[str, Any] = dict(networks)

    def no_worse(a: int, b: int) -> str:
        by_score = f"{score(a)} <= {score(b)}"
        if guard is None:
            return by_score
        here, there = f"{PREFIX}after{a}", f"{PREFIX}after{b}"
        return f"(({by_score}) if {here} <= {PREFIX}guard and {there} <= {PREFIX}guard else {here} <= {there})"

    if guard is not None:
        define |= {f"{PREFIX}guard": guard} | _ends(question)
    law = {}
    for name in (u.name for u in core.inputs):
        *others, text = (f"({laws[name]})" for laws in written.laws.values())
        for a, choice in reversed(list(enumerate(others))):
            text = f"{choice} if {' and '.join(no_worse(a, b) for b in range(a + 1, count))} else {text}"
        law[name] = text
    actions = dict.fromkeys(question.actions) | {"controller": law}
    return question.replace(define=define, actions=actions, learning=None)


def _ends(question: Formulation) -> dict[str, Any]:
    """Definitions, as sympy expressions, of the true successor under each action and of L there."""
    from safeagent.model.symbolic import to_sympy

    core = question.core
    lyapunov = core.tasks[0].lyapunov if core.tasks else None
    if lyapunov is None or core.time != "step" or core.disturbances or core.noises:
        raise ModelError("a guard needs a Lyapunov function, and a [step] in which nothing is uncertain.")
    successor = core.at(core.at(core.dynamics, core.reset), core.settle)
    ends: dict[str, Any] = {}
    for a, action in enumerate(core.actions):
        names = {x: f"{PREFIX}true{a}_{name}" for x, name in zip(core.symbols, plain_names(core.states), strict=True)}
        ends |= dict(zip(names.values(), map(to_sympy, core.closed(action, successor)), strict=True))
        ends[f"{PREFIX}after{a}"] = to_sympy(lyapunov, names)
    return ends
