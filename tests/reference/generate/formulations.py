"""Random formulations, as tables. Most are a stable loop, spoiled by random terms of a random size."""

import random
from fractions import Fraction

from tests.reference.generate import expressions as e
from tests.reference.generate.expressions import chance
from tests.reference.generate.probes import Probes
from tests.reference.meaning.arithmetic import Undecided, Undefined, precise
from tests.reference.meaning.moment import Moment, law_of
from tests.reference.meaning.system import System
from tests.reference.meaning.task import Task

FORMS = [
    [e.SMOOTH, e.KINKED],
    [e.SMOOTH, e.KINKED, e.JUMPING],
    [e.JUMPING, e.KINKED],
    [e.SMOOTH, e.KINKED, e.JUMPING, e.PARTIAL],
]
REDRAWS = 8  # Most random tasks are false at a glance, and only a true one reaches the shield.
PROPERTIES = ["reaches", "remains", "reaches", "reaches_and_remains", "returns", "approaches"]


def formulation(rng, plausible):
    """A task, a claim or both. With `plausible`, a task that fails at a glance is drawn again."""
    draft = Draft(rng, stable=plausible or chance(rng, 50))
    if chance(rng, 70 if plausible else 50):
        draft.add_task()
        if plausible:
            draft.redraw_until_plausible(14)
        draft.add_costs()
    if "task" not in draft.tables or chance(rng, 10):
        draft.add_claim()
    return draft.tables


def plausible_task(rng):
    """A task that stands up to many probes, and that means to the first release what it means today."""
    while True:
        draft = Draft(rng, first_format=True)
        draft.add_task()
        if draft.redraw_until_plausible(20):
            return draft.tables


