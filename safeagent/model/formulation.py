"""A formulation: a model, a task and a menu of actions."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from safeagent.floating import ieee
from safeagent.model import calculus, document
from safeagent.model import graph as g
from safeagent.model.core import Core
from safeagent.model.errors import ModelError, located, suggest
from safeagent.model.lowering import lower
from safeagent.model.reader import Reader
from safeagent.model.storage import write_atomically
from safeagent.model.syntax import identifier
from safeagent.model.written import Written

_MAX_NESTING = 8
_CONDITIONS = ("show", "given", "goal", "safe", "start", "when")


class Formulation:
    """An immutable formulation. The keyword arguments are the tables of the file format.

    Wherever a file has a name, Python may have a sympy symbol; wherever it has an expression, a sympy expression
    or a number. A float means its shortest decimal, so 0.1 is one tenth. Raises ModelError on bad input.

        Formulation(state={x: [-1, 1]}, flow={x: -x}, task={"lyapunov": x**2, "goal": abs(x) <= 0.1})
    """

    @ieee()
    def __init__(self, /, **tables: Any) -> None:
        self._read(*_plain(_with_networks(tables)))

    def _read(self, tables: dict[str, Any], symbols: set[Any]) -> None:
        self.document = document.validate(tables)
        self.core = lower(self.document)
        if symbols:
            from safeagent.model.symbolic import require_assumptions

            require_assumptions(symbols, self.core)

    @property
    def name(self) -> str:
        return self.document.name

    @property
    def states(self) -> tuple[str, ...]:
        """The names of the states, in the order of every state vector."""
        return tuple(state.name for state in self.core.states)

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
        doc, task = self.document, self.document.task or document.Task()
        entries = {identifier(name): entry.range for name, entry in (doc.state | doc.input).items()}
        return Written(
            definitions=doc.define,
            ranges={
                x.name: (x.low and entries[x.name][0], x.high and entries[x.name][1])
                for x in (*self.core.states, *self.core.inputs)
                if x.name in entries
            },
            laws={
                name: {identifier(u): law for u, law in (action.model_extra or {}).items()}
                for name, action in doc.actions.items()
                if action.descend is None
            },
            lyapunov=task.lyapunov,
            candidates=task.candidates,
            safe=task.safe,
            level=task.level,
            givens=tuple(tuple(claim.given) for claim in doc.claims),
            duration=doc.timing.duration,
        )

    def reader(self) -> Reader:
        """Reads further expressions in this formulation's names."""
        return Reader(self.document, [state.name for state in self.core.states if state.delayed])

    def lowered(self, derivative: calculus.Derivative) -> Core:
        """The core model afresh, with every rate taken by `derivative`."""
        return lower(self.document, derivative)

    def tables(self) -> dict[str, Any]:
        """A fresh copy of the tables, from which `Formulation(**tables)` builds an equal formulation."""
        return dict(json.loads(json.dumps(document.plain(self.document))))

    @ieee()
    def replace(self, /, **tables: Any) -> Formulation:
        """A copy with some keys changed. Tables are merged key by key, and None removes a key or a table."""
        merged = self.tables()
        changes, symbols = _plain(_with_networks(tables), set(self.document.define))
        for name, table in changes.items():
            if isinstance(table, dict):
                old = merged[name] if isinstance(merged.get(name), dict) else {}
                table = {k: v for k, v in (old | table).items() if v is not None}
            merged[name] = table
        changed = object.__new__(Formulation)
        changed._read({name: table for name, table in merged.items() if table is not None}, symbols)
        return changed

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
        tables = self.tables()
        for section in ("state", "uncertain"):  # The writer puts tables after lists, which would reorder these.
            entries = tables.get(section, {})
            if any(isinstance(entry, dict) for entry in entries.values()):
                tables[section] = {name: e if isinstance(e, dict) else {"range": e} for name, e in entries.items()}
        return tomli_w.dumps(tables)

    def save(self, path: str | Path) -> None:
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
                return [spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
            return [spell(item) for item in value] if isinstance(value, tuple) else str(value)

        proved = "time states inputs disturbances noises dynamics defined reset reset_defined actions tasks claims"
        fields = f"{proved} promise by_chance within period samples step tolerance".split()
        shape = [spell(getattr(self.core, field)) for field in fields]
        return hashlib.sha256(json.dumps([shape, g.encode(nodes)]).encode()).hexdigest()

    def answers(self, question: Formulation) -> bool:
        """Whether a proof of this formulation proves `question`, which may leave the Lyapunov function open."""
        if self.fingerprint == question.fingerprint:
            return True
        mine, theirs = self.document.task, question.document.task
        if mine is None or theirs is None or theirs.lyapunov is not None:
            return False
        if theirs.candidates:
            return any(self.answers(question.candidate(name)) for name in theirs.candidates)
        found = {"lyapunov": mine.lyapunov, "level": mine.level, "hold": mine.hold}
        try:
            return mine.lyapunov is not None and self.answers(question.replace(task=found))
        except ModelError:
            return False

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
        return isinstance(other, Formulation) and self.states == other.states and self.document == other.document

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_tables, (self.tables(),)

    def __repr__(self) -> str:
        return f"<Formulation {self.name!r}: states {', '.join(self.states)}; actions {', '.join(self.actions)}>"


def _with_networks(tables: dict[str, Any]) -> dict[str, Any]:
    """`tables`, with each entry of `networks` written out under `define`."""
    if "networks" not in tables:
        return tables
    from safeagent.model.networks import Network

    networks, define = tables["networks"], tables.get("define") or {}
    if not (
        isinstance(networks, Mapping)
        and isinstance(define, Mapping)
        and all(isinstance(n, Network) for n in networks.values())
    ):
        raise ModelError('networks: give name = "file.onnx" in a file, or a safeagent.Network in Python.')
    define = dict(define)
    for name, network in networks.items():
        with located(f"networks.{name}"):
            written = network.definitions(identifier(str(name)))
            if clash := [key for key in written if key in define]:
                raise ModelError(f"{clash[0]} is declared twice. Rename one of them.")
        define |= written
    return {key: table for key, table in tables.items() if key != "networks"} | {"define": define}


def _from_tables(tables: dict[str, Any]) -> Formulation:
    return Formulation(**tables)


def require_defined(names: Any, definitions: Mapping[str, Any]) -> None:
    for name in names:
        if name not in definitions:
            raise ModelError(f"cannot set {name}: it is not under [define]. {suggest(name, definitions)}")


def _plain(tables: Mapping[str, Any], taken: set[str] | None = None) -> tuple[dict[str, Any], set[Any]]:
    """`tables` with sympy and numpy objects turned into text and lists, and the sympy symbols that were in them."""
    sympy = sys.modules.get("sympy")  # If it was never imported, nothing here is a sympy object.
    writers: list[Any] = []
    decided: list[str] = []

    def text(value: Any) -> str:
        from safeagent.model.symbolic import Writer

        if not writers:
            sections = [tables.get(key) for key in ("state", "input", "uncertain", "noise", "define")]
            names = {str(name) for section in sections if isinstance(section, Mapping) for name in section}
            writers.append(Writer(names | (taken or set())))
        return str(writers[0].text(value))

    def convert(value: Any, place: tuple[str, ...], depth: int) -> Any:
        if isinstance(value, str):
            return value
        if depth > _MAX_NESTING:
            raise ModelError(f"{place[0]}: tables or lists are nested more deeply than any key allows.")
        if isinstance(value, Mapping):
            keys = [str(convert(key, place, depth)) for key in value]
            if len(set(keys)) < len(keys):
                raise ModelError(f"{'.'.join(place)}: two keys have the same name. Give each once.")
            return {key: convert(v, (*place, key), depth + 1) for key, v in zip(keys, value.values(), strict=True)}
        if isinstance(value, list | tuple) or getattr(value, "ndim", False):
            return [convert(item, place, depth + 1) for item in value]
        if place[0] == "learning" and not hasattr(value, "free_symbols"):
            return _setting(place, value)
        if isinstance(value, bool) and place[-1] in _CONDITIONS:
            decided.append(".".join(place))
        if sympy is None or not isinstance(value, sympy.Basic | sympy.MatrixBase):
            return value
        with located(".".join(place)):
            return text(value)

    result = {name: convert(table, (name,), 0) for name, table in tables.items()}
    if writers and decided:
        raise ModelError(
            f"{decided[0]}: got Python's True or False, which is what == and != give for sympy objects. "
            f"Write sympy.Eq or sympy.Ne, or sympy.true if that is meant."
        )
    if writers and writers[0].definitions:
        result["define"] = (result.get("define") or {}) | writers[0].definitions
    return result, writers[0].symbols if writers else set()


def _setting(place: tuple[str, ...], value: Any) -> Any:
    """A value under [learning], whose numbers need not be exact."""
    if value is None or isinstance(value, int):
        return value
    if hasattr(value, "item"):
        return value.item()
    try:
        return float(value)
    except TypeError:
        raise ModelError(f"{'.'.join(place)}: expected a number, or text in quotes.") from None
