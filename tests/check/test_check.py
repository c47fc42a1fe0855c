"""The checker rejects whatever is false or unsupported, even when the prover is at fault."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import cvc5
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import safeagent as sa
from safeagent.certificate import Descent, DropCells, Equilibrium, Proof, Tree
from safeagent.certificate.file import _checksum
from safeagent.check.refutation import refutes
from safeagent.check.rules.actions import rule
from safeagent.check.rules.duty import Duty
from safeagent.check.rules.obligations import for_claim
from safeagent.check.rules.sampled import as_map
from safeagent.check.smtlib import export
from safeagent.check.steps import smt
from safeagent.check.steps.derivative import derivative
from safeagent.check.steps.ellipsoid import in_ellipsoid
from safeagent.model import calculus, exact
from safeagent.model import graph as g
from safeagent.model.branches import uses
from safeagent.numeric import frontier
from safeagent.prove import boxes, schedule
from tests.conftest import CASES
from tests.prove.test_properties import PAIRS
from tests.prove.test_verify import VAN_DER_POL, claim

loads = sa.Certificate.from_bytes

# x' = 0.9 x + u + w, with L = |x|: every row of its certificate can be judged in closed form.
MAP = sa.Formulation(
    state={"x": [-2, 2]},
    input={"u": [-1, 1]},
    uncertain={"w": [-0.05, 0.05]},
    define={"a": 0.9},
    step={"x": "a * x + u + w"},
    task={"lyapunov": "abs(x)", "goal": "abs(x) <= 0.3", "safe": "x <= 1.8", "start": {"x": [-1.5, 1.5]}},
    actions={"left": {"u": -0.4}, "right": {"u": 0.4, "when": "x >= -1.7"}},
)
FLOW = MAP.replace(step=None, flow={"x": "(a - 0.9) * x + u + w"}, timing={"period": 0.5, "duration": 0.5})


def with_task(certificate, **changes):
    return replace(certificate, tasks=(replace(certificate.tasks[0], **changes),))


def with_cells(certificate, **changes):
    return with_task(certificate, cells=replace(certificate.tasks[0].cells, **changes))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def rejects_different(count, forge):
    seen = set()
    while len(seen) < count:
        if (data := (forged := forge()).digest()) not in seen:
            seen.add(data)
            with pytest.raises(sa.InvalidCertificate):
                sa.check_certificate(forged, jobs=1)


def corrupt(certificate, rng, move):
    """A certificate that is false or unsupported. `move(x, u)` is the undisturbed end of an action."""
    proof, cells = certificate.tasks[0], certificate.tasks[0].cells
    low, high = (corner[:, 0] for corner in cells.tree.leaves())
    inner = [k for k in range(len(low)) if low[k] >= -1.5 and high[k] <= 1.5 and min(abs(low[k]), abs(high[k])) > 0.7]
    cell, edge = rng.choice(inner), rng.uniform(0.01, 0.4)
    x = (low[cell] + high[cell]) / 2
    toward, u = (0, -0.4) if x > 0 else (1, 0.4)
    true_drop = abs(x) - abs(move(x, u))
    anything = {
        "keeps": changed(cells.keeps, (cell, 1 - toward), True),
        "most": changed(cells.most, (cell, 1 - toward), np.inf),
    }
    return rng.choice(
        [
            lambda: with_cells(certificate, **anything, least=changed(cells.least, (cell, 1 - toward), 1.0)),
            lambda: with_cells(certificate, keeps=changed(cells.keeps, cell, False)),
            lambda: with_cells(certificate, least=changed(cells.least, (cell, toward), true_drop + edge)),
            lambda: with_cells(certificate, least=changed(cells.least, (cell, toward), np.inf)),
            lambda: with_cells(certificate, most=changed(cells.most, (cell, toward), true_drop - edge)),
            lambda: with_cells(certificate, least=changed(cells.least, (cell, toward), np.nan)),
            lambda: with_cells(
                certificate, **{k: np.delete(getattr(cells, k), cell, 0) for k in ("keeps", "least", "most")}
            ),
            lambda: with_cells(certificate, **{k: getattr(cells, k)[:, ::-1] for k in ("keeps", "least", "most")}),
            lambda: with_cells(certificate, tree=replace(cells.tree, high=cells.tree.high - edge)),
            lambda: with_cells(certificate, tree=replace(cells.tree, axes=np.delete(cells.tree.axes, cell))),
            lambda: with_cells(certificate, tree=replace(cells.tree, cuts=changed(cells.tree.cuts, 1, 5.0))),
            lambda: with_cells(certificate, slack=cells.slack - edge),
            lambda: with_task(certificate, delta=Fraction(0.6 + edge)),
            lambda: with_task(certificate, delta=Fraction(1, 10**10)),
            lambda: with_task(certificate, level=Fraction(1.5 - edge)),
            lambda: with_task(certificate, level=Fraction(1.9 + edge)),
            lambda: with_task(certificate, floor=Fraction(0.31 + edge)),
            lambda: with_task(certificate, top=Fraction(1.5 - edge)),
            lambda: with_task(certificate, ruled=(rng.randrange(2),)),
            lambda: with_task(certificate, lemmas={k: v for k, v in proof.lemmas.items() if k != "floor"}),
            lambda: with_task(certificate, lemmas=proof.lemmas | {"offered": Proof("z3")}),
            lambda: with_task(certificate, method="table"),
            lambda: with_task(certificate, shards=10**30),
            lambda: replace(certificate, tasks=()),
            lambda: replace(certificate, formulation=certificate.formulation.define({"a": 1.4 + edge})),
            lambda: replace(certificate, formulation=certificate.formulation.replace(uncertain={"w": [-0.7, edge]})),
            lambda: replace(certificate, formulation=certificate.formulation.replace(input={"u": [-1, 0.4 - edge]})),
            lambda: replace(certificate, formulation=certificate.formulation.replace(task={"require": "all"})),
            lambda: replace(certificate, formulation=certificate.formulation.replace(sensor={"x": edge})),
        ]
    )()


@pytest.mark.parametrize(
    ("formulation", "move"), [(MAP, lambda x, u: 0.9 * x + u), (FLOW, lambda x, u: x + u / 2)], ids=["map", "flow"]
)
def test_every_corruption_of_a_task_is_rejected(formulation, move):
    certificate, rng = sa.verify(formulation).certificate, random.Random(0)
    sa.check_certificate(certificate)
    rejects_different(750 if formulation is MAP else 150, lambda: corrupt(certificate, rng, move))


def test_no_evidence_proves_a_false_claim():
    def at(level):
        return sa.Formulation(**VAN_DER_POL, claims=[{"given": [f"V <= {level}"], "show": "rate(V) <= 0"}])

    certificate, rng = sa.verify(at(2.3)).certificate, random.Random(0)
    proof, false = certificate.claims[0], at(2.31)  # It holds up to 2.30448.
    gap = g.atoms(false.core.claims[0].show)[-1].args[0]

    def forge():
        size = Fraction(rng.randint(1, 99), 10)
        forged = rng.choice(
            [
                proof,
                replace(
                    proof, equilibrium=Equilibrium(dict.fromkeys("xy", Fraction(0)), dict.fromkeys("xy", 1 + size))
                ),
                replace(proof, equilibrium=Equilibrium({"x": size, "y": size}, dict.fromkeys("xy", size))),
                replace(proof, equilibrium=None, rewrites=(gap, gap - size * 99)),
                replace(proof, equilibrium=None, rewrites=(false.core.claims[0].show, g.TRUE)),
                replace(proof, equilibrium=None, multipliers=((0, -size * 99),)),
                replace(proof, axes=np.array([[1.0, 1.0], [1.0, 1.0]])),
                replace(proof, tree=Tree.whole(np.full(2, -0.01), np.full(2, 0.01))),
                replace(proof, tree=None),
                Proof("definite", multipliers=((0, size),), parameters=tuple(rng.sample("xy", rng.randint(0, 2)))),
            ]
        )
        return replace(certificate, formulation=false, claims=(forged,))

    rejects_different(150, forge)
    with pytest.raises(sa.InvalidCertificate, match="z3 does not confirm"):
        sa.check_certificate(sa.Certificate(claim("x * y < 1"), (Proof("z3"),)))


def test_a_power_keeps_its_size_toward_infinity():
    formulation = claim("x**2 > 0.5", x=["-inf", -1])
    sa.check_certificate(sa.Certificate(formulation, (Proof("boxes", Tree.whole(*np.array([[-np.inf], [-1.0]]))),)))


def test_a_switch_on_an_undefined_comparison_excuses_neither_branch():
    formulation = sa.Formulation(
        state={"x": [-1, 1], "n": {"range": [0, 1], "integer": True}},
        step={"x": "x * (0.5 if 1 / min(n, 1) > 2 else 0.25)", "n": "n"},
        task={},
    )
    by_n = Tree(np.array([-1.0, 0.0]), np.ones(2), np.array([1, -1, -1], np.int8), np.zeros(1))
    forged = Descent(method="map", cells=DropCells(by_n, np.zeros(2), np.ones((2, 1), bool)))
    with pytest.raises(sa.InvalidCertificate, match="does not do as stated"):
        sa.check_certificate(sa.Certificate(formulation, tasks=(forged,)))


def test_only_true_squares_may_be_dropped():
    def check(bound, raised, lowered, extra=g.ZERO):
        """On the unit disc, x - (y - x)**2 is at most x, and x**2 <= 1."""
        formulation = claim(f"x - (y - x)**2 <= {bound}", ["x**2 + y**2 <= 1"], x=[-2, 2], y=[-2, 2])
        gap, given = x - (y - x) ** 2 - Fraction(bound), x**2 + y**2 - 1
        squares = (gap + raised + extra, raised, given - lowered, lowered)
        inner = Proof("definite") if raised is imaginary else Proof("z3")
        return sa.check_certificate(
            sa.Certificate(formulation, (Proof("squares", ellipsoid=0, squares=squares, inner=inner),))
        )

    x, y = g.var("x"), g.var("y")
    imaginary = ((2 + x) * g.call("sqrt", -g.ONE)) ** 2
    assert check("1", (y - x) ** 2, y**2).trusted
    for forged in [
        ((y - x) ** 2, y**2),
        ((y - x) ** 2 - 1, y**2),
        (-((2 + x) ** 2), y**2),
        ((y - x) ** 2, -9 * x**2),
        ((y - x) ** 2, y**2, -g.ONE),
        (imaginary, y**2),
    ]:
        with pytest.raises(sa.InvalidCertificate):
            check("0.7", *forged)


def test_an_ellipsoid_resolves_only_what_never_switches_on_it():
    def confined(limit):
        given = "(x - 1)**2 + (x - 1) * y + y**2 <= 0.75"  # x reaches 2, and x + y reaches 2 too.
        core = claim(f"min(x + y, {limit}) <= 9", [given], x=[-9, 9], y=[-9, 0.5]).core
        return in_ellipsoid(for_claim(core, core.claims[0]), 0)

    assert [v.box for v in confined(2).variables] == [(0, 2), (-1, 0.5)]
    assert not uses([confined(2).show], "min") and uses([confined(1.999).show], "min")


def test_the_map_for_one_sample_holds_every_path():
    core = sa.Formulation(
        state={"x": [-1, 1], "y": [-1, 1]},
        input={"u": [-1, 1]},
        uncertain={"w": [-0.1, 0.3], "k": {"range": [1, 2], "constant": True}},
        flow={"x": "y + w * x", "y": "k * sin(x) + u + w**2"},
        timing={"period": 0.1},
        actions={"still": {"u": 0}},
        task={},
    ).core
    sample, rng, worst = as_map(core, core.disturbances, derivative), np.random.default_rng(0), 0
    for x, y, u, k in rng.choice([0.0, 1.0], (40, 4)) * [2, 2, 2, 1] - [1, 1, 1, -1]:
        known = {"x": x, "y": y, "u": u, "k": k, "x remainder": 0, "y remainder": 0}
        state = [x, y]
        for time, w in zip((0.05, 0.1), rng.choice([-0.1, 0.3], 2), strict=True):
            state = solve_ivp(
                lambda t, z, w, u, k: [z[1] + w * z[0], k * np.sin(z[0]) + u + w**2],
                (0, 0.05), state, args=(w, u, k), rtol=1e-10,
            ).y[:, -1]  # fmt: skip
            point = {g.var(name): Fraction(value) for name, value in (known | {sample.moment.name: time}).items()}
            for true, series, error in zip(state, sample.path, sample.errors, strict=True):
                worst = max(worst, abs(true - exact.bounds(series, point)[0]) / error.box[1])
    assert 0.5 < worst <= 1


@pytest.mark.parametrize(
    "change",
    [{"timing": {"period": 1.1, "duration": 1.1}}, {"task": {"safe": "abs(x) >= 0.001"}}],
    ids=["it overshoots", "it is unsafe between samples"],
)
def test_the_rule_for_samples_holds_only_for_the_model_it_is_true_of(change):
    formulation = sa.Formulation(
        state={"x": [-2, 2]},
        input={"u": [-4, 4]},
        flow={"x": "u"},
        timing={"period": 0.9, "duration": 0.9},
        actions={"pull": {"u": "-2 * x"}},
        task={"lyapunov": "x**2", "goal": "abs(x) <= 0.1", "level": 1, "start": {"x": 1}},
    )

    def holds(core):
        parts = rule(Duty(core, core.tasks[0], core.actions[0], Fraction(1), ()), Fraction(1, 1000), derivative)
        return all(smt.decide(part, 10**7).holds for part in parts.values())

    assert holds(formulation.core) and not holds(formulation.replace(**change).core)


def test_a_rule_proved_for_one_model_does_not_pass_for_another():
    tables, change = PAIRS["a sliding mode"]
    certificate = sa.verify(sa.Formulation(**tables)).certificate
    assert certificate.tasks[0].ruled == (0,)
    for forged in (
        replace(certificate, formulation=certificate.formulation.define(change)),
        with_task(certificate, delta=Fraction(1)),
        with_task(certificate, lemmas={}),
    ):
        with pytest.raises(sa.InvalidCertificate):
            sa.check_certificate(forged)


def rejects_what_the_prover_passes(formulation):
    assert sa.verify(formulation, method="boxes", jobs=1).status == "unknown"
    certificate = sa.verify(formulation, method="boxes", jobs=1, check=False).certificate
    with pytest.raises(sa.InvalidCertificate, match="does not hold"):
        sa.check_certificate(loads(certificate.to_bytes()))


def test_a_wrong_derivative_in_the_prover_is_caught(monkeypatch):
    monkeypatch.setitem(calculus._SLOPES, "cos", calculus._Slope(lambda x, y: g.call("sin", x)))
    rejects_what_the_prover_passes(
        sa.Formulation(state={"x": [0.1, 3]}, flow={"x": 1}, claims=[{"show": "rate(cos(x)) > 0"}])
    )


def planted(monkeypatch, gap):
    """A prover whose enclosure of the gap is just its greater value, in doubles, at the two ends of a box."""

    def judge(tape, manner, low, high):
        open_ = np.maximum(gap(low[:, 0]), gap(high[:, 0])) > 0
        return np.ones(1, bool), *boxes.bisect(low, high, open_, np.ones(low.shape[::-1]), *manner)

    monkeypatch.setattr(boxes, "_bound", judge)


def test_a_missed_extremum_of_sin_in_the_prover_is_caught(monkeypatch):
    planted(monkeypatch, lambda x: np.sin(x) - 0.99)
    rejects_what_the_prover_passes(claim("sin(x) <= 0.99", x=[1, 2]))


def test_a_prover_with_no_outward_rounding_is_caught(monkeypatch):
    planted(monkeypatch, lambda x: x + 1e-20 - 1)
    rejects_what_the_prover_passes(claim("x + 1e-20 <= 1", x=[0, 1]))


def test_a_level_that_is_judged_in_slices_gives_the_same_tree(monkeypatch):
    formulation = claim("sin(3 * x * y) * cos(x + y) <= sin(3 * x * y + x + y) / 2 + 0.52", x=[-2, 2], y=[-2, 2])
    whole = sa.verify(formulation, method="boxes").certificate
    monkeypatch.setattr(schedule, "WIDEST_LEVEL", 32)
    sliced = sa.verify(formulation, method="boxes").certificate
    assert len(whole.claims[0].tree) > 1000 and sliced.to_bytes() == whole.to_bytes()
    sa.check_certificate(sliced)


def test_slices_that_still_wait_at_the_greatest_depth_are_not_forgotten(monkeypatch):
    monkeypatch.setattr(schedule, "WIDEST_LEVEL", 1)
    monkeypatch.setattr(frontier, "MAX_DEPTH", 3)
    assert not sa.verify(claim("x < 0.75", x=[0, 1]), method="boxes")


def test_a_certificate_is_tied_to_its_formulation(verdict_of):
    certificate, formulation = verdict_of("pd-100-hz").certificate, sa.load(CASES / "pd-100-hz.toml")
    certificate.require_about(formulation.replace(name="renamed", cost={"rate": "u**2"}))
    with pytest.raises(sa.InvalidCertificate, match=r"differ in actions\.pd"):
        sa.check_certificate(certificate, formulation.replace(actions={"pd": {"u": "-10 * theta - 15.0001 * omega"}}))


def test_a_damaged_file_gets_a_clear_error(verdict_of):
    data, rng = verdict_of("pd-100-hz").certificate.to_bytes(), random.Random(0)
    assert loads(data).to_bytes() == data == loads(data.replace(b"\n", b"\r\n")).to_bytes()
    with pytest.raises(sa.InvalidCertificate, match="format 3"):
        loads(data.replace(b'"format": 2', b'"format": 3', 1))
    for _ in range(200):
        cut = rng.choice([k for k in range(len(data) - 2) if data[k : k + 1].isalnum()])
        for damaged in (data[:cut], data[:cut] + b"#" + data[cut + 1 :]):
            with pytest.raises(sa.InvalidCertificate):
                loads(damaged)


@pytest.mark.parametrize("name", ["grid", "tight-at-the-origin", "trap-one-tenth"])
def test_any_entry_may_be_nonsense_without_a_traceback(verdict_of, name):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    rng, data, refused = random.Random(0), verdict_of(name).certificate.to_bytes(), 0
    for _ in range(200):
        body = {key: value for key, value in json.loads(data).items() if key not in ("kind", "format", "sha256")}
        holder, key = rng.choice(places(body))
        holder[key] = rng.choice([None, -1, 0, 10**30, 1.5, "", "1/0", "x", [], [[]], [10**12], {}, True])
        try:
            sa.check_certificate(
                loads(json.dumps({"kind": "safeagent certificate", "format": 1, "sha256": _checksum(body)} | body))
            )
        except sa.InvalidCertificate:
            refused += 1
    assert refused > 100


def test_the_checker_loads_nothing_of_the_prover(verdict_of, tmp_path):
    verdict_of("grid").certificate.save(tmp_path / "cert")
    script = "import sys, safeagent.cli as c; assert c.run(['check', sys.argv[1]]) == 0; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "cert"], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"safeagent.prove", "safeagent.numeric"} & set(loaded)


def ask_cvc5(path, milliseconds=1500):
    solver = cvc5.Solver(cvc5.TermManager())
    solver.setOption("tlimit-per", str(milliseconds))
    parser = cvc5.InputParser(solver)
    parser.setFileInput(cvc5.InputLanguage.SMT_LIB_2_6, str(path))
    answers = []
    while not (command := parser.nextCommand()).isNull():
        answers += command.invoke(solver, parser.getSymbolManager()).split()[:1]
    (answer,) = answers
    return answer


def test_cvc5_reads_the_exported_obligations_and_agrees(verdict_of, tmp_path):
    every = "tanh(x) + atan(x) + asin(x / 2) + log(2 + x) + sqrt(2 + x)"
    every += " + exp(x) + floor(x) + cos(pi * x) + 1 / (2 + x) < 20"
    hostile = claim(every, x=[-1, 1]).replace(claims=[{"name": "a\n(assert false)", "show": every}])
    certificates = [verdict_of(name).certificate for name in ("all-of-space", "grid", "pd-100-hz", "trap-one-tenth")]
    certificates.append(sa.verify(hostile).certificate)
    answers = [ask_cvc5(path) for k, each in enumerate(certificates) for path in export(each, tmp_path / str(k))]
    assert set(answers) <= {"unsat", "unknown"} and answers.count("unsat") >= 6
    false = sa.Certificate(hostile.replace(claims=[{"name": "a\n(assert false)", "show": "x**2 < 1"}]), (Proof("z3"),))
    assert ask_cvc5(*export(false, tmp_path / "false")) == "sat"


def test_a_file_cannot_put_a_condition_in_place_of_a_number():
    formulation = sa.Formulation(state={"x": [0, 1]}, claims=[{"show": "x <= 2"}])
    forged = sa.Certificate(formulation, (Proof("boxes", rewrites=(g.ONE, g.TRUE)),))
    with pytest.raises(sa.InvalidCertificate, match="a condition stands where a number is needed"):
        loads(forged.to_bytes())


@pytest.mark.parametrize("outside", ["x < 0", "x != 0 and 1 / x < 0", "x != 0 and atan(1 / x) < -1"])
@pytest.mark.parametrize(("rate", "kept"), [(1, True), (-1, False)])
def test_a_branch_meets_a_wall_also_at_a_pole_of_its_condition(outside, rate, kept):
    """From x = 0, a Filippov solution may take the rate that the field has just outside the range."""
    core = sa.Formulation(state={"x": [0, 1]}, flow={"x": f"{rate} if {outside} else 0.5 - x"}, task={}).core
    lemmas = rule(Duty(core, core.tasks[0], core.actions[0], None, ()), None, derivative).values()
    assert any(refutes(ob, {core.symbols[0]: Fraction(0)}) for ob in lemmas) != kept
