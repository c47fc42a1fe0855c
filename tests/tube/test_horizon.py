"""`within`: each true promise has a false twin, and each hypothesis of the rule has a certificate that breaks it."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import safeagent as sa
from safeagent.certificate import Certificate, InvalidCertificate, Tree
from safeagent.certificate.tube import NO_START
from safeagent.check.rules.horizon import Run, failure_of, refuting_loop
from safeagent.model import graph as g


def decay(time="sampled", start=(1, 2), **task):
    """x = x(0) exp(-t), or x(0) / 2**t for the map."""
    dynamics = {"step": {"x": "x / 2"}} if time == "step" else {"flow": {"x": "-x"}}
    timing = {"timing": {"period": 0.1}} if time == "sampled" else {}
    return sa.Formulation(state={"x": [-5, 5]}, task={"within": 1, "start": {"x": start}} | task, **dynamics, **timing)


def spring(limit):
    """Pushed in time with itself, it reaches 0.1 times the integral of |sin|, which is 0.6. A steady push gives 0.2."""
    task = {"within": 9.5, "start": {"x": 0, "v": 0}, "safe": f"abs(x) <= {limit}"}
    model = {"uncertain": {"w": [-0.1, 0.1]}, "flow": {"x": "v", "v": "w - x"}, "timing": {"period": 0.25}}
    return sa.Formulation(state={"x": [-5, 5], "v": [-5, 5]}, task=task, **model)


def swing(limit):
    """Its energy keeps it within 1.5, which one tube from all of the start is too wide to show."""
    task = {"within": 6, "start": {"x": [0.5, 1.5], "v": 0}, "safe": f"abs(x) <= {limit}"}
    model = {"flow": {"x": "v", "v": "-sin(x)"}, "timing": {"period": 0.2}}
    return sa.Formulation(state={"x": [-5, 5], "v": [-5, 5]}, task=task, **model)


def held(law, inputs=(-1, 1), **tables):
    task = {"within": 1, "start": {"x": 0}, "safe": "x <= 0.55"} | tables.pop("task", {})
    return sa.Formulation(
        state={"x": [-5, 5]}, input={"u": inputs}, flow={"x": "u"}, timing={"period": 0.1} | tables.pop("timing", {}),
        actions={"go": {"u": law}} | tables.pop("actions", {}), task=task, **tables,
    )  # fmt: skip


TWINS = {
    "a goal by the deadline": (decay(goal="x <= 0.74"), decay(goal="x <= 0.73")),
    "continuous feedback": (decay("continuous", goal="x <= 0.74"), decay("continuous", goal="x <= 0.73")),
    "a deadline between steps": tuple(decay("continuous", goal=f"x <= {c}", within=0.123) for c in (1.77, 1.767)),
    "a map": (decay("step", goal="x <= 0.26", within=3), decay("step", goal="x <= 0.26", within=2)),
    "the last instant counts": (decay(safe="x >= 0.367"), decay(safe="x >= 0.369")),
    "from a time on": tuple(decay(safe=f"time < {t} or x <= 1.22") for t in (0.5, 0.4)),
    "strictly before a time": (decay(safe="time < 1 or x <= 0.74"), decay(safe="time < 1 or x <= 0.73")),
    "up to a time": (decay("step", within=3, safe="time <= 3"), decay("step", within=3, safe="time < 3")),
    "a start on the edge": (decay(safe="x <= 2"), decay(safe="x < 2")),
    "a start that is a condition": tuple(
        decay().replace(task={"within": 1, "start": f"x**2 + x <= {c} and x >= 0", "safe": "x <= 1.1"}) for c in (2, 3)
    ),
    "resonance": (spring(0.63), spring(0.5)),
    "a start that must be cut": (swing(1.53), swing(1.49)),
    "a law that switches at a time": (held("1 if time < 0.5 else 0"), held("1 if time <= 0.5 else 0")),
    "the input's limits": (held("x - 0.2", (-0.5, 0)), held("x - 0.2", (-0.4, 0))),
    "sensor error": tuple(held("2 * (0.5 - x)", (-2, 2), sensor={"x": e}) for e in (0.1, 0.13)),
    "saturation of the input": tuple(held(f"clip(9 - x, -{c}, {c})", (-c, c)) for c in (0.54, 0.56)),
    "delay": tuple(held("0.6", timing={"delay": 1}, task={"start": {"x": 0, "u_1": u}}) for u in (0, 0.6)),
    "between samples": tuple(
        sa.Formulation(
            state={"x": [-2, 2], "v": [-2, 2]},
            flow={"x": "v", "v": "-x"},
            timing={"period": 3},
            task={"within": 3, "start": {"x": 0, "v": 1}, "safe": f"x <= {c}"},
        )
        for c in (1.05, 0.95)
    ),
    "an unknown constant": tuple(
        sa.Formulation(
            state={"x": [-9, 9]},
            uncertain={"k": {"range": [-1, 1], "constant": constant}},
            step={"x": "k - x"},
            task={"within": 6, "start": {"x": 0}, "safe": "abs(x) <= 1.1"},
        )
        for constant in (True, False)
    ),
    "a state that saturates": tuple(
        sa.Formulation(
            state={"x": [-1, 9], "v": {"range": [0, 3], "saturate": True}},
            flow={"x": "v", "v": "-1"},
            timing={"period": 0.1},
            task={"within": 3, "start": {"x": 0, "v": [0.9, 1]}, "safe": f"x <= {c}"},
        )
        for c in (0.53, 0.49)
    ),
    "an angle that is read as it stands": tuple(
        sa.Formulation(
            state={"a": {"range": [0, 1], "periodic": True}},
            step={"a": "a + 0.4"},
            task={"within": 3, "start": {"a": [0.5, 0.55]}, "safe": f"a >= {c}"},
        )
        for c in (0.29, 0.31)
    ),
    "a relay that chatters": tuple(
        held("1 if x < 0.3 else -1", task={"within": 20, "start": {"x": [0, 0.1]}, "safe": f"x <= {c}"})
        for c in (0.7, 0.39)
    ),
    "a start at rest on a limit": tuple(
        sa.Formulation(
            state={"x": [0, 9], "v": [0, 3], "a": [-3, 3]},
            flow={"x": "v", "v": "a", "a": f"{push} - a"},
            timing={"period": 0.1},
            task={"within": 2, "start": {"x": 0, "v": 0, "a": 0}},
        )
        for push in (1, -0.01)
    ),
    "an angle across its seam": tuple(
        sa.Formulation(
            state={"a": {"range": ["-pi", "pi"], "periodic": True}, "w": [-5, 5]},
            flow={"a": "w", "w": "sin(a) - w / 2"},
            timing={"period": 0.1},
            task={"within": 8, "start": {"a": [2.6, 2.7], "w": [0, 0.1]}, "safe": f"abs(w) <= {c}"},
        )
        for c in (0.42, 0.35)
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_true_promise_is_proved_and_its_false_twin_refuted(name):
    true, false = (sa.verify(formulation, jobs=1) for formulation in TWINS[name])
    assert (true.status, false.status) == ("proved", "refuted"), f"{true}\n{false}"
    stored = Certificate.from_bytes(true.certificate.to_bytes())
    sa.check_certificate(stored)
    with pytest.raises(InvalidCertificate):
        sa.check_certificate(replace(stored, formulation=TWINS[name][1]))


def test_a_refutation_is_a_whole_run_whose_disturbance_varies():
    verdict = sa.verify(spring(0.5), jobs=1)
    pushes, x, v = [float(values["w"]) for values in verdict.run], 0.0, 0.0
    highest = 0.0
    for w in np.repeat(pushes, 10):
        c, s = math.cos(0.025), math.sin(0.025)
        x, v = w + (x - w) * c + v * s, v * c - (x - w) * s
        highest = max(highest, abs(x))
    assert highest > 0.5 and -0.1 <= min(pushes) < 0 < max(pushes) <= 0.1


def test_a_run_refutes_only_from_a_start_and_within_the_ranges():
    core = spring(0.15).core
    x, v, w = g.var("x"), g.var("v"), g.var("w")

    def fails(start, push):
        run = Run({x: Fraction(start), v: Fraction(0)}, [{w: Fraction(push)}] * 38)
        return failure_of(core, refuting_loop(core), run, 4) is not None

    assert fails(0, "0.1")
    assert not fails(0, "0.07") and not fails(0, "0.11") and not fails("0.001", "0.1")


@pytest.mark.parametrize("time", ["sampled", "continuous"])
def test_what_follows_the_goal_refutes_nothing(time):
    assert sa.verify(decay(time, start=(1, 1), goal="0.6 <= x <= 0.7", safe="x >= 0.5"), jobs=1)


def test_a_goal_that_is_crossed_between_samples_counts_only_under_continuous_feedback():
    crossed = {"start": (1, 1), "goal": "0.6801 <= x <= 0.6802"}
    assert sa.verify(decay(**crossed), jobs=1).status == "refuted"
    assert sa.verify(decay("continuous", **crossed), jobs=1).status != "refuted"


def test_with_a_choice_any_one_action_may_prove_it_and_none_refutes():
    assert sa.verify(held("1", actions={"wait": {"u": 0}}), jobs=1).certificate.tasks[0].action == 1
    # Taken in turn, these two succeed.
    by_turns = held("1", actions={"back": {"u": -1}}, task={"safe": "abs(x) <= 0.55"})
    assert sa.verify(by_turns, jobs=1).status != "refuted"
    assert not sa.verify(held("0", actions={"rush": {"u": 1}}, task={"require": "all"}), jobs=1)


def test_the_step_bound_counts_the_actions_to_the_goal():
    assert sa.verify(decay("step", goal="x <= 0.26", within=9), jobs=1).step_bound == 3


def test_advice_names_the_disturbance_that_blurs_the_tube():
    blurred = sa.Formulation(
        state={"x": [-9, 9]},
        uncertain={"gust": [-1, 1], "drift": [0, 0.001]},
        step={"x": "x / 2 + sin(9 * gust) ** 2 + cos(9 * gust) ** 2 - 1 + drift"},
        task={"within": 5, "start": {"x": 0}, "safe": "abs(x) <= 0.1"},
    )
    verdict = sa.verify(blurred, jobs=1)
    assert verdict.status == "unknown" and "gust" in verdict.advice and "drift" not in verdict.advice


def with_pieces(proof, **changes):
    return replace(proof, starts=(replace(proof.starts[0], **changes),))


def uncut(proof):
    pieces = proof.starts[0]
    whole = Tree.whole(pieces.tree.low, pieces.tree.high)
    return with_pieces(proof, tree=whole, samples=pieces.samples[:1], substeps=pieces.substeps[:1])


def narrowed(proof):
    tree = proof.starts[0].tree
    return with_pieces(proof, tree=replace(tree, high=tree.high - 0.01 * (tree.high - tree.low)))


FORGERIES = {
    "may be that the action leaves": (swing(1.53), uncut),
    "do not cover the start": (swing(1.53), narrowed),
    "ends before": (decay(), lambda p: with_pieces(p, samples=p.starts[0].samples - 1)),
    "a start has no tube": (decay(), lambda p: with_pieces(p, samples=np.array([NO_START]))),
    "do not match the starts": (decay(), lambda p: replace(p, starts=())),
    "do not match the boxes": (decay(), lambda p: with_pieces(p, samples=np.zeros(0, int))),
    "no action of the menu": (decay(), lambda p: replace(p, action=-1)),
    "steps": (decay(), lambda p: with_pieces(p, substeps=np.array([0]))),
    "generators": (decay(), lambda p: replace(p, generators=10**9)),
    "no step bound": (decay(), lambda p: replace(p, top=Fraction(1))),
    "the bound is wrong": (decay(goal="x <= 0.74"), lambda p: replace(p, top=p.top - 1)),
    "not end in the goal": (decay(goal="x <= 0.74"), lambda p: replace(with_pieces(p, samples=np.array([9])), top=9)),
    "longer than": (decay(goal="x <= 0.74"), lambda p: replace(with_pieces(p, samples=np.array([11])), top=11)),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_a_forged_certificate_is_rejected(message):
    formulation, forge = FORGERIES[message]
    certificate = sa.verify(formulation, jobs=1).certificate
    with pytest.raises(InvalidCertificate, match=message):
        sa.check_certificate(replace(certificate, tasks=(forge(certificate.tasks[0]),)))


@pytest.mark.parametrize(
    "task", [{}, {"within": 1, "goal": "x <= 5", "property": "reaches_and_remains"}], ids=["for ever", "and remains"]
)
def test_a_finite_tube_proves_no_other_promise(task):
    certificate = sa.verify(decay(), jobs=1).certificate
    other = sa.Formulation(**decay().tables() | {"task": {"start": {"x": [1, 2]}} | task})
    with pytest.raises(InvalidCertificate):
        sa.check_certificate(replace(certificate, formulation=other))


def test_a_start_that_is_empty_is_bad_input():
    with pytest.raises(sa.ModelError, match="there is no start"):
        sa.verify(decay().replace(task={"start": "x**2 <= 1 and x >= 2"}), jobs=1)


def test_among_many_states_the_one_that_matters_is_cut_and_the_disturbance_that_matters_is_named():
    def swing_beside_others(safe, **tables):
        start = {"y": {"low": [-1] * 20, "high": [1] * 20}, "x": [0.5, 1.5], "v": 0}
        return sa.Formulation(
            state={"y": {"shape": [20], "range": [-9, 9]}, "x": [-5, 5], "v": [-5, 5]},
            uncertain={"d": {"shape": [20], "range": [-0.1, 0.1]}}, flow={"y": "d - y", "x": "v", "v": "-sin(x)"},
            timing={"period": 0.2}, task={"within": 6, "start": start, "safe": safe}, **tables,
        )  # fmt: skip

    (pieces,) = sa.verify(swing_beside_others("abs(x) <= 1.55"), jobs=1).certificate.tasks[0].starts
    assert set(pieces.tree.axes.tolist()) == {-1, 20}
    menu = {"input": {"u": [0, 1]}, "actions": {"off": {"u": 0}, "on": {"u": 1}}}
    assert "only without d[13], which" in str(sa.verify(swing_beside_others("time < 5 or y[13] <= 0.05", **menu)))
