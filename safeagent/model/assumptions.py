"""[assume]: what sympy took for granted about a name when it simplified the expressions, as in Abs(x) = x.

Each fact must hold throughout the ranges. Some expressions are read outside them too: at a state that has left its
range, at a measurement, or at an input with its error. The lowering leaves those undefined where a fact fails.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from safeagent.model import exact
from safeagent.model import graph as g
from safeagent.model.calculus import nonnegative, nonzero, positive
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.functions import decide
from safeagent.model.graph import Expr


def _whole(x: Expr) -> Expr:
    return g.le(x, g.call("floor", x))


FACTS: dict[str, Callable[[Expr], Expr]] = {
    "positive": positive,
    "negative": lambda x: positive(-x),
    "nonnegative": nonnegative,
    "nonpositive": lambda x: nonnegative(-x),
    "nonzero": nonzero,
    "even": lambda x: _whole(x / 2),
    "odd": lambda x: _whole((x + 1) / 2),
    "integer": _whole,
}


def condition(facts: Iterable[str], value: Expr) -> Expr:
    return g.all_of(*(decide(FACTS[fact](value)) for fact in facts))


def require_known(name: str, facts: Iterable[str]) -> None:
    for fact in facts:
        if fact not in FACTS:
            raise ModelError(f"assume.{name}: there is no such fact as {fact:.80}. {suggest(fact, FACTS)}")


def on_ranges(name: str, fact: str, value: Expr, variables: Mapping[Expr, Variable]) -> Expr:
    """The condition that `fact` is true of `value`. Raises ModelError unless that is so throughout the ranges."""
    holds = condition([fact], value)
    if holds is g.TRUE:
        return holds
    if value in variables:
        low, high = variables[value].box
        signs = {"positive": low > 0, "negative": high < 0, "nonnegative": low >= 0, "nonpositive": high <= 0}
        true, doubt = (
            (signs | {"nonzero": low > 0 or high < 0}).get(fact),
            f"does not hold on all of [{low:g}, {high:g}]",
        )
    else:
        true = exact.holds_throughout(holds, {x: variables[x].box for x in g.variables(holds)})
        doubt = "is not true of its value" if value.constant else "cannot be seen to hold throughout the ranges"
    if not true:
        raise ModelError(
            f"the symbol {name} is assumed {fact}, which {doubt}, and sympy may have simplified with that. "
            f"Build the formulation again from a symbol with real=True alone, or change the range or the value."
        )
    return holds


def reading(conditions: Sequence[Expr], symbols: Collection[Expr]) -> list[Expr]:
    """Those of `conditions` that read any of `symbols`."""
    return [part for part in conditions if any(x in symbols for x in g.variables(part))]
