"""An action in better coordinates: those in which its law switches along the axes, or those of L.

Pieces of a set that meet are merged into their box, which forgets on which side of an oblique switch they lay. A law
that slides along such a switch does that at every sample. So where a gap is a * (x + rest), and `rest` does not read
the state x, the flow may follow x + rest in place of x. This is one to one, whatever `rest` is.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from safeagent.check.rules.program import Program, Stage
from safeagent.model import algebra, calculus
from safeagent.model import graph as g
from safeagent.model.branches import Branch
from safeagent.model.core import Core
from safeagent.model.graph import TRUE, ZERO, Expr

# The fields of a `Program` that are single expressions in the states.
_PLAIN = ("along", "stays", "allowed", "after", "goal", "in_range", "remainder", "lyapunov", "interrupts")


def sheared(core: Core, plan: Program, derivative: calculus.Derivative = calculus.derivative) -> Program:
    """`plan`, with a state given up for each oblique switch of its law, as far as they go. Driven states go first."""
    inputs = {u.symbol for u in core.inputs}
    free = [k for k, state in enumerate(core.states) if not state.integer]
    free.sort(key=lambda k: inputs.isdisjoint(g.variables(core.dynamics[k])))
    while choice := _oblique(core, plan, free):
        free.remove(choice[0])
        plan = _shifted(core.symbols, plan, *choice, derivative)
    return plan


def along_axes(
    core: Core, plan: Program, axes: Sequence[Sequence[float]], back: Mapping[Expr, Expr],
    derivative: calculus.Derivative,
) -> Program:  # fmt: skip
    """`plan` from boxes of axes @ state, of which `back` gives the states. Triangular axes are followed to scale.

    In its own axes a quadratic L is enclosed far better than its rate, so its change is read from its two values.
    """
    for k, row in enumerate(axes):
        later = zip(row[k + 1 :], core.symbols[k + 1 :], strict=True)
        rest = g.total((Fraction(weight) / Fraction(row[k] or 1), x) for weight, x in later)
        plan = _shifted(core.symbols, plan, k, rest, derivative)
    L = algebra.expanded(plan.lyapunov)
    return plan._replace(
        entry=tuple(g.substitute(plan.entry, back)),
        field=plan.field and (*plan.field[:-1], ZERO),
        jump=plan.jump._replace(gain=ZERO),
        remainder=L,
        lyapunov=L,
        goal=g.with_gaps(plan.goal, algebra.expanded),
    )


def _oblique(core: Core, plan: Program, free: list[int]) -> tuple[int, Expr] | None:
    """A state among the free ones, and a `rest` that is defined and has one-sided derivatives everywhere."""
    gaps = list(dict.fromkeys(guard.args[0] for branch in plan.law.branches for guard in branch.guards))
    gaps = g.substitute(gaps, {w: ZERO for w in g.variables(*gaps) if w not in core.symbols})
    for gap in sorted(gaps, key=lambda gap: len(g.order([gap]))):  # Of a wrapped angle's turns, the plain one.
        weights = {term: weight for term, weight in g.terms(gap)[1].items() if not term.constant}
        for k in (k for k in free if core.symbols[k] in weights):
            x = core.symbols[k]
            rest = g.total((weight / weights[x], term) for term, weight in weights.items() if term is not x)
            regular = g.all_of(calculus.differentiable(rest), *calculus.off_poles([rest])) is TRUE
            if regular and not rest.constant and x not in g.variables(rest):
                return k, rest
    return None


def _shifted(symbols: Sequence[Expr], plan: Program, k: int, rest: Expr, derivative: calculus.Derivative) -> Program:
    """`plan`, where state k stands for what it did plus `rest`."""

    def anew(*expressions: Expr) -> tuple[Expr, ...]:
        return tuple(g.substitute(expressions, {symbols[k]: symbols[k] - rest}))

    def restated(stage: Stage) -> Stage:
        branches = tuple(Branch(anew(*branch.guards), anew(*branch.values)) for branch in stage.branches)
        return stage._replace(branches=branches, require=anew(stage.require)[0], gain=anew(stage.gain)[0])

    def shift(state: Sequence[Expr]) -> list[Expr]:
        (moved,) = g.substitute([rest], dict(zip(symbols, state, strict=True)))
        return [x + moved if i == k else x for i, x in enumerate(state)]

    # The new coordinate moves as the old one and `rest` do together, in a flow and in a jump.
    field, jump = list(plan.field), plan.jump
    if field:
        field[k] += derivative(rest, dict(zip(symbols, field, strict=False)))
    targets, branches = tuple(sorted({k, *jump.targets})), []
    for guards, values in jump.branches:
        new = dict(zip(jump.targets, values, strict=True))
        after = shift([new.get(i, x) for i, x in enumerate(symbols)])
        branches.append(Branch(guards, tuple(after[i] for i in targets)))
    return plan._replace(
        law=restated(plan.law),
        field=anew(*field),
        jump=restated(jump._replace(targets=targets, branches=tuple(branches))),
        entry=tuple(shift(plan.entry or symbols)),
        **dict(zip(_PLAIN, anew(*(getattr(plan, name) for name in _PLAIN)), strict=True)),  # type: ignore[arg-type]
    )
