"""A claim, as conditions that are given and one to be shown."""

from collections.abc import Sequence

from safeagent.model import assumptions, document
from safeagent.model import graph as g
from safeagent.model.core import Claim, Core
from safeagent.model.errors import ModelError, suggest
from safeagent.model.graph import Expr
from safeagent.model.operators import Operators
from safeagent.model.reader import ANYTHING, Reader


def lower_claim(
    read: Reader, core: Core, operators: Operators, assumed: Sequence[Expr], number: int, claim: document.Claim
) -> Claim:
    name = claim.name or f"claim {number}"
    key = f"claims.{claim.name or number}"
    terms = [read.predicate(f"{key}.given", text, ANYTHING) for text in claim.given]
    show = read.predicate(f"{key}.show", claim.show, ANYTHING)
    # A condition that is undefined excuses nothing: there the claim must be shown, and cannot be.
    given = [g.implies(term.defined, term.value) for term in terms]
    defined, value = g.all_of(*(term.defined for term in (*terms, show))), show.value
    menu = {action.name: action for action in core.actions}
    if claim.action is not None:
        if claim.action not in menu:
            raise ModelError(f"{key}.action: there is no action {claim.action}. {suggest(claim.action, menu)}")
        of_inputs = assumptions.reading(assumed, {u.symbol for u in core.inputs})  # A law may pass the limits.
        parts = [*given, g.all_of(defined, *of_inputs), value]
        (*closed, defined, value), lawful = operators.under(menu[claim.action], parts)
        given = [new if new is old else g.implies(lawful, new) for old, new in zip(given, closed, strict=True)]
        defined = g.all_of(lawful, defined)
    elif core.inputs and operators.inputs_in([*given, defined, value]):
        raise ModelError(f'{key}: this depends on an input. Say which law sets it, with action = "...".')
    if core.setpoints:
        reads = {x.data[0] for x in g.variables(*given, defined, value)}
        if any(reads.intersection(setpoint.states) for setpoint in core.setpoints):
            given += [setpoint.when for setpoint in core.setpoints]
    later = operators.later_variables([*given, defined, value]) if core.time == "step" else ()
    return Claim(name, tuple(given), g.all_of(defined, value), defined, claim.action, later)
