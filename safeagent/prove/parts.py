"""Split an obligation with parameters, so that each part pays only for those that it reads (check/steps/parts.py)."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import compress

import numpy as np

from safeagent import budget
from safeagent.check.rules.obligations import Obligation
from safeagent.check.steps.matrices import rotated
from safeagent.check.steps.parts import generalised, read_by
from safeagent.model import graph as g
from safeagent.model.graph import Expr
from safeagent.numeric import sampling
from safeagent.numeric.enclose import enclose, record
from safeagent.prove import schedule


class Splitter:
    """Chooses the givens for each part."""

    def __init__(self, ob: Obligation) -> None:
        self._parameters = {v.symbol for v in ob.variables if v.parameter}
        self._read = [set(g.variables(given)) for given in ob.given]
        self._needs = [read & self._parameters for read in self._read]
        self._readers = Counter(x for needs in self._needs for x in needs)

    def options(self, show: Expr) -> Iterator[tuple[int, ...]]:
        """Ever more givens: first those that read no other parameters than `show` does, and at last all.

        Each step takes in the parameters of the related givens that add the fewest, and of those the most widely read.
        """
        related = set(g.variables(show))
        taken = related & self._parameters
        for _ in range(schedule.WIDENINGS_OF_A_PART):
            yield (givens := tuple(k for k, needs in enumerate(self._needs) if needs <= taken))
            if len(givens) == len(self._needs):
                return
            pairs = zip(self._read, self._needs, strict=True)
            additions = [needs - taken for read, needs in pairs if read & related and not needs <= taken]
            prices = [(len(new), -sum(self._readers[x] for x in new)) for new in additions]
            taken = taken.union(*compress(additions, (price == min(prices) for price in prices)))
            related |= taken
        yield tuple(range(len(self._needs)))


def completions_of(
    ob: Obligation, show: Expr, givens: Sequence[int], axes: np.ndarray | None, point: dict[Expr, Fraction]
) -> Iterator[list[Fraction]]:
    """Points that may refute `ob`, from one that refutes a part. The other variables are at corners or middles."""
    general = generalised(ob, show, givens).variables
    turned, back = (general, {}) if axes is None else rotated(general, axes)
    # A variable that dropped out is its own axis. Its middle leaves the others the most room.
    at = {z.symbol: g.const(point.get(z.symbol, sum(z.box) / 2)) for z in turned}
    found = g.substitute([back.get(v.symbol, v.symbol) for v in general], at)
    own = read_by([*(ob.given[k] for k in givens), show], ob.variables)
    values = {v.symbol: value.data for v, value in zip(own, found, strict=True)}
    symbols, corners = [v.symbol for v in ob.variables], sampling.corners(ob.variables, schedule.FILLINGS)[::-1]
    points = [[values.get(x, Fraction(end)) for x, end in zip(symbols, corner, strict=True)] for corner in corners]
    near = np.array(points, float)
    return compress(points, enclose(record([ob.statement], symbols, 0), near, near).low[0] == 0)


def relative_axes(ob: Obligation) -> np.ndarray | None:
    """Axes in which some variables drop out, because only differences from them are read. None if there are none.

    Nothing changes along a direction that all the sums annul, so one variable goes for each such direction.
    """
    variables, nodes = ob.variables, g.order([*ob.given, ob.show])
    if len(variables) > schedule.MOST_RELATIVE_VARIABLES or any(v.integer or np.isinf(v.box).any() for v in variables):
        return None
    sums = [g.terms(arg)[1] for node in nodes if node.op != "sum" for arg in node.args if arg.op in ("sum", "var")]
    basis = _row_basis(dict.fromkeys(tuple(each.get(v.symbol, Fraction(0)) for v in variables) for each in sums))
    axes = np.eye(len(variables))
    for pivot, row in basis.items():
        axes[pivot] = row
    in_doubles = all(axes[pivot].tolist() == row for pivot, row in basis.items())
    return axes if in_doubles and (axes != np.eye(len(variables))).any() else None


def _row_basis(rows: Iterable[Sequence[Fraction]]) -> dict[int, list[Fraction]]:
    """The reduced row echelon form, by pivot column."""
    basis: dict[int, list[Fraction]] = {}
    for row in map(list, rows):
        budget.consult()
        for column, other in basis.items():
            row = [a - row[column] * b for a, b in zip(row, other, strict=True)] if row[column] else row
        if (pivot := next((k for k, entry in enumerate(row) if entry), None)) is not None:
            row = [entry / row[pivot] for entry in row]
            basis = {k: [a - old[pivot] * b for a, b in zip(old, row, strict=True)] for k, old in basis.items()}
            basis[pivot] = row
    return basis
