"""A formulation: a model, a task and a menu of actions."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from safeagent.model import document
from safeagent.model import graph as g
from safeagent.model.errors import ModelError, suggest
from safeagent.model.lowering import lower
from safeagent.model.storage import write_atomically

_MAX_NESTING = 8


class Formulation:
    """An immutable formulation. The keyword arguments are the tables of the file format.

    Wherever a file has a name, Python may have a sympy symbol; wherever it has an expression, a sympy expression
    or a number. A float means its shortest decimal, so 0.1 is one tenth. Raises ModelError on bad input.

        Formulation(state={x: [-1, 1]}, flow={x: -x}, task={"lyapunov": x**2, "goal": abs(x) <= 0.1})
    """

    def __init__(self, **tables: Any) -> None:
        self.document = document.validate(_plain(_with_networks(tables)))
        self.core = lower(self.document)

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

    def tables(self) -> dict[str, Any]:
        """A fresh copy of the tables, from which `Formulation(**tables)` builds an equal formulation."""
        return dict(json.loads(json.dumps(document.plain(self.document))))

    def replace(self, **tables: Any) -> Formulation:
        """A copy with some keys changed. Tables are merged key by key, and None removes a key or a table."""
        merged = self.tables()
        changes = _plain(_with_networks(tables), set(self.document.define))
        for name, table in changes.items():
            if isinstance(table, dict):
                table = {k: v for k, v in (merged.get(name, {}) | table).items() if v is not None}
            merged[name] = table
        return Formulation(**{name: table for name, table in merged.items() if table is not None})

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
        """A hash of everything a proof depends on. Layout, comments, costs and learning settings do not count."""
        nodes: list[g.Expr] = []

        def spell(value: Any) -> Any:
            if isinstance(value, g.Expr):
                nodes.append(value)
                return "expression"
            if dataclasses.is_dataclass(value):
                return [spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
            return [spell(item) for item in value] if isinstance(value, tuple) else str(value)

        proved = "time states inputs disturbances noises dynamics defined reset reset_defined actions tasks claims"
        timing = "duration" if self.core.time == "continuous" and not self.core.noises else "duration period"
        shape = [spell(getattr(self.core, field)) for field in f"{proved} {timing}".split()]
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
    written = {key: text for name, network in networks.items() for key, text in network.definitions(str(name)).items()}
    if clash := [key for key in written if key in define]:
        raise ModelError(f"networks: {clash[0]} is declared twice. Rename one of them.")
    return {key: table for key, table in tables.items() if key != "networks"} | {"define": dict(define) | written}


def _from_tables(tables: dict[str, Any]) -> Formulation:
    return Formulation(**tables)


def require_defined(names: Any, definitions: Mapping[str, Any]) -> None:
    for name in names:
        if name not in definitions:
            raise ModelError(f"cannot set {name}: it is not under [define]. {suggest(name, definitions)}")


def _plain(tables: Mapping[str, Any], taken: set[str] | None = None) -> dict[str, Any]:
    """`tables` with sympy and numpy objects turned into text and lists."""
    sympy = sys.modules.get("sympy")  # If it was never imported, nothing here is a sympy object.
    writers: list[Any] = []

    def text(value: Any) -> str:
        from safeagent.model.symbolic import Writer

        if not writers:
            sections = [tables.get(key) or () for key in ("state", "input", "uncertain", "noise", "define")]
            writers.append(Writer({str(name) for section in sections for name in section} | (taken or set())))
        return str(writers[0].text(value))

    def convert(value: Any, depth: int, setting: bool) -> Any:
        if isinstance(value, str):
            return value
        if depth > _MAX_NESTING:
            raise ModelError("tables or lists are nested more deeply than any key allows.")
        if isinstance(value, Mapping):
            return {str(convert(k, depth, False)): convert(v, depth + 1, setting) for k, v in value.items()}
        if isinstance(value, list | tuple) or getattr(value, "ndim", False):
            return [convert(item, depth + 1, setting) for item in value]
        if setting and (isinstance(value, Decimal) or hasattr(value, "item")):
            return float(value) if isinstance(value, Decimal) else value.item()
        return text(value) if sympy is not None and isinstance(value, sympy.Basic) else value

    result = {name: convert(table, 0, name == "learning") for name, table in tables.items()}
    if writers and writers[0].definitions:
        result["define"] = (result.get("define") or {}) | writers[0].definitions
    return result
