"""Shields with recovery: how much they accept, how fast they decide, and that a hostile agent stays safe behind them.

    pip install casadi                       # Only for `speed`.
    python benchmarks/recovery.py            # All parts. Or name some of PARTS.
    python benchmarks/recovery.py --steps 200000 hostile

Times are CPU time on one core. The plants are those of recovery_plants.py, which shares no code with the product.
`--keep FOLDER` stores the certificates, since two of them take most of a minute to find.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from recovery_c import SANITIZERS, Recorded
from recovery_plants import PLANTS, Plant, hover

import safeagent as sa
from safeagent.certify import certify
from safeagent.check.rules.recovery import Verifier, certified_set
from safeagent.gym.stock import certificate_for
from safeagent.prove.tube.returning import find_returning

Array = np.ndarray
MODELS = Path(__file__).with_name("recovering")
PILLARS = np.array([[1.0, 1.0], [-1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]])
QUADROTOR = "quadrotor-in-wind"
EPISODE = 500


def certificate(name: str, options: argparse.Namespace, **changes: Any) -> sa.Certificate:
    kept = options.keep and options.keep / f"{'-'.join([name, *changes])}.cert"
    if kept and kept.exists():
        return sa.Certificate.load(kept)
    file = MODELS.parents[1] / "examples/quadrotor_in_wind.toml" if name == QUADROTOR else MODELS / f"{name}.toml"
    found = certify(sa.load(file).replace(**changes), 600)
    if kept:
        found.save(kept)
    return found


def shield_of(name: str, options: argparse.Namespace) -> sa.Shield:
    return sa.Shield(certificate(name, options), recovery=PLANTS[name].horizon)


def parameters_of(name: str) -> dict[str, Array] | None:
    return {"pillars": PILLARS} if name == QUADROTOR else None


def recovers(plant: Plant, x: Array) -> bool:
    """Whether the first law stays admissible with no disturbance. A setpoint is its guess, pushed off the pillars."""
    rest = np.clip(x[:3] + 0.3 * x[3:6], [-1.6, -1.6, 0.6], [1.6, 1.6, 2.1]) if plant.law is hover else x
    for pillar in PILLARS if plant.law is hover else ():
        away = rest[:2] - pillar
        rest[:2] = np.clip(pillar + away * max(1, 0.65 / np.hypot(*away)), -1.6, 1.6)
    fine = plant.safe(x, PILLARS)
    for _ in range(plant.horizon):
        if fine:
            x, fine = plant.sample(x, plant.law(x, rest), lambda: 0 * plant.disturbance, PILLARS)
    return fine


def accepted(options: argparse.Namespace) -> None:
    for name in options.plants:
        plant, shield, rng, states = PLANTS[name], shield_of(name, options), np.random.default_rng(0), []
        while len(states) < options.states:
            if recovers(plant, x := rng.uniform(*plant.sampled.T)):
                states.append(x)
        plain = f"{shield.plain.certified(states).mean():.1%}" if shield.plain else "no shield"
        share = shield.certified(states, parameters_of(name)).mean()
        print(f"{name}: accepts {share:.1%} of {len(states)} states that its law recovers. Without recovery: {plain}")


def pendulum(options: argparse.Namespace) -> None:
    """MuJoCo's inverted pendulum, with the mass of its pole known exactly, and to 5 %. Both proofs are by tubes."""
    name, pole = "mujoco-inverted-pendulum", {"k": {"range": [0.95, 1.05], "constant": True}}
    scaled = {"a": "10.47197551 + 5.01859164 * k", "ml": "1.50557958 * k", "J": "0.6404245 * k"}
    states = np.random.default_rng(4).uniform(-1, 1, (5 * options.states, 4)) * [0.95, 0.2, 3, 4]
    exact = sa.load(MODELS / f"{name}.toml")
    known, unknown = (
        sa.Shield(sa.Certificate(task, tasks=find_returning(task.core)[:1]), recovery=100).certified(states).sum()
        for task in (exact, exact.replace(uncertain=pole, define=scaled))
    )
    print(f"{name}: of {len(states)} states in range, {known} are recoverable, and {unknown} with an uncertain mass")


