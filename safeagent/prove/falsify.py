"""Local search for counterexamples too thin for boxes to fall into. It only suggests; the checker confirms."""

from collections.abc import Iterator

import numpy as np

from safeagent.check.blas import one_blas_thread
from safeagent.check.rules.obligations import Obligation
from safeagent.model import graph as g
from safeagent.numeric.enclose import enclose, record
from safeagent.numeric.sampling import margin
from safeagent.numeric.tape import cost


class LocalSearch:
    """Maximises `objective` subject to `limits` <= 0, with gradients from the slopes of tiny boxes."""

    def __init__(self, ob: Obligation, objective: g.Expr) -> None:
        self.tape = record([objective, *map(margin, ob.given)], [v.symbol for v in ob.variables])
        self.low, self.high = np.array([v.box for v in ob.variables]).reshape(-1, 2).T
        self.whole = np.array([v.integer for v in ob.variables], bool)
        self.work = 0

    def values(self, points: np.ndarray) -> np.ndarray:
        """(objective and limits, points)."""
        return enclose(self.tape, points, points, forms=True).forms[:, 0]

    def best_of(self, points: np.ndarray, count: int) -> np.ndarray:
        """The most promising starts: high, and nearly within the limits."""
        values = self.values(points)
        excess = np.maximum(values[1:] / (values[1:].std(1, keepdims=True) + 1e-300), 0).sum(0)
        return points[np.argsort(2 * excess - values[0] / (values[0].std() + 1e-300), kind="stable")[:count]]

    def maximise(self, start: np.ndarray, inset: float = 1e-9) -> np.ndarray:
        """A local maximum, `inset` inside the limits in units of their gradients."""
        scale = np.where(np.isfinite(self.high - self.low), self.high - self.low, 1 + abs(start)) + 1e-300
        last: dict[bytes, np.ndarray] = {}

        def forms(y: np.ndarray) -> np.ndarray:
            if (key := y.tobytes()) not in last:
                last.clear()
                self.work += 16 * cost(self.tape) + 40_000
                found = enclose(self.tape, ((y - 1e-9) * scale)[None], ((y + 1e-9) * scale)[None], forms=True).forms[
                    ..., 0
                ]
                last[key] = np.hstack([found[:, :1], found[:, 2:] * 1e9])
            return last[key]

        first = np.clip(start, self.low, self.high) / scale
        unit = np.linalg.norm(forms(first)[:, 1:], axis=1) + 1e-300
        fixed = np.where(self.whole, first, np.nan)
        uphill = forms(first)[0, 1:]
        blocked = self.whole | ((uphill >= 0) & (start >= self.high)) | ((uphill <= 0) & (start <= self.low))
        if blocked.all() and (forms(first)[1:, 0] <= -inset * unit[1:]).all():  # A corner that is a maximum already.
            return np.clip(np.where(self.whole, np.round(start), start), self.low, self.high)
        from scipy.optimize import minimize  # It takes a while to import.

        limits = {
            "type": "ineq",
            "fun": lambda y: -forms(y)[1:, 0] / unit[1:] - inset,
            "jac": lambda y: -forms(y)[1:, 1:] / unit[1:, None],
        }
        with np.errstate(all="ignore"), one_blas_thread():
            result = minimize(
                lambda y: (-forms(y)[0, 0] / unit[0] / 8, -forms(y)[0, 1:] / unit[0] / 8),
                first, jac=True, method="SLSQP",
                bounds=list(zip(np.fmax(fixed, self.low / scale), np.fmin(fixed, self.high / scale), strict=True)),
                constraints=[limits] if len(unit) > 1 else [], options={"maxiter": 60, "ftol": 1e-12},
            )  # fmt: skip
        # Twelve digits hide the last bits, in which one machine's linear algebra differs from another's.
        found = np.array([float(f"{x:.12g}") for x in np.nan_to_num(result.x * scale)])
        return np.clip(np.where(self.whole, np.round(found), found), self.low, self.high)


def falsify(local: LocalSearch, points: np.ndarray, tries: int) -> Iterator[np.ndarray]:
    """Points at which the objective seems not to be negative."""
    for start in local.best_of(points, tries):
        found = local.maximise(start)
        value, *limits = local.values(found[None])[:, 0]
        if value >= 0 and all(limit <= 0 for limit in limits):
            yield found
