"""Small maps whose runs stay on a lattice of eighths, so that the interpreter can try them all.

Doubles hold those states exactly, and they fall on the very edges of the ranges, the goals and the cells.
"""

from tests.reference.generate.expressions import chance


def _plant(rng, whole):
    """One or two states, and a menu of held inputs. Every constant is a multiple of the unit."""
    unit = 1 if whole else rng.choice([0.5, 0.25])

    def units(low, high):
        return rng.randint(low, high) * unit

    flags = rng.choice([{}, {}, {"saturate": True}] + [{"periodic": True}] * (not whole))
    state = {"x": {"range": [units(-4, -2), units(2, 4)], "integer": whole} | flags}
    push = "floor(u)" if whole else f"{unit} * u"
    step = {"x": rng.choice([f"x + {push}"] * 3 + [f"{push} - x", f"x + {push} + {unit} * (x >= {units(0, 2)})"])}
    if chance(rng, 25):
        state["v"] = {"range": [-1, 1], "integer": True, "saturate": chance(rng, 70)}
        step = {"x": f"x + {unit} * v", "v": "v + floor(u)"}
    actions = {f"push {u}": {"u": u} for u in sorted(rng.sample([-2, -1, 0, 1, 2], rng.randint(1, 3)))}
    for action in actions.values():
        action |= {"when": f"x {rng.choice(['<', '<=', '>='])} {units(-2, 2)}"} if chance(rng, 20) else {}
    tables = {"state": state, "input": {"u": [rng.choice([-2, -2, -1]), 2]}, "step": step, "actions": actions}
    if chance(rng, 30):
        tables["uncertain"] = {"w": {"range": [units(-1, 0), unit], "integer": whole}}
        step["x"] += " + w"
    task = {"start": dict.fromkeys(state, 0), "require": "all" if chance(rng, 20) else "some"}
    task |= {"safe": f"x {rng.choice(['>', '>='])} {units(-5, -1)}"} if chance(rng, 40) else {}
    return tables | {"task": task}, units


def _goal(rng, units):
    return rng.choice([f"x >= {units(1, 5)}", f"x > {units(0, 3)}", f"abs(x - {units(1, 3)}) <= {units(0, 2)}"])


def with_a_risk(rng):
    """With finite noise. Only whole states may go without `within`."""
    tables, units = _plant(rng, whole := chance(rng, 50))
    values = sorted({units(-2, -1), units(0, 1), units(0, 2)})
    tables["noise"] = {"z": {"finite": values, "weights": [rng.randint(1, 6) for _ in values]}}
    if chance(rng, 20):
        tables["reset"] = {"x": "x + z"}
    else:
        tables["step"]["x"] += rng.choice([" + z", " + z", " - z * (1 + (x > 0))"])
    tables["task"] |= {"risk": rng.choice([0.05, 0.3, 0.6, 0.9])}
    tables["task"] |= {"goal": _goal(rng, units)} if chance(rng, 50) else {}
    tables["task"] |= {} if whole and chance(rng, 50) else {"within": rng.randint(1, 4)}
    if chance(rng, 25):
        tables["timing"] = {"duration": 2}
    elif chance(rng, 15) and "v" not in tables["state"]:
        tables["timing"], tables["task"]["start"]["u_1"] = {"delay": 1}, 0
    return tables


def to_synthesize(rng):
    """With no noise and no function."""
    tables, units = _plant(rng, chance(rng, 60))
    name = rng.choice(["remains", "reaches", "reaches_and_remains", "returns"])
    tables["task"] |= {"property": name} | ({} if name == "remains" else {"goal": _goal(rng, units)})
    if name in ("remains", "reaches") and chance(rng, 25):
        tables["timing"] = {"duration": 2}
    elif chance(rng, 15):
        tables["timing"], tables["task"]["start"]["u_1"] = {"delay": 1}, 0
    return tables
