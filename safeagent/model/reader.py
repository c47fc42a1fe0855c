"""Reads the value of one key, and holds it to its shape and to what that key may depend on."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

from safeagent.model import arrays, assumptions, document, exact
from safeagent.model import graph as g
from safeagent.model.arrays import Shape, Value
from safeagent.model.core import LATER, Variable
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.functions import Term, as_number, decide
from safeagent.model.graph import Expr
from safeagent.model.parse import NETWORK, Scope, Source
from safeagent.model.syntax import identifier, spelling

TIME = "time"
MAX_DELAY = 16
MAX_VARIABLES = {"state": 100, "input": 1_000, "uncertain": 1_000, "noise": 1_000, "parameter": 2_000, "setpoint": 100}

# What each kind of key may read. The time counts as a state.
CONSTANT: frozenset[str] = frozenset()
FIXED = frozenset({"parameter", "setpoint"})
KNOWN = FIXED | {"state"}  # To a shield.
LAW = KNOWN | {"rounding"}
STATE = frozenset({"state", "unmeasured", "parameter"})
LEVEL = STATE | {"setpoint"}  # The Lyapunov function and the starts.
COST = STATE | {"input", "uncertain"}
PLANT = COST | {"noise"}
ANYTHING = PLANT | {"setpoint", "rounding"}

_WORDS = {"unmeasured": "unmeasured state", "uncertain": "uncertain value", "rounding": "rounding error"}
_INFINITY = g.var("∞")  # Stands in for an infinite end while a range is read.


class Assignment(NamedTuple):
    """One line of a table whose keys are variables: all of an array, a part of one, or a number."""

    key: str
    names: list[str]
    shape: Shape
    entry: Any


class Reader:
    def __init__(self, doc: document.Document) -> None:
        self.doc = doc
        self.definitions = doc.define | {name + NETWORK: table for name, table in doc.networks.items()}
        self.shapes: dict[str, Shape] = {}  # By declared name.
        self.partial: list[tuple[str, Expr]] = []  # Each key that was read and is not always defined, with where it is.
        self._kinds: dict[str, str] = {}
        self._parts: dict[str, tuple[list[str], Shape]] = {}  # What each key names: a declared name, or a part of one.
        variables: dict[str, Expr] = {}
        for table, written, entry, shape in self._declarations():
            with located(f"{table}.{written}"):
                if (name := identifier(written)) in self.shapes:
                    raise ModelError(f"{name} is declared twice. Rename one of them.")
            self.shapes[name] = shape
            self._parts[name] = (arrays.element_names(name, shape), shape)
            with located(f"{table}.{written}"):
                whole = self.is_whole(entry)
            for element in self._parts[name][0]:
                self._kinds[element] = _kind(table, entry)
                variables[element] = g.var(element, whole)
        self._declared = {"state", *self._kinds.values()}
        self.time = None if TIME in self.shapes else g.var(TIME, integer=doc.step is not None)
        self._kinds.setdefault(TIME, "state")
        assumed = {spelling(name): partial(assumptions.condition, facts) for name, facts in doc.assume.items()}
        self.scope = Scope(variables, self.definitions, {} if self.time is None else {TIME: self.time}, assumed)

    def _declarations(self) -> Iterator[tuple[str, str, Any, Shape]]:
        for table, most in MAX_VARIABLES.items():
            count = 0
            for name, entry in getattr(self.doc, table).items():
                shape = self._shape(f"{table}.{name}", entry)
                if (count := count + math.prod(shape)) > most:
                    raise ModelError(f"{table}: the limit is {most} numbers, counting each element of an array.")
                yield table, name, entry, shape
        for age in range(1, self.delay + 1):
            for name in self.doc.input:
                yield "state", f"{name}_{age}", None, self.shapes[identifier(name)]

    @cached_property
    def _constants(self) -> Scope:
        """For what must be known before the variables are: their shapes, and the delay."""
        return Scope({}, self.definitions)

    @cached_property
    def delay(self) -> int:
        if self.doc.timing.delay == "0":
            return 0
        with located("timing.delay"):
            delay = self._count(self.doc.timing.delay)
            if delay is None or not 0 <= delay <= MAX_DELAY:
                raise ModelError(
                    f"got {self.doc.timing.delay:.80}. Give a whole number of samples, at most {MAX_DELAY}."
                )
        return delay

    def _count(self, text: str) -> int | None:
        value, defined = self._constants.number(text)
        return int(value.data) if value.op == "const" and value.integer and exact.holds(defined) else None

    def is_whole(self, entry: Any) -> bool:
        """Whether a declared variable takes only whole values. Finite noise does if it lists no others."""
        if isinstance(entry, document.Noise):
            return entry.finite is not None and all(self._count(text) is not None for text in entry.finite)
        return bool(getattr(entry, "integer", False))

    def _shape(self, key: str, entry: document.Ranged | document.Noise) -> Shape:
        with located(key):
            if entry.shape is not None:
                sizes = [self._count(text) or 0 for text in entry.shape]
                if min(sizes, default=1) < 1:
                    raise ModelError("each size in a shape is a whole number, at least 1, as in shape = [8, 2].")
                return arrays.require_within_limits(tuple(sizes))
            if isinstance(entry, document.Noise):
                if entry.uniform is not None:
                    return self._shape("uniform", entry.uniform)
                return arrays.shape_of(self._constants.value(entry.normal or "1"))
            if entry.range is not None:
                return ()
            low, high = (arrays.shape_of(_bound(self._constants, end)) for end in entry.ends)
            if low and high and low != high:
                raise ModelError(f"low has {arrays.spelled(low)}, and high has {arrays.spelled(high)}.")
            return low or high

    def elements(self, name: str) -> list[str]:
        """The names of all that was declared as `name`."""
        return self._parts[identifier(name)][0]

    def assignments(
        self, section: str, table: Mapping[str, Any], known: Collection[str], what: str
    ) -> Iterator[Assignment]:
        """The lines of `table`, whose keys name some of the variables in `known`, each at most once."""
        taken: dict[str, str] = {}
        for written, entry in table.items():
            with located(key := f"{section}.{written}"):
                names, shape = self.named(written, known, what)
                if twice := [name for name in names if name in taken]:
                    raise ModelError(f"{twice[0]} is also given as {taken[twice[0]]}. Give it once.")
            taken |= dict.fromkeys(names, key)
            yield Assignment(key, names, shape, entry)

    def named(self, written: str, known: Collection[str], what: str) -> tuple[list[str], Shape]:
        """The variables that a key such as x, p or p[0] names, in any spelling."""
        name = (key := spelling(written)).partition("[")[0]
        if name not in self.shapes or self.elements(name)[0] not in known:
            declared = [each for each in self.shapes if self.elements(each)[0] in known]
            raise ModelError(f"there is no such {what}. {suggest(name, declared)}")
        if key not in self._parts:
            self._parts[key] = self._part(name, key)
        return self._parts[key]

    def _part(self, name: str, key: str) -> tuple[list[str], Shape]:
        part = self.scope.value(key)
        names = [term.value.data[0] for term in arrays.items_of(part) if term.value.op == "var"]
        if not key.endswith("]") or len(set(names) & set(self.elements(name))) != len(arrays.items_of(part)):
            raise ModelError(f"a key names an array or a part of one, as in {name} or {name}[0].")
        return names, arrays.shape_of(part)

    def require_only(self, nodes: Sequence[Expr], kinds: frozenset[str]) -> None:
        if self._declared <= kinds:
            return
        for variable in g.variables(*(node for node in nodes if not node.constant)):
            name = variable.data[0]
            kind = self._kinds.get(name.partition(LATER)[0], "uncertain")  # An actuator's error has no entry.
            if kind not in kinds:
                tables = [f"[{table}]" for table in MAX_VARIABLES if table in kinds & self._declared]
                advice = " Read an estimate of it instead." if kind == "unmeasured" and "state" in kinds else ""
                raise ModelError(
                    f"this reads the {_WORDS.get(kind, kind)} {name}, "
                    f"and may use only {' and '.join([*tables, 'constants'])}.{advice}"
                )

    def _checked(self, key: str, terms: list[Term], kinds: frozenset[str]) -> list[Term]:
        self.require_only([node for term in terms for node in term], kinds)
        self.partial += [(key, term.defined) for term in terms if term.defined is not g.TRUE]
        return terms

    def number(self, key: str, source: Source, kinds: frozenset[str] = STATE) -> Term:
        with located(key):
            return self._checked(key, [self.scope.number(source)], kinds)[0]

    def predicate(self, key: str, text: str, kinds: frozenset[str] = STATE) -> Term:
        with located(key):
            return self._checked(key, [self.scope.predicate(text)], kinds)[0]

    def condition(self, key: str, text: str, kinds: frozenset[str] = STATE) -> Expr:
        """A predicate that is not satisfied where it is undefined."""
        value, defined = self.predicate(key, text, kinds)
        return g.all_of(defined, value)

    def numbers(self, key: str, source: Source, shape: Shape, kinds: frozenset[str] = STATE) -> list[Term]:
        """One term for each element of a variable of this shape."""
        with located(key):
            return self._checked(key, _fitted(self.scope.value(source), shape), kinds)

    def constant(self, key: str, text: str) -> Expr:
        return _finite(key, text, self.number(key, text, CONSTANT))

    def rational(self, key: str, text: str) -> Fraction:
        return self.rationals(key, text, ())[0]

    def rationals(self, key: str, source: Source, shape: Shape) -> list[Fraction]:
        values = [_finite(key, source, term) for term in self.numbers(key, source, shape, CONSTANT)]
        if any(value.op != "const" for value in values):
            raise ModelError(f"{key}: {source!s:.80} is not a rational number. Write it as a decimal or a fraction.")
        return [Fraction(value.data) for value in values]

    def optional_positive(self, key: str, text: str | None) -> Fraction | None:
        value = None if text is None else self.rational(key, text)
        if value is not None and value <= 0:
            raise ModelError(f"{key}: got {float(value):g}. It must be positive.")
        return value

    def ranges(
        self, key: str, names: Sequence[str], shape: Shape, entry: document.Ranged, integer: bool = False
    ) -> list[Variable]:
        """The variables of these names, with the range that `entry` gives to each."""
        if entry.shape is not None and (stated := self._shape(key, entry)) != shape:
            raise ModelError(f"{key}: got {arrays.spelled(stated)}, and {arrays.spelled(shape)} is needed.")
        variables = []
        for name, low, high in zip(names, *(self._ends(key, end, shape) for end in entry.ends), strict=True):
            variable = Variable(name, None if low is -_INFINITY else low, None if high is _INFINITY else high, integer)
            if (
                not all(end is None or end.constant for end in (variable.low, variable.high))
                or variable.box[0] > variable.box[1]
                or (variable.low and variable.high and decide(g.le(low, high)) is g.FALSE)
            ):
                shown = f"of {name}" if shape else f"[{entry.ends[0]}, {entry.ends[1]}]"
                raise ModelError(f"{key}: the range {shown} is empty. Write it as [low, high].")
            variables.append(variable)
        return variables

    def bound(self, source: Source) -> Value:
        return _bound(self.scope, source)

    def _ends(self, key: str, source: Source, shape: Shape) -> list[Expr]:
        with located(key):
            terms = _fitted(self.bound(source), shape)
            finite = [term for term in terms if term.value not in (_INFINITY, -_INFINITY)]
            self._checked(key, finite, CONSTANT)
        for term in dict.fromkeys(finite):
            _finite(key, source, term)
        return [term.value for term in terms]


def _kind(table: str, entry: Any) -> str:
    if isinstance(entry, document.State) and not entry.measured:
        return "unmeasured"
    return "rounding" if isinstance(entry, document.Uncertain) and entry.rounding else table


def _bound(scope: Scope, source: Source) -> Value:
    """The end of a range, in which a number may be infinite."""
    if isinstance(source, list):
        return arrays.stack([_bound(scope, entry) for entry in source])
    word = source.replace(" ", "").removeprefix("+").replace("∞", "inf").replace("−", "-")
    if word not in ("inf", "-inf"):
        return scope.value(source)
    if scope.declares("inf"):
        raise ModelError("inf is one of your names, and as the end of a range it means infinity. Rename it.")
    return Term(_INFINITY if word == "inf" else -_INFINITY)


def _fitted(value: Value, shape: Shape) -> list[Term]:
    """The elements of `value`, which has this shape or is a column of it. A constant holds for every element."""
    found, terms = arrays.shape_of(value), [as_number(term) for term in arrays.items_of(value)]
    if found in (shape, (*shape, 1)) or len(terms) == math.prod(shape) == 1:
        return terms
    if not found and (terms[0].value.constant or terms[0].value in (_INFINITY, -_INFINITY)):
        return terms * math.prod(shape)
    raise ModelError(f"got {arrays.spelled(found)}, and {arrays.spelled(shape)} is needed.")


def _finite(key: str, source: Source, term: Term) -> Expr:
    value, defined = term
    if (defined is not g.TRUE and not exact.holds(defined)) or not math.isfinite(exact.nearest(value)):
        raise ModelError(f"{key}: {source!s:.80} is undefined, or too large for a double.")
    return value
