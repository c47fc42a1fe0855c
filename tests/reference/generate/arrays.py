"""The same loop, with its states as one vector, and its input and disturbance as vectors too."""

import re

from tests.reference.generate.expressions import chance
from tests.reference.generate.spelling import NOT_EXPRESSIONS


def _entry(entry):
    return entry if isinstance(entry, dict) else {"range": entry}


def vectorised(rng, tables):
    """x and y become p[0] and p[1], if they have the same flags. u becomes u[0], and w becomes w[1]."""
    tables, names = {name: table.copy() for name, table in tables.items()}, {}
    x, y = (dict(_entry(tables["state"].get(name, {"absent": True}))) for name in "xy")
    ends = [x.pop("range"), y.pop("range", None)]
    if x == y and "f(a, y)" not in tables["define"] and "inf" not in ends[0]:
        names |= {"x": "p[0]", "y": "p[1]"}
        span = {"shape": [2], "range": ends[0]} if ends[0] == ends[1] else _low_and_high(ends)
        tables["state"] = {"p": span | x} | {name: e for name, e in tables["state"].items() if name not in names}
    for table, name, size in (("input", "u", 1), ("uncertain", "w", 2), ("noise", "v", 2)):
        if name in tables.get(table, ()) and chance(rng, 60):
            tables[table][name] = _entry(tables[table][name]) | {"shape": [size]}
            names |= {name: f"{name}[{size - 1}]", f"{name}_1": f"{name}_1[{size - 1}]"}

    def renamed(text):
        return re.sub(r"\b\w+\b", lambda word: names.get(word[0], word[0]), text)

    def rewritten(entry):
        if isinstance(entry, list):
            return list(map(rewritten, entry))
        if not isinstance(entry, dict):
            return renamed(entry) if isinstance(entry, str) else entry
        parts = {renamed(key): value if key in NOT_EXPRESSIONS else rewritten(value) for key, value in entry.items()}
        if "p[0]" in parts and "p[1]" in parts and chance(rng, 70):
            parts["p"] = _joined(parts.pop("p[0]"), parts.pop("p[1]"))
        if "u[0]" in parts and chance(rng, 70):
            parts["u"] = f"[{parts.pop('u[0]')}]"
        return parts

    declared = {name: tables[name] for name in ("input", "uncertain", "noise") if name in tables}
    return {name: declared.get(name) or rewritten(table) for name, table in tables.items()}


def _low_and_high(ranges):
    return {"low": [low for low, _ in ranges], "high": [high for _, high in ranges]}


def _joined(first, second):
    if isinstance(first, list) or isinstance(second, list):  # In a start.
        return _low_and_high([part if isinstance(part, list) else [part, part] for part in (first, second)])
    return f"[{first}, {second}]"
