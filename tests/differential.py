"""Boxes, z3, the checker and high-precision evaluation, on the same random claims.

Run `python -m tests.differential 100000` for the long version.
"""

import random
import sys
from collections import Counter
from fractions import Fraction

import safeagent as sa
from safeagent import budget
from safeagent.certificate import Proof
from safeagent.check.rules import obligations
from safeagent.check.steps import pointwise, smt
from safeagent.model import graph as g
from safeagent.prove.effort import MILLISECOND, Effort
from safeagent.prove.pointwise import Attempt, Counterexample
from tests import graph_reference as reference

Z3_SECONDS = 2  # Its effort is counted too, but z3 does not count every kind of work.


def compare(seed):
    """How the tactics answered one claim, whose bound lies near its highest sample. Fails if any two disagree."""
    rng = random.Random(seed)
    algebraic = seed % 2 == 0
    text = reference.random_text(
        rng, reference.ALGEBRAIC + reference.TRANSCENDENTAL * (not algebraic), rng.randint(1, 3)
    )
    box = {name: sorted(Fraction(end, 10) for end in rng.sample(range(-20, 21), 2)) for name in "xy"}
    points = [
        {g.var(name): low + (high - low) * Fraction(rng.randint(0, 4), 4) for name, (low, high) in box.items()}
        for _ in range(8)
    ]
    given = [f"{reference.random_text(rng, reference.ALGEBRAIC[:4], 2)} <= {rng.randint(0, 3)}"] * (rng.random() < 0.4)
    probe = sa.Formulation(state=box, claims=[{"show": "true"}]).reader().scope.number(text).value
    bound = round(float(max(reference.value(probe, p, 30) for p in points)) + rng.choice([0, 0.001, 0.05, 1]), 3)
    core = sa.Formulation(
        state=box, claims=[{"given": given, "show": f"{text} {rng.choice(['<', '<='])} {bound}"}]
    ).core
    claim = core.claims[0]
    ob, statement = obligations.for_claim(core, claim), g.implies(g.all_of(*claim.given), claim.show)

    def fails(point):
        """Only if it fails with every comparison loosened a little, since mpmath rounds too."""
        loose = {atom: g.le(atom.args[0], Fraction(1, 10**80)) for atom in g.atoms(statement)}
        return not reference.value(g.substitute([statement], loose)[0], point)

    def clearly_holds(point):
        tight = {atom: g.le(atom.args[0], -Fraction(1, 10**80)) for atom in g.atoms(statement)}
        return reference.value(g.substitute([statement], tight)[0], points[0] | point)

    result = Attempt(ob, Effort(method="boxes")).decide(MILLISECOND / 4)
    try:
        with budget.limited(Z3_SECONDS):
            answer = smt.decide(ob, 30_000)
    except budget.OutOfBudget:
        answer = smt.Answer(False, None)
    proved = isinstance(result, Proof) or answer.holds
    assert not (proved and (isinstance(result, Counterexample) or any(map(fails, points)))), (
        f"seed {seed}: a false proof"
    )
    if isinstance(result, Counterexample):
        assert not clearly_holds(result.point), f"seed {seed}: a false counterexample"
    if isinstance(result, Proof):
        assert not (algebraic and answer.hint is not None), f"seed {seed}: z3 refutes what boxes prove"
        for job in pointwise.jobs_for(ob, result):
            job()
    by_boxes = "proved" if isinstance(result, Proof) else "refuted" if result else "open"
    return by_boxes, "proved" if answer.holds else "refuted" if answer.hint is not None and algebraic else "open"


if __name__ == "__main__":
    for (by_boxes, by_z3), count in sorted(Counter(map(compare, range(int(sys.argv[1])))).items()):
        print(f"boxes {by_boxes:8} z3 {by_z3:8} {count}")
