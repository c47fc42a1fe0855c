"""The tube's speed, in CPU time on one core.

    python benchmarks/tube.py steps                  a sample's cost at 6, 12, 30 and 100 states
    python benchmarks/tube.py verdicts FOLDER ...    each problem's verdict, and its time with the check included
    python benchmarks/tube.py immrax FILE ...        one tube beside ever more of immrax's boxes (pip install immrax)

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
from safeagent.prove.tube.returning import find_returning

ROUNDS, SAMPLES, TIMEOUT = 5, 100, 600
GENERATORS, SUBSTEPS = 60, 2  # Beside immrax,
CUTS, FAR_SLOWER = (0, 4, 7, 10), 20  # whose start is halved so often, until it is as narrow or takes so much longer.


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
            volume = getattr(verdict, "volume", None)
            note = verdict.reason if verdict.status == "unknown" else f"volume {volume:.4g}" if volume else ""
            print(f"{path.stem:28} {verdict.status:8} {time.process_time() - began:7.2f} s  {note}", flush=True)


def in_jax(roots, inputs):
    """Expressions as a JAX function of one vector, in layers as a network is: matrices, and functions of vectors."""
    import jax
    import jax.numpy as jnp

    depth, layers = {}, defaultdict(list)
    for node in g.order(roots, lambda node: node.constant):
        deepest = max((depth[arg] for arg in node.args), default=0) if not node.constant else 0
        depth[node] = deepest + (not node.constant and node.op not in ("var", "sum"))
        if depth[node] > deepest:
            layers[depth[node], node.op, node.data or 0, any(arg.constant for arg in node.args)].append(node)
    layers = dict(sorted(layers.items()))
    blocks = [list(inputs), *layers.values()]
    table = {"mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum, "inv": lambda x: 1 / x}
    table["tanh"] = lambda x: 2 * jax.nn.sigmoid(2 * x) - 1

    def affine(nodes, values):
        offsets, weights = zip(*map(g.terms, nodes), strict=True)
        total = np.array(offsets, float) + [
            sum(w * exact.nearest(t) for t, w in row.items() if t.constant) for row in weights
        ]
        for block, value in zip(blocks, values, strict=False):
            matrix = np.array([[row.get(node, 0) for node in block] for row in weights], float)
            total = matrix @ value + total if matrix.any() else total
        return total

    def function(point):
        values = [point]
        for (_, op, exponent, _), layer in layers.items():
            columns = zip(*(sorted(node.args, key=lambda arg: arg.constant) for node in layer), strict=True)
            args = [affine(column, values) for column in columns]
            values.append(args[0] ** exponent if op == "pow" else (table.get(op) or getattr(jnp, op))(*args))
        return affine(roots, values)

    return function


def partition(low, high, cuts):
    """The lows and the highs of a box's parts, after it is halved so many times along each of its sides in turn."""
    sides, low, high = np.argsort(low - high)[: np.count_nonzero(high - low > 1e-9)], low[None], high[None]
    for cut in range(cuts):
        middle = np.where(np.arange(low.shape[1]) == sides[cut % len(sides)], (low + high) / 2, np.nan)
        low, high = np.vstack([low, np.fmax(low, middle)]), np.vstack([np.fmin(high, middle), high])
    return low, high


def boxes_of(core, start, samples, cuts):
    """A job that runs immrax: linear bounds on the law, and the plant's Jacobian inclusion with those in it.

    A sample is two midpoint steps with the disturbances held. That leaves out errors that the tube covers.
    """
    import immrax as irx
    import jax
    import jax.numpy as jnp

    own, known, h = len(core.states), [*core.symbols, *(w.symbol for w in core.disturbances)], float(core.period)
    law, field = in_jax(core.actions[0].law, known), in_jax(core.dynamics, [*known, *(u.symbol for u in core.inputs)])
    least, most = np.array([w.box for w in core.disturbances]).reshape(-1, 2).T

    def step(box, _):
        low, high = jnp.concatenate([box[0], least]), jnp.concatenate([box[1], most])
        bounds = irx.fastlin(law)(irx.interval(low, high))

        def sample(point):
            x, given = point[:own], point[: len(known)]
            held = jnp.concatenate([given[own:], bounds.C @ given + point[len(known) :]])
            for _ in range(SUBSTEPS):
                halfway = x + h / SUBSTEPS / 2 * field(jnp.concatenate([x, held]))
                x = x + h / SUBSTEPS * field(jnp.concatenate([halfway, held]))
            return x

        found = irx.jacif(sample)(irx.interval(jnp.concatenate([low, bounds.ld]), jnp.concatenate([high, bounds.ud])))
        return (found.lower, found.upper), None

    run = jax.jit(jax.vmap(lambda box: jax.lax.scan(step, box, length=samples)[0]))
    parts = partition(start.low[:own], start.high[:own], cuts)
    return lambda: jax.block_until_ready(run(parts))


def immrax(*paths):
    for path in paths:
        core = sa.load(path).core
        centre = find_returning(core)[0].centre if core.setpoints else None
        setting, samples = Setting(core, core.tasks[0], centre), core.within_samples or SAMPLES
        start, job = follower(setting, closed_loop(core, core.actions[0], Conditions()), GENERATORS, samples, SUBSTEPS)
        (outcome, end), seconds = job(), best_time(job)
        ours = math.inf if outcome.fault == Fault.LOST else (end.high - end.low).max()
        print(f"{Path(path).stem}, {samples} samples. The tube: {seconds * 1e3:.2f} ms, widest side {ours:.3g}")
        for cuts in CUTS:
            low, high = (boxes := boxes_of(core, start, samples, cuts))()
            theirs = np.nan_to_num(np.max(high, 0) - np.min(low, 0), nan=math.inf, posinf=math.inf).max()
            ratio = best_time(boxes) / seconds
            print(f"    immrax, {2**cuts:4} boxes: {ratio:6.1f} times as long, widest side {theirs:.3g}", flush=True)
            if theirs <= ours or ratio > FAR_SLOWER:
                break


if __name__ == "__main__":
    commands = {command.__name__: command for command in (steps, verdicts, immrax)}
    if sys.argv[1:2] not in ([name] for name in commands):
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
