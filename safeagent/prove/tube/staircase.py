"""Fit a staircase to a law that chatters across a switch, so that a tube can follow it for long."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from safeagent import budget
from safeagent.certificate import Proof, Tree
from safeagent.certificate.tube import Horizon, Pieces, Staircase
from safeagent.check.rules.horizon import carried
from safeagent.check.rules.horizon_setting import Setting
from safeagent.check.rules.obligations import Obligation
from safeagent.check.rules.staircase import StaircaseTube, staircase_lemmas
from safeagent.check.tube.loop import period_of
from safeagent.check.tube.sample import Fault
from safeagent.check.tube.tube import Zonotope
from safeagent.model import graph as g
from safeagent.model.core import PROMISES
from safeagent.model.errors import ModelError
from safeagent.numeric.compile import Compiled
from safeagent.numeric.sampling import nominal
from safeagent.numeric.simulator import Simulator
from safeagent.numeric.starts import start_states
from safeagent.prove.effort import Effort
from safeagent.prove.pointwise import Attempt
from safeagent.prove.tube.trials import Trial

_RUNS, _RUN_SAMPLES = 32, 150
_CHATTER = 0.1  # Of the samples of a run, at least so many switch.
_MOST_LEVELS = 9
_POINTS, _BISECTIONS = 3000, 22  # On the switch.
_MOST_SLANTED = 3  # With more slow directions, a face is slanted between two of them at most.
_SLOPES, _SLOPE_TRIES = (0.9, 1.9), 8  # In units of the slope that would take s to the switch in one sample.
_FITS, _FAILURES, _LOOSENING = 7, 2, 1.02
_BAND_MARGINS = (0.15, 0.5)  # Of its width, added to each side of the band in which the law was seen to switch.
_WORK_ON_A_LEMMA = 20 * 10**9
_SUBSTEPS, _GENERATORS, _MOST_STARTS = 4, 400, 8
_HUGE = 1e30


class _Trial(NamedTuple):
    """How tubes from all the starts fare. They sort from worst to best."""

    failed_at: float  # The sample. Infinite if none did.
    narrowness: float
    seen: np.ndarray
    lengths: list[int]


class _Law:
    """What simulation shows of an action: the few values that its law takes, and how they move the state."""

    def __init__(self, setting: Setting, action: int, samples: int) -> None:
        core = setting.core
        others = {w.symbol: g.const(nominal(w)) for w in (*core.disturbances, *core.noises)}
        self._law = Compiled(g.substitute(core.actions[action].law, others), core.symbols)
        endless = replace(core, samples=1, promise=PROMISES["remains"], tasks=(replace(setting.task, goal=None),))
        simulator, runs = Simulator(endless), [start_states(core, np.random.default_rng(0), _RUNS)]
        for _ in range(min(samples, _RUN_SAMPLES)):
            runs.append(simulator.run(runs[-1], action).states)
        self.states = np.vstack(runs)
        self.levels, self._taken = np.unique(self._law(self.states), axis=0, return_inverse=True)
        inputs = [u.symbol for u in core.inputs]
        self._dynamics = Compiled(g.substitute(core.dynamics, others), [*core.symbols, *inputs])

    @property
    def chatters(self) -> bool:
        taken = self._taken.reshape(-1, _RUNS)
        few = 1 < len(self.levels) <= _MOST_LEVELS and np.isfinite(self.levels).all()
        return bool(few and np.isfinite(self.states).all() and (taken[1:] != taken[:-1]).mean() > _CHATTER)

    def level_at(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(abs(self._law(points)[:, None] - self.levels).sum(2).argmin(1))

    def gain(self, points: np.ndarray) -> np.ndarray:
        """(states, inputs): the middle of the range of the dynamics' slopes between the lowest and highest inputs."""
        low, high, columns = self.levels.min(0), self.levels.max(0), []
        for j, unit in enumerate(np.eye(len(low))):
            ends = [np.tile((low + high) / 2 + side * unit * (high - low) / 2, (len(points), 1)) for side in (-1, 1)]
            before, after = (self._dynamics(np.hstack([points, inputs])) for inputs in ends)
            slopes = (after - before) / (high[j] - low[j] or 1)
            columns.append((slopes.min(0) + slopes.max(0)) / 2)
        return np.column_stack(columns)

    def drift(self, points: np.ndarray) -> np.ndarray:
        return self._dynamics(np.hstack([points, np.tile(self.levels.mean(0), (len(points), 1))]))

    def switches(self, points: np.ndarray, push: np.ndarray) -> list[np.ndarray]:
        """For each pair of levels in turn, where the lines through `points` along `push` pass from one to the other."""
        found = []
        for level in range(len(self.levels) - 1):
            low, high = points - push, points + push
            below, above = (self.level_at(end) <= level for end in (low, high))
            low, high, below = low[below != above], high[below != above], below[below != above]
            for _ in range(_BISECTIONS):
                same = ((self.level_at(middle := (low + high) / 2) <= level) == below)[:, None]
                low, high = np.where(same, middle, low), np.where(same, high, middle)
            found.append(low)
        return found


