"""The bounds that are passed backward hold at every point, and a tree of cases cannot be forged."""

import random
from dataclasses import replace
from fractions import Fraction
from functools import cache

import mpmath as mp
import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate.cases import LEAF, MOST_SPLITS, Cases, CaseTree
from safeagent.check.rules.obligations import Obligation, for_claim
from safeagent.check.steps.relaxation import replay
from safeagent.check.steps.relaxation.circuit import Kind, circuit_for, kinks_of
from safeagent.check.steps.relaxation.rows import rows_for
from safeagent.check.steps.tape import Op
from safeagent.compiling.lanes import LANES
from safeagent.model import graph as g
from safeagent.model.core import Variable
from safeagent.numeric.relaxation import branching
from tests.graph_reference import ALGEBRAIC, TRANSCENDENTAL, random_text, value
from tests.network_problems import loop

XY = (Variable("x", g.const(-4), g.const(4)), Variable("y", g.const(-4), g.const(4)))
X, Y = (v.symbol for v in XY)
ARITHMETICS = {
    "checker": (replay, replay.examined),
    "prover": (branching, lambda circuit, cases: branching.decide(circuit, np.ones(2), cases)),
}


def expression(text):
    claims = [{"name": "it", "show": f"{text} < 0"}]
    core = sa.Formulation(state={"x": [-4, 4], "y": [-4, 4]}, claims=claims).core
    last = g.conjuncts(core.claims[0].show)[-1] if core.claims[0].show.args else g.TRUE
    return last.args[0] if g.is_atom(last) else X


def arguments(circuit, point):
    """The argument of each gate that has sides, at a point."""
    values, found = [], {}
    for f, gate in enumerate(circuit.gates):
        x = [values[node] * weight for node, weight in circuit.operands[gate["first"] : gate["last"]].tolist()]
        if gate["kind"] >= Kind.KINK:
            found[f] = a = sum(x[:2])
            kinked = a * gate["left" if a < 0 else "right"] - sum(x[2:])
            values.append(float(a < 0) if gate["kind"] == Kind.STEP else kinked)
        elif gate["kind"] == Kind.FUNCTION:
            values.append(float(value(g.call(Op(gate["function"]).name.lower(), X), {X: x[0]}, 20)))
        else:
            values.append(
                point[f] if f < 2 else x[0] * x[1] if gate["kind"] == Kind.PRODUCT else sum(x) + gate["offset"]
            )
    return found


def excesses(arithmetic, f, low, high, rng, twins=lambda count: (), split=0.3):
    """How far the first row lies above f at some points of a box, each in a case of its own with random splits."""
    ob = Obligation(XY, (), g.lt(f))
    circuit = circuit_for(ob, ob.show, twins(len(kinks_of(ob))))
    t = np.array([[rng.choice([-1, 1, rng.uniform(-1, 1), rng.uniform(-1, 1)]) for _ in XY] for _ in range(LANES)])
    points, splits = (
        np.clip((low + high) / 2 + t * (high - low) / 2, low, high),
        np.zeros((LANES, MOST_SPLITS), np.int32),
    )
    for point, row in zip(points, splits, strict=True):
        sides = [
            gate * np.sign(a) for gate, a in arguments(circuit, point).items() if abs(a) > 1e-9 and rng.random() < split
        ]
        row[: len(sides[:MOST_SPLITS])] = sides[:MOST_SPLITS]
    (module, work), rows = ARITHMETICS[arithmetic], rows_for(circuit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "rows_for", lambda _: rows)
        work(circuit, Cases(np.tile(low, (LANES, 1)), np.tile(high, (LANES, 1)), splits))
    bounds = rows.value + np.einsum("rkl,lk->rl", rows.slopes, t)
    bounds[0] += np.einsum("jkl,lj,lk->l", rows.bends[0], t, t)
    assert (bounds[1:] >= 0).all(), "the row of a split excludes a point on its own side"
    said = rows.slopes[0].any(axis=0) | (rows.value[0] != 1)
    truths = [value(f, dict(zip((X, Y), point.tolist(), strict=True)), 30) for point in points]
    said &= [not mp.isnan(truth) for truth in truths]
    return np.array([float(bound - truth) for bound, truth in zip(bounds[0], truths, strict=True)])[said]


