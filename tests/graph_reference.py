"""An independent reading of the expression graph in mpmath, and random expressions to try it on."""

import mpmath as mp

from safeagent.model import graph as g

_PLAIN = {"sin": mp.sin, "cos": mp.cos, "tanh": mp.tanh, "atan": mp.atan, "abs": abs, "floor": mp.floor, "exp": mp.exp}
_PLAIN |= {"erf": mp.erf}


def _number(ratio):
    return mp.mpf(ratio.numerator) / ratio.denominator


def value(node, point, digits=120):
    """The value at `point`, a dict of numbers by symbol. NaN where it is undefined."""

    def visit(n, a):
        if n.op in ("le", "lt"):
            return a[0] <= 0 if n.op == "le" else a[0] < 0
        if n.op in ("and", "or"):
            return all(a) if n.op == "and" else any(a)
        if n.op == "ite":
            return a[1] if a[0] else a[2]
        if any(mp.isnan(x) or (n.op in ("exp", "sin", "cos", "tanh", "floor") and abs(x) > 1e309) for x in a):
            return mp.nan
        if n.op in _PLAIN:
            return _PLAIN[n.op](a[0])
        return {
            "var": lambda: _number(point[n]) if hasattr(point[n], "numerator") else mp.mpf(point[n]),
            "const": lambda: _number(n.data),
            "pi": lambda: +mp.pi,
            "sum": lambda: _number(n.data[0]) + mp.fsum(_number(w) * x for w, x in zip(n.data[1], a, strict=True)),
            "mul": lambda: a[0] * a[1],
            "pow": lambda: a[0] ** n.data,
            "min": lambda: min(a),
            "max": lambda: max(a),
            "inv": lambda: 1 / a[0] if a[0] else mp.nan,
            "sqrt": lambda: mp.sqrt(a[0]) if a[0] >= 0 else mp.nan,
            "log": lambda: mp.log(a[0]) if a[0] > 0 else mp.nan,
            "asin": lambda: mp.asin(a[0]) if abs(a[0]) <= 1 else mp.nan,
        }[n.op]()

    with mp.workdps(digits):
        return g.fold([node], visit)[0]


ALGEBRAIC = ["({} + {})", "({} - {})", "({} * {})", "({})**2", "({})**3", "abs({})", "min({}, {})", "max({}, {})"]
ALGEBRAIC += ["({} / (1 + ({})**2))", "({} if {} < {} else {})"]
TRANSCENDENTAL = ["sin({})", "cos({})", "tanh({})", "atan({})", "exp(-({})**2)", "sqrt(abs({}))", "log(1 + abs({}))"]


def random_text(rng, forms, depth, names=("x", "y")):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(names) if rng.random() < 0.7 else f"({rng.randint(-30, 30) / 10})"
    form = rng.choice(forms)
    return form.format(*(random_text(rng, forms, depth - 1, names) for _ in range(form.count("{}"))))
