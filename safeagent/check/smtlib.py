"""A certificate's pointwise obligations as SMT-LIB files, for other solvers."""

import json
import re
from pathlib import Path
from typing import Any

import z3

from safeagent.certificate import Certificate
from safeagent.check.statements import statements
from safeagent.check.steps import smt
from safeagent.check.steps.derivative import derivative
from safeagent.model import graph as g
from safeagent.model.storage import write_atomically

# Solvers with transcendental functions, such as cvc5, know these names. z3 had to declare them.
_BUILT_IN = re.compile(r"\(declare-fun (sin|cos|exp|real\.pi) .*\n")


def _exactly(op: str, t: Any, x: Any, context: Any) -> Any:
    """That t = op(x), wherever that is defined. Solvers have no name for erf, so only some facts about it go in."""
    if op == "erf":
        return None
    real, pi = z3.RealSort(context), z3.Real("real.pi", context)
    sin, cos, exp = (z3.Function(name, real, real) for name in ("sin", "cos", "exp"))
    if op in ("asin", "atan"):
        inverse = z3.And(-pi <= 2 * t, 2 * t <= pi, sin(t) == (x if op == "asin" else x * cos(t)))
        return z3.Or(x * x > 1, inverse) if op == "asin" else inverse
    if op in ("log", "tanh"):
        return z3.Or(x <= 0, exp(t) == x) if op == "log" else t * (exp(2 * x) + 1) == exp(2 * x) - 1
    return t == (pi if op == "pi" else {"sin": sin, "cos": cos, "exp": exp}[op](x))


def export(certificate: Certificate, folder: str | Path) -> list[Path]:
    """Write one file for each obligation that is not true on its face. Each is unsatisfiable if that holds."""
    core = certificate.formulation.lowered(derivative)
    paths: list[Path] = []
    for label, ob, _ in statements(core, certificate):
        if ob.show is not g.TRUE:
            # json.dumps keeps a user's names on one line, inside the comment.
            names = {f"v{k}": variable.name for k, variable in enumerate(ob.variables)}
            head = f"; {json.dumps(label)}\n; variables: {json.dumps(names)}\n(set-logic ALL)\n"
            text = _BUILT_IN.sub("", smt.translate(ob, _exactly)[0].sexpr())
            paths.append(Path(folder) / f"obligation-{len(paths) + 1:03}.smt2")
            write_atomically(paths[-1], f"{head}{text}(check-sat)\n".encode())
    return paths
