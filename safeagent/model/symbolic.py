"""sympy as a front end: its objects into the text of a document, and the graph back into sympy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.errors import ModelError
from safeagent.model.functions import BUILT_IN

_NAMES = {"Abs": "abs", "Min": "min", "Max": "max", "ceiling": "ceil"}
_JOINED = {sp.Add: " + ", sp.Mul: " * ", sp.Pow: " ** ", sp.Mod: " % ", sp.And: " and ", sp.Or: " or "}
_ATOMS = {sp.pi: "acos(-1)", sp.E: "exp(1)", sp.oo: "inf", -sp.oo: "-inf", sp.true: "True", sp.false: "False"}
_FORMS = {
    sp.Not: "(not {0})",
    sp.Implies: "(not {0} or {1})",
    sp.ITE: "({1} if {0} else {2})",
    sp.Heaviside: "(0 if {0} < 0 else 1 if {0} > 0 else {1})",
    sp.sinh: "((exp({0}) - exp(-{0})) / 2)",
    sp.cosh: "((exp({0}) + exp(-{0})) / 2)",
    sp.sec: "(1 / cos({0}))",
    sp.csc: "(1 / sin({0}))",
    sp.cot: "(cos({0}) / sin({0}))",
    sp.frac: "({0} % 1)",
    # sympy brings these in where it cannot see that a value is real. Every value that is defined here is.
    sp.re: "(+{0})",
    sp.im: "(0 * {0})",
    sp.conjugate: "(+{0})",
}
_INLINE = 200  # A longer text that is used twice becomes a definition.


class Writer:
    """Writes sympy expressions as text. Long shared parts are collected in `definitions`."""

    def __init__(self, taken: set[str]) -> None:
        self.definitions: dict[str, str] = {}
        self.symbols: set[Any] = set()
        self._taken = taken
        self._texts: dict[Any, str] = {}
        self._uses: Counter[Any] = Counter()

    def text(self, expression: Any) -> str:
        if isinstance(expression, sp.MatrixBase | sp.MatrixExpr):
            if expression.shape != (1, 1):
                raise ModelError(f"expected one expression, and got a matrix of shape {expression.shape}.")
            expression = expression[0, 0]
        stack = [expression]
        while stack:
            self._uses[part := stack.pop()] += 1
            stack += part.args if self._uses[part] == 1 else ()
        try:
            text = self._write(expression)
        except RecursionError:
            raise ModelError("the expression is nested too deeply. Name its parts under define.") from None
        return text[1:-1] if text.startswith("(") else text

    def _write(self, e: Any) -> str:
        """The text of `e`: a name, a number, a call, or something in one pair of brackets."""
        if e not in self._texts:
            self._texts[e] = self._spell(e)
        if len(self._texts[e]) > _INLINE and self._uses[e] > 1:
            number = len(self.definitions)
            while (name := f"_part{number}") in self._taken or name in self.definitions:
                number += 1
            self.definitions[name], self._texts[e] = self._texts[e], name
        return self._texts[e]

    def _spell(self, e: Any) -> str:
        if e.is_Symbol or (isinstance(e, AppliedUndef) and e.args == (sp.Symbol("t"),)):
            if not str(e.name).isidentifier():
                raise ModelError(f"the symbol {e.name!r} needs a plain name: letters, digits and underscores.")
            self.symbols.add(e)
            return str(e.name)
        if e.is_Float or e.is_Rational:
            double = e.is_Float and e._prec <= 53 and sp.Float(float(e), precision=e._prec) == e
            text = repr(float(e)) if double else str(e)
            return f"({text})" if e < 0 or "/" in text else text
        if e in _ATOMS:
            return "pi" if e is sp.pi and "pi" not in self._taken else _ATOMS[e]
        if isinstance(e, sp.Derivative):
            raise ModelError(f"{e} is not a name. Declare the velocity as a state, or use from_mechanics.")
        if isinstance(e, sp.Piecewise):
            text = "0 / 0"  # Undefined where no piece applies.
            for value, test in reversed(e.args):
                text = (
                    self._write(value)
                    if test == sp.true
                    else f"{self._write(value)} if {self._write(test)} else {text}"
                )
            return f"({text})"
        args = [self._write(arg) for arg in e.args]
        if e.func in _JOINED or e.is_Relational:
            return f"({(_JOINED.get(e.func) or f' {e.rel_op} ').join(args)})"
        if e.func in _FORMS:
            return _FORMS[e.func].format(*args)
        name = _NAMES.get(e.func.__name__, e.func.__name__)
        if name in BUILT_IN or isinstance(e, AppliedUndef):
            return f"{name}({', '.join(args)})"
        raise ModelError(f"sympy's {name} is not supported. Use {', '.join(sorted(BUILT_IN))} or Piecewise.")


def require_assumptions(symbols: set[Any], core: Core) -> None:
    """sympy has already used what a symbol assumes, as in Abs(x) = x, so that must hold on the whole of its range."""
    declared = {x.name: x for x in (*core.states, *core.inputs, *core.disturbances, *core.noises)}
    declared |= {name: Variable(name, c, c, c.integer) for name, c in core.definitions.items() if c.constant}
    for symbol in sorted(symbols, key=str):
        if (variable := declared.get(symbol.name)) is None:
            continue
        low, high = variable.box
        true = {"positive": low > 0, "negative": high < 0, "nonnegative": low >= 0, "nonpositive": high <= 0}
        true |= {"nonzero": low > 0 or high < 0, "integer": variable.integer}
        if false := [fact for fact, holds in true.items() if not holds and getattr(symbol, f"is_{fact}")]:
            raise ModelError(
                f"the symbol {symbol.name} is assumed {false[0]}, which does not hold on all of [{low:g}, {high:g}], "
                f"and sympy may have simplified with that. Make it with real=True alone, or change its range."
            )


def to_sympy(node: g.Expr, names: Mapping[g.Expr, str] | None = None) -> Any:
    """`node` as a sympy expression in real symbols. Parts listed in `names` become symbols of that name."""
    names = {part: name for part, name in (names or {}).items() if part is not node}

    def visit(part: g.Expr, args: Sequence[Any]) -> Any:
        if part in names or part.op == "var":
            return sp.Symbol(names.get(part) or part.data[0], real=True)
        match part.op:
            case "const":
                return sp.Rational(part.data)
            case "sum":
                return sp.Add(part.data[0], *(sp.Rational(w) * x for w, x in zip(part.data[1], args, strict=True)))
            case "pow" | "inv":
                return args[0] ** (part.data or -1)
            case "ite":
                return sp.Piecewise((args[1], args[0]), (args[2], True))
            case "le" | "lt":
                return args[0] <= 0 if part.op == "le" else args[0] < 0
            case "pi":
                return sp.pi
        return getattr(sp, part.op.title() if part.op in ("mul", "abs", "min", "max", "and", "or") else part.op)(*args)

    return g.fold([node], visit, names.__contains__)[0]