class _Fit:
    """The band about the switch depends on the region, and the region on the band. So they are fitted in turn."""

    def __init__(self, setting: Setting, action: int, samples: int, law: _Law) -> None:
        self.setting, self.action, self.samples, self.law = setting, action, samples, law
        self.flows, self.generators = setting.core.time != "step", _GENERATORS
        self.substeps = _SUBSTEPS if self.flows else 1
        self.time = float(period_of(setting.core)) if self.flows else 1.0
        self.starts = [setting.box_to_cut(start) for start in setting.starts]
        self.jump = law.levels[-1] - law.levels[0]
        self.push = law.gain(law.states) @ self.jump * self.time  # What the whole jump does to the state in a sample.
        self.scale = law.states.std(0) + abs(self.push)
        self.moving = self.scale > 1e-12 * abs(law.states).max(0)
        self.scale[~self.moving] = 1

    def staircase(self, points: np.ndarray, margin: float, slope: float) -> Staircase | None:
        """For the region that `points` fill, and with no bounds. s rises by 1 with the whole jump of the law."""
        law, switches = self.law, self.law.switches(points, 2 * self.push)
        if min(map(len, switches)) <= points.shape[1]:
            return None
        centred = np.vstack([each - each.mean(0) for each in switches])[:, self.moving] / self.scale[self.moving]
        normal = np.zeros(len(self.scale))
        normal[self.moving] = np.linalg.eigh(centred.T @ centred)[1][:, 0] / self.scale[self.moving]
        normal /= normal @ self.push
        bands = np.array([[(each @ normal).min(), (each @ normal).max()] for each in switches[::-1]])
        edges = (bands + (margin * np.diff(bands) + 1e-5) * [-1, 1]).ravel()
        if not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
            return None
        steps = law.levels[::-1].repeat(2, axis=0)  # A law that draws the state back falls as s rises.
        faces = np.vstack([normal, np.eye(len(normal)), self._slow_faces(points)])
        after = [law.drift(points + side * self.push / 2).mean(0) for side in (-1, 1)]
        return Staircase(
            faces=faces, bounds=np.tile([-_HUGE, _HUGE], (len(faces), 1)), pivot=int(abs(normal * self.scale).argmax()),
            edges=edges, least=np.minimum(steps[:-1], steps[1:]), most=np.maximum(steps[:-1], steps[1:]),
            slope=-slope * self.jump, gain=law.gain(points), growth=float(normal @ (after[1] - after[0])),
        )  # fmt: skip

    def _slow_faces(self, points: np.ndarray) -> np.ndarray:
        """Linear functions that the jump does not move, in many directions once the points are made round."""
        across = np.linalg.svd((self.push / self.scale)[None, self.moving])[2][1:] / self.scale[self.moving]
        if not len(across):
            return np.empty((0, len(self.scale)))
        spread, axes = np.linalg.eigh(np.atleast_2d(np.cov(across @ points[:, self.moving].T)))
        whitened = np.zeros((len(across), len(self.scale)))
        whitened[:, self.moving] = (axes / np.sqrt(np.maximum(spread, 1e-6 * spread.max()))).T @ across
        sizes = range(1, 1 + (len(across) if len(across) <= _MOST_SLANTED else 2))
        return np.array([
            whitened[rows[0]] + np.array(signs) @ whitened[list(rows[1:])]
            for size in sizes for rows in itertools.combinations(range(len(across)), size)
            for signs in itertools.product((1, -1), repeat=size - 1)
        ])  # fmt: skip

    def trial(self, stairs: Staircase) -> _Trial:
        tube = StaircaseTube(self.setting, self.action, stairs, self.generators)
        seen: list[np.ndarray] = []
        lengths: list[int] = []
        failed_at = np.inf
        for start in self.starts:
            outcome = carried(tube, self.setting.states_in(Zonotope.box(*start)), self.samples, self.substeps)
            seen, lengths = [*seen, tube.seen], [*lengths, outcome.samples]
            if outcome.fault != Fault.NONE or not (outcome.arrived or self.setting.task.goal is None):
                failed_at = outcome.samples
                break
        bounds = np.column_stack([np.min(seen, axis=0)[:, 0], np.max(seen, axis=0)[:, 1]])
        return _Trial(failed_at, -float(np.log(np.diff(bounds) + 1e-300).sum()), bounds, lengths)

    def best_slope(self, stairs: Staircase) -> float:
        from scipy.optimize import minimize_scalar  # scipy takes a while to import.

        def cost(slope: float) -> float:
            trial = self.trial(replace(stairs, slope=-slope * self.jump))
            return -trial.narrowness + len(trial.seen) * 10 * (self.samples - min(trial.failed_at, self.samples))

        return float(minimize_scalar(cost, bounds=_SLOPES, options={"maxiter": _SLOPE_TRIES}).x)

    def points_in(self, stairs: Staircase, rng: np.random.Generator) -> np.ndarray:
        """Points on the switch, most of them at the edge of the region, where it bends most."""
        normal, faces, (low, high) = stairs.faces[0], stairs.faces[1:], stairs.bounds[1:].T
        cloud, found = self.law.states, []
        for middle in stairs.edges.reshape(-1, 2).mean(1):
            on_switch = cloud + np.outer(middle - cloud @ normal, self.push)
            centre = on_switch.mean(0)
            rays = rng.standard_normal((_POINTS, len(faces))) @ np.linalg.pinv(faces / (high - low)[:, None]).T
            rays -= np.outer(rays @ normal, self.push)
            speeds = rays @ faces.T
            room = np.where(speeds > 0, high - faces @ centre, faces @ centre - low) / (abs(speeds) + 1e-100)
            reach = room.clip(min=0).min(1) * np.minimum(1, rng.uniform(0, 3, _POINTS))
            found.append(centre + reach[:, None] * rays)
        return np.vstack(found)

    def run(self, margin: float) -> tuple[Staircase, list[int]] | None:
        """A staircase whose bands are wider than was seen in its region, and the lengths of its tubes."""
        points, rng, slope, failures = self.law.states, np.random.default_rng(0), sum(_SLOPES) / 2, 0
        for fits in range(_FITS):
            budget.consult()
            if (stairs := self.staircase(points, margin, slope)) is None:
                return None
            if (trial := self.trial(stairs)).failed_at < np.inf and fits:  # The first only finds a region.
                slope = self.best_slope(stairs)
                trial = self.trial(stairs := replace(stairs, slope=-slope * self.jump))
            failures += trial.failed_at < np.inf
            if failures > _FAILURES or not np.isfinite(trial.seen).all():
                return None
            middle, half = trial.seen.mean(1, keepdims=True), np.diff(trial.seen) / 2
            stairs = replace(stairs, bounds=middle + (_LOOSENING * half + 1e-9 * abs(middle) + 1e-12) * [-1, 1])
            points = self.points_in(stairs, rng)
            if trial.failed_at == np.inf and self._bands_have_room(stairs, points, margin):
                return stairs, trial.lengths
        return None

    def _bands_have_room(self, stairs: Staircase, points: np.ndarray, margin: float) -> bool:
        """Whether half of each band's margin is still clear of the switch."""
        bands = stairs.edges.reshape(-1, 2)
        inner = bands + np.diff(bands) * margin / (1 + 2 * margin) / 2 * [1, -1]
        along = [each @ stairs.faces[0] for each in self.law.switches(points, 2 * self.push)[::-1]]
        return all(((low <= s) & (s <= high)).all() for s, (low, high) in zip(along, inner, strict=True))

    def proof(self) -> Horizon | None:
        core, one = self.setting.core, partial(np.full, 1, dtype=np.int32)
        for margin in _BAND_MARGINS:
            if (fitted := self.run(margin)) is None:
                return None
            stairs, lengths = fitted
            if (lemmas := _proofs_of(staircase_lemmas(core, self.action, stairs))) is not None:
                pairs = zip(self.starts, lengths, strict=True)
                starts = tuple(Pieces(Tree.whole(*box), one(length), one(self.substeps)) for box, length in pairs)
                return Horizon(
                    action=self.action, generators=self.generators, starts=starts, staircase=stairs, lemmas=lemmas
                )
        return None


def _proofs_of(lemmas: dict[str, Obligation]) -> dict[str, Proof] | None:
    proofs = {}
    for name, ob in lemmas.items():
        if not isinstance(proof := Attempt(ob, Effort()).decide(_WORK_ON_A_LEMMA), Proof):
            return None
        proofs[name] = proof
    return proofs


def find_staircase(
    setting: Setting, action: int, samples: int, plainly: Callable[[Zonotope, int], Trial]
) -> Horizon | None:
    """A proof by one tube from the whole of each start, less its step bound. None if a plain tube does as well from
    the first start, or if no staircase seems to do."""
    core, starts = setting.core, [setting.box_to_cut(start) for start in setting.starts]
    laws = core.actions[action].law if action < len(core.actions) and core.time != "continuous" else ()
    if not any(node.op in ("ite", "floor") for node in g.order(laws)) or len(starts) > _MOST_STARTS:
        return None
    if plainly(setting.states_in(Zonotope.box(*starts[0])), _SUBSTEPS).succeeded:
        return None
    with suppress(ModelError, np.linalg.LinAlgError):  # The simulator refuses this model, or its runs are degenerate.
        if (law := _Law(setting, action, samples)).chatters:
            return _Fit(setting, action, samples, law).proof()
    return None
