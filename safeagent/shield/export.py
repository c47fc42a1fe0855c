"""A shield as C99: its tables, its rule, its laws and its monitor."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically
from safeagent.shield import memory
from safeagent.shield.c_code import listed, literal, quoted, statements
from safeagent.shield.recovery.export import printed_parts
from safeagent.shield.recovery.planner import most_work
from safeagent.shield.shield import Shield
from safeagent.shield.table import Table, levels

# A header of ours with one of these names would hide the C library's own, wherever its folder is on the include path.
_LIBRARY_HEADERS = """alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale math
setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings tgmath time wchar wctype"""


class Export(NamedTuple):
    """What was written, and its size. The time of a call is bounded by `depth` comparisons and `operations`.

    With recovery it is bounded by the `samples` of its tubes, and needs a workspace.
    """

    files: list[Path]
    sha256: str  # Of the certificate's file.
    cells: int
    depth: int
    operations: int
    table_bytes: int
    episode_bytes: int
    samples: int = 0
    workspace_bytes: int = 0


def _arrays(table: Table) -> dict[str, Any]:
    """Only the nodes that are cut are stored. A child numbered from their count on is a row."""
    inner = table.axes >= 0
    count = int(inner.sum())
    number = np.where(inner, np.cumsum(inner) - 1, count + table.links)
    children = number[np.column_stack([table.links[inner], table.links[inner] + 1]).ravel()]
    children, cuts = children.astype(np.min_scalar_type(number.max())), table.cuts[inner]
    with np.errstate(over="ignore"):
        cuts = short if np.array_equal(short := cuts.astype(np.float32), cuts) else cuts
    return {
        "count": count,
        "root": int(number[0]),
        "axes": listed(map(str, table.axes[inner].tolist())),
        "cut_type": "float" if cuts.dtype == np.float32 else "double",
        "cuts": listed(map(literal, cuts.tolist())),
        "child_type": f"{children.dtype}_t",
        "children": listed(map(str, children.tolist())),
        "rows": listed(map(literal, table.rows.ravel().tolist())),
        "bytes": count + cuts.nbytes + children.nbytes + table.rows.nbytes,
        "depth": len(levels(table)) - 1,
    }


def _plain(shield: Shield) -> tuple[dict[str, int], dict[str, Any]]:
    """The sizes, and what the templates read."""
    layout, (program, steps) = shield.rule.layout, shield.program
    written = {name: function for name, function in program._asdict().items() if function and name != "mask"}
    functions = {name: statements(function, layout.size) for name, function in written.items()}
    tables = [_arrays(table) for table in shield.cells]
    sizes = {
        "cells": sum(table["count"] + 1 for table in tables),
        "depth": sum(table["depth"] for table in tables),
        "operations": sum(body.operations * (steps if name == "advance" else 1) for name, body in functions.items()),
        "table_bytes": sum(table["bytes"] for table in tables) + sum(body.table_bytes for body in functions.values()),
        "episode_bytes": 8 * layout.size,
    }
    return sizes, {"layout": layout, "functions": functions, "tables": tables, "steps": steps}


def _recovering(shield: Shield, prefix: str) -> tuple[dict[str, int], dict[str, Any]]:
    """As `_plain`."""
    parts, tables = printed_parts(shield.recovery_settings, prefix), shield.plain.cells if shield.plain else []
    sizes = {
        "cells": sum(int((table.axes < 0).sum()) for table in tables),
        "depth": sum(len(levels(table)) - 1 for table in tables),
        "operations": sum(body.operations for body in parts["functions"]),
        "table_bytes": parts["data"].constant_bytes + sum(body.table_bytes for body in parts["functions"]),
        "episode_bytes": 8 * parts["at"].size,
        "samples": most_work(parts["recovery"].planner),
        "workspace_bytes": parts["data"].workspace_bytes,
    }
    return sizes, parts


@ieee()
def export_c(shield: Shield, folder: str | Path, prefix: str = "shield") -> Export:
    """Write `prefix`.h and `prefix`.c, with the shield's settings built in. Every public name begins with `prefix`."""
    if not re.fullmatch(r"[A-Za-z]\w{0,40}", prefix, re.ASCII):
        raise ModelError(f"the prefix {prefix!r} is not a name in C. Use letters, digits and underscores.")
    if prefix.lower() in _LIBRARY_HEADERS.split():
        raise ModelError(f"{prefix}.h would hide the C library's own header. Choose another prefix.")
    if not isinstance(shield, Shield) or shield.certificate is None:
        raise ModelError("only a plain Shield of a certificate can be written as C: none with candidates or a risk.")
    sizes, parts = _plain(shield) if shield.recovery is None else _recovering(shield, prefix)
    files = [Path(folder) / f"{prefix}.{suffix}" for suffix in "hc"]
    report = Export(files, hashlib.sha256(shield.certificate.to_bytes()).hexdigest(), **sizes)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("safeagent.shield"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quoted"] = quoted
    given = ["state", "parameters"] if shield.parameters else ["state"]
    values = parts | {
        "p": prefix, "P": prefix.upper(), "shield": shield, "core": shield.formulation.core, "m": memory,
        "report": report, "given": ", ".join(given), "start": ", ".join(f"const double *{name}" for name in given),
    }  # fmt: skip
    name = "shield" if shield.recovery is None else "recovery"
    for path in report.files:
        write_atomically(path, templates.get_template(f"{name}{path.suffix}.jinja").render(values).encode())
    return report
