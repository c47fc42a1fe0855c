"""Make a failing case small: drop a key, or put a part of an expression in its place, while it still fails."""

import ast
from dataclasses import replace

from tests.reference.layers import LAYERS, examine
from tests.reference.meaning.expressions import parse

WORDS = {"property", "require", "action", "fallback", "stops", "networks", "range"}
NEEDS = {"shield": ["verdict"]} | {layer: ["verdict", "shield"] for layer in ("wrapper", "vector wrapper", "C")}


def simpler(entry):
    """Entries that are one step simpler, the boldest first."""
    if isinstance(entry, dict):
        yield from ({k: v for k, v in entry.items() if k != key} for key in entry if key != "range")
        yield from (entry | {key: part} for key in entry if key not in WORDS for part in simpler(entry[key]))
    elif isinstance(entry, list):
        yield from ([*entry[:k], part, *entry[k + 1 :]] for k in range(len(entry)) for part in simpler(entry[k]))
    elif isinstance(entry, str):
        whole = ast.unparse(parse(entry))
        for node in ast.walk(parse(entry)):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            for part in parts[isinstance(node, ast.Call) :]:
                new = whole.replace(ast.unparse(node), f"({ast.unparse(part)})", 1)
                yield ast.unparse(parse(new))


def shrunk(case, result, attempts=300):
    """A smaller case with a failure of the same kind, and its result."""
    kind = result.failure.splitlines()[0]
    case = replace(case, layers=LAYERS & {result.layer, *NEEDS.get(result.layer, ())})
    tried = 0
    while attempts > 0:
        candidates = [replace(case, route="directly")] * (case.route != "directly")
        candidates += [replace(case, tables=tables) for tables in simpler(case.tables)]
        for k in range(min(len(candidates), attempts)):
            attempts -= 1
            candidate = candidates[(tried + k) % len(candidates)]
            if (found := examine(candidate)).failure and found.failure.splitlines()[0] == kind:
                case, result, tried = candidate, found, (tried + k) % len(candidates)
                break
        else:
            break
    return case, result
