"""Many independent runs of a tile learner in a world. Each depends only on the seed and on its own number."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from safeagent.agents import driver, td
from safeagent.agents.agent import Agent
from safeagent.agents.curves import FINAL, Curves
from safeagent.agents.driver import Progress, Setup
from safeagent.agents.exchange import Exchange
from safeagent.agents.parallel import finish_all, threads
from safeagent.agents.settings import Settings, read_settings, require_count, require_memory
from safeagent.agents.transitions import Batch
from safeagent.agents.world import Runs, World, incident
from safeagent.certificate import Certificate
from safeagent.compiling.jit import lean_kernel
from safeagent.floating import ieee
from safeagent.ll.learner import LLE
from safeagent.ll.rule import Beliefs
from safeagent.model.archive import read_archive, restore, write_archive
from safeagent.model.errors import ModelError, located
from safeagent.model.formulation import Formulation
from safeagent.shield import Event, Shield

KIND = "safeagent training"
_FEWEST, _MOST = 8, 32  # Runs that share the simulator's vector lanes. Fewer are no quicker, and more no cheaper.
_TICKS = 500  # Between two looks at the clock.
_BY_TRIAL = ("costs", "steps", "outcomes")

Arrays = Mapping[str, np.ndarray]
Report = Callable[[float], None] | None


@lean_kernel
def _learn(
    setup: Setup, progress: Progress, beliefs: Beliefs, batch: Batch, exchange: Exchange,
    rule: td.Rule, memory: td.Memory, until: int, ticks: int,
) -> bool:  # fmt: skip
    for _ in range(ticks):
        if not driver.drive(setup, progress, beliefs, batch, exchange, until):
            return True
        td.respond(rule, memory, exchange)
    return False


class Group:
    """The runs that one worker advances together."""

    def __init__(self, world: World, rule: td.Rule, numbers: Sequence[int], trials: int) -> None:
        self.world, self.rule, self.numbers, self.share = world, rule, numbers, 0.0
        self.runs = Runs(world, numbers, 2 * trials, (True, False))
        self.memory = td.new_memory(rule, world.seed, numbers)

    def lasting(self) -> Arrays:
        return dict(self.runs.lasting()) | {f"agent_{name}": getattr(self.memory, name) for name in td.LASTING}

    def take(self, arrays: Arrays, trials: int) -> None:
        """Go on from the rows that these runs had after `trials` trials."""
        fresh = {name: a[:, : 2 * trials] if name in _BY_TRIAL else a for name, a in self.lasting().items()}
        restore(fresh, {name: array[self.numbers[0] : self.numbers[-1] + 1] for name, array in arrays.items()})

    def advance(self, seconds: float) -> Self:
        runs, end = self.runs, time.monotonic() + seconds
        progress, until = runs.progress, runs.progress.costs.shape[1]
        while not runs.advance(_learn, 1 if runs.relay else _TICKS, self.rule, self.memory, until):
            if time.monotonic() > end:
                self.share = float(progress.trial.mean() / (until + 1))
                return self
        self.share = 1.0
        return self


def _groups(world: World, settings: Settings, runs: int, trials: int, workers: int = 1) -> list[Group]:
    count = max(-(-runs // _MOST), min(workers, -(-runs // _FEWEST)))
    # Where transitions repeat, some runs go on from the cache while the others fill the lanes.
    world = replace(world, rows=min(-(-runs // count), _MOST // 2 if world.repeats else _MOST))
    rule = td.make_rule(world.axes, len(world.plant.actions), settings, world.discount, world.horizon)
    beliefs = world.fresh_ll.beliefs.okay.size if world.fresh_ll else 0
    require_memory(runs * (td.bytes_per_run(rule) + beliefs + 50 * trials))
    parts = np.array_split(np.arange(runs), count)
    return [Group(world, rule, part.tolist(), trials) for part in parts]


def _completed(settings: Settings, world: World) -> Settings:
    """On a deterministic plant Q(λ) has no noise to average out, and steps that vanish would only freeze it early."""
    usual = (settings.algorithm, settings.step_decay, settings.least_step) == ("q", "visits", None)
    core = world.plant.core
    return (
        settings.model_copy(update={"least_step": 0.3}) if usual and not core.disturbances + core.noises else settings
    )


@ieee()
def run(
    world: World, settings: Settings, runs: int, trials: int, jobs: Executor | int | None = None,
    progress: Report = None, earlier: Training | None = None,
) -> Training:  # fmt: skip
    """Make `trials` learning trials in each run, after those of `earlier`."""
    settings = _completed(settings, world)
    began, done = time.perf_counter(), earlier.trials if earlier else 0
    runs, trials = require_count("runs", runs), done + require_count("trials", trials)
    # An executor does not tell how many workers it has, so it gets groups of the middling size.
    workers = -(-runs // (2 * _FEWEST)) if isinstance(jobs, Executor) else threads(jobs)
    groups = _groups(world, settings, runs, trials, workers)
    for group in groups if earlier else ():
        group.take(earlier.arrays, done)  # type: ignore[union-attr]
    groups[0].world.setup  # noqa: B018  Compiled here, once, where threads would each do it.
    groups = finish_all(groups, jobs, progress)
    return Training(groups[0].world, settings, _joined(groups), time.perf_counter() - began)


def _joined(groups: list[Group]) -> Arrays:
    parts = [group.lasting() for group in groups]
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Training(Curves):
    """The curves of some runs, their agents, and all that is needed to go on.

    `violations` counts transitions that were unsafe or otherwise not admissible, or that contradicted the certificate.
    """

    def __init__(self, world: World, settings: Settings, arrays: Arrays, seconds: float) -> None:
        super().__init__(arrays["costs"], arrays["steps"], arrays["outcomes"], world.plant.core.promise.ends_at_goal)
        self.world, self.shield, self.settings = world, world.shield, settings
        self.arrays, self.seconds = arrays, seconds
        self.violations = int(arrays["violations"].sum())

    @property
    def incidents(self) -> dict[int, Event]:
        """By run, the first violation that its monitor saw. Its `step` counts the earlier trials of both kinds."""
        return {number: event for number, row in enumerate(self.arrays["incident"]) if (event := incident(row))}

    @property
    def stopped(self) -> dict[int, str]:
        """The runs that ended early, and why."""
        reasons = {
            driver.REFUSED: "the shield allows nothing",
            driver.EXHAUSTED: "none of the candidates is a Lyapunov function",
        }
        return {
            number: reasons[phase] for number, phase in enumerate(self.arrays["phase"].tolist()) if phase in reasons
        }

    def _row(self, prefix: str, run: int) -> Arrays:
        if require_count("run", run, 0) >= self.runs:
            raise ModelError(f"run={run}: the runs are numbered from 0 to {self.runs - 1}.")
        return {
            name.removeprefix(prefix): a[run : run + 1] for name, a in self.arrays.items() if name.startswith(prefix)
        }

    def agent(self, run: int | None = None) -> Agent:
        """A copy of one run's agent: by default the one whose final test trials failed least, and then cost least."""
        world, test = self.world, self.test
        if run is None:  # A trial that fails is short, and so may well be the cheapest.
            failed = (test.failed | np.isnan(test.costs))[:, -FINAL:].sum(axis=1)
            run = int(np.lexsort([test.costs[:, -FINAL:].mean(axis=1), failed])[0])
        settings = {"discount": world.discount} | self.settings.model_dump(exclude_defaults=True)
        agent = Agent(world.axes, len(world.plant.actions), seed=world.seed, horizon=world.horizon, **settings)
        restore(agent.lasting(), self._row("agent_", run))
        return agent

    def ll(self, run: int = 0) -> LLE:
        """A copy of what LL learned in one run."""
        if self.world.ll is None:
            raise ModelError("these runs did not use LL. Train with ll=True.")
        ll = LLE.of(self.shield.formulation, **dict(self.world.ll))
        restore(ll.beliefs._asdict(), self._row("ll_", run))
        return ll

    def resume(self, trials: int, jobs: Executor | int | None = None, progress: Report = None) -> Training:
        """These runs after `trials` more trials, exactly as if they had never paused."""
        return run(self.world, self.settings, self.runs, trials, jobs, progress, self)

    def save(self, path: str | Path) -> None:
        """Write the runs, with their formulation and certificate, to a file that runs no code."""
        world, shield = self.world, self.shield
        header = {
            "runs": self.runs,
            "trials": self.trials,
            "seed": world.seed,
            "ll": world.ll is not None,
            "settings": self.settings.model_dump(exclude_defaults=True),
            "model": shield.formulation.tables(),
            "plant": world.plant.tables(),
            "certificate": shield.certificate and shield.certificate.to_bytes().decode(),
            "shield": shield.settings,
        }
        write_archive(path, KIND, header, self.arrays)

    @staticmethod
    def load(path: str | Path) -> Training:
        with located(str(path)):
            header, arrays = read_archive(path, KIND)
            try:
                world, settings = _world(header)
                runs, trials = (require_count(key, header[key]) for key in ("runs", "trials"))
            except (LookupError, TypeError, AttributeError) as error:
                raise ModelError(f"its header is damaged ({error}). Save it again.") from None
            groups = _groups(world, settings, runs, trials)
            for group in groups:
                group.take(arrays, trials)
            arrays = dict(_joined(groups))
            # The kernels index by these.
            whole = (arrays["phase"] == driver.BEGINNING) & (arrays["trial"] == 2 * trials)
            unproved = world.shield.certificate is None and arrays["trusted"].any()
            if unproved or not np.all(whole | (arrays["phase"] >= driver.REFUSED)):
                raise ModelError("its runs do not fit its header, so the file is damaged. Save it again.")
            return Training(world, settings, arrays, 0.0)


def _world(header: Mapping[str, Any]) -> tuple[World, Settings]:
    settings = read_settings(header["settings"])
    if header["certificate"] is None:
        shield = Shield.unrestricted(Formulation(**header["model"]))
    else:
        shield = Shield(Certificate.from_bytes(header["certificate"]), **header["shield"])
    ll = settings.ll if header["ll"] else None
    return World(shield, Formulation(**header["plant"]), require_count("seed", header["seed"], 0), ll), settings
