"""sympy as a front end: its objects into the text of a document, and the graph back into sympy."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.matrices.expressions.matexpr import MatrixElement

from safeagent.model import graph as g
from safeagent.model.assumptions import FACTS
from safeagent.model.errors import ModelError
from safeagent.model.functions import BUILT_IN
from safeagent.model.syntax import spelling

_NAMES = {"Abs": "abs", "Min": "min", "Max": "max", "ceiling": "ceil", "Cbrt": "cbrt"}
_JOINED = {sp.Add: " + ", sp.Mul: " * ", sp.Pow: " ** ", sp.Mod: " % ", sp.And: " and ", sp.Or: " or "}
_ATOMS = {sp.pi: "acos(-1)", sp.E: "exp(1)", sp.oo: "inf", -sp.oo: "-inf", sp.true: "True", sp.false: "False"}
_FORMS = {
    sp.Not: "(not {0})",
    sp.Implies: "(not {0} or {1})",
    sp.ITE: "({1} if {0} else {2})",
    sp.Heaviside: "(0 if {0} < 0 else 1 if {0} > 0 else {1})",
    sp.erfc: "(1 - erf({0}))",
    sp.sec: "(1 / cos({0}))",
    sp.csc: "(1 / sin({0}))",
    sp.cot: "(cos({0}) / sin({0}))",
    sp.frac: "({0} % 1)",
    # sympy brings these in where it cannot see that a value is real. Every value that is defined here is.
    sp.re: "(+{0})",
    sp.im: "(0 * {0})",
    sp.conjugate: "(+{0})",
}
_TOTAL = (sp.sin, sp.cos, sp.exp, sp.tanh, sp.sinh, sp.cosh, sp.atan, sp.Abs, sp.sign, sp.floor, sp.ceiling)
_INLINE = 200  # A longer text that is used twice becomes a definition.


class Writer:
    """Writes sympy expressions as text. It collects long shared parts, and what the symbols were assumed to be.

    `taken` are the names in use, `functions` those of them that take arguments, and `shapes` those that are known.
    """

    def __init__(
        self, taken: set[str], functions: Collection[str] = (), shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        self.definitions: dict[str, str] = {}
        self.assumed: dict[str, list[str]] = {}
        self._taken, self._functions, self._shapes = set(taken), functions, shapes or {}
        self._symbols: dict[str, Any] = {}
        self._arguments: tuple[str, ...] = ()  # Of the definition that is being written.
        self._texts: dict[tuple[Any, tuple[str, ...]], str] = {}
        self._uses: Counter[Any] = Counter()

    def source(self, value: Any, arguments: tuple[str, ...] = (), column_as_vector: bool = False) -> str | list[Any]:
        """The text of an expression, or for a matrix its rows, in the body of a definition with these arguments."""
        if isinstance(value, sp.NDimArray):
            return [self.source(row, arguments) for row in value]
        if not isinstance(value, sp.MatrixBase | sp.MatrixExpr) or value.shape == (1, 1):
            return self.text(value, arguments)
        if not all(sp.sympify(size).is_Integer for size in value.shape):
            raise ModelError(f"a matrix needs numbers for its shape, and got {value.shape}.")
        rows = [[self.text(value[i, j], arguments) for j in range(value.shape[1])] for i in range(value.shape[0])]
        return [row[0] for row in rows] if column_as_vector and value.shape[1] == 1 else rows

    def text(self, expression: Any, arguments: tuple[str, ...] = ()) -> str:
        if isinstance(expression, sp.MatrixBase | sp.MatrixExpr):
            if expression.shape != (1, 1):
                raise ModelError(f"expected one expression, and got a matrix of shape {expression.shape}.")
            expression = expression[0, 0]
        stack = [expression]
        while stack:
            self._uses[part := stack.pop()] += 1
            stack += part.args if self._uses[part] == 1 else ()
        self._arguments = arguments
        try:
            text = self._write(expression)
        except RecursionError:
            raise ModelError("the expression is nested too deeply. Name its parts under define.") from None
        return text[1:-1] if text.startswith("(") else text

    def _write(self, e: Any) -> str:
        """The text of `e`: a name, a number, a call, or something in one pair of brackets."""
        if (key := (e, self._arguments)) not in self._texts:
            self._texts[key] = self._spell(e)
        if len(self._texts[key]) > _INLINE and self._uses[e] > 1:
            number = len(self.definitions)
            while (name := f"_part{number}") in self._taken:
                number += 1
            self._taken.add(name)
            call = f"{name}({', '.join(self._arguments)})" if self._arguments else name
            self.definitions[call], self._texts[key] = self._texts[key], call
        return self._texts[key]

    def _spell(self, e: Any) -> str:
        if isinstance(e, MatrixElement | sp.Indexed):
            return self._element(e)
        if e.is_Symbol or (isinstance(e, AppliedUndef) and e.args == (sp.Symbol("t"),)):
            return self._name(e)
        if e.is_Float or e.is_Rational:
            double = e.is_Float and e._prec <= 53 and sp.Float(float(e), precision=e._prec) == e
            text = repr(float(e)) if double else str(e)
            return f"({text})" if e < 0 or "/" in text else text
        if e in _ATOMS:
            free = e is sp.pi and "pi" not in self._taken and "pi" not in self._arguments
            return "pi" if free else self._built_in(_ATOMS[e])
        if isinstance(e, sp.Derivative):
            raise ModelError(f"{e} is not a name. Declare the velocity as a state, or use from_mechanics.")
        if isinstance(e, sp.Sum):
            if (written_out := e.doit()).has(sp.Sum):
                raise ModelError(f"{e} needs numbers for its limits.")
            return self._write(written_out)
        if isinstance(e, sp.Piecewise):
            text = "0 / 0"  # Undefined where no piece applies.
            for value, test in reversed(e.args):
                text = (
                    self._write(value)
                    if test == sp.true
                    else f"{self._write(value)} if {self._write(test)} else {text}"
                )
            return f"({text})"
        # sympy keeps the parts of And and Or in an order of its own. Those that may guard the others must come first.
        args = [self._write(arg) for arg in (sorted(e.args, key=_is_partial) if e.func in (sp.And, sp.Or) else e.args)]
        if e.func in _JOINED or e.is_Relational:
            return f"({(_JOINED.get(e.func) or f' {e.rel_op} ').join(args)})"
        if e.func in _FORMS:
            return self._built_in(_FORMS[e.func]).format(*args)
        if isinstance(e, AppliedUndef):
            self._record(e)
            return f"{e.name}({', '.join(args)})"
        if (name := _NAMES.get(e.func.__name__, e.func.__name__)) in BUILT_IN:
            return self._built_in(f"{name}({{}})").format(", ".join(args))
        raise ModelError(f"sympy's {name} is not supported. Use {', '.join(sorted(BUILT_IN))} or Piecewise.")

    def _built_in(self, form: str) -> str:
        """`form`, whose functions must have the meaning that sympy gives them."""
        for name in re.findall(r"(\w+)\(", form):
            if name in self._functions:
                raise ModelError(f"this needs the built-in {name}, which a function of yours hides. Rename yours.")
        return form

    def _name(self, symbol: Any) -> str:
        name = str(symbol.name)
        if not re.sub(r"\[[\d, ]+\]$", "", name).isidentifier():
            raise ModelError(f"the symbol {name!r} needs a plain name: letters, digits and underscores.")
        first = self._symbols.setdefault(spelling(name), symbol)
        if first != symbol and (first.is_Dummy or symbol.is_Dummy or first.name != symbol.name):
            raise ModelError(f"two different symbols would both be called {name}. Rename one of them.")
        self._record(symbol)
        return name

    def _element(self, e: Any) -> str:
        array, index = (e.base, e.indices) if isinstance(e, sp.Indexed) else (e.parent, (e.i, e.j))
        if not isinstance(array, sp.MatrixSymbol | sp.IndexedBase):
            raise ModelError(f"{e} has no formula. Write that matrix out, with as_explicit().")
        if isinstance(array, sp.IndexedBase):
            self._record(array)
            return f"{array.name}[{', '.join(map(self._write, index))}]"
        rows, columns = shape = tuple(array.shape)
        stated = self._shapes.get(array.name, (rows,) if columns == 1 else shape)
        if stated == shape:
            return f"{array.name}[{index[0]}, {index[1]}]"
        if 1 in shape and stated == (rows * columns,):
            return f"{array.name}[{index[0] + index[1]}]"
        raise ModelError(f"the symbol {array.name} has shape {list(shape)}, and it is declared with {list(stated)}.")

    def _record(self, symbol: Any) -> None:
        if facts := facts_of(symbol):
            self.assumed[symbol.name] = list(dict.fromkeys([*self.assumed.get(symbol.name, ()), *facts]))


def facts_of(symbol: Any) -> list[str]:
    """What a symbol or an undefined function assumes besides being real, in the words of [assume]."""
    stated = symbol.func.default_assumptions if isinstance(symbol, AppliedUndef) else symbol.assumptions0
    stated = {fact: truth for fact, truth in stated.items() if truth is not None and fact != "commutative"}
    facts: list[str] = []
    if stated.get("real") is not False and stated.get("extended_real") is not False:
        real = sp.Dummy(**stated | {"real": True})
        for fact in FACTS:
            if getattr(real, f"is_{fact}") and not getattr(_with_facts(facts), f"is_{fact}"):
                facts.append(fact)
    known = _with_facts(facts)
    if unknown := [fact for fact, truth in stated.items() if getattr(known, f"is_{fact}", None) is not truth]:
        fact = min(unknown, key=lambda each: (not stated[each], each))
        raise ModelError(
            f"the symbol {symbol.name} is assumed {'' if stated[fact] else 'not '}{fact}, which cannot be checked, "
            f"and sympy may have simplified with that. Make it with real=True alone."
        )
    return facts


def _with_facts(facts: Sequence[str]) -> Any:
    return sp.Dummy(real=True, **dict.fromkeys(facts, True))


def _is_partial(e: Any) -> bool:
    """Whether `e` may lack a value somewhere."""
    powers = any(not (power.exp.is_Integer and power.exp > 0) for power in e.atoms(sp.Pow))
    return powers or any(not isinstance(call, _TOTAL) for call in e.atoms(sp.Function))


_IN_SYMPY = {
    "mul": sp.Mul, "sqrt": sp.sqrt, "exp": sp.exp, "log": sp.log, "sin": sp.sin, "cos": sp.cos, "tanh": sp.tanh,
    "atan": sp.atan, "asin": sp.asin, "erf": sp.erf, "abs": sp.Abs, "floor": sp.floor, "min": sp.Min, "max": sp.Max,
    "and": sp.And, "or": sp.Or,
}  # fmt: skip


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
        return _IN_SYMPY[part.op](*args)

    return g.fold([node], visit, names.__contains__)[0]
