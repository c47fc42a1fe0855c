"""The interpreter as a plant, which objects as soon as a promise is broken."""

from contextlib import suppress

from tests.reference.compare.trial import expect, near
from tests.reference.generate.probes import as_doubles
from tests.reference.meaning import arithmetic as a
from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import Undecided
from tests.reference.meaning.moment import law_of
from tests.reference.meaning.system import TIME, Draw
from tests.reference.meaning.task import Outcome, Task, perhaps, surely

INSIDE = 0.999  # Of the sensor's error. The rest leaves room for rounding the measurement.


class Plant:
    """Each sample is exact, and its end is then rounded to doubles. Raises Undecided where it cannot go on."""

    def __init__(self, promise, system=None):
        self.promise, self.trial, self.system = promise, promise.trial, promise.system
        self.task, self.history = Task(system or self.system, flow.FINE), []

    def reset(self, state=None):
        state = as_doubles(self.trial.probes.start(self.task)) if state is None else state
        if not self.promise.needs_action(state):
            raise Undecided
        self.draw, self.samples, self.history = None, 0, []
        self.entered = self.promise.holding(state)
        self.on_the_edge = False  # Of the goal, so that rounding decides whether it has been entered.
        return self._arrive(state)

    def _arrive(self, state):
        """Draw for the next sample, and give the measurement."""
        draw = self.trial.probes.draw(self.draw, self.promise.calm)
        errors = {
            name: a.exact(float(state[name] + e * a.exact(INSIDE))) - state[name] for name, e in draw.sensor.items()
        }
        unrounded = {w.name: a.ZERO for w in self.system.uncertain if w.rounding}  # The shield computes the laws.
        self.state, self.draw = state, Draw(draw.values | unrounded, errors, draw.actuator)
        self.measurement = as_doubles(self.system.measure(state, self.draw))
        self.history.append({"state": state, "draw": self.draw})
        return self.trial.vector(self.measurement)

    @property
    def over(self):
        return self.entered and not self.task.goes_on

    @property
    def holding(self):
        return self.entered and (self.task.property != "returns" or self.promise.holding(self.state))

    def hold(self, inputs):
        """One sample with these inputs."""
        asked = {u.name: a.exact(float(value)) for u, value in zip(self.system.inputs, inputs, strict=True)}
        self.history.append({"inputs": asked})
        return self._sample(lambda *_: asked)

    def follow(self, action):
        """One sample of an action, whose law the plant works out itself."""
        self.history.append({"action": action})
        return self._sample(law_of(self.system, action))

    def law_survives(self, action, dtype):
        """Whether the law is about the same at the measurement, and at that as `dtype` rounds it."""
        law, seen = law_of(self.system, action), self.measurement
        shown = seen | as_doubles({x.name: dtype(float(seen[x.name])) for x in self.system.states})
        with suppress(a.Undefined):
            return shown == seen or all(near(float(law(shown)[u]), value, 1e-4) for u, value in law(seen).items())
        return False

    def _sample(self, law):
        if self.on_the_edge:
            raise Undecided
        task, level, outcome, holding = self.task, self.promise.level, Outcome(self.state), self.holding
        task.sample(outcome, law, self.draw, level, holding)
        if not outcome.smooth:
            raise Undecided
        after = self.trial.blurred(outcome.state)
        if "unsafe" in outcome.faults and perhaps(task.safe, after, holding) and not surely(task.safe, after, holding):
            raise Undecided  # By no more than the rounding of the inputs.
        expect(not outcome.faults, "behind the shield, the plant meets a fault", outcome=outcome, history=self.history)
        whole = all(a.is_whole(outcome.state[x.name]) for x in self.system.states if x.integer)
        expect(whole, "behind the shield, an integer state is not whole", outcome=outcome, history=self.history)
        self.on_the_edge = perhaps(task.arrived, after, level) != surely(task.arrived, after, level)
        self.entered |= outcome.arrived
        self.samples += 1
        return self._arrive(as_doubles(outcome.state) | {TIME: outcome.state[TIME]})

    def require_in_time(self, step_bound):
        """Held inputs may take one action's time more."""
        late = step_bound is not None and not self.entered and self.samples >= (step_bound + 1) * self.system.samples
        expect(not late, "the goal is not reached in time", step_bound=step_bound, history=self.history)

    def require_law(self, action, inputs):
        """The inputs are those of the exact law at the measurement, on whichever side of a jump that lies."""
        with suppress(Undecided):
            right = law_of(self.system, action)(self.measurement)
            agree = all(near(value, right[u.name], 1e-7) for u, value in zip(self.system.inputs, inputs, strict=True))
            expect(agree, "the inputs are not the law's", found=inputs, right=right, history=self.history)

    def unreachable(self, inputs):
        """A measurement that no sample with these inputs can lead to, though it is near one that can."""
        system, wide = self.system, self.trial.blurred(self.measurement)
        spread = {
            w.name: a.ball((w.low + w.high) / 2, (w.high - w.low) / 2) for w in (*system.uncertain, *system.noises)
        }
        state = wide | {name: a.ball(wide[name], most) for name, most in system.sensor.items()}
        draw = Draw(spread, {}, {name: a.ball(0, most) for name, most in system.actuator.items()})
        asked = {u.name: a.exact(float(value)) for u, value in zip(system.inputs, inputs, strict=True)}
        received, x = system.received(state, asked, draw), self.trial.rng.choice(system.own_states)
        if system.kind == "map":
            after, drift = system.step(state, asked, draw), 0
        else:
            path = flow.solve(system, state, lambda _: asked, draw, flow.COARSE)
            after = system.settle(path.states[-1], asked, received, draw)
            drift = float(system.period) * max(map(a.radius, system.field(state, received, draw).values()))
        shift = 4 * (a.radius(after[x.name]) + drift + float(system.sensor.get(x.name, 0))) + 0.02
        if shift > 0.4:
            raise Undecided
        moved = float(after[x.name]) + self.trial.rng.choice([-1, 1]) * (2 if x.integer else shift)
        return self.trial.vector(after | {x.name: moved})
