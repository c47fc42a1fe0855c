"""A predictive safety filter for the quadrotor (Wabersich and Zeilinger, 2021), in CasADi with IPOPT.

It has every advantage: it ignores wind and sensor error, tests safety only at the samples, looks one second ahead, and
starts from its last solution and multipliers.
"""

import casadi
import numpy as np
from recovery_plants import Plant

HORIZON = 50


def _rate(x: casadi.SX, u: casadi.SX) -> casadi.SX:
    (sr, sp, sy), (cr, cp, cy) = (casadi.vertsplit(f(x[6:9])) for f in (casadi.sin, casadi.cos))
    up, turn = casadi.vertcat(cr * sp * cy + sr * sy, cr * sp * sy - sr * cy, cr * cp), (x[10] * sr + x[11] * cr) / cp
    angles = casadi.vertcat(x[9] + turn * sp, x[10] * cr - x[11] * sr, turn)
    spin = u[1:] + 0.55 * x[11] * casadi.vertcat(-x[10], x[9], 0)
    return casadi.vertcat(x[3:6], u[0] * up - casadi.DM([0, 0, 9.81]), angles, spin)


class PredictiveFilter:
    """The nearest input from which the model can come nearly to rest, level, within the horizon."""

    def __init__(self, plant: Plant, pillars: np.ndarray) -> None:
        given, nodes = casadi.SX.sym("given", 16), casadi.SX.sym("nodes", 16, HORIZON)  # Inputs, and the next state.
        x, conditions, scales = given[:12], [], np.diff(plant.limits).ravel()
        for u, after in ((node[:4], node[4:]) for node in casadi.horzsplit(nodes)):
            step = x + plant.period * _rate(x + plant.period / 2 * _rate(x, u), u)
            conditions += [after - step, *(casadi.sumsqr(after[:2] - c) - 0.25**2 for c in pillars)]
            x = after
        effort = casadi.sumsqr((nodes[:4, 1:] - casadi.repmat(casadi.DM([9.81, 0, 0, 0]), 1, HORIZON - 1)) / 100)
        cost = casadi.sumsqr((nodes[:4, 0] - given[12:]) / scales) + 1e-3 * effort
        problem = {"x": casadi.vec(nodes), "p": given, "f": cost, "g": casadi.vertcat(*conditions)}
        quick = {"print_level": 0, "sb": "yes", "warm_start_init_point": "yes", "mu_init": 1e-4, "tol": 1e-4}
        self._solve = casadi.nlpsol(
            "filter", "ipopt", problem, {"print_time": False, "ipopt": quick | {"max_iter": 200}}
        )
        box = np.tile(np.vstack([plant.limits, plant.ranges]), (HORIZON, 1, 1))
        box[:, 4:7], box[:, 10:12] = [[-2, 2], [-2, 2], [0.2, 2.5]], [-1, 1]
        box[-1, 7:] = [-0.2, 0.2]
        upper = np.tile([0.0] * 12 + [np.inf] * len(pillars), HORIZON)
        self._bounds = {"lbx": box[..., 0].ravel(), "ubx": box[..., 1].ravel(), "lbg": 0, "ubg": upper}
        self._warm = {"x0": np.tile([9.81, 0, 0, 0, 0, 0, 1.35, *[0] * 9], HORIZON)}
        self.failures = 0

    def filter(self, state: np.ndarray, proposal: np.ndarray) -> np.ndarray:
        found = self._solve(p=np.r_[state, proposal], **self._bounds, **self._warm)
        self.failures += not self._solve.stats()["success"]
        rows = {name: found[name].full().reshape(HORIZON, -1) for name in ("x", "lam_x", "lam_g")}
        self._warm = {f"{name}0": np.vstack([own[1:], own[-1:]]).ravel() for name, own in rows.items()}
        return rows["x"][0, :4]
