"""A barrier B that takes the walls and obstacles out of the set of a Lyapunov function V.

A set of V is centred on the equilibrium, so if it holds the starts it may hold an obstacle on the other side. B is
negative on the starts, positive on the obstacles, and has rate(B) + r B < 0 on that set, which is convex for a fixed r
(Kong and others, 2013). Then max(V, 1 + k B) is a Lyapunov function, for k large enough.
"""

from collections.abc import Iterator

import numpy as np

from safeagent.prove.polynomials import Given, gram_size, monomials, require_nonnegative
from safeagent.prove.semidefinite import Program
from safeagent.prove.synthesis.convex import schedule
from safeagent.prove.synthesis.convex.ascent import Candidate
from safeagent.prove.synthesis.convex.functions import Polynomial
from safeagent.prove.synthesis.convex.rays import edge_radii
from safeagent.prove.synthesis.convex.rounds import require_above, require_below, space_of
from safeagent.prove.synthesis.convex.sets import Starts, Walls

_SHELLS = np.array([0.2, 0.45, 0.65, 0.85, 1.0])  # Shares of the radius at which a field that is no polynomial is seen.


def _steep_barrier(candidate: Candidate, walls: Walls, starts: Starts, degree: int, rate: float) -> Polynomial | None:
    """k B, on the set V <= 1. Wherever it is between -1 and 0, it falls."""
    V, loop, rays = candidate.V, candidate.surveyor.loop, candidate.surveyor.rays
    frame, basis, program = V.frame, monomials(V.basis.count, degree), Program()
    weights, margin = program.array(len(basis)), program.array()
    program.require_zero(weights[0] + 1)
    program.require_nonnegative(schedule.BARRIER_MARGIN - margin)
    require_below(program, frame, basis, weights, -margin, starts)
    require_above(program, frame, basis, weights, margin, [*walls.planes, *walls.obstacles], within=V)
    inside = (_SHELLS[:, None, None] * edge_radii(V, rays)[:, None] * rays).reshape(-1, basis.count)
    space = space_of(loop, frame, basis, 0, schedule.LARGEST_GRAM_MATRIX)
    z = inside if space is None else space.nodes
    for change in np.nan_to_num(loop.changes(basis, frame, z), posinf=0, neginf=0):
        room = -(change / rate + basis(z)) @ weights - margin
        if space is None:
            program.require_nonnegative(room)
        else:
            require_nonnegative(program, space, room, [Given(V(z) - 1, V.basis.degree)])
    sizes = program.array(len(basis))  # A flat barrier leaves most of the set.
    program.require_nonnegative(sizes - weights)
    program.require_nonnegative(sizes + weights)
    solution = program.minimise(1e-4 * sizes.sum() - margin, 1e-7)
    if solution is None or margin.at(solution) < schedule.LEAST_BARRIER_MARGIN:
        return None
    return Polynomial(frame, basis, weights.at(solution) * 2 / margin.at(solution))


def steep_barriers(candidate: Candidate, walls: Walls, starts: Starts) -> Iterator[Polynomial]:
    """For a few degrees and rates, the simplest first."""
    loop, V = candidate.surveyor.loop, candidate.V
    slowest = max(-max(map(loop.growth_rate, loop.jacobians(V.frame))), candidate.surveyor.pace / 2)
    for degree in schedule.BARRIER_DEGREES:
        for share in schedule.BARRIER_RATES:
            rate = share * slowest if loop.core.time == "continuous" else min(share * slowest, 0.9)
            affordable = V.basis.degree <= degree and gram_size(V.basis.count, degree) <= schedule.LARGEST_GRAM_MATRIX
            if affordable and (barrier := _steep_barrier(candidate, walls, starts, degree, rate)) is not None:
                yield barrier
