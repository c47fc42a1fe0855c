"""hj-reachability on the car of `dubins-avoid`: prints its estimate of the safe volume, and CPU seconds on one core.

It imports nothing of safeagent, so that it can run in an environment of its own. Compiling is not counted.
"""

import os
import time

import hj_reachability as hj
import jax.numpy as jnp
import numpy as np

GRID, HORIZON = (41, 41, 41), 5.0


class Car(hj.ControlAndDisturbanceAffineDynamics):
    def open_loop_dynamics(self, state, _):
        return jnp.array([jnp.cos(state[2]), jnp.sin(state[2]), 0.0])

    def control_jacobian(self, *_):
        return jnp.array([[0.0], [0.0], [1.0]])

    def disturbance_jacobian(self, *_):
        return jnp.eye(3, 2)


def centred(*radii):
    return hj.sets.Box(-np.array(radii), np.array(radii))


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Before jax counts the cores.
    car = Car("max", "min", centred(1.0), centred(0.1, 0.1))
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(centred(4.0, 4.0, np.pi), GRID, periodic_dims=2)
    places = grid.states[..., :2]
    clearance = jnp.minimum(jnp.linalg.norm(places, axis=-1) - 1, 4 - abs(places).max(-1))
    settings = hj.SolverSettings.with_accuracy("high", hamiltonian_postprocessor=hj.solver.backwards_reachable_tube)
    for horizon in (HORIZON / 1000, HORIZON):  # The first compiles.
        began = time.process_time()
        values = hj.step(settings, car, grid, 0.0, clearance, -horizon, progress_bar=False).block_until_ready()
        seconds = time.process_time() - began
    print(float((values > 0).sum() * np.prod(np.array(grid.spacings))), seconds)
