"""The shortest vector that satisfies linear inequalities (Lawson and Hanson, 1974, chapter 23)."""

from functools import cache
from typing import Any

import numpy as np

Array = np.ndarray
_INFEASIBLE = 1e-9


@cache
def solver() -> Any:
    """Loaded when a planner is made, since to import it takes a plain shield a quarter of a second."""
    from scipy.optimize import nnls

    return nnls


def shortest(normals: Array, bounds: Array) -> Array | None:
    """The least z with normals @ z <= bounds, or None if none is found. Rows that z cannot change are left out."""
    lengths = np.sqrt((normals**2).sum(axis=1))
    rows = (lengths > 0) & np.isfinite(lengths + bounds)
    if not rows.any():
        return None
    system = -np.column_stack([normals[rows], bounds[rows]]).T / lengths[rows]
    last = np.eye(len(system))[-1]
    try:
        residual = system @ solver()(system, last)[0] - last
    except RuntimeError:  # It ran out of iterations.
        return None
    return residual[:-1] / -residual[-1] if residual[-1] < -_INFEASIBLE else None
