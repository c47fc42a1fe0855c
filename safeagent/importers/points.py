"""Expressions at many points, without compiling them."""

from collections.abc import Sequence

import numpy as np

from safeagent.model.formulation import Formulation
from safeagent.model.functions import Term
from safeagent.model.graph import Expr
from safeagent.numeric.enclose import enclose, record


def read_terms(formulation: Formulation, key: str, texts: Sequence[str]) -> list[Term]:
    reader = formulation.reader()
    return [reader.number(key, text, frozenset({"state", "input"})) for text in texts]


def enclosed(expressions: Sequence[Expr], formulation: Formulation, points: np.ndarray) -> tuple[np.ndarray, ...]:
    """Lower and upper bounds at each row of states and inputs. A condition surely holds where its lower bound is 1."""
    variables = [x.symbol for x in (*formulation.core.states, *formulation.core.inputs)]
    points = np.ascontiguousarray(points, float)
    bounds = enclose(record(list(expressions), variables), points, points)
    return bounds.low.T, bounds.high.T
