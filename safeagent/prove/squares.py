"""Eliminate the variables in which a gap is nearly quadratic, by completing their squares.

-d y**2 + b y is at most b**2 / 4d, whatever y is. What is left depends on y barely or not at all, so boxes need to
cut only the few variables in which the system is really nonlinear.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from flint import fmpq

from safeagent.certificate import InvalidCertificate, Proof
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.ellipsoid import ellipsoid, in_ellipsoid
from safeagent.check.steps.matrices import as_fraction
from safeagent.check.steps.pointwise import with_axes
from safeagent.check.steps.positivity import degree_of
from safeagent.check.steps.squares import check_squares, last_option, without_squares
from safeagent.model import graph as g
from safeagent.model.graph import ONE, Expr
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import rewrite, schedule

# The weights of products a * b, under both (a, b) and (b, a). Each factor is a variable, a remainder or ONE.
Form = dict[tuple[Expr, Expr], Fraction]

_IS_ELLIPSOID: WeakKeyDictionary[Expr, bool] = WeakKeyDictionary()


class Completion(NamedTuple):
    """One way to complete the squares of `confined`, which is an obligation within its ellipsoid."""

    confined: Obligation
    hints: Proof
    smaller: Obligation  # What is then left to show.

    def proof_from(self, inner: Proof) -> Proof | None:
        """The whole proof, given one of `smaller`, unless its identity is too long for the checker."""
        try:
            check_squares(self.confined, self.hints)
        except InvalidCertificate:
            return None
        return replace(self.hints, inner=inner)


class _Expansion:
    """Writes expressions exactly as quadratic forms in `symbols` and in remainders, which are small near `centre`."""

    def __init__(self, ob: Obligation, roots: list[Expr], symbols: list[Expr], centre: np.ndarray) -> None:
        self.symbols, inputs = symbols, [v.symbol for v in ob.variables]
        self._centre = {x: _short(m) for x, m in zip(inputs, centre, strict=True)}
        terms = [node for node in g.order(roots) if node.op not in ("sum", "var", "const", *g.PREDICATES)]
        radius = 1e-6 * np.array([v.box[1] - v.box[0] for v in ob.variables]).clip(1e-9, 1e9)
        forms = enclose(record(terms, inputs), (centre - radius)[None], (centre + radius)[None], forms=True).forms
        self._tangents = {x: (self._centre[x], {x: Fraction(1)} if x in symbols else {}) for x in inputs}
        for term, (value, error, *slopes) in zip(terms, np.nan_to_num(forms[..., 0], posinf=0, neginf=0), strict=True):
            used = {x: s / r for x, s, r in zip(inputs, slopes, radius, strict=True) if abs(s) > 10 * error}
            at_centre = _short(value if abs(value) > 10 * error else 0.0)
            self._tangents[term] = (at_centre, {x: _short(slope) for x, slope in used.items() if x in symbols})

    def _split(self, node: Expr) -> tuple[Fraction, dict[Expr, Fraction]]:
        """About the value of `node` at the centre, and the rest of it as a sum of factors."""
        value, weights = g.terms(node)
        rest: dict[Expr, Fraction] = defaultdict(Fraction)
        for term, weight in weights.items():
            at_centre, slopes = self._tangents[term]
            if at_centre:
                value += weight * at_centre
            for x, slope in slopes.items():
                rest[x] += (share := weight * slope)
                if self._centre[x]:
                    rest[ONE] -= share * self._centre[x]
        remainder = node - g.total(((weight, factor) for factor, weight in rest.items()), value)
        if remainder is not g.ZERO:
            rest[remainder] += 1
        return value, rest

    def form(self, root: Expr) -> Form:
        form: Form = defaultdict(Fraction)
        pending: dict[Expr, Fraction] = defaultdict(Fraction)

        def add(weight: Fraction, left: dict[Expr, Fraction], right: dict[Expr, Fraction]) -> None:
            for a, p in left.items():
                scale = weight * p / 2
                for b, q in right.items():
                    form[a, b] += (half := scale * q)
                    form[b, a] += half

        def postpone(weight: Fraction, node: Expr) -> None:
            offset, weights = g.terms(node)
            form[ONE, ONE] += weight * offset
            for term, share in weights.items():
                pending[term] += weight * share

        postpone(Fraction(1), root)
        for term in reversed(g.order([root])):
            if pending[term] and (term.op == "mul" or (term.op == "pow" and term.data == 2)):
                weight, a, b = pending.pop(term), term.args[0], term.args[-1]
                (p, left), (q, right) = self._split(a), self._split(b)
                add(weight, left, right)  # a b = (a - p)(b - q) + q a + p b - p q
                if p or q:
                    postpone(weight, g.total([(q, a), (p, b)], -p * q))
        value, rest = self._split(g.total((weight, term) for term, weight in pending.items()))
        add(Fraction(1), rest, {ONE: Fraction(1)})
        form[ONE, ONE] += value
        return {pair: weight for pair, weight in form.items() if weight}


def _short(number: float) -> Fraction:
    return Fraction(f"{number:.7g}")


def _factors(form: Form) -> list[Expr]:
    return list(dict.fromkeys(a for a, _ in form))


def _matrix(form: Form, factors: Sequence[Expr]) -> np.ndarray:
    return np.array([[float(form.get((a, b), 0)) for b in factors] for a in factors])


def _completed(form: Form, dropped: list[Expr], kept: list[Expr], sign: int) -> tuple[Expr, Expr] | None:
    """(rest, squares) with form = rest + sign * squares, where the rest has no factor among `dropped`."""
    squares, rest, zero = [], [], fmpq(0)
    rows: dict[Expr, dict[Expr, fmpq]] = {a: {} for a in _factors(form)}
    for (a, b), weight in form.items():
        rows[a][b] = fmpq(*weight.as_integer_ratio())
    for y in [*dropped, *kept]:
        row = {b: weight for b, weight in rows.get(y, {}).items() if weight}
        if sign * (pivot := row.get(y, zero)) <= 0:
            if y in dropped:
                return None
            continue
        shares = {b: weight / pivot for b, weight in row.items()}
        square = g.total((as_fraction(share), b) for b, share in shares.items()) ** 2
        if y in dropped:
            squares.append((as_fraction(sign * pivot), square))
        else:  # Left in the rest, but as a square, which encloses best.
            rest.append((as_fraction(pivot), square))
        for a, p in row.items():
            rows[a] |= {b: rows[a].get(b, zero) - p * share for b, share in shares.items()}
    factors = list(rows)
    for k, a in enumerate(factors):
        if others := [(as_fraction(2 * left), b) for b in factors[k + 1 :] if (left := rows[a].get(b))]:
            rest.append((Fraction(1), a * g.total(others)))
        if own := rows[a].get(a):
            rest.append((as_fraction(own), a**2))
    return g.total(rest), g.total(squares)


def _multipliers(form: np.ndarray, given: np.ndarray) -> list[Fraction]:
    """Two values of m, a small one first, for which form - m * given is negative definite."""
    roots = np.linalg.eigvals(np.linalg.pinv(given) @ form).real
    ends = np.unique([0.0, *roots[roots > 0]])
    for low, high in zip(ends, [*ends[1:], 4 * ends[-1] + 1], strict=True):
        if np.linalg.eigvalsh(form - (low + high) / 2 * given)[-1] < 0:
            return [Fraction(f"{low + share * (high - low):.4g}") for share in (0.1, 0.5)]
    return []


def _nonlinearity(ob: Obligation, form: Form, symbols: list[Expr], centre: np.ndarray) -> np.ndarray:
    """For each symbol, about how much it moves the gap through the remainders, on samples of the region."""
    inputs, factors = [v.symbol for v in ob.variables], _factors(form)
    low, high = np.array([v.box for v in ob.variables]).T
    box = sampling.in_boxes(low[None].repeat(64, 0), high[None].repeat(64, 0), np.zeros(1), np.random.default_rng(0))
    points = centre + (box - centre) / 2
    moved = np.vstack([points, *(np.where([y is x for y in inputs], centre, points) for x in symbols)])
    values = enclose(record(factors, inputs, 0), moved, moved).high.reshape(len(factors), len(symbols) + 1, -1)
    pull = abs(_matrix(form, factors) @ values[:, 0]).mean(1) * [factor not in symbols for factor in factors]
    return np.nan_to_num(pull @ abs(values[:, 1:] - values[:, :1]).mean(2), nan=np.inf)


def is_ellipsoid(gap: Expr) -> bool:
    """Whether gap <= 0 is one. Floating point spares the exact test for most that are not."""
    if gap not in _IS_ELLIPSOID:
        symbols, found = g.variables(gap), None
        matrix = rewrite.quadratic_part(gap, symbols) if degree_of(gap) < np.inf and not g.is_affine(gap) else None
        if matrix is not None and np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] > 0:
            with suppress(InvalidCertificate):
                found = ellipsoid(gap)
        _IS_ELLIPSOID[gap] = found is not None
    return _IS_ELLIPSOID[gap]


def ellipsoid_of(ob: Obligation) -> tuple[int, Obligation] | None:
    """The first given that is an ellipsoid in three or more variables, and the obligation confined to it."""
    for index, given in enumerate(ob.constraints):
        if len(g.variables(given)) > 2 and is_ellipsoid(given.args[0]):
            return index, in_ellipsoid(ob, index)
    return None


def _switching_axes(ob: Obligation, symbols: list[Expr]) -> np.ndarray | None:
    """Axes in which each sum of `symbols` that saturates is one variable. None if there is no such sum."""
    inputs, widths = [v.symbol for v in ob.variables], np.array([v.box[1] - v.box[0] for v in ob.variables])
    nodes = g.order([last_option(ob)])
    curved = {node.args[0] for node in nodes if node.op in g.FUNCTIONS}  # These keep their own axes.
    axes, free = np.eye(len(inputs)), np.array([x in symbols and x not in curved for x in inputs])
    for node in nodes:
        for arg in node.args if node.op in ("min", "max", "abs", "tanh") else ():
            weights = g.terms(arg)[1] if g.is_affine(arg) else {}
            row = np.array([float(weights.get(x, 0)) * (x in symbols) for x in inputs])
            shares = abs(np.linalg.solve(axes.T, row)) * widths * free
            if np.count_nonzero(row) > 1 and shares.max() > 1e-6 * (abs(row) @ widths):
                axes[shares.argmax()], free[shares.argmax()] = row, False
    return None if np.array_equal(axes, np.eye(len(inputs))) else axes


def completions(ob: Obligation) -> Iterator[Completion]:
    """Ways to complete the squares, the most promising first."""
    if len(g.order([ob.show])) > schedule.MOST_NODES_FOR_SQUARES or (found := ellipsoid_of(ob)) is None:
        return
    # The axes are changed before the ellipsoid cuts the ranges, so those must be finite as they stand.
    can_turn = all(np.isfinite(v.box[1] - v.box[0]) and not v.integer for v in ob.variables)
    if (axes := _switching_axes(found[1], g.variables(ob.constraints[found[0]])) if can_turn else None) is not None:
        found = found[0], in_ellipsoid(with_axes(ob, axes), found[0])
    index, ob = found
    if not g.is_atom(last_option(ob)):
        return
    gap, givens = last_option(ob).args[0], [given.args[0] for given in ob.constraints]
    symbols = g.variables(givens[index])
    centre = sampling.corners(ob.variables, 1)[-1]
    expansion = _Expansion(ob, [gap, *givens], symbols, centre)
    form, ellipsoid = expansion.form(gap), expansion.form(givens[index])
    if len(_factors(form)) > len(symbols) + schedule.MOST_REMAINDERS:
        return
    effects = _nonlinearity(ob, form, symbols, centre)
    for k in () if axes is None else np.flatnonzero((axes != np.eye(len(axes))).any(1)).tolist():
        effects[symbols.index(ob.variables[k].symbol)] = effects.max()  # It saturates, if only near the edge.
    order = [symbols[k] for k in np.argsort(effects, kind="stable")]
    weak = int((effects <= schedule.WEAK_NONLINEARITY * effects.max()).sum())
    options: list[tuple[Form, tuple[tuple[int, Fraction], ...]]] = []
    for k, given in enumerate(givens):
        if set(_factors(other := expansion.form(given))) <= {*symbols, ONE}:
            for m in _multipliers(*(_matrix(each, [*symbols, ONE]) for each in (form, other))):
                options.append((form | {pair: form.get(pair, 0) - m * w for pair, w in other.items()}, ((k, m),)))
    for count in dict.fromkeys([len(symbols), weak]) if weak else [len(symbols)]:
        for weighted, multipliers in options or [(form, ())]:
            upper = _completed(weighted, order[:count], order[count:], -1)
            lower = _completed(ellipsoid, order[:count], order[count:], 1)
            if upper is not None and lower is not None:
                hints = Proof("squares", axes=axes, multipliers=multipliers, ellipsoid=index, squares=(*upper, *lower))
                yield Completion(ob, hints, without_squares(ob, hints))
