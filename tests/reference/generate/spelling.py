"""The same tables, typed as people type them."""

import re

from tests.reference.generate.expressions import chance

# Each row is one name, in spellings that Unicode or Python takes for the same.
NAMES = [
    ("φ", "ϕ"),
    ("µ", "μ"),
    ("θ", "ϑ"),
    ("l", "ℓ"),
    ("lambda",),
    ("E",),
    ("gamma",),
    ("Ω", "Ω"),
    ("ε", "ϵ"),
    ("I",),
]
IN_PRINT = {r"\*\*2(?![\d.]|\*\*)": "²", r"\*\*": "^", " - ": " − ", r" \* ": " × ", " / ": " ÷ ", "<=": "≤", ">=": "≥"}
IN_PRINT |= {"!=": "≠", r"\bpi\b": "π", r" \+ ": "  # and\n + "}
NOT_EXPRESSIONS = {"property", "require", "action", "fallback", "networks"}


def respelled(rng, tables):
    """With other names, each spelled anew wherever it stands, and with the signs of print."""
    unused = list(NAMES)
    names = {
        old: unused.pop(rng.randrange(len(unused))) for old in ("x", "y", "u", "w", "gain", "q") if chance(rng, 50)
    }
    signs = {pattern: sign for pattern, sign in IN_PRINT.items() if chance(rng, 40)}

    def renamed(text):
        return re.sub(
            r"\b([a-z]+)(?=\b|_\d\b)", lambda old: rng.choice(names[old[0]]) if old[0] in names else old[0], text
        )

    def typed(entry):
        if isinstance(entry, dict):
            return {renamed(key): value if key in NOT_EXPRESSIONS else typed(value) for key, value in entry.items()}
        if isinstance(entry, list):
            return list(map(typed, entry))
        if not isinstance(entry, str):
            return entry
        entry = renamed(entry)
        for pattern, sign in signs.items():
            entry = re.sub(pattern, sign, entry)
        return entry

    return typed(tables)
