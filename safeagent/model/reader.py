"""Reads the value of one key, and holds it to what that key may depend on."""

import math
from collections.abc import Iterable
from fractions import Fraction

from safeagent.model import document, exact
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.model.errors import ModelError, located
from safeagent.model.functions import Term, decide
from safeagent.model.graph import Expr
from safeagent.model.parse import Scope, identifier

TIME = "time"
_KINDS = {"state": "the state", "input": "the input", "uncertain": "the uncertain value", "noise": "the noise"}


class Reader:
    def __init__(self, doc: document.Document, delayed: Iterable[str]) -> None:
        sections = [(kind, name, entry) for kind in _KINDS for name, entry in getattr(doc, kind).items()]
        self._kinds: dict[str, str] = {}
        names = {}
        for kind, written, entry in [*sections, *(("state", name, None) for name in delayed)]:
            with located(f"{kind}.{written}"):
                name = identifier(written)
                if name in names:
                    raise ModelError(f"{name} is declared twice. Rename one of them.")
            self._kinds[name] = kind
            names[name] = g.var(name, getattr(entry, "integer", False))
        self._declared = {"state", *self._kinds.values()}
        self.time = None if TIME in names else g.var(TIME, integer=doc.step is not None)
        self._kinds.setdefault(TIME, "state")
        self.scope = Scope(names, doc.define, {} if self.time is None else {TIME: self.time})

    def require_only(self, node: Expr, kinds: tuple[str, ...]) -> None:
        if node.constant or self._declared.issubset(kinds):
            return
        for variable in g.variables(node):
            name = variable.data[0]
            if (kind := self._kinds.get(name, "uncertain")) not in kinds:  # An actuator's error has no entry.
                allowed = " and ".join([*(f"[{k}]" for k in kinds), "constants"])
                raise ModelError(f"this reads {_KINDS[kind]} {name}, and may use only {allowed}.")

    def number(self, key: str, text: str, kinds: tuple[str, ...] = ("state",)) -> Term:
        with located(key):
            return self._checked(self.scope.number(text), kinds)

    def predicate(self, key: str, text: str, kinds: tuple[str, ...] = ("state",)) -> Term:
        with located(key):
            return self._checked(self.scope.predicate(text), kinds)

    def _checked(self, term: Term, kinds: tuple[str, ...]) -> Term:
        self.require_only(term.value, kinds)
        self.require_only(term.defined, kinds)
        return term

    def constant(self, key: str, text: str) -> Expr:
        value, defined = self.number(key, text, ())
        if (defined is not g.TRUE and not exact.holds(defined)) or not math.isfinite(exact.nearest(value)):
            raise ModelError(f"{key}: {text[:80]} is undefined, or too large for a double.")
        return value

    def rational(self, key: str, text: str) -> Fraction:
        if (value := self.constant(key, text)).op != "const":
            raise ModelError(f"{key}: {text[:80]} is not a rational number. Write it as a decimal or a fraction.")
        return Fraction(value.data)

    def optional_positive(self, key: str, text: str | None) -> Fraction | None:
        value = None if text is None else self.rational(key, text)
        if value is not None and value <= 0:
            raise ModelError(f"{key}: got {float(value):g}. It must be positive.")
        return value

    def variable(self, key: str, name: str, ends: tuple[str, str], integer: bool = False) -> Variable:
        low, high = (end.replace(" ", "").removeprefix("+").replace("∞", "inf").replace("−", "-") for end in ends)
        backwards = low == "inf" or high == "-inf"
        if not backwards:
            variable = Variable(
                identifier(name),
                None if low == "-inf" else self.constant(key, ends[0]),
                None if high == "inf" else self.constant(key, ends[1]),
                integer,
            )
            backwards = variable.box[0] > variable.box[1]
            if variable.low is not None and variable.high is not None:
                backwards = backwards or decide(g.le(variable.low, variable.high)) is g.FALSE
        if backwards:
            raise ModelError(f"{key}: the range [{ends[0]}, {ends[1]}] is empty. Write it as [low, high].")
        return variable
