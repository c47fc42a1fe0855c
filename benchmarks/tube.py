"""The tube's speed, in CPU time on one core.

    python benchmarks/tube.py steps                  a sample's cost at 6, 12, 30 and 100 states
    python benchmarks/tube.py verdicts FOLDER ...    each problem's verdict, and its time with the check included
    python benchmarks/tube.py immrax FILE ...        one tube beside immrax's boxes (pip install immrax)

Nobody's compiling is counted, nor the reading of a file.
"""

import math
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

os.environ |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "OPENBLAS_NUM_THREADS": "1", "JAX_ENABLE_X64": "1"}

import numpy as np

import safeagent as sa
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.tube.loop import Conditions, closed_loop
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Tube, Zonotope
from safeagent.model import exact
from safeagent.model import graph as g

ROUNDS, SAMPLES, TIMEOUT = 5, 100, 600
GENERATORS, SUBSTEPS = 60, 2  # Beside immrax.


def best_time(job):
    def once():
        began = time.process_time()
        job()
        return time.process_time() - began

    return min(once() for _ in range(ROUNDS))


def pendulums(count):
    """Pendulums joined by springs, each with a gust, a noisy sensor and a torque that saturates."""
    springs = (np.eye(count, k=1) + np.eye(count, k=-1) - 2 * np.eye(count)).tolist()

    def each(limit):
        return {"shape": [count], "range": [-limit, limit]}

    return sa.Formulation(
        state={"a": each(1), "w": each(4)}, input={"u": each(2)}, uncertain={"gust": each(0.01)}, sensor={"a": 0.001},
        define={"K": springs}, flow={"a": "w", "w": "sin(a) + K @ a + u + gust"}, timing={"period": 0.02},
        actions={"pd": {"u": "clip(-4 * a - 3 * w, -2, 2)"}}, task={"start": {"a": [-0.1, 0.1], "w": 0}},
    ).core  # fmt: skip


def follower(setting, loop, generators, samples, substeps):
    """A job that runs the tube from the first start, with every parameter at the middle of its range."""
    low, high = setting.box_around(setting.starts[0])
    fixed = [row for row, v in enumerate(setting.given) if v.parameter]
    low[fixed] = high[fixed] = (low[fixed] + high[fixed]) / 2
    tube, start = Tube(loop, generators), setting.states_in(Zonotope.box(low, high))

    def job():
        tube.begin(start)
        return tube.advance(samples, substeps), tube.now

    return start, job


