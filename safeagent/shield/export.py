"""A shield as C99: its tables, its rule, its laws and its monitor."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from safeagent.floating import ieee
from safeagent.model.errors import ModelError
from safeagent.model.storage import write_atomically
from safeagent.shield import memory
from safeagent.shield.c_code import literal, quoted, statements
from safeagent.shield.shield import Shield
from safeagent.shield.table import Table, levels


class Export(NamedTuple):
    """What was written, and its size. The time of a call is bounded by `depth` comparisons and `operations`."""

    files: list[Path]
    sha256: str  # Of the certificate's file.
    cells: int
    depth: int
    operations: int
    table_bytes: int
    episode_bytes: int


def _listed(items: Iterable[str]) -> str:
    words = list(items)
    return textwrap.indent("\n".join(", ".join(words[k : k + 10]) + "," for k in range(0, len(words), 10)), "    ")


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
        "axes": _listed(map(str, table.axes[inner].tolist())),
        "cut_type": "float" if cuts.dtype == np.float32 else "double",
        "cuts": _listed(map(literal, cuts.tolist())),
        "child_type": f"{children.dtype}_t",
        "children": _listed(map(str, children.tolist())),
        "rows": _listed(map(literal, table.rows.ravel().tolist())),
        "bytes": count + cuts.nbytes + children.nbytes + table.rows.nbytes,
        "depth": len(levels(table)) - 1,
    }


@ieee()
def export_c(shield: Shield, folder: str | Path, prefix: str = "shield") -> Export:
    """Write `prefix`.h and `prefix`.c, with the shield's settings built in. Every public name begins with `prefix`."""
    if not re.fullmatch(r"[A-Za-z]\w{0,40}", prefix, re.ASCII):
        raise ModelError(f"the prefix {prefix!r} is not a name in C. Use letters, digits and underscores.")
    if not isinstance(shield, Shield) or shield.certificate is None:
        raise ModelError("only a plain Shield of a certificate can be written as C: none with candidates or a risk.")
    layout, (program, steps) = shield.rule.layout, shield.program
    written = {name: function for name, function in program._asdict().items() if function and name != "mask"}
    functions = {name: statements(function, layout.size) for name, function in written.items()}
    tables = [_arrays(table) for table in shield.cells]
    report = Export(
        files=[Path(folder) / f"{prefix}.{suffix}" for suffix in "hc"],
        sha256=hashlib.sha256(shield.certificate.to_bytes()).hexdigest(),
        cells=sum(table["count"] + 1 for table in tables),
        depth=sum(table["depth"] for table in tables),
        operations=sum(len(lines) * (steps if name == "advance" else 1) for name, lines in functions.items()),
        table_bytes=sum(table["bytes"] for table in tables),
        episode_bytes=8 * layout.size,
    )
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("safeagent.shield"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quoted"] = quoted
    given = ["state", "parameters"] if shield.parameters else ["state"]
    values = {
        "p": prefix, "P": prefix.upper(), "shield": shield, "core": shield.formulation.core, "m": memory,
        "layout": layout, "functions": functions, "tables": tables, "report": report, "steps": steps,
        "given": ", ".join(given), "start": ", ".join(f"const double *{name}" for name in given),
    }  # fmt: skip
    for path in report.files:
        write_atomically(path, templates.get_template(f"shield{path.suffix}.jinja").render(values).encode())
    return report
