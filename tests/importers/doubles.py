"""Expressions and networks evaluated by numpy, at many points at once."""

from functools import reduce

import numpy as np
from scipy.special import erf

from safeagent.model import graph as g
from safeagent.model.functions import Term

_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "abs", "floor")},
    "inv": np.reciprocal,
    "atan": np.arctan,
    "asin": np.arcsin,
    "erf": erf,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "ite": np.where,
    "le": lambda gap: gap <= 0,
    "lt": lambda gap: gap < 0,
    "and": lambda *parts: reduce(np.logical_and, parts, True),
    "or": lambda *parts: reduce(np.logical_or, parts, False),
    "pi": lambda: np.pi,
}


def evaluate(roots, variables, points):
    """A column for each of `roots`, where `variables` have the values in each row of `points`."""
    points = np.asarray(points, float)
    columns = dict(zip(variables, points.T, strict=True))

    def visit(node, args):
        if node.op in ("var", "const"):
            return columns[node] if node.op == "var" else np.float64(node.data)
        if node.op == "sum":
            offset, weights = node.data
            return sum((float(weight) * arg for weight, arg in zip(weights, args, strict=True)), float(offset))
        return args[0] ** node.data if node.op == "pow" else _FUNCTIONS[node.op](*args)

    with np.errstate(all="ignore"):
        return np.column_stack([np.broadcast_to(value, len(points)) for value in g.fold(roots, visit)])


def network_values(network, points, outputs=None):
    """The network's outputs as the prover reads them, with NaN where they are undefined."""
    variables = [g.var(f"x{k}") for k in range(network.inputs)]
    evaluation = network.at([Term(variable) for variable in variables])
    terms = [evaluation.output(k) for k in outputs or range(network.outputs)]
    values, defined = np.hsplit(
        evaluate([*(t.value for t in terms), *(t.defined for t in terms)], variables, points), 2
    )
    return np.where(defined, values, np.nan)
