"""How a tube chooses among the actions: one throughout, or at each sample the one that `when` offers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from safeagent.check.jobs import require
from safeagent.model import graph as g
from safeagent.model.core import Action, Core, Variable
from safeagent.model.graph import FALSE, TRUE, Expr

_MOST_COMPARISONS = 12  # In guards that are shown to leave no gap by their form alone.


class Policy(NamedTuple):
    """A choice of actions, as one law. Where the choice is left open, it reads `picks`, which may take any value."""

    action: Action
    picks: tuple[Variable, ...] = ()

    def with_picks(self, core: Core) -> Core:
        """The model, with those as its last noises."""
        return replace(core, noises=(*core.noises, *self.picks))


def by_guards(core: Core) -> int:
    """The number, after those of the menu, of the policy that follows `when`."""
    return len(core.actions)


def numbers_of_policies(core: Core) -> list[int]:
    """Those under which a safe run proves the task. The choice is made anew at each sample only if actions last one."""
    single, guards = list(range(len(core.actions))), [action.when for action in core.actions]
    switching = [by_guards(core)] if len(single) > 1 and core.samples == 1 and core.time != "continuous" else []
    if core.tasks[0].require == "all" and len(single) > 1:
        return switching
    return single if guards[0] is TRUE else [*switching, *single]


def _excludes_a_gap(a: Expr, b: Expr) -> bool:
    """Whether one of two comparisons always holds, as of x < 0 and x >= 0."""
    overlap = -(a.args[0] + b.args[0])
    return overlap.op == "const" and (overlap.data > 0 or (overlap.data == 0 and "le" in (a.op, b.op)))


def _always_holds(predicate: Expr) -> bool:
    """By cases. No set that lies across a switch could show it."""
    atoms = g.atoms(predicate)
    if not 0 < len(atoms) <= _MOST_COMPARISONS:
        return predicate is TRUE
    otherwise = {atoms[0]: FALSE} | {other: TRUE for other in atoms[1:] if _excludes_a_gap(atoms[0], other)}
    return all(_always_holds(g.substitute([predicate], case)[0]) for case in (otherwise, {atoms[0]: TRUE}))


def first_of(name: str, actions: Sequence[Action], tests: Sequence[Expr], when: Expr) -> Action:
    """The law of the first action whose test holds, or else of the last action."""
    law, defined = actions[-1].law, actions[-1].defined
    for action, test in zip(actions[-2::-1], tests[-2::-1], strict=True):
        law = tuple(g.ite(test, own, other) for own, other in zip(action.law, law, strict=True))
        defined = g.ite(test, action.defined, defined)
    return Action(name, law, when, defined)


def policy_of(core: Core, number: int) -> Policy:
    """By the guards, it is the first action that is offered. Under require = "all" it is any that is."""
    if number != by_guards(core) or number not in numbers_of_policies(core):
        require(0 <= number < len(core.actions), "the tube follows no action of the menu")
        return Policy(core.actions[number])
    guards = [action.when for action in core.actions]
    some = TRUE if _always_holds(g.any_of(*guards)) else g.any_of(*guards)
    if core.tasks[0].require == "some":
        return Policy(first_of("the first action that is offered", core.actions, guards, some))
    picks = tuple(Variable(f"the choice of {action.name}", -g.ONE, g.ONE) for action in core.actions)
    tests = [
        g.all_of(guard, g.any_of(g.lt(pick.symbol), g.negate(g.any_of(*guards[k + 1 :]))))
        for k, (guard, pick) in enumerate(zip(guards, picks, strict=True))
    ]
    return Policy(first_of("every action that is offered", core.actions, tests, some), picks[:-1])