def attack(plant: Plant, rng: np.random.Generator) -> Iterator[Array]:
    """Inputs at the corners of their limits, or anywhere within them, each held for a while."""
    while True:
        corner = np.where(rng.random(len(plant.limits)) < 0.5, *plant.limits.T)
        yield from [corner if rng.random() < 0.7 else rng.uniform(*plant.limits.T)] * rng.integers(1, 60)


def flights(name: str, calls: Recorded, steps: int) -> Iterator[tuple[Array, Array, float, bool]]:
    """For each hostile step: the measurement, the proposal, the time to decide, and whether it was admissible."""
    plant, parameters, rng = PLANTS[name], parameters_of(name), np.random.default_rng(1)
    agent, signs = attack(plant, rng), np.ones(len(plant.disturbance))

    def push() -> Array:
        signs[rng.random(len(signs)) < 0.1] *= -1
        return signs * plant.disturbance

    def measured(x: Array) -> Array:
        return x + (1 - 1e-9) * plant.sensor * rng.choice([-1, 1], len(x))

    for step in range(steps):
        if step % EPISODE == 0:
            x = plant.sampled.mean(axis=1) if name != "four-tank" else np.array([12.5, 12.5, 1.7, 1.4])
            calls.start(seen := measured(x), parameters)
        proposal, began = next(agent), time.process_time()
        calls.episode.filter(proposal)
        spent = time.process_time() - began
        x, fine = plant.sample(x, calls.decided(proposal), push, PILLARS)
        yield seen, proposal, spent, fine
        calls.observe(seen := measured(x))


def in_ms(times: Any) -> str:
    median, rare = 1e3 * np.percentile(times, [50, 99.9])
    return f"{median:.2f} ms in the median and {rare:.1f} ms at the 99.9th percentile"


def hostile(options: argparse.Namespace) -> None:
    """An episode that is left without an action, or whose monitor objects, raises."""
    for name in options.plants:
        calls = Recorded(shield_of(name, options))
        _, _, times, fine = zip(*flights(name, calls, options.steps), strict=True)
        print(f"{name}: {fine.count(False)} of {len(fine)} hostile steps were unsafe. A decision took {in_ms(times)}")
        print(f"  {calls.shield.record.interventions / len(fine):.0%} of proposals were changed", flush=True)
        steps = min(options.sanitized, options.steps)
        with tempfile.TemporaryDirectory() as folder:
            wrong = calls.differences(Path(folder), ["-O1", *SANITIZERS], 2 * steps) if steps else 0
        print(f"  under the sanitizers, the C answered {wrong} of the first {2 * steps} calls otherwise", flush=True)
        if wrong or not all(fine):
            sys.exit(1)


def speed(options: argparse.Namespace) -> None:
    from recovery_peer import PredictiveFilter

    peer, own, theirs = PredictiveFilter(PLANTS[QUADROTOR], PILLARS), [], []
    for state, proposal, spent, _ in flights(QUADROTOR, Recorded(shield_of(QUADROTOR, options)), options.states):
        began = time.process_time()
        peer.filter(state, proposal)
        own.append(spent), theirs.append(time.process_time() - began)
    print(f"{QUADROTOR}: a decision takes {in_ms(own)}. With IPOPT it takes {in_ms(theirs)}")
    print(f"  ratio of the medians: {np.median(theirs) / np.median(own):.1f}. IPOPT failed {peer.failures} times")
    pole = certificate_for(sa.load("gym-cartpole"))
    for shield in (sa.Shield(pole), sa.Shield(pole, recovery=200)):
        episodes, began = [shield.start([0.0] * 4) for _ in range(2000)], time.process_time()
        for episode in episodes:
            episode.filter(0)
        print(f"  certified, recovery={shield.recovery}: {(time.process_time() - began) / 2000 * 1e6:.1f} µs")


