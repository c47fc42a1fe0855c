"""Each rule of the table checker, against a certificate that breaks only it.

The table is written by hand: steps of 1.5 over cells one wide, so each image meets the next two cells.
"""

from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Certificate, Proof, RankCells, Ranks, Tree

TREE = Tree(np.zeros(1), np.full(1, 8.0), np.array([0] * 7 + [-1] * 8, np.int8), np.array([4.0, 2, 6, 1, 3, 5, 7]))
WALK = sa.Formulation(
    state={"x": [0, 8]},
    input={"u": [-2, 2]},
    step={"x": "x + u"},
    task={"goal": "x >= 4.9", "start": {"x": [0.5, 3]}},
    actions={"on": {"u": 1.5}, "back": {"u": -1.5}},
)
RANK = [5, 4, 3, 2, 1, 0, 0, 0]
AFTER = [[4, -1], [3, -1], [2, 5], [1, 4], [0, 3], [-1, -1], [-1, -1], [-1, -1]]
STAY = WALK.replace(task={"property": "reaches_and_remains"}, actions={"back": {"u": "clip(6.5 - x, -2, 2)"}})
STAY_AFTER = [[4, -1], [3, -1], [2, -1], [1, -1], [0, -1], [-1, 0], [-1, 0], [-1, 0]]
STARTS = {"start 1": Proof("boxes", Tree.whole(np.full(1, 0.5), np.full(1, 3.0)))}


def table(formulation=WALK, rank=RANK, after=AFTER, slack=0.01, tree=TREE, **changes):
    after = np.array(after, np.int32)
    cells = RankCells(tree, np.array([slack]), after >= 0, rank=np.array(rank, np.int32), after=after)
    proof = Ranks(cells=cells, delta=Fraction(1), floor=Fraction(0), top=Fraction(5), lemmas=STARTS)
    return Certificate(formulation, (), (replace(proof, **changes),))


def changed(rows, index, value):
    return [value if k == index else row for k, row in enumerate(rows)]


def circle(high):
    return WALK.replace(state={"x": {"range": [0, high], "periodic": True}}, task={"goal": "x >= 4.9 or x <= 0.1"})


TRUE = {
    "reaches": table(),
    "stays": table(STAY, after=STAY_AFTER),
    "flow": table(WALK.replace(step=None, flow={"x": "u"}, timing={"period": 1})),
    "across the seam": table(circle(8), after=changed(AFTER, 0, [4, 0])),
}
FALSE = {
    "after is too low": (table(after=changed(AFTER, 3, [0, 4])), "above the stated rank"),
    "after is too low for an action that only keeps": (table(after=changed(AFTER, 3, [1, 3])), "above the stated"),
    "a rank is too low": (table(rank=changed(RANK, 2, 2)), "without an action"),
    "a hole": (table(rank=changed(RANK, 4, -1)), "not certified"),
    "a start is left out": (table(rank=changed(RANK, 0, -1), after=changed(AFTER, 2, [2, -1])), "start is not"),
    "a start is unsafe": (table(WALK.replace(task={"safe": "x >= 0.7"})), "start 1"),
    "top is too low": (table(top=Fraction(4)), "above the stated top"),
    "no top": (table(top=None), "do not suit"),
    "delta is too high": (table(delta=Fraction(2)), "do not suit"),
    "the floor is too high": (table(floor=Fraction(1)), "do not suit"),
    "rank 0 outside the goal": (table(WALK.replace(task={"goal": "x >= 4.995"})), "rank 0"),
    "an action leaves the ranges": (table(after=changed(AFTER, 1, [3, 5])), "not admissible"),
    "an action is unsafe": (table(WALK.replace(task={"safe": "x <= 6.4"})), "not admissible"),
    "an input is beyond its limit": (table(WALK.replace(input={"u": [-2, 1]})), "not admissible"),
    "the map is undefined": (table(WALK.replace(step={"x": "x + u * (x - 2.5) / (x - 2.5)"})), "not admissible"),
    "an action is not offered": (table(WALK.replace(actions={"on": {"u": 1.5, "when": "x != 2.5"}})), "without an"),
    "not every action descends": (table(WALK.replace(task={"require": "all"})), "every action"),
    "a disturbance": (table(WALK.replace(uncertain={"w": [-0.49, 0]}, step={"x": "x + u + w"})), "stated rank"),
    "a rare branch": (table(WALK.replace(step={"x": "x if x == 2.5 else x + u"})), "stated rank"),
    "the margin is below the sensor's error": (table(WALK.replace(sensor={"x": 0.02})), "margin"),
    "the margin is not a number": (table(slack=np.nan), "margin"),
    "the margin is a matrix": (table(slack=[0.01]), "margin"),
    "the margins meet": (table(WALK.replace(task={"goal": "x >= 4.7"}), slack=0.26), "stated rank"),
    "the tree is short": (table(tree=replace(TREE, low=np.full(1, 0.1))), "does not cover"),
    "a row is missing": (table(rank=RANK[1:]), "do not match"),
    "the goal is not held": (table(STAY, after=changed(STAY_AFTER, 7, [-1, -1])), "without an action"),
    "a held cell leads out": (table(STAY.replace(actions={"back": {"u": -1.5}}), after=STAY_AFTER), "stated rank"),
    "a slower flow": (table(WALK.replace(step=None, flow={"x": "u"}, timing={"period": 0.6})), "stated rank"),
    "a flow crosses what is unsafe": (
        table(WALK.replace(step=None, flow={"x": "u"}, timing={"period": 1}, task={"safe": "x != 4.2"})),
        "not admissible",
    ),
    "an image crosses the seam": (table(circle(8), after=changed(AFTER, 1, [3, 0])), "stated rank"),
    "invariance with ranks": (table(WALK.replace(task={"goal": None})), "do not suit"),
}


