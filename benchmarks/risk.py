"""How tight the proved risks are, and how the shield spends them.

python benchmarks/risk.py [trolley] [tightness] [shield] [masses] [--episodes N]

The true risks come from closed forms, or from value iteration by Gauss and Legendre's rule, which is exact to many
digits for these smooth kernels. Times are CPU seconds on one thread, with the check.
"""

import argparse
from pathlib import Path

import numpy as np
from clock import timed
from scipy.linalg import expm
from scipy.stats import norm

import safeagent as sa
from safeagent.numeric.compile import Compiled

HERE = Path(__file__).parent
NODES, WEIGHTS = np.polynomial.legendre.leggauss(601)
PUSHES = 0.25 * np.arange(-1, 2)


def kernel(means, deviation):
    """From states with these mean successors: the chance of landing at each node of [-1, 1], below it, and above."""
    inside = norm.pdf(NODES, means[..., None], deviation) * WEIGHTS
    return inside, norm.cdf(-1, means, deviation), norm.sf(1, means, deviation)


def least_risk(means, deviation, within):
    """Of leaving [-1, 1] from 0, with a row of `means` for each action."""
    (inside, below, above), risk = kernel(means, deviation), np.zeros(len(NODES))
    for _ in range(within):
        risk = (below + above + inside @ risk).min(0)
    return risk[len(NODES) // 2]


def on_a_line(step, deviation, pushed=False, **task):
    menu = {"input": {"u": [-1, 1]}, "actions": {"left": {"u": -1}, "stay": {"u": 0}, "right": {"u": 1}}}
    return sa.Formulation(
        state={"x": [-1, 1]},
        noise={"z": {"normal": deviation}},
        step={"x": step},
        task={"start": {"x": 0}, "risk": 0.9} | task,
        **menu if pushed else {},
    )


def known_risks():
    walk = sa.Formulation(
        state={"n": {"range": [0, 40], "integer": True}},
        noise={"z": {"finite": [-1, 1], "weights": [1, 3]}},
        step={"n": "n + z"},
        task={"goal": "n >= 40", "safe": "n >= 1", "start": {"n": 20}, "risk": 0.9},
    )
    yield "gambler's ruin, no time limit", walk, (3.0**-20 - 3.0**-40) / (1 - 3.0**-40)
    yield "random walk, 30 steps", on_a_line("x + z", 0.1, within=30), least_risk(NODES[None], 0.1, 30)
    yield "stable map, 100 steps", on_a_line("0.8 * x + z", 0.1, within=100), least_risk(0.8 * NODES[None], 0.1, 100)
    unstable = on_a_line("1.1 * x + 0.25 * u + z", 0.14, True, within=50)
    yield "unstable map, three actions", unstable, least_risk(1.1 * NODES + PUSHES[:, None], 0.14, 50)
    inside, below, _ = kernel(NODES + 0.03, 0.08)
    drifting = on_a_line("x + 0.03 + z", 0.08, goal="x >= 1", safe="x >= -1")
    yield (
        "drift to a goal, no time limit",
        drifting,
        np.linalg.solve(np.eye(len(NODES)) - inside, below)[len(NODES) // 2],
    )
    pair = sa.Formulation(
        state={"x": {"shape": [2], "range": [-1, 1]}},
        noise={"z": {"shape": [2], "normal": 0.15}},
        step={"x": "0.7 * x + z"},
        task={"start": {"x": 0}, "within": 30, "risk": 0.9},
    )
    yield "two states, 30 steps", pair, 1 - (1 - least_risk(0.7 * NODES[None], 0.15, 30)) ** 2


def tightness():
    for name, formulation, truth in known_risks():
        verdict, seconds = timed(sa.verify, formulation, jobs=1)
        print(
            f"{name:32} true {truth:.3g}, proved {verdict.risk:.3g}: {verdict.risk / truth:.2f} times, {seconds:.1f} s"
        )


def trolley():
    verdict, seconds = timed(sa.verify, sa.load(HERE.parent / "examples" / "gusty_trolley.toml"), jobs=1)
    print(f"gusty trolley: risk {verdict.risk:.3g}, expected steps {verdict.expected_steps:g}, {seconds:.1f} s")


def worst_agent(shield, within, deviation, levels=48):
    """The agent that fails most behind the shield, by dynamic programming over time, state and spare risk.

    Returns its table of actions, the grid of spare risks, and an estimate of its chance of failing.
    """
    spares = np.append(0, np.geomspace(shield.risk * 1e-4, shield.risk, levels))
    inside, below, above = kernel(NODES + PUSHES[:, None], deviation)
    value, tables = np.zeros((len(NODES), len(spares))), []
    for step in reversed(range(within)):
        prices = shield.prices.of(NODES[:, None], np.full(len(NODES), step)).T
        after = (below + above)[..., None] + inside @ value
        options = np.array(
            [
                [np.interp(spares - price, spares, row, left=-1) for price, row in zip(*own, strict=True)]
                for own in zip(prices, after, strict=True)
            ]
        )
        value = options.max(0)
        tables.insert(0, options.argmax(0))
    return np.array(tables), spares, np.interp(shield.start([0.0]).spare, spares, value[len(NODES) // 2])


def failures_of_the_worst(shield, within, deviation, episodes, rng):
    (actions, spares, expected), failures, alarms = worst_agent(shield, within, deviation), 0, 0
    for done in range(0, episodes, 50_000):
        x = np.zeros((min(50_000, episodes - done), 1))
        run, rows = shield.start_many(x), np.arange(len(x))
        for step in range(within):
            place = np.searchsorted(NODES, x[:, 0]).clip(max=len(NODES) - 1)
            executed, _ = run.filter(actions[step, place, np.searchsorted(spares, run.spare, "right") - 1], rows)
            x[rows, 0] += PUSHES[executed[rows]] + rng.normal(0, deviation, len(rows))
            run.observe(x, rows, 1)
            rows = rows[abs(x[rows, 0]) <= 1]
        failures, alarms = failures + len(x) - len(rows), alarms + run.violated.sum()
    return failures, alarms, expected


def learned_cost(shield, within, deviation, rng, batch=2000, rounds=150):
    """Of Q-learning that is paid for staying near 0.4, and pays for a fall. With no shield, it is on its own."""
    q, visits = np.zeros((2, within + 1, 40, 3))

    def play(count, exploring):
        x, rows, total = np.zeros((count, 1)), np.arange(count), 0.0
        run = shield and shield.start_many(x)
        for step in range(within):
            cell = ((x[:, 0] + 1) * 20).astype(int).clip(0, 39)
            chosen = np.where(rng.random(count) < exploring, rng.integers(3, size=count), q[step, cell].argmin(1))
            executed = run.filter(chosen, rows)[0] if run else chosen
            x[rows, 0] += PUSHES[executed[rows]] + rng.normal(0, deviation, len(rows))
            if run:
                run.observe(x, rows, 1)
            fell = abs(x[rows, 0]) > 1
            cost = (x[rows, 0] - 0.4) ** 2 + 5 * fell
            onward = q[step + 1, ((x[rows, 0] + 1) * 20).astype(int).clip(0, 39)].min(1) * ~fell
            if exploring:
                place = (step, cell[rows], chosen[rows])
                np.add.at(visits, place, 1)
                np.add.at(q, place, (cost + onward - q[place]) / visits[place])
            rows, total = rows[~fell], total + cost.sum()
        return total / count

    for _ in range(rounds):
        visits *= 0.9
        play(batch, 0.2)
    return play(100 * batch, 0)


def shield(episodes):
    rng, within, deviation = np.random.default_rng(0), 15, 0.15
    verdict = sa.verify(on_a_line("x + 0.25 * u + z", deviation, True, within=within, risk=0.01), jobs=1)
    guard = sa.Shield(verdict.certificate, fallback="stay")
    failures, alarms, expected = failures_of_the_worst(guard, within, deviation, episodes, rng)
    error = np.sqrt(failures) / episodes
    print(
        f"risk 0.01: the worst agent fails {failures / episodes:.5f} +- {error:.5f} of {episodes:,} episodes", end=" "
    )
    print(f"(predicted {expected:.5f}), with {alarms} false alarms")
    free, shielded = (learned_cost(each, within, deviation, np.random.default_rng(1)) for each in (None, guard))
    print(f"Q-learning costs {free:.4f} alone and {shielded:.4f} shielded: {shielded / free - 1:+.1%}")


def worst_input(calm, push, samples):
    """The largest input that forces of up to `push` on the masses can bring about, from the exact discretisation."""
    core = calm.core
    rates = Compiled(core.dynamics, [v.symbol for v in (*core.states, *core.inputs)])(np.eye(15)).T
    gains = Compiled(core.actions[0].law, core.symbols)(np.eye(12)).T
    field = np.vstack([np.hstack([rates, np.eye(12)[:, 6:]]), np.zeros((9, 21))])
    A, B, response = np.hsplit(expm(field * float(core.period))[:12], [12, 15])
    total = 0
    for _ in range(samples):
        total, response = total + abs(gains @ response).sum(1) * push, (A + B @ gains) @ response
    return total.max()


def masses(deviation=0.023):
    """A random force on each of six masses, for 1,000 samples. The promise is the ranges and the input limits."""
    calm = sa.load(HERE / "machines" / "masses-12-lqr.toml")
    noisy = calm.replace(
        noise={"z": {"shape": [6], "normal": deviation}},
        flow={f"v{k}": f"{calm.tables()['flow'][f'v{k}']} + z[{k - 1}]" for k in range(1, 7)},
        task={"lyapunov": None, "level": None, "within": 500, "risk": 1e-6},
    )
    verdict, seconds = timed(sa.verify, noisy, jobs=1)
    print(f"12 states, deviation {deviation}: risk {verdict.risk:.3g}, {seconds:.1f} s.", end=" ")
    print(f"Within three deviations an input can reach {worst_input(calm, 3 * deviation, 1000):.2f}, of 0.5 allowed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["trolley", "tightness", "shield", "masses"])
    parser.add_argument("--episodes", type=int, default=1_000_000)
    options = parser.parse_args()
    parts = {"trolley": trolley, "tightness": tightness, "shield": lambda: shield(options.episodes), "masses": masses}
    for part in options.parts:
        parts[part]()
