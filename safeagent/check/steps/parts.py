"""Prove a conjunction part by part, each from only the givens that it needs, and parts that are alike only once."""

from collections.abc import Iterator, Sequence

import numpy as np

from safeagent.certificate.pointwise import Proof
from safeagent.check.jobs import require
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.matrices import rotated
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.graph import Expr


def read_by(roots: Sequence[Expr], variables: Sequence[Variable]) -> tuple[Variable, ...]:
    read = set(g.variables(*roots))
    return tuple(v for v in variables if v.symbol in read)


def generalised(ob: Obligation, show: Expr, givens: Sequence[int]) -> Obligation:
    """`show` from only these givens of `ob`, which asks no less. The variables that it reads are named by place."""
    require(all(0 <= k < len(ob.given) for k in givens), "a part names a given that does not exist")
    roots = [*(ob.given[k] for k in givens), show]
    variables = read_by(roots, ob.variables)
    plain = tuple(Variable(f"variable {k}", v.low, v.high, v.integer) for k, v in enumerate(variables))
    *given, show = g.substitute(roots, {old.symbol: new.symbol for old, new in zip(variables, plain, strict=True)})
    return Obligation(plain, tuple(given), show)


def in_axes(ob: Obligation, axes: np.ndarray | None) -> Obligation:
    """`ob` for all z = axes @ x in a box that holds the image of the ranges, which asks no less."""
    if axes is None:
        return ob
    variables, back = rotated(ob.variables, axes)
    roots = g.substitute([*ob.given, ob.show], back)
    return Obligation(read_by(roots, variables), tuple(roots[:-1]), roots[-1])


def distinct_parts(ob: Obligation, proof: Proof) -> Iterator[tuple[Obligation, Proof | None]]:
    """What is left to prove of `ob`, with its evidence. A part that is identical to an earlier one needs none."""
    shows, seen = g.conjuncts(ob.show), set()
    require(len(proof.parts) == len(shows), "the parts do not match what is to be shown")
    for show, part in zip(shows, proof.parts, strict=True):
        if (general := generalised(ob, show, part.givens)) not in seen:
            seen.add(general)
            yield in_axes(general, part.axes), part.inner