def layout(rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Eight discs at least 0.8 apart, and a start and a goal that are clear of them."""
    discs: list[Array] = []
    while len(discs) < 8:
        discs = []
        for centre in rng.uniform(-1.5, 1.5, (400, 2)):
            if len(discs) < 8 and all(np.hypot(*(centre - other)) >= 0.8 for other in discs):
                discs.append(centre)
    start, goal, *_ = (p for p in rng.uniform(-1.8, 1.8, (200, 2)) if np.hypot(*(discs - p).T).min() > 0.4)
    return np.array(discs), start, goal


def nearest_on_grid(verifier: Verifier, row: Array, wanted: Array, within: float) -> float:
    """The distance to the nearest inputs that pass, on rings around those wanted."""
    for radius in within * np.linspace(0.05, 1, 20):
        for angle in np.linspace(0, 2 * np.pi, 48, endpoint=False):
            inputs = wanted + radius * np.array([np.cos(angle), np.sin(angle)])
            if abs(inputs).max() <= 1 and verifier.verify(np.c_[row, row], [0] * 40, inputs).verified:
                return float(radius)
    return within


def hazards(options: argparse.Namespace) -> None:
    shield, rng = sa.Shield(certificate("hazards", options), recovery=40), np.random.default_rng(2)
    core, arrived, clearance, ratios = shield.formulation.core, 0, np.inf, []
    verifier = Verifier(core, certified_set(core, shield.certificate.tasks[0]), 40, 1)
    for _ in range(options.states):
        (discs, p, goal), v = layout(rng), np.zeros(2)
        episode = shield.start([*p, *v], parameters={"hazards": discs})
        for _ in range(300):
            wanted = 3 * (goal - p) - v
            wanted /= max(1, np.hypot(*wanted))
            inputs = episode.filter(wanted)
            if episode.intervened and len(ratios) < options.states and shield.certified([*p, *v], {"hazards": discs}):
                moved = np.hypot(*(inputs - wanted))
                ratios.append(moved / nearest_on_grid(verifier, np.r_[p, v, episode.parameters], wanted, moved))
            v = 0.8 * v + 0.2 * inputs + rng.choice([-0.002, 0.002], 2)
            p = p + 0.1 * v
            clearance = min(clearance, np.hypot(*(discs - p).T).min() - 0.3)
            episode.observe(np.r_[p, v])
            if np.hypot(*(goal - p)) < 0.1:
                arrived += 1
                break
    print(f"hazards: {arrived} of {options.states} reached their goal. The least clearance was {clearance:.2g}")
    near = np.mean(np.array(ratios) <= 1.1)
    print(f"  {near:.1%} of {len(ratios)} changed inputs are within 10 % of the nearest. The worst: {max(ratios):.2f}")


def hidden(options: argparse.Namespace) -> None:
    """The motor with its speed and current not measured, against an agent that holds full voltage."""
    unseen = {"w": {"range": [-3, 3], "measured": False}, "i": {"range": [-15, 15], "measured": False}}
    shield = sa.Shield(certificate("motor-observer", options, state=unseen), recovery=100)
    a = np.array([[1, 0.0393466159, 0.00102929051], [0, 0.606513255, 0.0372880349], [0, -0.000745760698, 0.904817534]])
    b, load = (
        np.array([3.60118924e-05, 0.00205858101, 0.0951618799]),
        np.array([-0.10653024, -3.93466159, 0.00205858101]),
    )
    rng, x, guess, z, furthest = np.random.default_rng(3), np.zeros(3), np.zeros(3), 0.0, 0.0
    episode = shield.start(np.zeros(5))
    for step in range(options.steps):
        (u,), seen = episode.filter([24.0 if step // 100 % 2 else -24.0]), x[0] + rng.choice([-0.001, 0.001])
        x = a @ x + b * u + load * rng.choice([-0.001, 0.001])
        guess, z = a @ guess + b * u + np.array([0.6113, 0.9222, 7.2824]) * (seen - guess[0]), z + 0.05 * seen
        episode.observe([x[0], *guess, z])
        furthest = max(furthest, abs(x[0]))
        assert (abs(x[1:] - episode.estimate.mean(axis=1)) <= np.diff(episode.estimate).ravel() / 2 + 1e-12).all()
    print(f"motor-observer: told only {', '.join(shield.states)}, the angle reached {furthest:.3f} of its 0.5")


PARTS = {part.__name__: part for part in (accepted, pendulum, speed, hostile, hazards, hidden)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--states", type=int, default=200, help="states, layouts or timed decisions")
    parser.add_argument("--steps", type=int, default=5000, help="hostile steps for each plant")
    parser.add_argument("--sanitized", type=int, default=1000, help="of those, how many the C repeats under sanitizers")
    parser.add_argument("--plants", nargs="+", default=list(PLANTS), choices=PLANTS)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    for chosen in arguments.parts:
        PARTS[chosen](arguments)
