"""A formulation: a model, a task and a menu of actions."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from safeagent.floating import ieee
from safeagent.model import arrays, calculus, document, toml_text
from safeagent.model import graph as g
from safeagent.model.core import Core, Variable
from safeagent.model.errors import ModelError, suggest
from safeagent.model.lowering import lower, lower_with_reader
from safeagent.model.python_tables import plain_tables
from safeagent.model.reader import Reader
from safeagent.model.storage import write_atomically
from safeagent.model.syntax import spelling
from safeagent.model.undefined import why_undefined
from safeagent.model.written import Written, as_written

# The fields of the core model that a proof or a shield reads.
_MATCHED = (
    "time", "states", "inputs", "disturbances", "noises", "setpoints", "fitted", "dynamics", "defined", "reset",
    "reset_defined", "actions", "period", "samples", "promise", "by_chance", "within", "tasks", "claims",
    "tolerance",
)  # fmt: skip


class Formulation:
    """An immutable formulation. The keyword arguments are the tables of the file format.

    Wherever a file has a name, Python may have a sympy symbol; wherever it has an expression, a sympy expression
    or a number; and for an array, a numpy array or a sympy matrix. A float means its shortest decimal, so 0.1 is one
    tenth. Raises ModelError on bad input.

        Formulation(state={x: [-1, 1]}, flow={x: -x}, task={"lyapunov": x**2, "goal": abs(x) <= 0.1})
    """

    @ieee()
    def __init__(self, /, **tables: Any) -> None:
        self.document = document.validate(plain_tables(tables, {}))
        rates: list[tuple[g.Expr, Mapping[g.Expr, g.Expr], g.Expr]] = []

        def noted(function: g.Expr, direction: Mapping[g.Expr, g.Expr]) -> g.Expr:
            rates.append((function, direction, calculus.derivative(function, direction)))
            return rates[-1][2]

        self.core, self._reader = lower_with_reader(self.document, noted)
        self._rates = rates

    @property
    def name(self) -> str:
        return self.document.name

    @property
    def states(self) -> tuple[str, ...]:
        """The names of the states, and then of any delayed inputs, in the order of a state vector."""
        return tuple(state.name for state in self.core.states if not (state.parameter or state.clock))

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the elements of [parameter], and then of [setpoint]."""
        return tuple(state.name for state in self.core.states if state.parameter)

    @property
    def actions(self) -> tuple[str, ...]:
        """The names of the actions, in the order of every mask."""
        return tuple(action.name for action in self.core.actions)

    @property
    def learning(self) -> dict[str, Any]:
        """The [learning] table. The learners own its keys, and check them."""
        return self.document.learning

    @cached_property
    def written(self) -> Written:
        return as_written(self.core, self._reader)

    def elements(self, key: str, values: Mapping[Any, Any]) -> dict[str, Any]:
        """`values` by the name of each element: {"p": [1, 2]} gives {"p[0]": 1, "p[1]": 2}.

        A name may be any variable's, or a part of an array. One value holds for every element. Raises ModelError,
        which begins with `key`, for an unknown name or the wrong shape.
        """
        core = self.core
        found: dict[str, Any] = {}
        given = {str(name): value for name, value in values.items()}
        known = {x.name for x in (*core.states, *core.inputs, *core.uncertain, *core.noises) if not x.clock}
        made = {x.name for x in (*core.states, *core.disturbances)} - known  # The time, and the errors.
        declared = {name: value for name, value in given.items() if name not in made}
        for place, names, shape, value in self._reader.assignments(key, declared, known, "name"):
            array = np.array(value, object)
            if array.ndim and array.shape != shape:
                raise ModelError(f"{place}: got {arrays.spelled(array.shape)}, and {arrays.spelled(shape)} is needed.")
            found.update(zip(names, np.broadcast_to(array, shape).ravel().tolist(), strict=True))
        return found | {name: value for name, value in given.items() if name in made}

    def reader(self) -> Reader:
        """Reads further expressions in this formulation's names."""
        return Reader(self.document)

    def why_undefined(
        self, point: Mapping[str, Fraction], action: str | None = None, claim: str | None = None
    ) -> str | None:
        """A sentence that names an operation with no value at `point`, if there is one.

        It is sought in the claim of that name, or else in the dynamics, L and the action's law.
        """
        return why_undefined(self.core, self._reader, point, action, claim)

    def lowered(self, derivative: calculus.Derivative) -> Core:
        """The core model with every rate taken by `derivative`. If that agrees on each, it is `core` itself."""
        if all(derivative(function, direction) is rate for function, direction, rate in self._rates):
            return self.core
        return lower(self.document, derivative)

    def tables(self) -> dict[str, Any]:
        """A fresh copy of the tables, from which `Formulation(**tables)` builds an equal formulation."""
        return dict(json.loads(json.dumps(document.plain(self.document))))

    @ieee()
    def replace(self, /, **tables: Any) -> Formulation:
        """A copy with some keys changed. Tables are merged key by key, and None removes a key or a table."""
        own = self.tables()
        for name, table in plain_tables(tables, own).items():
            old = own[name] if isinstance(own.get(name), dict) else {}
            own[name] = merged(name, old, table) if isinstance(table, dict) else table
        return Formulation(**{name: table for name, table in own.items() if table is not None})

    def define(self, constants: Mapping[Any, Any]) -> Formulation:
        """A copy with other values for definitions that already exist."""
        require_defined(map(str, constants), self.document.define)
        return self.replace(define=dict(constants)) if constants else self

    def candidate(self, name: str) -> Formulation:
        """The formulation whose Lyapunov function is the candidate of this name."""
        candidates = self.document.task.candidates if self.document.task else {}
        if name not in candidates:
            raise ModelError(f"there is no candidate {name}. {suggest(name, candidates)}")
        return self.replace(task={"lyapunov": candidates[name], "candidates": None})

    def to_toml(self) -> str:
        """The text of a file that loads as this formulation, with the weights of any networks."""
        return toml_text.dumps(self.tables())

    def save(self, path: str | Path) -> None:
        """Write `to_toml()` to a file, whole or not at all."""
        write_atomically(path, self.to_toml().encode())

    def to_sympy(self) -> dict[str, Any]:
        """The dynamics, laws, Lyapunov function, goal and safe set as sympy expressions."""
        from safeagent.model.symbolic import to_sympy

        core = self.core
        task = core.tasks[0] if core.tasks else None
        parts = {key: getattr(task, key, None) for key in ("lyapunov", "goal", "safe")}
        return {
            "dynamics": {to_sympy(x): to_sympy(f) for x, f in zip(core.symbols, core.dynamics, strict=False)},
            "actions": {
                action.name: {to_sympy(u.symbol): to_sympy(law) for u, law in zip(core.inputs, action.law, strict=True)}
                for action in core.actions
            },
        } | {key: None if part is None else to_sympy(part) for key, part in parts.items()}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that a proof or a shield reads. Layout, comments, costs and learning settings do not count."""
        nodes: list[g.Expr] = []

        def spell(value: Any) -> Any:
            if isinstance(value, g.Expr):
                nodes.append(value)
                return "expression"
            if dataclasses.is_dataclass(value):
                # Two distributions of noise may have the same numbers.
                kind = [type(value).__name__] if isinstance(value, Variable) and type(value) is not Variable else []
                return kind + [spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
            return [spell(item) for item in value] if isinstance(value, tuple) else str(value)

        # Only under continuous feedback is anything held for the simulator's step, and there it is the period.
        shape = [spell(getattr(self.core, field)) for field in _MATCHED]
        shape += [] if self.core.risk is None else [spell(self.core.risk)]
        return hashlib.sha256(json.dumps([shape, g.encode(nodes)]).encode()).hexdigest()

    def answers(self, question: Formulation) -> bool:
        """Whether a proof of this formulation proves `question`, which may leave the function and the laws open."""
        if self.fingerprint == question.fingerprint:
            return True
        if self.document.actions and not question.core.actions:
            try:
                return self.answers(question.replace(actions=self.tables()["actions"]))
            except ModelError:
                return False
        mine, theirs = self.document.task, question.document.task
        if mine is None or theirs is None or theirs.lyapunov is not None:
            return False
        if theirs.candidates:
            return any(self.answers(question.candidate(name)) for name in theirs.candidates)
        found = {"lyapunov": mine.lyapunov, "level": mine.level, "hold": mine.hold}
        try:
            return mine.lyapunov is not None and self.answers(question._with_networks_of(self).replace(task=found))
        except ModelError:
            return False

    def _with_networks_of(self, other: Formulation) -> Formulation:
        """With those that it lacks, unless one would change its meaning, as a network named `sin` could."""
        added = {
            name: net for name, net in other.tables().get("networks", {}).items() if name not in self.document.networks
        }
        extended = self.replace(networks=added) if added else self
        return extended if extended.core == self.core else self

    def difference(self, other: Formulation) -> str:
        """The keys in which two formulations differ, for a message."""
        mine, theirs = self.tables(), other.tables()
        keys = []
        for name in mine | theirs:
            a, b = mine.get(name, {}), theirs.get(name, {})
            if isinstance(a, dict) and isinstance(b, dict):
                keys += [f"{name}.{key}" for key in a | b if a.get(key) != b.get(key)]
            elif a != b:
                keys.append(name)
        return f"they differ in {', '.join(keys[:8]) or 'the order of their keys'}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formulation) and self.document == other.document and hash(self) == hash(other)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_tables, (self.tables(),)

    def __repr__(self) -> str:
        return f"<Formulation {self.name!r}: states {', '.join(self.states)}; actions {', '.join(self.actions)}>"


def _from_tables(tables: dict[str, Any]) -> Formulation:
    return Formulation(**tables)


def require_defined(names: Iterable[str], definitions: Mapping[str, Any]) -> None:
    known = set(map(spelling, definitions))
    for name in names:
        if spelling(name) not in known:
            raise ModelError(f"cannot set {name}: it is not under [define]. {suggest(name, definitions)}")


def merged(section: str, old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The table `old` with `changes`, in which a name may be spelled another way, and None removes a key."""
    keys = {} if section == "actions" else {spelling(key): key for key in old}
    changed = dict(old) | {keys.pop(spelling(key), key): value for key, value in changes.items()}
    return {key: value for key, value in changed.items() if value is not None}
