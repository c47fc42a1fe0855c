"""Exact steps, chiefly for a claim that is true with no margin. Each gives obligations that imply the first."""

import math
from collections.abc import Sequence
from fractions import Fraction

from safeagent.certificate import Proof
from safeagent.certificate.pointwise import Factors, Substitution
from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation, obligation
from safeagent.check.steps.positivity import degree_of
from safeagent.model import algebra
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import FALSE, TRUE, ZERO, Expr

MOST_EXPONENT = 60


def _by_signs(op: str, evidence: Factors) -> Expr:
    """A condition that implies gap <= 0 ("le") or gap < 0 ("lt"): an odd number of its factors are negative.

    One with an even exponent does not count. No factor of the denominator may be zero and, for "lt", no factor at all.
    """
    gap, *factors = evidence.expressions
    pairs = list(zip(factors, evidence.exponents, strict=True))
    require(all(0 < abs(power) <= MOST_EXPONENT for _, power in pairs), "an exponent is out of range")
    top, bottom = (math.prod((f ** abs(n) for f, n in pairs if n * sign > 0), start=g.ONE) for sign in (1, -1))
    identical = algebra.defined_with([gap], factors) and algebra.identical(gap * bottom - top, ZERO)
    require(identical, "the factors do not multiply to the gap")
    negative, positive = FALSE, TRUE  # Of the product so far.
    for factor, power in pairs:
        below, above = (g.atom(op if power > 0 else "lt", side) for side in (factor, -factor))
        if power % 2 == 0:
            below, above = FALSE, TRUE if op == "le" and power > 0 else g.any_of(below, above)
        negative, positive = (
            g.any_of(g.all_of(negative, above), g.all_of(positive, below)),
            g.any_of(g.all_of(positive, above), g.all_of(negative, below)),
        )
    return negative


def by_factors(ob: Obligation, evidence: Sequence[Factors]) -> Obligation:
    """Predicates have no negation, so it is enough to show one in which some comparisons are stronger."""
    factored = {each.expressions[0]: each for each in evidence}

    def visit(node: Expr, args: list[Expr]) -> Expr:
        if g.is_atom(node):
            return _by_signs(node.op, factored[node.args[0]]) if node.args[0] in factored else node
        return g.build(node.op, None, args)

    return obligation(ob.variables, ob.given, g.fold([ob.show], visit, g.is_atom)[0])


def _as_power(node: Expr, t: Expr) -> tuple[Fraction, int] | None:
    """(c, k), if the node is c t**k."""
    offset, weights = g.terms(node)
    if offset or len(weights) != 1:
        return None
    ((term, c),) = weights.items()
    return (c, 1) if term is t else (c, term.data) if term.op == "pow" and term.args[0] is t else None


def _for_positive(t: Expr, node: Expr, args: list[Expr]) -> Expr:
    """The node with these arguments, where t > 0: the sign, the size and the roots of c t**k are then plain."""
    node = node if tuple(args) == node.args else g.build(node.op, node.data, args)
    if node.op == "exp":  # A fractional power is written exp(r log(base)).
        offset, weights = g.terms(node.args[0])
        (term, r), *others = weights.items() or [(ZERO, Fraction(0))]
        power = _as_power(term.args[0], t) if term.op == "log" and not (offset or others) else None
        if power and power[0] > 0 and (r * power[1]).denominator == 1:
            return g.call("exp", r * g.call("log", g.const(power[0]))) * t ** int(r * power[1])
    if node.op not in ("le", "lt", "abs", "sqrt") or (power := _as_power(node.args[0], t)) is None:
        return node
    c, k = power
    if node.op == "sqrt":
        return g.call("sqrt", g.const(c)) * t ** (k // 2) if c > 0 and k % 2 == 0 else node
    return abs(c) * t**k if node.op == "abs" else TRUE if c < 0 else FALSE


def _highest_root(base: Expr, variables: tuple[Variable, ...], exponent: int) -> Expr | None:
    """A number whose power is at least |base| throughout the ranges, if there is one."""
    offset, weights = g.terms(base)
    sizes = {v.symbol: max(map(abs, v.box)) for v in variables}
    if not all(math.isfinite(sizes[x]) for x in weights):
        return None
    root, most = Fraction(1), abs(offset) + sum(abs(weight) * Fraction(sizes[x]) for x, weight in weights.items())
    while root**exponent < most:
        root *= 2
    return g.const(root)


def by_substitution(ob: Obligation, evidence: Substitution) -> list[Obligation]:
    """A linear `base` is t**n or -t**n for some t > 0, or it is 0. In each case, one of its variables is put in t."""
    (base,), exponent = evidence.base, evidence.exponent
    weights = g.terms(base)[1]
    require(all(term.op == "var" for term in weights) and 0 < exponent <= MOST_EXPONENT, "the base is not linear")
    x = {v.name: v for v in ob.variables}[evidence.variable]
    t = Variable(f"root for {x.name}", ZERO, _highest_root(base, ob.variables, exponent))
    require(not x.integer and all(v.name != t.name for v in ob.variables), "that variable cannot be replaced")
    variables, cases = (*(v for v in ob.variables if v is not x), t), []
    for sign in (1, -1, 0):
        value = x.symbol + (sign * t.symbol**exponent - base) * (1 / weights[x.symbol])
        parts = g.substitute([*ob.given, x.contains(), ob.show], {x.symbol: value})
        *given, show = g.fold(parts, lambda node, args: _for_positive(t.symbol, node, args))
        cases.append(obligation(variables, [*given, g.lt(-t.symbol) if sign else TRUE], show))
    return cases


def by_cut(ob: Obligation, cut: Expr) -> list[Obligation]:
    """A polynomial has a value everywhere, which is either above zero or not."""
    require(degree_of(cut) < math.inf, "the cut is no polynomial")
    return [ob._replace(given=(*ob.given, side)) for side in (g.le(cut), g.lt(-cut))]


def reduced(ob: Obligation, proof: Proof) -> list[Obligation]:
    """What the `cases` of the proof must show.

    A variable that `ob` lacks is refused: each case could give its name to a new variable, with a different meaning.
    """
    read = g.variables(*proof.cut, *(proof.substitution.base if proof.substitution else ()))
    require({v.symbol for v in ob.variables}.issuperset(read), "the cases depend on an unknown variable")
    if proof.cut:
        return by_cut(ob, proof.cut[0])
    return [by_factors(ob, proof.factors)] if proof.substitution is None else by_substitution(ob, proof.substitution)
