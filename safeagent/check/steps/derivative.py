"""The checker's own derivative, so that a slip in the prover's cannot reach a proof."""

from collections.abc import Mapping

from safeagent.model import graph as g
from safeagent.model.graph import ZERO, Expr


def derivative(function: Expr, direction: Mapping[Expr, Expr]) -> Expr:
    """The one-sided derivative of `function` in `direction`."""

    def visit(f: Expr, d: list[Expr]) -> Expr:
        if f.op in g.PREDICATES or f.op == "floor" or not any(rate is not ZERO for rate in d):
            return direction.get(f, ZERO)
        x, y = f.args[0], f.args[-1]
        rules = {
            "sum": lambda: g.total(zip(f.data[1], d, strict=True)),
            "mul": lambda: d[0] * y + x * d[1],
            "pow": lambda: x ** (f.data - 1) * d[0] * f.data,
            "inv": lambda: -(f**2) * d[0],
            "sqrt": lambda: d[0] / f / 2,
            "exp": lambda: f * d[0],
            "log": lambda: d[0] / x,
            "sin": lambda: g.call("cos", x) * d[0],
            "cos": lambda: -g.call("sin", x) * d[0],
            "tanh": lambda: (1 - f**2) * d[0],
            "atan": lambda: d[0] / (1 + x**2),
            "asin": lambda: d[0] / g.call("sqrt", 1 - x**2),
            "erf": lambda: 2 * g.call("inv", g.call("sqrt", g.PI)) * g.call("exp", -(x**2)) * d[0],
            "abs": lambda: g.ite(g.lt(x), -d[0], g.ite(g.lt(ZERO, x), d[0], g.call("abs", d[0]))),
            "min": lambda: g.ite(g.lt(x, y), d[0], g.ite(g.lt(y, x), d[1], g.extreme("min", *d))),
            "max": lambda: g.ite(g.lt(y, x), d[0], g.ite(g.lt(x, y), d[1], g.extreme("max", *d))),
            "ite": lambda: g.ite(x, d[1], d[2]),
        }
        return rules[f.op]()

    return g.fold([function], visit)[0]
