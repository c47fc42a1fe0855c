"""Models from sympy.physics.mechanics and python-control, as tables for `Formulation(**tables, task=...)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safeagent.model.errors import ModelError, suggest
from safeagent.model.syntax import spelling

_ANYWHERE = ["-inf", "inf"]


def from_mechanics(
    method: Any,
    state: Mapping[Any, Any] | None = None,
    input: Mapping[Any, Any] | None = None,
    define: Mapping[Any, Any] | None = None,
    speeds: Sequence[str] | None = None,
) -> dict[str, Any]:
    """The state, input, define and flow tables of a LagrangesMethod, KanesMethod or System.

    Its equations must have been formed, and have no constraints. The states are the coordinates and then the speeds,
    unbounded unless `state` has their entry. Lagrange's speeds are named `speeds`, or else `q_dot` for each `q`.
    Every other symbol must be in `input` or `define`, or be declared in a table that you add.

    The equations are kept as mass @ acceleration + bias = the inputs' forces, in the definitions `mass_i_j` and
    `bias_i`, counted from 1. A law can use those, and computed torque then cancels exactly.
    """
    import sympy as sp

    from safeagent.model.symbolic import facts_of

    coordinates, velocities, kinematics, mass, forcing = _equations(method)
    n = len(velocities)
    if speeds is not None and len(speeds) != n:
        raise ModelError(f"speeds: got {len(speeds)} names for {n} speeds.")
    speeds = speeds or [f"{_name(u.expr)}_dot" if u.is_Derivative else _name(u) for u in velocities]
    names = [*map(_name, coordinates), *speeds]
    ranges, inputs = _by_name(state), _by_name(input)
    if unknown := [name for name in ranges if name not in names]:
        raise ModelError(f"state.{unknown[0]}: the system has no such state. {suggest(unknown[0], names)}")
    # All at once: replacing a coordinate first would turn its derivative into zero.
    functions = sp.Matrix([*kinematics, *mass, *forcing]).atoms(sp.core.function.AppliedUndef)
    plain = {f: sp.Symbol(_name(f)) for f in functions if f.args == (sp.Symbol("t"),)}
    # The equations were derived under the symbols' assumptions, also of those that have dropped out of them.
    symbols = [*coordinates, *velocities, *plain, *(state or ()), *(input or ()), *(define or ())]
    assume = {_name(x): facts for x in symbols if hasattr(x, "name") and (facts := facts_of(x))}
    plain |= {x: sp.Symbol(name) for x, name in zip([*coordinates, *velocities], names, strict=True)}
    kinematics, mass, forcing = (matrix.xreplace(plain) for matrix in (kinematics, mass, forcing))
    definitions = _by_name(define)

    def named(name: str, value: Any) -> Any:
        if name in definitions or name in names:
            raise ModelError(f"the name {name} is needed for the equations of motion. Rename yours.")
        definitions[name] = value
        return value if value.is_Number else sp.Symbol(name)

    rows = []
    for i, force in enumerate(forcing):
        free = force.xreplace({x: sp.S.Zero for x in force.free_symbols if x.name in inputs})
        row = [named(f"mass_{i + 1}_{j + 1}", _shortest(mass[i, j])) for j in range(n)]
        rows.append([*row, _shortest(force - free) - named(f"bias_{i + 1}", _shortest(-free))])
    # Gaussian elimination from the last joint inward. A mass matrix is definite, so no pivot is zero.
    for k in reversed(range(n)):
        if rows[k][k] == 0:
            raise ModelError(f"the mass matrix is singular: nothing with inertia moves with {speeds[k]}.")
        for i in (i for i in range(k) if rows[i][k] != 0):
            ratio = rows[i][k] / rows[k][k]
            for j in (*range(k), n):
                rows[i][j] = named(f"reduced_{k + 1}_{i + 1}_{j + 1}", rows[i][j] - ratio * rows[k][j])
    rates: list[Any] = []
    for k, row in enumerate(rows):
        rest = sum(entry * rate for entry, rate in zip(row, rates, strict=False))
        rates.append(named(f"{speeds[k]}_rate", (row[n] - rest) / row[k]))
    return {
        "state": {name: ranges.get(name, _ANYWHERE) for name in names},
        "input": inputs,
        "define": definitions,
        "flow": dict(zip(names, [*kinematics, *rates], strict=True)),
    } | ({"assume": assume} if assume else {})


def _equations(method: Any) -> tuple[list[Any], list[Any], Any, Any, Any]:
    """The coordinates, the speeds, the coordinates' rates, the mass matrix and the forcing."""
    method = getattr(method, "eom_method", None) or method
    try:
        coordinates, speeds, mass, forcing = list(method.q), list(method.u), method.mass_matrix, method.forcing
    except (AttributeError, ValueError, TypeError):
        raise ModelError(
            "expected a LagrangesMethod, KanesMethod or System with its equations formed. "
            "Call form_lagranges_equations(), kanes_equations(...) or form_eoms() first."
        ) from None
    if mass.shape != (len(speeds), len(speeds)) or len(getattr(method, "_udep", ())):
        raise ModelError("this system has constraints. Choose independent coordinates and speeds.")
    rates = method.kindiffdict() if hasattr(method, "kindiffdict") else {}
    kinematics = type(forcing)([q.diff() for q in coordinates]).xreplace(rates)
    return coordinates, speeds, kinematics, mass, forcing.xreplace(rates)


