"""A formulation's tables as the TOML that a person would write: numbers bare, one line an entry, a row a line."""

from collections.abc import Mapping
from typing import Any

import tomli_w

from safeagent.model.document import is_numeral

_WIDTH = 120
_NAMES = ("name", "action", "fallback", "stops", "property", "require", "layers")  # Keys whose text may look numeric.
_HEADED = ("setpoint", "actions", "networks")  # Their entries get a heading each, if one is too long for a line.


def dumps(tables: Mapping[str, Any]) -> str:
    blocks = ["".join(_line(key, value) for key, value in tables.items() if not isinstance(value, dict | list))]
    for name, table in tables.items():
        if name == "learning":  # Its values are numbers and text already.
            blocks.append(tomli_w.dumps({name: table}))
        elif isinstance(table, list):
            blocks += [_block(f"[[{name}]]", entry) for entry in table]
        elif isinstance(table, dict):
            if name == "task" and len(table.get("start", ())) == 1:
                table = table | {"start": table["start"][0]}
            block = _block(f"[{name}]", table)
            if name in _HEADED and any(len(_pair(*pair)) > _WIDTH or "\n" in _pair(*pair) for pair in table.items()):
                blocks += [_block(f"[{name}.{_key(key)}]", _as_table(entry)) for key, entry in table.items()]
            else:
                blocks.append(block)
    return "\n".join(blocks)


def _as_table(entry: Any) -> Mapping[str, Any]:
    return entry if isinstance(entry, dict) else {"range": entry}


def _block(heading: str, table: Mapping[str, Any]) -> str:
    return heading + "\n" + "".join(_line(key, value) for key, value in table.items())


def _line(key: str, value: Any) -> str:
    line = _pair(key, value)
    if isinstance(value, list) and len(line) > _WIDTH:
        line = f"{_key(key)} = [\n" + "".join(f"    {_value(row, True)},\n" for row in value) + "]"
    return line + "\n"


def _pair(key: str, value: Any) -> str:
    return f"{_key(key)} = {_value(value, key not in _NAMES)}"


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _value(value: Any, numeric: bool) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_pair(*pair) for pair in value.items()) + " }" if value else "{}"
    if isinstance(value, list):
        return "[" + ", ".join(_value(item, numeric) for item in value) + "]"
    if isinstance(value, str) and numeric and is_numeral(value):
        return value
    lines = isinstance(value, str) and "\r" not in value  # Between triple quotes, a carriage return would be lost.
    return tomli_w.dumps({"v": value}, multiline_strings=lines).removeprefix("v = ").removesuffix("\n")