@precise()
def is_plausible(tables, count):
    """Whether a task stands up to so many probes, or to fewer on a flow."""
    task = Task(system := System(tables))
    probes = Probes(system, random.Random(0))

    def has_action(state):
        if task.needs_lyapunov(state):
            task.lyapunov(state)
        holding = task.goes_on and task.arrived(state, task.level)
        if (task.arrived(state, task.level) and not holding) or not task.certified(state, task.level, holding):
            return True
        draws = probes.draws(system.samples, calm=task.by_chance)
        return any(task.succeeds(action, state, draws, holding) for action in system.actions)

    try:
        starts = [probes.start(task) for _ in range(count // 2)]
        if not all(task.certified(state, task.level) for state in starts):
            return False
        if task.within is not None:
            draws = probes.draws(int(task.within / system.period))
            return all(task.can_last(state, draws, system.actions) for state in starts[:2])
        states = [starts[0], *(probes.state() for _ in range(count if system.kind == "map" else count // 2))]
        return all(map(has_action, states))
    except (Undecided, Undefined):
        return False


class Draft:
    """x, and perhaps y, are steered to the origin by the input u. The other states ride along, and may be read."""

    def __init__(self, rng, stable=True, first_format=False):
        self.rng, self.stable, self.first_format, self.tables = rng, stable, first_format, {}
        kind = self.kind = rng.choice(["map", "map", "map", "sampled", "continuous"])
        self.forms, self.size = rng.choice(FORMS), rng.choice([0.02, 0.02, 0.1, 0.4])
        self.counting = kind == "map" and chance(rng, 20)  # x is an integer.
        self.steered, self.readable, self.disturbances = ["x"], ["x"], []
        self.within = None
        self.dynamics = "step" if kind == "map" else "flow"
        self.add_variables()
        self.add_definitions()
        self.add_dynamics()
        self.add_actions()

    def redraw_until_plausible(self, probes):
        for _ in range(REDRAWS):
            if is_plausible(self.tables, probes):
                return True
            self.add_actions()
            self.add_task()
        return False

    def put(self, table, key, entry):
        self.tables.setdefault(table, {})[key] = entry

    def has(self, table, key):
        return key in self.tables.get(table, {})

    def term(self, *more, depth=2):
        return e.number(self.rng, [*self.readable, *more], self.rng.randint(1, depth), self.forms)

    def spoiled(self, text, *more):
        """`text`, or that plus a random term."""
        if chance(self.rng, 40):
            return text
        if self.counting:
            return f"{text} + clip({e.whole(self.rng, ['x'], 2)}, 0, 1)"
        return f"{text} {self.rng.choice('+-')} {self.size} * {e.operand(self.term(*more))}"

    def add_variables(self):
        rng = self.rng
        if self.counting:
            self.put("state", "x", {"range": rng.choice([[-2, 12], [-6, 6], [0, 9]]), "integer": True})
            self.tables["state"]["x"] |= rng.choice([{}, {}, {"saturate": True}])
        else:
            self.add_real_states()
        if chance(rng, 80):
            self.put("input", "u", [-4, 4] if self.counting else rng.choice([[-2, 2], [-1, 1], [-0.5, 0.5]]))
            if not self.counting and chance(rng, 15):
                self.put("actuator", "u", rng.choice([0.01, 0.1]))
            if not self.counting and self.kind != "continuous" and chance(rng, 12):
                self.put("timing", "delay", rng.choice([1, 1, 2]))
                self.readable.append("u_1")
            if not self.counting and chance(rng, 15):
                self.add_echo()
        for name in self.readable:
            if not self.counting and chance(rng, 18):
                self.put("sensor", name, rng.choice([0.01, 0.04, 0.2]))
        self.add_uncertainty()
        if not self.counting and not self.first_format:
            self.add_parameters()
        if self.kind == "sampled":
            period = rng.choice([0.25, 0.1, 0.5])
            self.put("timing", "period", period)
            self.put("timing", "duration", rng.choice([period, period, f"2 * {period}"]))
        elif self.kind == "continuous" or chance(rng, 30):
            self.put("timing", "duration", rng.choice([2, 3] if self.kind == "map" else [0.3, 0.1]))

    def add_real_states(self):
        rng = self.rng
        flags = rng.choice([{}, {}, {}, {"periodic": True}, {"saturate": True}, {"stops": "y"}])
        ranges = [[-1, 1], ["-pi", "pi"], [0, 2]] if "periodic" in flags else [[-1, 1], [-1, 1], [0, 1], [-0.5, 2]]
        span = ["-inf", "inf"] if not flags and chance(rng, 5) else rng.choice(ranges)
        self.put("state", "x", {"range": span, **flags} if flags else span)
        if "stops" in flags or chance(rng, 35):
            span = rng.choice([[-1, 1], [-1, 1], [-1, 1], [0, 1], [0.1, 1]])
            flags = rng.choice([{}] * 8 + [{"saturate": True}] * 3 + [{"measured": False}] * (not self.first_format))
            self.put("state", "y", {"range": span, **flags} if flags else span)
            self.steered.append("y")
            self.readable += ["y"] * ("measured" not in flags)

    def add_echo(self):
        """A second input r, and a state z that is out of range unless r is just what its law says."""
        rng = self.rng
        if chance(rng, 50):
            self.put("state", "n", {"range": rng.choice([[0, 60], [-9, 9]]), "integer": True})
            self.put("state", "m", {"range": rng.choice([[1, 12], [47, 50], [98, 100]]), "integer": True})
            self.echo = e.quotient(rng, "n", "m")
        else:
            self.echo = e.filled(rng, rng.choice(e.JUMPING), lambda: self.term(depth=1), lambda: self.condition(1))
        self.put("input", "r", [-10_000, 10_000])
        if not self.has("timing", "delay") and self.kind == "map":
            self.put("state", "z", [-0.01, 0.01])

    def add_uncertainty(self):
        rng = self.rng
        if chance(rng, 40):
            entry = {"range": rng.choice([[-0.02, 0.03], [-0.1, 0.1], [0, 0]])}
            entry = {"range": rng.choice([[-1, 1], [0, 1]]), "integer": True} if self.counting else entry
            self.put("uncertain", "w", entry | ({"constant": True} if chance(rng, 30) else {}))
            self.disturbances.append("w")
        if not self.counting and chance(rng, 8):
            self.put("uncertain", "j", {"range": [-1, 2], "integer": True})
            self.disturbances.append("j / 100")
        if not (self.counting or self.first_format) and self.kind != "continuous" and chance(rng, 10):
            self.put("noise", "v", rng.choice([{"uniform": [-0.02, 0.04]}, {"normal": 0.01}, {"uniform": [-0.5, 0.5]}]))
            self.disturbances.append("v")
        if self.has("actuator", "u") and not self.first_format:
            self.put("uncertain", "slip", {"range": [-0.03, 0.01], "rounding": True})

    def add_parameters(self):
        rng = self.rng
        if chance(rng, 8):
            self.put("parameter", "c", rng.choice([[0.2, 0.4], [-0.5, 0.5]]))
            self.readable.append("c")
            if chance(rng, 15):
                self.put("sensor", "c", 0.05)
        if chance(rng, 4):
            when = {"when": "abs(s) <= c" if self.has("parameter", "c") else "s**2 <= 0.005"} if chance(rng, 70) else {}
            self.put("setpoint", "s", {"range": [-0.1, 0.1]} | when)
        if chance(rng, 15):
            self.forms = [*self.forms, e.FURTHER]
        if chance(rng, 15):
            self.forms = [*self.forms, e.ARRAYS]
            if chance(rng, 25):
                self.put("parameter", "M", {"low": [[0.5, -0.3], [0, 0.7]], "high": [[0.6, -0.3], [0, 0.7]]})
            else:
                self.put("define", "M", [[e.grid(rng), e.grid(rng)], [e.grid(rng), "1 / 3"]])
        if chance(rng, 8):
            self.within = rng.choice([2, 3, 5])  # Actions.
            self.readable += ["time"] * chance(rng, 60)

    def add_definitions(self):
        rng = self.rng
        self.put("define", "gain", rng.choice([1, 2]) if self.counting else rng.choice([0.5, 1, "1 / 3", "2 * 0.4"]))
        if self.kind == "continuous" and self.has("input", "u") and chance(rng, 8):  # Too high to be held for long.
            self.tables["define"]["gain"], self.tables["input"]["u"] = 300, [-999, 999]
        if self.counting:
            return
        if chance(rng, 30):
            self.put("define", "q", self.term())
            self.readable.append("q")
        if chance(rng, 20):
            self.put("define", "f(a, y)", e.number(rng, ["a", "y", "x", "gain"], 2, self.forms))
            self.forms = [*self.forms, ["f({a}, {b})", "f({c}, {a})"]]
        if not self.first_format and chance(rng, 6):
            self.add_network()

    def add_network(self):
        rng, outputs = self.rng, self.rng.choice([1, 2])
        weights = [
            [[rng.randint(-9, 9) / 10 for _ in range(wide)] for _ in range(tall)]
            for tall, wide in ((3, 2), (outputs, 3))
        ]
        biases = [[rng.randint(-3, 3) / 10 for _ in layer] for layer in weights]
        self.put(
            "networks",
            "net",
            {"weights": weights, "biases": biases, "activation": rng.choice(["relu", "tanh", "sigmoid"])},
        )
        self.forms = [*self.forms, ["net({a}, {b})"] if outputs == 1 else ["net_1({a}, {b})", "net([{a}, {c}])[1]"]]

    def add_dynamics(self):
        rng, push = self.rng, "".join(f" + {name}" for name in self.disturbances + ["u"] * self.has("input", "u"))
        if self.counting:
            self.put("step", "x", self.spoiled(rng.choice(["x", "x", "x // 2", "x - sign(x)"]) + push))
            return
        rates = {"x": "-x" + push, "y": "-y"}
        if "y" in self.steered and chance(rng, 60):
            rates = {"x": rng.choice(["y - x", "y - x / 2", "2 * y"]), "y": "-x - y" + push}
        for name in self.steered:
            rate = self.spoiled(rates[name], *self.disturbances)
            if not self.stable:  # Then it runs into its limits, and across its seam.
                rate += rng.choice([" + 2", " - 2", f" + 3 * {name}"])
            self.put(
                self.dynamics, name, f"{name} + {rng.choice([0.4, 0.25, 1])} * ({rate})" if self.kind == "map" else rate
            )
        for name in ("n", "m"):
            if self.has("state", name):
                self.put(self.dynamics, name, name if self.kind == "map" else 0)
        if self.has("state", "z"):
            self.put("step", "z", f"r - {e.operand(self.echo)}")
        if self.kind != "continuous" and chance(rng, 18):
            name = rng.choice(self.steered)
            jump = rng.choice([f"0.9 * {name}", f"-{name} / 2 if {self.condition(0)} else {name}", name])
            self.put("reset", name, self.spoiled(e.operand(jump), *self.disturbances, *self.tables.get("input", ())))

    def condition(self, depth):
        return e.condition(self.rng, self.readable, depth, self.forms)

    def add_actions(self):
        rng = self.rng
        if "input" not in self.tables:
            return
        self.tables["actions"], last = {}, "y" if "y" in self.readable else "x"
        laws = [f"-gain * {last}", 0, f"-0.2 * sign({last})", f"clip(-2 * gain * {last}, -0.5, 0.5)", 0.3, "-x / 2"]
        laws += ["gain * (s - x)"] * 3 * ("setpoint" in self.tables)
        laws = ["-gain * sign(x)", -2, 0, 1, "-clip(x, -3, 3)", "-(x // 4)"] if self.counting else laws
        for name in ["first", "second", "third"][: rng.choice([1, 2, 2, 3])]:
            law = rng.choice(laws)
            action = {"u": law if isinstance(law, int | float) else self.spoiled(law)}
            action |= {"u": f"({action['u']}) + slip"} if self.has("uncertain", "slip") else {}
            action |= {"r": self.echo} if self.has("input", "r") else {}
            if chance(rng, 15):
                action["when"] = f"({self.condition(1)})" + " or slip > 0" * self.has("uncertain", "slip")
            self.put("actions", name, action)

    def lyapunov(self):
        rng = self.rng
        if len(self.steered) == 2:
            shapes = ["x**2 + y**2", "abs(x) + abs(y)", "max(abs(x), abs(y))", "x**2 + 0.5 * x * y + y**2"]
        else:
            shapes = ["abs(x)", "x**2", "abs(x)", "x**2", "x", "log(abs(x))", "1 - cos(x)", "abs(x) + 5"]
        return self.spoiled(rng.choice(shapes)) if chance(rng, 20) else rng.choice(shapes)

    def add_task(self):
        rng, scale = self.rng, 6 if self.counting else 1
        asked = rng.choice(PROPERTIES[: -1 if self.kind == "sampled" or self.within else None])
        task = self.tables["task"] = {"lyapunov": self.lyapunov()}
        if asked not in ("reaches", "remains") or chance(rng, 30):
            task["property"] = asked
        if "noise" in self.tables and not self.within and chance(rng, 60):
            task["property"] = f"{asked}_by_chance"
        if asked not in ("remains", "approaches"):
            task["goal"] = self.goal(rng.choice([1, 2]) if self.counting else rng.choice([0.3, 0.5, 0.2]))
        if chance(rng, 35):
            wall = rng.choice(["x <= {}", "abs(x) < {}", "x >= -{}", self.spoiled("x") + " <= {}", "x**2 <= {}"])
            task["safe"] = wall.format(scale * rng.choice([0.8, 1, 1.5, 0.5]))
        if chance(rng, 70):
            task["start"] = self.start(scale) if chance(rng, 80) else [self.start(scale), self.start(scale)]
        if self.within:
            task["within"] = f"{self.within} * ({self.tables.get('timing', {}).get('duration', 1)})"
        if self.within or (asked == "remains" and chance(rng, 40)):
            del task["lyapunov"]
        elif asked in ("remains", "returns") or chance(rng, 35):
            task["level"] = scale * rng.choice([3, 0.9, 0.5, 6])
        if asked == "approaches":
            task["decay"] = rng.choice([0.05, 0.3])
            task |= {"distance": rng.choice(["x**2 / 4", "abs(x)"])} if chance(rng, 40) else {}
        if asked == "reaches_and_remains" and not self.within and chance(rng, 40):
            task["hold"] = scale * rng.choice([0.04, 0.2])
        task |= {"require": "all"} if chance(rng, 12) else {}
        task |= {"min_drop": rng.choice([0.01, 0.1])} if "goal" in task and chance(rng, 12) else {}
        if "lyapunov" in task and self.has("actions", "second") and "uncertain" not in self.tables and chance(rng, 15):
            rule = {"fallback": "first", "rate": rng.choice([0.01, 0.1])} | ({"above": 0.2} if chance(rng, 50) else {})
            self.tables["actions"]["second"]["descend"] = rule
        elif asked == "reaches" and not self.within and chance(rng, 8):
            task["candidates"] = {"one": task.pop("lyapunov"), "other": self.lyapunov()}

    def goal(self, size):
        shapes = [" and ".join(f"abs({x}) <= {size}" for x in self.steered), f"-{size} < x <= {size}", f"x <= {size}"]
        shapes += [" + ".join(f"{x}**2" for x in self.steered) + f" <= {size}**2"] * 2
        goal = self.rng.choice(shapes)
        return f"({goal}) {self.rng.choice(['or', 'and'])} ({self.condition(1)})" if chance(self.rng, 12) else goal

    def start(self, scale):
        rng = self.rng
        if chance(rng, 20):
            return " + ".join(f"{x}**2" for x in self.steered) + f" {rng.choice(['<=', '<'])} {scale**2} / 4"
        places = [2, [0, 3], 5, [1, 2]] if self.counting else [0.4, [0.1, 0.5], [0, 0.7], 0.1, [-0.3, 0.3], [0.8, 1.2]]
        return {name: rng.choice(places) for name in self.steered if name == "x" or chance(rng, 85)}

    def add_costs(self):
        rng = self.rng
        if chance(rng, 30):
            reads = [*self.steered, *self.tables.get("input", ())][:3]
            self.put("cost", "rate", e.number(rng, reads, 1, [e.SMOOTH]))
            self.put("cost", "terminal", e.number(rng, self.steered, 1, [e.SMOOTH]))
            if self.kind != "continuous":
                self.put("cost", "sample", e.number(rng, reads, 1, [e.KINKED]))

    def add_claim(self):
        """One that bounds a random expression near the highest value that a few probes find."""
        rng, claim = self.rng, {}
        if "actions" in self.tables:
            claim["action"] = rng.choice(list(self.tables["actions"]))
        if chance(rng, 10):
            self.put("define", "change(a)", "next(a) - a" if self.kind == "map" else "2 * rate(a)")
        steady = not self.tables.keys() & {"input", "uncertain", "noise"}
        left = self.looking_ahead(
            rng.choice([1, 2, 2, 0, 3] if self.kind == "map" else [1, 1, 0, 1 + steady, 1 + steady])
        )
        if chance(rng, 35):
            claim["given"] = [self.condition(1) if chance(rng, 80) else f"{self.looking_ahead(1)} <= {e.grid(rng)}"]
        bound = self.highest(left, claim) + Fraction(rng.choice(["1", "0.05", "0", "0.001", "-0.05"]))
        claim["show"] = f"{left} {rng.choice(['<=', '<=', '<'])} {float(bound)}"
        self.tables["claims"] = [claim]

    def looking_ahead(self, steps, outermost=True):
        """An expression in which `next` or `rate` is nested `steps` deep."""
        rng, operator = self.rng, "next" if self.kind == "map" else "rate"
        more = [*self.disturbances, *self.tables.get("input", ())] if chance(rng, 30) else []
        if self.kind != "map" and not outermost:  # Only what is steady has a rate.
            more = [name for name, w in self.tables.get("uncertain", {}).items() if w.get("constant")]
        if steps == 0:
            return self.term(*more)
        operator = "change" if self.has("define", "change(a)") and chance(rng, 50) else operator
        ahead = f"{operator}({self.looking_ahead(steps - 1, False)})"
        return rng.choice([ahead, ahead, f"abs({ahead})", f"{ahead} - {e.operand(self.term(*more))}"])

    def highest(self, text, claim):
        with precise():
            system, values = System(self.tables), []
            probes = Probes(system, random.Random(0))
            for _ in range(4):
                try:
                    now = Moment(system, probes.state(), law_of(system, claim.get("action")), probes.draws(4))
                    values.append(float(now.number(text)))
                except (Undefined, Undecided):
                    continue
        return Fraction(str(round(max((v for v in values if abs(v) < 1e9), default=0), 3)))
