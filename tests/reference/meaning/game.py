"""Whether a promise can be kept, exactly, where only finitely many states can be reached from the start."""

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.system import TIME, Draw

ARRIVED = "arrived"


class Game:
    """In each action, what is uncertain is held at the worst of `disturbances`. A state is a tuple of values."""

    def __init__(self, task, start, disturbances):
        self.task, self._disturbances = task, disturbances
        self._choose = all if task.keys.get("require") == "all" else any
        self.moves, fresh = {}, [start]  # By state: for each action that is offered, where it may lead.
        while fresh:
            if (state := fresh.pop()) not in (None, ARRIVED, *self.moves):
                self.moves[state] = self._moves(self.named(state))
                fresh += [end for ends in self.moves[state] for end in ends]

    def named(self, state):
        return {x.name: value for x, value in zip(self.task.system.states, state, strict=True)} | {TIME: a.ZERO}

    def _moves(self, state):
        system = self.task.system
        offered = [action for action in system.actions if system.offered(action, state)]
        return [{self._end(action, state, values) for values in self._disturbances} for action in offered]

    def _end(self, action, state, values):
        """None if the action is not admissible."""
        outcome = self.task.act(action, state, [Draw(values)] * self.task.system.samples)
        if outcome.faults:
            return None
        if outcome.arrived and not self.task.goes_on:
            return ARRIVED
        return tuple(outcome.state[x.name] for x in self.task.system.states)

    def _leading_into(self, target):
        return {x for x, moves in self.moves.items() if moves and self._choose(ends <= target for ends in moves)}

    def _counts(self, target):
        """For each state that can be led to the target, how many actions that takes."""
        counts, count = dict.fromkeys(target, 0), 0
        while more := self._leading_into(set(counts)) - set(counts):
            counts |= dict.fromkeys(more, count := count + 1)
        return counts

    def winning(self):
        """The states from which the promise can be kept, each with the fewest actions until its goal is met."""
        name, in_goal = self.task.property, {x for x in self.moves if self.task.in_goal(self.named(x))}
        if name == "reaches":
            return self._counts(in_goal | {ARRIVED})
        kept, before = set(self.moves) if name == "remains" else in_goal, None
        while kept != before:
            kept, before = kept & self._leading_into(set(self._counts(kept)) if name == "returns" else kept), kept
        return dict.fromkeys(kept, 0) if name == "remains" else self._counts(kept)
