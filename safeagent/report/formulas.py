"""A formulation's formulas as the user wrote them, lightly typeset."""

import re
import unicodedata
from typing import Any

from markupsafe import Markup, escape

from safeagent.model.formulation import Formulation
from safeagent.model.networks import Network

_MOST_STARTS = 12
_FOLDED, _LONGEST = 400, 20_000  # Characters of one formula, beyond which the rest is folded away, or left out.
_MOST_ROWS = 60
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_SIGNS = {"<=": "≤", ">=": "≥", "==": "=", "!=": "≠", "*": "·", "-": "−", "**": "^", "inf": "∞"}
_LETTERS = {
    name: unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}") for name in _GREEK.split()
}
_WORDS = {"if", "else", "and", "or", "not"}
# A power is raised only if its exponent is a plain number that is not itself raised.
_TOKEN = re.compile(r"\s*(?:\*\*|\^)\s*(?P<power>\d+(?:\.\d+)?)(?![\w.]|\s*(?:\*\*|\^))|\w+|[<>=!]=|\*\*|\s+|.")
_TIMING = {"period": "inputs are held for", "duration": "an action lasts", "delay": "delay, in samples"}
_TASK = {
    "property": "property",
    "lyapunov": "Lyapunov function L",
    "goal": "goal",
    "safe": "safe",
    "within": "the promise lasts",
    "risk": "risk, at most",
    "level": "level of L",
    "hold": "level held in the goal",
    "decay": "rate of decay",
    "distance": "distance",
    "min_drop": "least drop that counts",
    "require": "actions that must work",
}


Rows = list[tuple[str, str]]  # Each cell is Markup, or text that the template will escape.


def sections(formulation: Formulation) -> dict[str, Rows]:
    """By title, those that are not empty."""
    tables = formulation.tables()
    declared = {
        *formulation.core.names,
        *(
            name
            for key in ("state", "input", "uncertain", "parameter", "setpoint", "define")
            for name in tables.get(key, ())
        ),
    }
    signs = _SIGNS | {name: letter for name, letter in _LETTERS.items() if letter not in declared}

    def token(match: re.Match[str]) -> str:
        if match["power"]:
            return f"<sup>{match['power']}</sup>"
        return f"<b>{match[0]}</b>" if match[0] in _WORDS else escape(signs.get(match[0], match[0]))

    def formula(source: Any) -> Markup:
        text = " ".join(_text(source).split())
        rest = f" … ({len(text) - _LONGEST:,} more characters)" if len(text) > _LONGEST else ""
        whole = _TOKEN.sub(token, text[:_LONGEST]) + rest
        if len(text) <= _FOLDED:
            return Markup(whole)
        return Markup(f"<details><summary>{_TOKEN.sub(token, text[: _FOLDED // 4])} …</summary>{whole}</details>")

    def equations(key: str, left: str = "{}") -> Rows:
        return [(Markup(left).format(formula(name)), formula(text)) for name, text in tables.get(key, {}).items()]

    def ranges(key: str) -> Rows:
        return [(formula(name), formula(_range(entry))) for name, entry in tables.get(key, {}).items()]

    task = tables.get("task", {})
    timing = [(_TIMING[key], formula(text)) for key, text in tables.get("timing", {}).items()]
    asked = [(label, formula(task[key])) for key, label in _TASK.items() if key in task]
    asked += [(f"candidate {name}", formula(text)) for name, text in task.get("candidates", {}).items()]
    starts = task.get("start", ["every safe state"] if task else [])
    asked += [("start", formula(_start(start))) for start in starts[:_MOST_STARTS]]
    asked += [("start", Markup(f"… and {len(starts) - _MOST_STARTS:,} more"))] * (len(starts) > _MOST_STARTS)
    claims = zip(formulation.core.claims, tables.get("claims", ()), strict=True)
    found: dict[str, list[Any]] = {
        "States": ranges("state"),
        "Inputs": ranges("input"),
        "Uncertain values": ranges("uncertain"),
        "Parameters": ranges("parameter"),
        "Setpoints": ranges("setpoint"),
        "Noise": [(formula(name), formula(_noise(entry))) for name, entry in tables.get("noise", {}).items()],
        "Sensor error, at most": equations("sensor"),
        "Actuator error, at most": equations("actuator"),
        "Dynamics": equations("flow", "d{}/dt") + equations("step", "next {}") + equations("reset", "then {}") + timing,
        "Task": asked,
        "Actions": [(name, formula(_law(entry))) for name, entry in tables.get("actions", {}).items()],
        "Claims": [(claim.name, formula(_claim(entry))) for claim, entry in claims],
        "Definitions": equations("define"),
        "Networks": [(formula(name), _network(entry)) for name, entry in tables.get("networks", {}).items()],
    }
    more = {
        title: [("…", f"and {len(rows) - _MOST_ROWS:,} more")] * (len(rows) > _MOST_ROWS)
        for title, rows in found.items()
    }
    return {title: rows[:_MOST_ROWS] + more[title] for title, rows in found.items() if rows}


def _text(source: Any) -> str:
    """An expression, or a list of them to any depth."""
    return f"[{', '.join(map(_text, source))}]" if isinstance(source, list) else str(source)


def _range(entry: Any) -> str:
    entry = dict(entry) if isinstance(entry, dict) else {"range": entry}
    ends = [_text(entry.pop("range"))] if "range" in entry else []
    shape = [f"shape {' × '.join(map(str, entry.pop('shape')))}"] if "shape" in entry else []
    notes = [key if v is True else f"not {key}" if v is False else f"{key} {_text(v)}" for key, v in entry.items()]
    return ", ".join([*ends, *shape, *notes])


def _noise(entry: dict[str, Any]) -> str:
    lead = {"normal": "normal, with deviation", "truncate": "truncated to", "triangular": "triangular on"}
    lead |= {"finite": "one of", "weights": "with the weights"}
    law = ", ".join(f"{words} {_text(entry[key])}" for key, words in lead.items() if key in entry)
    shape = _range({"shape": entry["shape"]}) if "shape" in entry else None
    return ", ".join(filter(None, [law or f"uniform on {_range(entry['uniform'])}", shape]))


def _network(entry: dict[str, Any]) -> str:
    network = Network.from_table(entry)
    return f"a network from {network.inputs} inputs to {network.outputs} outputs"


def _start(start: Any) -> str:
    if not isinstance(start, dict):
        return start if isinstance(start, str) else start[0]
    return ", ".join(f"{name} = {v}" if isinstance(v, str) else f"{name} in {_range(v)}" for name, v in start.items())


def _law(entry: dict[str, Any]) -> str:
    parts = [f"{name} = {_text(text)}" for name, text in entry.items() if name not in ("when", "descend")]
    if rule := entry.get("descend"):
        above = f" and L > {rule['above']}" if "above" in rule else ""
        parts.append(f"if that lowers L faster than {rule['rate']}{above}, else {rule['fallback']}")
    return "; ".join([*parts, f"offered when {entry['when']}"] if "when" in entry else parts)


def _claim(entry: dict[str, Any]) -> str:
    parts = [f"under {entry['action']}"] if "action" in entry else []
    return "; ".join([*parts, *(f"given {text}" for text in entry.get("given", ())), entry["show"]])
