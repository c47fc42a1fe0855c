"""Expansions per CPU second on the pendulum, beside A* written for that problem alone, and the memory of a node.

    python benchmarks/search.py

All three searches solve pendulum-descending with the thesis's heuristic, and must agree on the cost. Only the search
here proves that heuristic first, merges equal states and checks each sample for safety; all of that is timed.
"""

import heapq
import math
import resource
import time

import numba
from numba.extending import register_jitable

import safeagent as sa

U_MAX, H, TOP = 0.2222, 0.01, 0.00707107518


@register_jitable
def act(theta, omega, torque, samples):
    """MEA(torque) for one action: the state, the cost, and whether it reached the goal."""
    balance = math.asin(torque)
    band = (balance - math.asin(torque / 2)) / 2
    for sample in range(samples):
        side = 1.0 if omega > 0 or (omega == 0 and theta >= 0) else -1.0
        u = side * torque
        if 0 < side * omega <= 0.1 and min(abs(side * theta + math.pi - balance), abs(side * theta + balance)) <= band:
            u /= 2
        a1 = math.sin(theta) + u
        a2 = math.sin(theta + H / 2 * omega) + u
        a3 = math.sin(theta + H / 2 * (omega + H / 2 * a1)) + u
        a4 = math.sin(theta + H * (omega + H / 2 * a2)) + u
        theta, omega = theta + H * (omega + H / 6 * (a1 + a2 + a3)), omega + H / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
        theta += -2 * math.pi if theta > math.pi else 2 * math.pi if theta < -math.pi else 0.0
        if math.cos(theta) + omega * omega / 2 >= 1:
            way = abs(theta) if theta * omega < 0 else 2 * math.pi - abs(theta)
            swing = 0 if abs(theta) <= TOP else math.ceil(math.log(math.tan(way / 4) / math.tan(TOP / 4)) / H)
            return theta, omega, (sample + 1 + swing) * H, True
    return theta, omega, samples * H, False


def astar(samples):
    queue, expansions = [(0.0, 0.0, math.pi, 0.0, False)], 0
    while True:
        _, cost, theta, omega, goal = heapq.heappop(queue)
        if goal:
            return cost, expansions
        expansions += 1
        for torque in (U_MAX, U_MAX / 2):
            a, w, spent, done = act(theta, omega, torque, samples)
            estimate = 0.0 if done else (1 - math.cos(a) - w * w / 2) / (2 * U_MAX)
            heapq.heappush(queue, (cost + spent + estimate, cost + spent, a, w, done))


def ours(samples):
    plan = sa.search(sa.load("pendulum-descending", {"duration": f"{samples} / 100"}), heuristic="lyapunov")
    assert plan.optimal
    return plan.cost, plan.expansions


def timed(search, samples):
    search(400)  # Compile.
    start = time.process_time()
    cost, expansions = search(samples)
    return cost, expansions, time.process_time() - start


def speed():
    rivals = {"numba A*": (numba.njit(astar), 100), "Python A*": (astar, 125)}
    for name, (rival, samples) in rivals.items():
        (cost, count, seconds), (our_cost, our_count, our_seconds) = timed(rival, samples), timed(ours, samples)
        assert math.isclose(cost, our_cost), (cost, our_cost)
        print(
            f"duration {samples / 100:g}, cost {cost:.2f}: {our_count / our_seconds:,.0f} expansions a second, "
            f"{name} {count / seconds:,.0f}. Ratio {our_count / our_seconds / (count / seconds):.1f}, "
            f"and {seconds / our_seconds:.1f} in time to the answer"
        )


def memory(megabytes=510):
    """Fill the memory with a search that cannot end, and see what the process really took."""
    from safeagent.agents.search.best_first import bytes_per_node

    formulation = sa.load("pendulum-torques", {"duration": 0.05})
    plan = sa.search(formulation, "uniform-cost", memory=megabytes * 1e6, timeout=600)
    assert plan.stopped == "memory"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts in kilobytes.
    print(f"{megabytes * 1e6 // bytes_per_node(2):,.0f} nodes: the whole process peaked at {peak:.0f} MB")


if __name__ == "__main__":
    memory()
    speed()