def steps():
    print("states  generators  microseconds a sample")
    for states in (6, 12, 30, 100):
        setting = Setting(core := pendulums(states // 2), core.tasks[0])
        for generators in (5 * states, 16 * states):
            job = follower(setting, setting.loop(0), generators, SAMPLES, 1)[1]
            outcome, _ = job()
            if outcome.fault != Fault.NONE:
                sys.exit(f"the tube failed in {states} states: {outcome}")
            print(f"{states:6}  {generators:10}  {best_time(job) / SAMPLES * 1e6:8.0f}")


def verdicts(*places):
    """The first line of a file may say `expect: synthesized`, with or without `--controller`. So does having no L."""
    sa.verify(sa.Formulation(state={"x": [0, 1]}, flow={"x": "-x"}, task={"within": 1, "start": {"x": 0.5}}))
    for place in map(Path, places):
        for path in sorted(place.glob("*.toml")) if place.is_dir() else [place]:
            formulation, heading = sa.load(path), path.read_text().partition("\n")[0]
            core, began = formulation.core, time.process_time()
            if core.within or "expect: proved" in heading or core.tasks[0].lyapunov is not None:
                verdict = sa.verify(formulation, TIMEOUT, jobs=1)
            else:
                verdict = sa.synthesize(formulation, TIMEOUT, jobs=1, controller="--controller" in heading)
            note = verdict.reason if verdict.status == "unknown" else ""
            print(f"{path.stem:28} {verdict.status:8} {time.process_time() - began:7.2f} s  {note}", flush=True)


def in_jax(roots, inputs):
    """Expressions as a JAX function of one vector. Sums of one depth are one product of matrices, as in a network."""
    import jax.numpy as jnp

    depth = {}
    for node in g.order(roots, lambda node: node.constant):
        depth[node] = 0 if node.constant or node.op == "var" else 1 + max(depth[arg] for arg in node.args)
    layers = defaultdict(list)
    for node in sorted(depth, key=depth.get):
        if depth[node]:
            layers[depth[node], node.op, node.data if node.op == "pow" else None].append(node)
    constants = [node for node in depth if node.constant]
    place = {
        node: row for row, node in enumerate([*inputs, *constants, *(n for layer in layers.values() for n in layer)])
    }
    table = {"mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum, "inv": lambda x: 1 / x}

    def function(values):
        values = jnp.concatenate([values, jnp.array([exact.nearest(node) for node in constants])])
        for (_, op, exponent), layer in layers.items():
            if op == "sum":
                read = sorted({place[arg] for node in layer for arg in node.args})
                weights = np.zeros((len(layer), len(values)))
                for row, node in zip(weights, layer, strict=True):
                    row[[place[arg] for arg in node.args]] = node.data[1]
                new = weights[:, read] @ values[np.array(read)] + np.array([node.data[0] for node in layer], float)
            else:
                args = [
                    values[np.array([place[arg] for arg in column])]
                    for column in zip(*(n.args for n in layer), strict=True)
                ]
                new = args[0] ** exponent if op == "pow" else (table.get(op) or getattr(jnp, op))(*args)
            values = jnp.concatenate([values, new])
        return values[np.array([place[root] for root in roots])]

    return function


def immrax(*paths):
    """immrax encloses one sample, taken as a map of two midpoint steps with the disturbances held.

    That leaves out the error of integration and of rounding, which the tube covers.
    """
    import immrax as irx
    import jax
    import jax.numpy as jnp

    for path in paths:
        core = sa.load(path).core
        setting, samples, h = (
            Setting(core, core.tasks[0]),
            core.within_samples or SAMPLES,
            float(core.period) / SUBSTEPS,
        )
        if any(state.parameter for state in core.states):
            from safeagent.prove.tube.returning import find_returning

            setting = Setting(core, core.tasks[0], find_returning(core)[0].centre)
        start, job = follower(setting, closed_loop(core, core.actions[0], Conditions()), GENERATORS, samples, SUBSTEPS)
        outcome, end = job()
        own, loose = len(core.states), [w.symbol for w in core.disturbances]
        widest = math.inf if outcome.fault == Fault.LOST else (end.high - end.low).max()
        print(
            f"{Path(path).stem}, {samples} samples\n  tube    {best_time(job) * 1e3:8.2f} ms, widest side {widest:.3g}"
        )
        law = in_jax(core.actions[0].law, [*core.symbols, *loose])
        field = in_jax(core.dynamics, [*core.symbols, *loose, *(u.symbol for u in core.inputs)])

        def sample(point, law=law, field=field, own=own, h=h):
            x, held = point[:own], jnp.concatenate([point[own:], law(point)])
            for _ in range(SUBSTEPS):
                x = x + h * field(jnp.concatenate([x + h / 2 * field(jnp.concatenate([x, held])), held]))
            return x

        least, most = np.array([w.box for w in core.disturbances]).reshape(-1, 2).T
        for transform in (irx.natif, irx.jacif):

            def step(box, _, enclosure=transform(sample), least=least, most=most):  # noqa: B008
                found = enclosure(irx.interval(jnp.concatenate([box[0], least]), jnp.concatenate([box[1], most])))
                return (found.lower, found.upper), None

            run = jax.jit(lambda box, step=step, samples=samples: jax.lax.scan(step, box, length=samples)[0])
            box = jnp.array(start.low[:own]), jnp.array(start.high[:own])
            try:
                low, high = run(box)
            except NotImplementedError as refusal:
                print(f"  {transform.__name__:7} does not apply: {refusal}")
                continue
            seconds = best_time(lambda run=run, box=box: jax.block_until_ready(run(box)))
            print(f"  {transform.__name__:7} {seconds * 1e3:8.2f} ms, widest side {float((high - low).max()):.3g}")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (steps, verdicts, immrax)}
    if sys.argv[1:2] not in ([name] for name in commands):
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
