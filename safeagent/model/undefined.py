"""Which operation, as the user wrote it, has no value at a point."""

from collections.abc import Mapping
from fractions import Fraction

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.graph import Expr
from safeagent.model.reader import Reader

_ODD_ROOT = " A negative number has no fractional power. For an odd root, write sign(x) * abs(x)**(1/3), or cbrt(x)."


def why_undefined(
    core: Core, read: Reader, point: Mapping[str, Fraction], action: str | None, claim: str | None
) -> str | None:
    """A sentence that names the key and the operation, or None if all that can be evaluated there is defined."""
    keys = ["flow.", "step.", "reset.", "task.lyapunov", "task.candidates.", "task.distance"]
    for number, each in enumerate(read.doc.claims, 1):
        if claim == (each.name or f"claim {number}"):
            keys, action = [f"claims.{each.name or number}."], each.action
    chosen = [each for each in core.actions if each.name == action]
    keys += [f"actions.{each.name}." for each in chosen]

    def is_false(predicate: Expr) -> bool:
        predicate = core.closed(chosen[0], [predicate])[0] if chosen else predicate
        values = {x: point.get(x.data[0]) for x in g.variables(predicate)}
        known = {x: Fraction(value) for x, value in values.items() if value is not None}
        return len(known) == len(values) and exact.holds(predicate, known) is False

    def failing(predicate: Expr) -> set[Expr]:
        """The comparisons for want of which `predicate` is false."""
        parts = g.order([predicate], lambda part: g.is_atom(part) or not is_false(part))
        return {part for part in parts if not part.args or g.is_atom(part) if is_false(part)}

    for key, defined in read.partial:
        if key.startswith(tuple(keys)) and (causes := failing(defined)):
            for condition, (text, fractional_power) in read.scope.domains.items():
                if (own := failing(condition)) and own <= causes:
                    return f"In {key}, {text:.80} is undefined here.{_ODD_ROOT if fractional_power else ''}"
    return None
