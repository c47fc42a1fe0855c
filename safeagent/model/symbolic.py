"""sympy as a front end: its objects into the text of a document, and the graph back into sympy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from safeagent.model import graph as g
from safeagent.model.errors import ModelError
from safeagent.model.functions import BUILT_IN

_NAMES = {"Abs": "abs", "Min": "min", "Max": "max", "ceiling": "ceil"}
_JOINED = {sp.Add: " + ", sp.Mul: " * ", sp.Pow: " ** ", sp.Mod: " % ", sp.And: " and ", sp.Or: " or "}
_ATOMS = {sp.pi: "acos(-1)", sp.E: "exp(1)", sp.oo: "inf", -sp.oo: "-inf", sp.true: "True", sp.false: "False"}
_REWRITTEN = (sp.sinh, sp.cosh, sp.sec, sp.csc, sp.cot, sp.Heaviside)
_INLINE = 200  # A longer text that is used twice becomes a definition.


class Writer:
    """Writes sympy expressions as text. Long shared parts are collected in `definitions`."""

    def __init__(self, taken: set[str]) -> None:
        self.definitions: dict[str, str] = {}
        self._taken = taken
        self._texts: dict[Any, str] = {}
        self._uses: Counter[Any] = Counter()

    def text(self, expression: Any) -> str:
        stack = [expression]
        while stack:
            self._uses[part := stack.pop()] += 1
            stack += part.args if self._uses[part] == 1 else ()
        text = self._write(expression)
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
            return str(e.name)
        if e.is_Float or e.is_Rational:
            text = repr(float(e)) if e.is_Float and e._prec <= 53 else str(e)
            return f"({text})" if e < 0 or "/" in text else text
        if e in _ATOMS:
            return "pi" if e is sp.pi and "pi" not in self._taken else _ATOMS[e]
        if isinstance(e, _REWRITTEN):
            return self._write(
                e.rewrite(
                    sp.Piecewise if e.func is sp.Heaviside else sp.exp if e.func in (sp.sinh, sp.cosh) else "sincos"
                )
            )
        if isinstance(e, sp.Piecewise):
            text = "0 / 0"  # Undefined where no piece applies.
            for value, test in reversed(e.args):
                text = (
                    self._write(value)
                    if test == sp.true
                    else f"{self._write(value)} if {self._write(test)} else {text}"
                )
            return f"({text})"
        args = [self._write(arg) for arg in e.args] if not isinstance(e, sp.Derivative) else []
        if e.func in _JOINED or e.is_Relational:
            return f"({(_JOINED.get(e.func) or f' {e.rel_op} ').join(args)})"
        if isinstance(e, sp.Not | sp.Implies | sp.ITE):
            forms = {sp.Not: "(not {})", sp.Implies: "(not {} or {})", sp.ITE: "({1} if {0} else {2})"}
            return forms[e.func].format(*args)
        name = _NAMES.get(e.func.__name__, e.func.__name__)
        if name in BUILT_IN or isinstance(e, AppliedUndef):
            return f"{name}({', '.join(args)})"
        raise ModelError(f"sympy's {name} is not supported. Use {', '.join(sorted(BUILT_IN))} or Piecewise.")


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
