"""What looks ahead from one state: `rate` and `next`, laws with `descend`, and claims."""

from flint import fmpq

from tests.reference.meaning import arithmetic as a
from tests.reference.meaning.arithmetic import Undecided, Undefined
from tests.reference.meaning.expressions import Scope, boxed, elementwise, parse, spelled
from tests.reference.meaning.system import Draw

# The step of a difference quotient. One inside another needs a much shorter step, for the outer to see no noise.
STEPS = (fmpq(1, 2**60), fmpq(1, 2**160))
SMOOTH = fmpq(1, 2**20)  # If halving the step changes a quotient by more than this, the derivative is not finite.


class Moment(Scope):
    """A state, with the draws of this step and of those to come. `steer` gives the inputs from a measurement."""

    def __init__(self, system, state, steer, draws, depth=0, sides=None):
        super().__init__(system.definitions, system.gathered(state | draws[0].values), system.rounding, sides)
        self.system, self.state, self.steer, self.draws, self.depth = system, state, steer, draws, depth

    def asked(self):
        return self.steer(self.system.measure(self.state, self.draws[0]), self.sides)

    def lookup(self, name):
        if name in map(spelled, self.system.tables.get("input", ())):
            return self.system.gathered(self.asked())[name]
        return super().lookup(name)

    def next(self, node, bound):
        """The expression after one step. Each step has its own input and its own draw."""

        def after(asked):
            state = self.system.step(self.state, asked, self.draws[0])
            return Moment(self.system, state, self.steer, self.draws[1:], sides=self.sides).numbers(node, bound)

        try:
            asked = self.asked()
        except Undefined:
            low, high = ({u.name: getattr(u, end) for u in self.system.inputs} for end in ("low", "high"))
            if differ(after(low), after(high)):
                raise
            raise Undecided from None  # A law needs a value only at a step whose input is read.
        return after(asked)

    def field(self):
        system, draw = self.system, self.draws[0]
        return system.field(self.state, system.received(self.state, self.asked(), draw), draw, self.sides)

    def rate(self, node, bound):
        """The derivative forward in time, in which a saturating state that meets its limit is held there."""
        field, state = self.field(), self.state
        for x in self.system.own_states:
            if x.saturate and state[x.name] in (x.low, x.high):
                self.sides.on_a_jump = True
                pressed = x.is_pressed(state[x.name], field[x.name])
                if x.stops and self.system.kind == "continuous" and (pressed or a.sign(field[x.name]) == 0):
                    stopped = Moment(self.system, state | {x.stops: a.ZERO}, self.steer, self.draws, self.depth + 1)
                    jumps = pressed and differ(stopped.numbers(node, bound), self.numbers(node, bound))
                    raise Undefined if jumps else Undecided
                field[x.name] = a.ZERO if pressed else field[x.name]
        return self.rate_along(field, node, bound)

    def rate_along(self, field, node, bound):
        """It is undefined where the expression jumps."""
        h = STEPS[self.depth]

        def after(time):
            state = self.state | {name: self.state[name] + time * slope for name, slope in field.items() if time}
            moment = Moment(self.system, state, self.steer, self.draws, self.depth + 1)
            return moment.numbers(node, bound), moment.sides

        now, sides = after(a.ZERO)
        try:
            (before, sides_before), (near, sides_after), (far, _) = after(-h), after(h), after(2 * h)
        except Undefined:
            raise Undecided from None  # On the edge of its domain, an expression may have a rate on one side.
        if differ(before, now) or differ(near, now):
            raise Undefined
        if sides.on_a_jump or not sides_before == sides == sides_after:
            raise Undecided  # The state is on a switch, at which the value does not jump.
        self.sides += sides
        self.sides.on_a_jump |= sides.on_a_kink  # There the rate itself may jump.
        return elementwise(lambda *values: quotient(*values, h), now, near, far)


def differ(x, y):
    return any(abs(gap) > SMOOTH for gap in boxed(x - y).flat)


def quotient(now, near, far, h):
    fine, coarse = (near - now) / h, (far - now) / (2 * h)
    if fine == coarse:
        return fine
    if abs(fine - coarse) > SMOOTH:
        raise Undefined
    return a.ball(fine, 4 * abs(fine - coarse))


def law_of(system, action):
    """The function from a measurement to the inputs that an action asks for."""
    if action is None:
        return lambda measurement, sides=None: dict.fromkeys(system.queues, a.ZERO)  # Nothing may depend on them.

    def own(measurement, sides=None):
        return system.own_law(action, measurement, sides)

    def descending(measurement, sides=None):
        """The law where it lowers L faster than `rate` and L is over `above`, and the fallback elsewhere."""
        calm = Draw({n.name: a.ZERO if n.deviation else (n.low + n.high) / 2 for n in system.noises})
        now, L = Moment(system, measurement, own, [calm, calm], sides=sides), parse(system.tables["task"]["lyapunov"])
        change = now.next(L, {}) - now.value(L, {}) if system.kind == "map" else now.rate_along(now.field(), L, {})
        high = "above" not in rule or a.sign(now.value(L, {}) - now.number(rule["above"])) > 0
        use = now.side(high and a.sign(change + now.number(rule["rate"])) < 0)
        return system.own_law(action if use else rule["fallback"], measurement, sides)

    return descending if (rule := system.actions[action].get("descend")) else own


def judge(system, claim, state, draws):
    """What a claim is at a state: "excused" where some given is false, and else "true", "false" or "undefined"."""
    if not system.setpoints_fit(state):
        raise Undecided  # That excuses a claim if it reads a setpoint, once it has been simplified.
    moment = Moment(system, state, law_of(system, claim.get("action")), draws)

    def truth(condition):
        try:
            return "true" if moment.holds(condition) else "false"
        except Undefined:
            return "undefined"

    givens = [truth(given) for given in claim.get("given", ())]
    if "false" in givens:
        return "excused"
    try:
        moment.asked()
    except Undefined:
        if "undefined" in givens:
            raise Undecided from None  # A given may be false whatever the inputs are.
        return "undefined"
    return "undefined" if "undefined" in givens else truth(claim["show"])