@pytest.mark.parametrize("name", TRUE)
def test_a_true_table_is_accepted(name):
    assert sa.check_certificate(TRUE[name]).trusted == ()


@pytest.mark.parametrize("name", FALSE)
def test_a_false_table_is_rejected(name):
    with pytest.raises(sa.InvalidCertificate, match=FALSE[name][1]):
        sa.check_certificate(FALSE[name][0])


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_knows_the_highest_value_under_each_node_and_the_leaves_that_a_box_meets(seed):
    rng, axes, waiting = np.random.default_rng(seed), [], 1
    while waiting:
        axes.append(0 if len(axes) < 60 and rng.random() < 0.6 else -1)
        waiting += 1 if axes[-1] == 0 else -1
    spans, cuts = [(0.0, 1.0)], []
    for node, axis in enumerate(axes):
        if axis == 0:
            cuts.append(sum(spans[node]) / 2)
            spans += [(spans[node][0], cuts[-1]), (cuts[-1], spans[node][1])]
    tree = Tree(np.zeros(1), np.ones(1), np.array(axes, np.int8), np.array(cuts))
    (low, high), values = (corner[:, 0] for corner in tree.leaves()), rng.random(len(tree))
    assert tree.highest(values).tolist() == [values[(a <= low) & (high <= b)].max() for a, b in spans]
    a, b = sorted(rng.random(2))
    assert sorted(tree.meeting(np.array([[a]]), np.array([[b]]))[1]) == list(np.flatnonzero((low < b) & (a < high)))


@pytest.mark.parametrize(("most", "true"), [(9, True), (1.5, False)])
def test_a_reset_sees_how_far_a_resting_state_was_pushed_past_its_limit(most, true):
    """From x = 1, `fast` ends the sample at x = 2, which [reset] reads before the limit is applied."""
    formulation = sa.Formulation(
        state={"x": {"range": [0, 1], "saturate": True}, "y": [-1, 1]},
        input={"u": [0, 1]},
        flow={"x": "u", "y": "-y"},
        reset={"y": f"5 if x > {most} else 0"},
        timing={"period": 1},
        task={"safe": "y <= 2"},
        actions={"slow": {"u": 0.1}, "fast": {"u": 1}},
    )
    face = Tree(np.array([0.0, -1]), np.ones(2), np.array([0, -1, -1], np.int8), np.ones(1))
    keeps = np.array([[True, False], [True, True]])
    cells = RankCells(face, np.zeros(2), keeps, rank=np.zeros(2, np.int32), after=np.zeros((2, 2), np.int32))
    certificate = Certificate(formulation, (), (Ranks(cells=cells, substeps=8),))
    with nullcontext() if true else pytest.raises(sa.InvalidCertificate, match="fast is not admissible"):
        sa.check_certificate(certificate)


@pytest.mark.parametrize(("top", "fault"), [(1.0, "stated rank"), (2.0, "beyond the range")])
def test_a_cell_that_only_a_measurement_can_reach_is_not_overlooked(top, fault):
    """The state comes to rest at 0.99, where it may be measured as 1.1, and looked up in a cell with no rank."""
    formulation = sa.Formulation(state={"x": [0, 1]}, sensor={"x": 0.125}, step={"x": 0.99}, task={"start": {"x": 0}})
    tree = Tree(np.zeros(1), np.full(1, top), np.array([0, -1, -1], np.int8), np.ones(1))
    forged = table(formulation, [0, -1], [[0], [-1]], 0.125, tree, delta=None, floor=None, top=None)
    with pytest.raises(sa.InvalidCertificate, match=fault):
        sa.check_certificate(forged)
