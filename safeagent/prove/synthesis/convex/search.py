"""The convex programs in order, the cheapest first. The first function that the prover accepts is the answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from safeagent.model.core import Core
from safeagent.model.formulation import Formulation
from safeagent.prove.effort import Effort
from safeagent.prove.polynomials import gram_size, monomials
from safeagent.prove.schedule import SECOND, USUAL_TERMS
from safeagent.prove.synthesis import loops
from safeagent.prove.synthesis.convex import laws, schedule
from safeagent.prove.synthesis.convex.ascent import Ascent, Candidate
from safeagent.prove.synthesis.convex.functions import Polynomial
from safeagent.prove.synthesis.convex.loop import Law, Loop
from safeagent.prove.synthesis.convex.obstacles import steep_barriers
from safeagent.prove.synthesis.convex.rays import edge_radii
from safeagent.prove.synthesis.convex.rounds import Shape
from safeagent.prove.synthesis.convex.sets import Starts, Walls
from safeagent.prove.synthesis.formulas import Answer, Options, counterexample, try_to_prove
from safeagent.prove.verdict import Proved, Verdict


class Proposal(NamedTuple):
    """The region V <= level, cut by a steep barrier if there is one."""

    candidate: Candidate
    level: float
    barrier: Polynomial | None = None

    def volume(self) -> float:
        V, rays = self.candidate.V, self.candidate.surveyor.rays
        whole = self.candidate.volume(self.level)
        if self.barrier is None:
            return whole
        radii, shells = edge_radii(V, rays, self.level), np.linspace(0.025, 0.975, 20) ** (1 / V.basis.count)
        kept = np.mean([self.barrier(rays * shell * radii[:, None]) <= 0 for shell in shells], axis=0)
        return whole * float(np.average(kept, weights=radii**V.basis.count))

    def keys(self, core: Core) -> dict[str, Any]:
        """Of [task]. L is scaled by a power of ten, so that it falls by enough even at the edge of a tiny goal."""
        V, surveyor, names = self.candidate.V, self.candidate.surveyor, core.names
        hold = min(surveyor.least_outside_the_goal(V), self.level) * (0.9 if V.basis.count <= 3 else 0.6)
        drop = hold * surveyor.decay * float(core.duration if core.time == "continuous" else core.samples)
        least = max(schedule.LEAST_DROP, 1e3 * float(core.tasks[0].min_drop))
        scale = 10.0 ** max(0, np.ceil(np.log10(least / drop))) if core.promise.has_goal else 1.0
        text, level = V.times(scale).written(names), float(f"{scale * self.level:.4g}")
        if self.barrier is not None:
            text = f"max({text}, {self.barrier.times(level).written(names, level)})"
        task = {"lyapunov": text, "level": level}
        return task | {"hold": float(f"{scale * hold:.3g}")} if core.promise.keeps_goal else task


def applies(core: Core) -> bool:
    """Real states, not too many, and for a goal or a set that is kept for ever."""
    own = [state for state in core.states if not state.parameter]
    return len(own) <= schedule.MOST_STATES and not any(state.integer for state in own) and core.clock is None


class ConvexSearch:
    """With no actions, or `options.controller`, the law is new. Unless `patient`, proofs get little work."""

    def __init__(self, formulation: Formulation, options: Options, effort: Effort, patient: bool = True) -> None:
        self.formulation = formulation.replace(claims=None) if formulation.core.claims else formulation
        self.core, self._degree = loops.for_fitting(formulation.core), options.degree
        self._patient = patient
        self._design = options.controller or not self.core.actions
        # Beside a designed law, the file's own actions are proved only if more than the answer is asked for.
        alone = not options.refine if self._design else len(self.core.actions) == 1
        self.effort = replace(effort, optional=0) if alone else effort
        self._ascent = Ascent(Starts(self.core))
        self._refine = options.refine
        self.best: Answer | None = None
        self.has_equilibrium = False
        self._until: float = schedule.WORK_BEFORE_AN_ANSWER if patient else schedule.WORK_BESIDE_A_TUBE
        self._too_hard = False  # The prover left a level undecided, so it would leave a richer function so too.

    @property
    def _growth(self) -> float:
        """The work for a larger region.

        By default there is some only around a single start, to a higher degree, or if the level had to be lowered to
        suit a patient prover, so that it holds little besides the starts.
        """
        if self._refine is not None:
            return self._refine * SECOND
        wanted = self._ascent.starts.is_one_point or (self._degree or 2) > 2 or (self._too_hard and self._patient)
        return schedule.GROWTH * wanted

    @property
    def may_grow(self) -> bool:
        """Whether work is left for a larger region, and it was asked for, or fits to samples have more to try."""
        chooses = len(self.core.actions) > 1 and not self._design
        lacks = bool(self._refine) or self._too_hard or not self.core.promise.has_goal or chooses
        return self.best is not None and self._ascent.work < self._until and lacks

    def run(self, when_hard: Callable[[], None]) -> None:
        """It leaves its answer in `best`, where that stays if the budget runs out.

        `when_hard` is called if no quadratic serves, before the dearer programs.
        """
        with suppress(np.linalg.LinAlgError, ArithmeticError):  # A function may run off to where numbers say nothing.
            proofs = (proof for loop in self._loops() for proof in self._proofs(loop, when_hard))
            if next(proofs, None) is not None:
                self._until = self._ascent.work + self._growth
                list(proofs if self._growth else ())

    def _loops(self) -> Iterator[Loop]:
        if (guess := loops.middle_of_target(self.core)) is None:
            return
        for loop in (laws.loops_to_design if self._design else laws.own_loops)(self.core, guess):
            self.has_equilibrium = True
            yield loop

    def _shapes(self) -> list[Shape]:
        """After the quadratic for the law as it comes."""
        count, wanted = len(self.core.states), self._degree or max(schedule.DEGREES)
        degrees = [d for d in range(4, wanted + 1, 2) if gram_size(count, d) <= schedule.LARGEST_GRAM_MATRIX]
        degrees = [d for d in degrees if self._degree or len(monomials(count, d, 2)) <= USUAL_TERMS]
        of_laws = [d for d in schedule.LAW_DEGREES if self._design]
        of_laws = [d for d in of_laws if gram_size(count, 2 * d) <= 3 * schedule.LARGEST_GRAM_MATRIX]
        return [*(Shape(2, d) for d in of_laws), *(Shape(d, max(of_laws, default=0)) for d in degrees)]

    @property
    def _goes_on(self) -> bool:
        return not self._too_hard and self._ascent.work < self._until

    def _improved(self, candidate: Candidate, shape: Shape, useful: float = schedule.USEFUL_GAIN) -> Candidate:
        """Until there is an answer, the rounds end with a function that holds the starts and has a useful region."""
        growing, first = self.best is not None, candidate.volume()
        # A hard proof may need a low level. The starts must then lie well inside, so every gain counts.
        hurried = not growing and (candidate.surveyor.loop.is_easy_to_prove or not useful)
        worth = schedule.WORTH_A_ROUND_OF_GROWTH if growing else schedule.WORTH_A_ROUND
        most = schedule.MOST_ROUNDS if growing else schedule.FEW_ROUNDS
        for better in islice(self._ascent.rounds(candidate, shape, worth), most):
            gain, candidate = better.volume() / candidate.volume(), better
            enough = better.volume() > useful * first or 0.999 < gain < useful
            if not self._goes_on or (hurried and enough and better.holds_the_starts):
                break
        return candidate

    def _proofs(self, loop: Loop, when_hard: Callable[[], None]) -> Iterator[Answer]:
        """Each has a larger region than the one before."""
        walls = Walls(loop)
        candidate = self._improved(self._ascent.begin(loop, walls), Shape(2))
        if candidate.holds_the_starts:
            yield from self._proved(candidate, Shape(2))
        elif candidate.meets_a_wall:
            yield from self._around_obstacles(loop, walls)
        if self.best is None and not (self._design or candidate.holds_the_starts):
            when_hard()
        richer = self.best is None or loop.is_easy_to_prove or self._refine or self._degree
        for shape in [Shape(2)] * (self.best is not None) + (self._shapes() if richer else []):
            if self._goes_on and (candidate := self._improved(candidate, shape)).holds_the_starts:
                yield from self._proved(candidate, shape)

    def _around_obstacles(self, loop: Loop, walls: Walls) -> Iterator[Answer]:
        free = self._improved(self._ascent.begin(loop, Walls(loop, exact=False)), Shape(2), useful=0)
        if not free.holds_the_starts:
            return
        level = min(schedule.HIGHEST_LEVEL, schedule.ROOM_ABOVE_THE_STARTS * free.start_level)
        free = replace(free, found=free.found.rescaled(level), start_level=free.start_level / level)
        for barrier in steep_barriers(free, walls, self._ascent.starts):
            if self._attempt(Proposal(free, 1.0, barrier), schedule.WORK_PER_PROOF / 4) and self.best:
                yield self.best
                return

    def _proved(self, candidate: Candidate, shape: Shape) -> Iterator[Answer]:
        """The levels from the highest down. After a counterexample, mend the function and begin again."""
        for mends in range(schedule.MOST_MENDS + 1):
            if not candidate.holds_the_starts or (mends and self._ascent.work >= self._until):
                return
            for level, work in (levels := self._levels(candidate, 0.97**mends)):
                verdict = self._attempt(Proposal(candidate, level), work)
                if (state := counterexample(verdict)) is not None:
                    if not self._patient and self.best is None and level > levels[-1][0]:
                        continue  # A lower level is quicker to try than a new function.
                    candidate = self._ascent.mended(candidate, state[: len(self.core.states)], level)
                    candidate = self._improved(candidate, shape)
                    break
                self._too_hard |= not verdict
                if self.best is not None:
                    yield from [self.best] if verdict else []
                    return
            else:
                return

    def _levels(self, candidate: Candidate, share: float) -> list[tuple[float, float]]:
        """Those that would serve, each with its work. Until there is an answer, only the lowest gets much."""
        least = 1.004 * candidate.start_level
        levels = list(dict.fromkeys(max(share * level, least) for level in schedule.LEVELS))
        if self.best is None:
            glances = [(level, schedule.WORK_PER_GLANCE) for level in levels[:-1:2]]
            return [*glances, (levels[-1], schedule.WORK_PER_PROOF if self._patient else schedule.WORK_PER_GLANCE)]
        worth = schedule.WORTH_PROVING * (self.best.volume or np.inf)
        return [(level, schedule.WORK_PER_PROOF) for level in levels if candidate.volume(level) > worth]

    def _attempt(self, proposal: Proposal, work: float) -> Verdict:
        law, tables = proposal.candidate.surveyor.loop.law, {"task": proposal.keys(self.core)}
        if isinstance(law, Law):
            tables = laws.as_action(self.formulation, law, self.core.names) | tables
        verdict = try_to_prove(self.formulation, tables, self.effort, work)
        if isinstance(verdict, Proved):
            self.best = Answer(verdict.certificate, tables, proposal.volume())
        elif counterexample(verdict) is None:
            self._ascent.work += work
        return verdict
