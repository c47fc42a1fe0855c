"""The terms of docs/guarantees.md: starts, the certified region, and what one action does."""

from dataclasses import dataclass, field
from itertools import pairwise

from flint import arb

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning import flow
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.moment import law_of
from tests.reference.meaning.system import TIME


@dataclass
class Outcome:
    """Of an action, or of a part of one. It is admissible if it has no fault."""

    state: dict
    cost: object = a.ZERO
    samples: int = 0
    arrived: bool = False
    faults: set = field(default_factory=set)  # "not offered", "undefined", "unsafe", "input limit", "out of range"
    complete: bool = True  # False if a flow passed so near to a fault that it may have met one.
    smooth: bool = True


def surely(question, *arguments):
    try:
        return question(*arguments)
    except (Undecided, Undefined):
        return False


def perhaps(question, *arguments):
    return not surely(lambda: not question(*arguments))


class Task:
    """`holding`, below, means that the goal has been entered under a property that goes on there."""

    def __init__(self, system, accuracy=flow.COARSE):
        self.system, self.accuracy, self.keys = system, accuracy, system.tables.get("task", {})
        usual = "reaches" if "goal" in self.keys else "approaches" if "decay" in self.keys else "remains"
        self.by_chance = self.keys.get("property", usual).endswith("_by_chance")
        self.property = self.keys.get("property", usual).removesuffix("_by_chance")
        self.goes_on = self.property in ("returns", "reaches_and_remains")
        self.level, self.hold, self.decay, self.within = map(self.constant, ("level", "hold", "decay", "within"))
        self.min_drop = system.constants.number(self.keys.get("min_drop", "1e-9"))

    def constant(self, key):
        return self.system.constants.number(self.keys[key]) if key in self.keys else None

    def lyapunov(self, state):
        first = next(iter(self.keys.get("candidates", {}).values()), 0)
        return self.system.scope(state).number(self.keys.get("lyapunov", first))

    def below(self, state, level):
        """L has a value, and it is at most the level. With no level, nothing is asked."""
        try:
            return level is None or a.sign(self.lyapunov(state) - level) <= 0
        except Undefined:
            return False

    def safe(self, state, holding=False):
        if not (self.system.as_assumed(state) and self.system.setpoints_fit(state)):
            return False
        scope = self.system.scope(state)
        if holding and self.property == "reaches_and_remains" and not scope.satisfies(self.keys["goal"]):
            return False
        return scope.satisfies(self.keys["safe"]) if "safe" in self.keys else self.system.in_range(state)

    def in_goal(self, state):
        return self.system.scope(state).satisfies(self.keys.get("goal", False))

    def needs_lyapunov(self, state):
        """L must have a value at each safe state in range outside the goal, and inside it where it is compared."""
        compared = self.hold is not None or (self.property == "returns" and self.level is not None)
        return self.system.in_range(state) and self.safe(state) and (compared or not self.in_goal(state))

    def arrived(self, state, level):
        """Whether the state is in the goal and, if the task goes on there, in the region in which it does."""
        if not self.goes_on:
            return self.in_goal(state)
        kept = level if self.property == "returns" else self.hold
        return self.in_goal(state) and self.system.in_range(state) and self.below(state, kept)

    def certified(self, state, level, holding=False):
        level = self.hold if holding and self.property == "reaches_and_remains" else level
        return self.system.in_range(state) and self.safe(state, holding) and self.below(state, level)

    def is_start(self, state):
        system, starts = self.system, self.keys.get("start")
        if starts is None:
            return system.in_range(state) and self.safe(state)
        if not system.setpoints_fit(state):
            return False
        return any(self._among(start, state) for start in (starts if isinstance(starts, list) else [starts]))

    def _among(self, start, state):
        system = self.system
        if not isinstance(start, dict):
            return system.in_range(state) and system.scope(state).satisfies(start)
        spans = self.spans(start)
        for x in system.states:
            (low, high), value = spans.get(x.name, (x.low, x.high)), state[x.name]
            if x.periodic and x.name in spans:
                if a.is_whole((value - x.low) / (x.high - x.low)):
                    raise Undecided
                value -= (x.high - x.low) * a.floor((value - low) / (x.high - x.low))
            if (low is not None and a.sign(value - low) < 0) or (high is not None and a.sign(value - high) > 0):
                return False
        return True

    def spans(self, start):
        """The ends that a start names, by element. [a, b] is always a range."""
        spans = {}
        for name, entry in start.items():
            if isinstance(entry, dict):
                entry = entry.get("range") or (entry["low"], entry["high"])
            ends, names = (
                entry if isinstance(entry, list | tuple) else (entry, entry),
                self.system.named(name),
            )
            lows, highs = (self.system.ends(end, names.shape) for end in ends)
            spans.update(zip(names.flat, zip(lows, highs, strict=True), strict=True))
        return spans

    def act(self, action, state, draws, level=None, holding=False):
        """Run an action for its duration, or until the goal is entered. Each sample has its own draw."""
        system, outcome, law = self.system, Outcome(state), law_of(self.system, action)
        if not system.offered(action, system.measure(state, draws[0])):
            outcome.faults.add("not offered")
        if not self.safe(state, holding):
            outcome.faults.add("unsafe")
        for draw in draws[: system.samples]:
            self.sample(outcome, law, draw, level, holding)
            if "undefined" in outcome.faults:
                return outcome
            if outcome.arrived and not holding:
                outcome.cost += self._cost("terminal", 0, outcome.state)
                return outcome
        if not system.in_range(outcome.state):
            outcome.faults.add("out of range")
        return outcome

    def sample(self, outcome, law, draw, level=None, holding=False):
        """Take `outcome` one sample further. Under continuous feedback that is a whole action."""
        system, state = self.system, outcome.state
        outcome.samples += 1
        try:
            asked = law(system.measure(state, draw))
            if not system.within_limits(asked):
                outcome.faults.add("input limit")
            if system.kind == "map":
                after = system.step(state, asked, draw)
                outcome.cost += self._cost("rate", 1, state | draw.values | asked)
            elif system.kind == "sampled":
                path = flow.solve(system, state, lambda _: asked, draw, self.accuracy)
                self._follow(outcome, path, lambda _: True, lambda _: False, holding)
                after = system.settle(path.states[-1], asked, system.received(state, asked, draw), draw)
            else:
                after = self._under_continuous_feedback(outcome, law, draw, level, holding)
        except Undefined:
            outcome.faults.add("undefined")
            return
        outcome.cost += self._cost("sample", 0, after | draw.values | asked)
        if not self.safe(after, holding):
            outcome.faults.add("unsafe")
        outcome.state, outcome.arrived = after, self.arrived(after, level)

    def _under_continuous_feedback(self, outcome, law, draw, level, holding):
        system = self.system

        def asked(state):
            return law(system.measure(system.seen(state), draw))

        def stops(state):
            return not holding and self.arrived(system.seen(state), level)

        path = flow.solve(system, outcome.state, asked, draw, self.accuracy)
        return system.seen(
            self._follow(outcome, path, lambda state: system.within_limits(asked(state)), stops, holding)
        )

    def _follow(self, outcome, path, within_limits, stops, holding):
        """Note the faults along a path, up to the state at which it stops."""
        outcome.cost += path.cost
        outcome.smooth &= path.smooth
        outcome.complete &= path.smooth
        rules = {"unsafe": lambda state: self.safe(self.system.seen(state), holding), "input limit": within_limits}
        may_have_stopped = False
        for before, after in pairwise(path.states):
            around = {name: _around(before[name], after[name]) for name in after}
            may_have_stopped |= perhaps(stops, around)
            for fault, rule in rules.items():
                if not surely(rule, around):
                    outcome.complete = False
                    if not may_have_stopped and not perhaps(rule, after):
                        outcome.faults.add(fault)
            if surely(stops, after):
                if not outcome.complete:
                    raise Undecided
                return after
        if may_have_stopped:
            raise Undecided
        return path.states[-1]

    def _cost(self, key, default, values):
        return self.system.scope(values).number(self.system.tables.get("cost", {}).get(key, default))

    def can_last(self, state, draws, actions, entered=False):
        """Whether some of these actions keep the promise until `within`, for an agent that foresees the draws."""
        system, entered = self.system, entered or self.in_goal(state)
        holding = self.goes_on and (self.in_goal(state) if self.property == "returns" else entered)
        left = int(((self.within - state[TIME]) / system.period).ceil())
        if left <= 0 or (entered and not self.goes_on):
            return self.safe(state, holding) and (entered or "goal" not in self.keys)

        def lasts(action):
            outcome = self.act(action, state, draws[:left], holding=holding)
            if outcome.faults:
                return False
            if not outcome.complete or (system.kind == "continuous" and outcome.arrived and self.goes_on):
                raise Undecided
            if outcome.arrived and not self.goes_on:
                return True
            return self.can_last(outcome.state, draws[outcome.samples :], actions, entered)

        return any(map(lasts, actions))

    def succeeds(self, action, state, draws, holding=False, level=None, delta=None):
        """The outcome of an action if it does what the task asks, by default at its own level and `min_drop`."""
        level, delta = self.level if level is None else level, delta or self.min_drop
        outcome = self.act(action, state, draws, level, holding)
        done = self.keeps(outcome, level, True) if holding else self.descends(state, outcome, level, delta)
        return outcome if done else None

    def keeps(self, outcome, level, holding=False):
        if outcome.faults:
            return False
        return (outcome.arrived and not holding) or self.certified(outcome.state, level, holding)

    def descends(self, state, outcome, level, delta):
        """The action keeps, and enters the goal or lowers L by delta. With no goal, it keeps and L decays as stated."""
        if not self.keeps(outcome, level):
            return False
        if outcome.arrived or self.property == "remains":
            return True
        try:
            before, after = self.lyapunov(state), self.lyapunov(outcome.state)
        except Undefined:
            return False
        if self.decay is None:
            return a.sign(before - after - delta) >= 0
        system = self.system
        left = (1 - self.decay) ** system.samples if system.kind == "map" else arb(-self.decay * system.duration).exp()
        return a.sign(left * before - after) >= 0


def _around(x, y):
    """A ball that holds a path from x to y, if that is short and bends little."""
    return x if x is y else a.ball(arb(x).union(arb(y)), abs(arb(x - y).mid()) / 4)
