"""A tube that lets go of the runs that have entered the goal, so that they need not all be in it at once."""

import numpy as np

from safeagent.check.tube.forms import BLUR, TINY
from safeagent.check.tube.loop import Loop
from safeagent.check.tube.sample import Fault, Outcome
from safeagent.check.tube.tube import Function, Tube, Zonotope
from safeagent.model import graph as g
from safeagent.model.graph import Expr


def pieces_of(gap: Expr) -> list[Expr]:
    """Expressions whose largest is `gap`. A single `abs` or `max` with a positive weight is taken apart."""
    weights = g.terms(gap)[1]
    kinks = [term for term, weight in weights.items() if term.op in ("abs", "max") and weight > 0]
    if len(kinks) != 1:
        return [gap]
    (kink,) = kinks
    rest, options = gap - weights[kink] * kink, kink.args if kink.op == "max" else (kink.args[0], -kink.args[0])
    return [piece for option in options for piece in pieces_of(rest + weights[kink] * option)]


def on_the_positive_side(points: Zonotope, gap: Zonotope) -> Zonotope:
    """A set that holds those of `points` at which the one row `gap`, whose first symbols are theirs, is not negative.

    There gap = middle + radius s for a new symbol s, and so x = x + slope (middle + radius s - gap) for any slopes.
    Those of least squares leave the least of the old generators (Alamo, Bravo and Camacho, 2005).
    """
    count = points.generators.shape[1]
    shared, middle = gap.generators[0, :count], gap.high[0] / 2
    radius = (middle + abs(gap.generators[0, count:]).sum() + gap.slack[0]) * (1 + BLUR) + TINY
    slopes = points.generators @ shared / (shared @ shared + TINY)
    sizes = abs(points.centre) + abs(points.generators).sum(1) + points.slack
    sizes += abs(slopes) * (abs(gap.centre[0]) + abs(shared).sum() + 2 * radius)
    generators = np.column_stack([points.generators - np.outer(slopes, shared), slopes * radius])
    slack = points.slack + BLUR * sizes + TINY
    return points._replace(centre=points.centre + slopes * (middle - gap.centre[0]), generators=generators, slack=slack)


class TrimmedTube(Tube):
    """Its sets enclose the paths that were not in the goal at any earlier sample. `cuts` counts what that gained."""

    def __init__(self, loop: Loop, generators: int) -> None:
        super().__init__(loop, generators)
        apart = {a: g.all_of(*(g.atom(a.op, gap) for gap in pieces_of(a.args[0]))) for a in g.atoms(loop.goal)}
        (self._goal,) = g.substitute([loop.goal], apart)
        self._atoms = g.atoms(self._goal)
        self._gaps = Function([atom.args[0] for atom in self._atoms], [], loop.symbols)
        self.cuts, self._near = 0, False

    @np.errstate(all="ignore")
    def _trim(self) -> None:
        """Where the goal is down to one comparison, or to a choice of them, the paths that go on all fail it."""
        points = self.whole
        gaps = self._gaps.on(points)
        settled = {
            atom: g.TRUE if high < 0 else g.FALSE
            for atom, low, high in zip(self._atoms, gaps.low, gaps.high, strict=True)
            if high < 0 or low > 0
        }
        (rest,) = g.substitute([self._goal], settled)
        for atom in rest.args if rest.op == "or" else [rest]:
            if atom in self._atoms and (gap := gaps.rows(np.array([self._atoms.index(atom)]))).low[0] < 0:
                trimmed = on_the_positive_side(points, gap)
                if np.isfinite(trimmed.generators).all() and np.isfinite(trimmed.centre).all():
                    self.resume(trimmed)
                    self.cuts += 1
                    return

    def begin(self, start: Zonotope, samples: int = 0) -> Outcome:
        outcome = super().begin(start, samples)
        self._near = outcome.may_have_arrived and not outcome.arrived
        return outcome

    def advance(self, samples: int, substeps: int, loose: np.ndarray | None = None) -> Outcome:
        done = 0
        while True:
            if self._near:
                self._trim()
            outcome = super().advance(min(samples, 1), substeps, loose)
            done, self._near = done + outcome.samples, outcome.may_have_arrived and not outcome.arrived
            if done == samples or outcome.fault != Fault.NONE or outcome.arrived:
                return outcome._replace(samples=done)
