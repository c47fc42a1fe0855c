"""Tables as Python gives them, with sympy, numpy and network objects, turned into those that a file would hold."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from safeagent.model.errors import ModelError, located
from safeagent.model.networks import Network
from safeagent.model.syntax import signature

if TYPE_CHECKING:
    from safeagent.model.symbolic import Writer

_MAX_NESTING = 10
_CONDITIONS = ("show", "given", "goal", "safe", "start", "when")
_DECLARING = ("state", "input", "uncertain", "noise", "parameter", "setpoint")


def plain_tables(tables: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """`tables` as text, numbers and lists. They may be changes to the plain tables `earlier`."""
    conversion = _Conversion(tables, earlier)
    result = {name: conversion.convert(table, (name,), 0) for name, table in tables.items()}
    if not conversion.used_sympy:
        return result
    if conversion.decided:
        raise ModelError(
            f"{conversion.decided[0]}: got Python's True or False, which is what == and != give for sympy objects. "
            f'Write sympy.Eq or sympy.Ne, or "True" in quotes if that is meant.'
        )
    states = _table(tables, "state")
    if conversion.simplified and (earlier or not states or any(isinstance(key, str) for key in states)):
        raise ModelError(
            f"{conversion.simplified[0]}: sympy has reduced this to true or false, perhaps by what a symbol assumes, "
            f'and that symbol is lost. Write the condition as text, or "True" or "False" if that is meant.'
        )
    writer = conversion.writer
    if writer.definitions:
        result["define"] = _table(result, "define") | writer.definitions
    if writer.assumed:
        stated = _table(earlier, "assume") | _table(result, "assume")
        result["assume"] = _table(result, "assume") | {
            name: list(dict.fromkeys([*_listed(stated.get(name)), *facts])) for name, facts in writer.assumed.items()
        }
    return result


def _table(tables: Mapping[str, Any], name: str) -> dict[Any, Any]:
    return dict(table) if isinstance(table := tables.get(name), Mapping) else {}


def _listed(facts: Any) -> list[Any]:
    return facts if isinstance(facts, list) else [] if facts is None else [facts]


def _is_sympy(value: Any) -> bool:
    sympy = sys.modules.get("sympy")  # If it was never imported, nothing is a sympy object.
    return sympy is not None and isinstance(value, sympy.Basic | sympy.MatrixBase)


class _Conversion:
    def __init__(self, tables: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
        self._tables = (earlier, tables)
        self.used_sympy = False
        self.decided: list[str] = []  # Conditions that are Python's True or False,
        self.simplified: list[str] = []  # and those that are sympy's.

    @cached_property
    def writer(self) -> "Writer":
        from safeagent.model.symbolic import Writer

        self.used_sympy = True
        entries = {
            str(key): (section, entry)
            for tables in self._tables
            for section in (*_DECLARING, "define", "networks")
            for key, entry in _table(tables, section).items()
        }
        functions = {
            key.partition("(")[0] for key, (section, _) in entries.items() if "(" in key or section == "networks"
        }
        shapes = {key: shape for key, found in entries.items() if (shape := _stated_shape(*found)) is not None}
        return Writer({key.partition("(")[0] for key in entries}, functions, shapes)

    def convert(self, value: Any, place: tuple[str, ...], depth: int) -> Any:
        if isinstance(value, str):
            return value
        if depth > _MAX_NESTING:
            raise ModelError(f"{place[0]}: tables or lists are nested more deeply than any key allows.")
        if isinstance(value, Network) and place[0] == "networks":
            return value.table()
        if isinstance(value, Mapping):
            return self._mapping(value, place, depth)
        if isinstance(value, np.ndarray):
            value = np.asarray(value)[()]  # A row of an np.matrix would be another matrix.
        if isinstance(value, list | tuple) or (getattr(value, "ndim", False) and not _is_sympy(value)):
            return [self.convert(item, place, depth + 1) for item in value]
        if place[0] == "learning" and not hasattr(value, "free_symbols"):
            return _setting(place, value)
        if isinstance(value, bool) and place[-1] in _CONDITIONS:
            self.decided.append(".".join(place))
        if not _is_sympy(value):
            return value
        if place[-1] in _CONDITIONS and isinstance(value, sys.modules["sympy"].logic.boolalg.BooleanAtom):
            self.simplified.append(".".join(place))
        with located(".".join(place)):
            arguments = signature(place[1])[1] if place[0] == "define" and len(place) > 1 else ()
            return self.writer.source(value, arguments, column_as_vector=place[0] != "define")

    def _mapping(self, table: Mapping[Any, Any], place: tuple[str, ...], depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in table.items():
            for name, entry in self._entries(key, value, place, depth):
                if name in found:
                    raise ModelError(f"{'.'.join(place)}: two keys have the same name. Give each once.")
                found[name] = entry
        return found

    def _entries(self, key: Any, value: Any, place: tuple[str, ...], depth: int) -> list[tuple[str, Any]]:
        """The lines that one line stands for. Its key may be a matrix symbol, or several symbols at once."""
        declares = len(place) == 1 and place[0] in _DECLARING
        if _is_sympy(key) and key.is_Matrix and hasattr(key, "name"):
            self.writer.source(key)  # Holds its shape to the declared one.
            entry = self.convert(value, (*place, key.name), depth + 1)
            if declares and entry is not None:
                shape = [int(size) for size in (key.shape[:1] if key.shape[1] == 1 else key.shape)]
                entry = {"shape": shape} | (entry if isinstance(entry, dict) else {"range": entry})
            return [(key.name, entry)]
        names = self.convert(key, place, depth)
        if not isinstance(names, list):
            return [(str(names), self.convert(value, (*place, str(names)), depth + 1))]
        entry = self.convert(value, (*place, str(key)), depth + 1)
        if declares or place[-1] == "start" or not isinstance(entry, list):
            return [(str(name), entry) for name in names]
        if len(entry) != len(names):
            raise ModelError(f"{'.'.join(place)}: a key of shape [{len(names)}] got a value of shape [{len(entry)}].")
        return list(zip(map(str, names), entry, strict=True))


def _stated_shape(section: str, entry: Any) -> tuple[int, ...] | None:
    """The shape of a variable or a definition, where it can be seen without reading any expression."""
    try:
        if section == "define":
            return None if isinstance(entry, str) else tuple(getattr(entry, "shape", None) or np.shape(entry))
        if isinstance(entry, Mapping) and "shape" in entry:
            return tuple(int(size) for size in np.atleast_1d(entry["shape"]))
    except (TypeError, ValueError):
        pass  # The lowering will read it, or say what is wrong with it.
    return None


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