def _shortest(expression: Any) -> Any:
    """`expression`, or its expansion with sin² = 1 - cos² if that has fewer operations. trigsimp is far slower."""
    import sympy as sp

    expanded = sp.expand(expression).replace(
        lambda part: part.is_Pow and isinstance(part.base, sp.sin) and part.exp.is_Integer and part.exp > 1,
        lambda part: part.base ** (part.exp % 2) * (1 - sp.cos(*part.base.args) ** 2) ** (part.exp // 2),
    )
    return min(sp.expand(expanded), expression, key=sp.count_ops)


def _name(symbol: Any) -> str:
    return str(getattr(symbol, "name", symbol))


def _by_name(table: Mapping[Any, Any] | None) -> dict[str, Any]:
    return {_name(key): value for key, value in (table or {}).items()}


def from_control(
    system: Any,
    state: Mapping[Any, Any] | None = None,
    input: Mapping[Any, Any] | None = None,
    gains: Any = None,
    quadratic: Any = None,
    saturate: bool = False,
) -> dict[str, Any]:
    """The tables of a linear system: anything with matrices A and B, and a `dt` if it is in discrete time.

    `state` and `input` give the names and ranges; by default x1, ... and u1, ..., unbounded. If these are the system's
    own labels they may come in any order. Otherwise they are in the order of its matrices, as `gains` always is.
    `gains` is a matrix K, or a mapping of action names to matrices. Each is the action u = -K x, clipped to the
    inputs' ranges with `saturate`. A matrix `quadratic`, such as the S of `control.lqr`, defines V = x' S x.
    Each float stands for its shortest decimal. A discrete system becomes a [step] map, in which time counts steps.
    """
    if not (hasattr(system, "A") and hasattr(system, "B")):
        raise ModelError("expected a state-space system. Convert a transfer function with control.ss(system).")
    n = len(np.atleast_1d(system.A))
    A, B = _matrix("A", system.A, n, n), _matrix("B", system.B, n, np.size(system.B) // max(n, 1))
    states = _by_name(state) or {f"x{i + 1}": _ANYWHERE for i in range(n)}
    inputs = _by_name(input) or {f"u{j + 1}": _ANYWHERE for j in range(B.shape[1])}
    x = _in_order("state", states, getattr(system, "state_labels", None) if state else None, n)
    u = _in_order("input", inputs, getattr(system, "input_labels", None) if input else None, B.shape[1])
    rows = [_combination(row, [*x, *u]) for row in np.hstack([A, B])]
    section = "step" if getattr(system, "dt", None) else "flow"
    tables: dict[str, Any] = {"state": states, "input": inputs, section: dict(zip(x, rows, strict=True))}
    for name, K in (gains if isinstance(gains, Mapping) else {} if gains is None else {"feedback": gains}).items():
        laws = [_combination(-row, x) for row in _matrix(f"gains.{name}", K, len(u), n)]
        tables.setdefault("actions", {})[name] = {
            each: _clipped(law, inputs[each]) if saturate else law for each, law in zip(u, laws, strict=True)
        }
    if quadratic is not None:
        products = [f"{a} * {b}" for a in x for b in x]
        tables["define"] = {"V": _combination(_matrix("quadratic", quadratic, n, n).ravel(), products)}
    return tables


def _in_order(key: str, table: Mapping[str, Any], labels: Sequence[str] | None, count: int) -> list[str]:
    """The names in `table`, in the order of the system's matrices."""
    if len(table) != count:
        raise ModelError(f"{key}: got {len(table)} names, and the system has {count}.")
    names, own = {spelling(name): name for name in table}, [spelling(str(label)) for label in labels or ()]
    if sorted(own) == sorted(names):
        return [names[label] for label in own]
    for place, name in enumerate(names):
        if name in own and own.index(name) != place:
            raise ModelError(
                f"{key}: {name} is number {place + 1} here, and the system's labels are {', '.join(own)}. "
                f"Use all of those, or keep their order."
            )
    return list(table)


def _matrix(key: str, value: Any, rows: int, columns: int) -> np.ndarray:
    try:
        matrix = np.asarray(value, float)
    except (TypeError, ValueError):
        raise ModelError(f"{key}: expected a matrix of real numbers.") from None
    if (matrix.shape != (rows, columns) if matrix.ndim > 1 else matrix.size != rows * columns) or not rows:
        raise ModelError(f"{key}: expected {rows} by {columns} numbers, and got the shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ModelError(f"{key}: an entry is not finite.")
    return matrix.reshape(rows, columns)


def _combination(weights: np.ndarray, terms: Sequence[str]) -> str:
    return " + ".join(f"{w!r} * {term}" for w, term in zip(weights.tolist(), terms, strict=True) if w) or "0"


def _clipped(law: str, entry: Any) -> str:
    ends = entry.get("range", (entry.get("low"), entry.get("high"))) if isinstance(entry, Mapping) else entry
    for function, end in zip(("max", "min"), ends, strict=True):
        law = law if str(end).lstrip("+-") == "inf" else f"{function}({law}, {end})"
    return law
