"""The size of the trusted base: every module that the checker, or a running shield, can import."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import grimp

ROOTS = {
    "a verdict": ["safeagent.check.checker", "safeagent.check.refutation"],
    "a shield": ["safeagent.shield.shield"],
}


def lines_by_room(modules: set[str]) -> Counter[str]:
    found: Counter[str] = Counter()
    for module in modules:
        parts, path = module.split("."), Path(find_spec(module).origin)
        found[parts[1] if len(parts) > 2 else "the rest"] += len(path.read_text().splitlines())
    return found


def main() -> None:
    graph, counted = grimp.build_graph("safeagent", exclude_type_checking_imports=True), set()
    print("| for | room | lines |\n|---|---|---|")
    for purpose, roots in ROOTS.items():
        modules = {*roots, *(module for root in roots for module in graph.find_upstream_modules(root))}
        for room, lines in lines_by_room(modules - counted).most_common():
            print(f"| {purpose} | {room} | {lines:,} |")
        counted |= modules
        print(f"| {purpose} | **in all** | **{lines_by_room(counted).total():,}** |")


if __name__ == "__main__":
    main()