def random_box(rng):
    middle, radius = np.array([rng.uniform(-2, 2) for _ in XY]), np.array([10 ** rng.uniform(-2.5, 0.3) for _ in XY])
    return middle - radius, middle + radius


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_the_row_of_a_random_expression_lies_above_it_whichever_kinks_are_called_twins(arithmetic):
    rng, bounded = random.Random(1), 0
    for _ in range(40):
        text = random_text(rng, [*ALGEBRAIC, *TRANSCENDENTAL, "max({}, 0)", "(max({}, 0) - max({}, 0))"], 3)
        f = expression(text)
        f -= Fraction(9, 10) * g.substitute([f], {X: X + Y / 20})[0]

        def twins(count):
            return [
                (k, k - count // 2 if rng.random() < 0.7 else rng.randrange(count)) for k in range(count // 2, count)
            ]

        for signed in (f, -f):
            found = excesses(arithmetic, signed, *random_box(rng), rng, twins)
            assert (found >= 0).all(), text
            bounded += len(found) > 0
    assert bounded > 60


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("op", g.FUNCTIONS)
def test_the_row_of_each_function_lies_above_it_and_within_the_cube_of_the_width(arithmetic, op):
    rng = random.Random(op)
    for f in (g.call(op, X), -g.call(op, X)):
        for _ in range(12):
            assert (excesses(arithmetic, f, *random_box(rng), rng) >= 0).all()
        near = excesses(arithmetic, f, np.array([0.59, 0.0]), np.array([0.61, 1.0]), rng)
        assert len(near) == LANES and near.min() >= 0 and near.max() < 1e-5


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_twins_are_bounded_by_how_far_apart_they_are_however_wide_the_box(arithmetic):
    f, ends = g.extreme("max", X + Y / 100, g.ZERO) - g.extreme("max", X, g.ZERO), np.ones(2)
    assert excesses(arithmetic, f, -ends, ends, random.Random(0), lambda _: [(1, 0)], split=0).max() < 0.011
    assert excesses(arithmetic, f, -ends, ends, random.Random(0), split=0).max() > 0.1


@pytest.mark.parametrize(("margin", "refuted"), [(Fraction(1, 10**6), True), (0, False), (-Fraction(1, 10**15), False)])
def test_a_case_is_closed_only_if_its_maximum_under_the_givens_is_negative(margin, refuted):
    """Within the unit disc and below the line x = 0.6, the greatest x + y is 1.4."""
    ob = Obligation(XY, (g.le(X * X + Y * Y, 1), g.le(X, Fraction(3, 5))), g.lt(X + Y, Fraction(7, 5) + margin))
    low, high, empty = replay.examined(circuit_for(ob, ob.show, ()), Cases.whole(np.full(2, -4.0), np.full(2, 4.0)))
    assert empty[0] == refuted
    assert (low <= [0.6, 0.8]).all() and (high >= [0.6, 0.8]).all() and high[0, 0] < 0.601


@cache
def proved():
    verdict = sa.verify(loop("relu", "step", share=0.1, decay=0.1), method="relaxation", jobs=1)
    (tree,) = verdict.certificate.claims[0].trees
    assert tree.clips.any() and tree.moves.max() >= 3 and verdict.certificate.claims[0].twins
    return verdict.certificate


def forged(**changes):
    return replace(proved(), claims=(replace(proved().claims[0], **changes),))


def test_a_tree_survives_its_file():
    assert sa.check_certificate(sa.Certificate.from_bytes(proved().to_bytes()), jobs=1).trusted == ()


FALSE = {"decay": 0.9}


def test_the_tree_of_a_true_claim_does_not_prove_a_false_one():
    with pytest.raises(sa.InvalidCertificate, match="does not hold on the box"):
        sa.check_certificate(replace(proved(), formulation=proved().formulation.replace(define=FALSE)), jobs=1)


@pytest.mark.parametrize("end", [0, 1])
def test_clipping_the_counterexamples_away_is_noticed(end):
    clips = np.zeros((1, 2, 3), np.int8)
    clips[0, end] = 15  # What is left is a corner, where V is above its level.
    certificate = forged(trees=(CaseTree(np.array([0, LEAF, LEAF], np.int32), clips),))
    with pytest.raises(sa.InvalidCertificate, match="does not hold on the box"):
        sa.check_certificate(replace(certificate, formulation=certificate.formulation.replace(define=FALSE)), jobs=1)


def first_gate(kind):
    core = proved().formulation.core
    ob = for_claim(core, core.claims[0])
    return int(np.argmax(circuit_for(ob, ob.show, proved().claims[0].twins).gates["kind"] == kind))


@pytest.mark.parametrize(
    ("moves", "clip", "message"),
    [
        (lambda: [], 0, "malformed"),
        (lambda: [0, LEAF], 0, "malformed"),
        (lambda: [LEAF, 0, LEAF], 0, "malformed"),
        (lambda: [-2, LEAF, LEAF], 0, "malformed"),
        (lambda: [0, LEAF, LEAF], -1, "malformed"),
        (lambda: [0, LEAF, LEAF], 16, "malformed"),
        (lambda: [10**6, LEAF, LEAF], 0, "malformed"),
        (lambda: [first_gate(Kind.SUM), LEAF, LEAF], 0, "has no sides"),
        (lambda: [first_gate(Kind.KINK), LEAF] * (MOST_SPLITS + 1) + [LEAF], 0, "splits more than"),
        (lambda: [0, LEAF] * 1001 + [LEAF], 0, "levels deep"),
    ],
)
def test_a_malformed_tree_is_rejected(moves, clip, message):
    moves = np.array(moves(), np.int32)
    tree = CaseTree(moves, np.full(((moves != LEAF).sum(), 2, 3), clip, np.int8))
    with pytest.raises(sa.InvalidCertificate, match=message):
        sa.check_certificate(forged(trees=(tree,)), jobs=1)


@pytest.mark.parametrize(("changes", "message"), [({"trees": ()}, "do not match"), ({"twins": ((0, -1),)}, "a twin")])
def test_evidence_that_names_nothing_is_rejected(changes, message):
    with pytest.raises(sa.InvalidCertificate, match=message):
        sa.check_certificate(forged(**changes), jobs=1)


def test_the_cases_of_any_nodes_are_those_found_level_by_level():
    (tree,) = proved().claims[0].trees
    root = Cases.whole(np.full(3, -2.0), np.full(3, 2.0))
    levels, node, inner = [root], 0, 0
    while node < len(tree):
        moves = tree.moves[node : (node := node + len(levels[-1].low))]
        clips = tree.clips[inner : (inner := inner + (moves != LEAF).sum())]
        levels.append(levels[-1].at(moves != LEAF).clipped(clips).children(moves[moves != LEAF]))
    for nodes in (np.arange(len(tree)), np.arange(len(tree) // 3, len(tree) // 2)):
        assert all(map(np.array_equal, tree.cases(nodes, root), Cases.joined(levels).at(nodes)))
