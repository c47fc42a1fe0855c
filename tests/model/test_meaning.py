"""Corners in which the core model once meant something else than the formulation."""

import pickle
import sys
import threading
from fractions import Fraction

import pytest
from flint import ctx

import safeagent as sa
from safeagent.model import calculus, exact
from safeagent.model import graph as g
from tests.floating_modes import MODES, in_mode

PHI, OTHER_PHI = "\N{GREEK SMALL LETTER PHI}", "\N{GREEK PHI SYMBOL}"


def point(node, values):
    return {x: Fraction(values[x.data[0]]) for x in g.variables(node)}


def holds(predicate, values):
    return exact.holds(predicate, point(predicate, values))


def claim_of(show, action=None, **tables):
    return sa.Formulation(claims=[{"show": show, "action": action}], **tables).core.claims[0]


def loop(law, **tables):
    plant = {"state": {"x": [-1, 1]}, "input": {"u": [-10, 10]}, "step": {"x": "x + u"}}
    return plant | {"actions": {"a": {"u": law}}} | tables


@pytest.mark.parametrize(
    ("law", "show", "status"),
    [
        ("-x", "abs(next(next(x))) <= 0.1", "proved"),
        ("-3 * x", "next(next(x**2)) <= x**2", "refuted"),
        ("-x / 2", "next(next(next(x))) == x / 8", "proved"),
        ("-x / 2", "next(u) == u / 2", "proved"),
    ],
)
def test_each_step_has_its_own_input(law, show, status):
    assert sa.verify(sa.Formulation(claims=[{"show": show, "action": "a"}], **loop(law))).status == status


@pytest.mark.parametrize(
    ("tables", "name"),
    [
        ({"uncertain": {"w": [-1, 1]}, "step": {"x": "w + u"}}, "w"),
        ({"noise": {"w": {"uniform": [-1, 1]}}, "step": {"x": "w + u"}}, "w"),
        ({"sensor": {"x": 1}}, "x error"),
        ({"actuator": {"u": 1}}, "u error"),
    ],
)
def test_each_step_has_its_own_disturbance(tables, name):
    claim = claim_of("next(next(x)) == next(x)", "a", **loop("0" if name == "w" else "-x", **tables))
    assert [(v.name, v.box) for v in claim.variables] == [(f"{name} at step 2", (-1, 1))]
    assert holds(claim.show, {"x": 0, name: 1, f"{name} at step 2": 1})
    assert not holds(claim.show, {"x": 0, name: 1, f"{name} at step 2": -1})


def test_a_later_disturbance_can_refute_and_an_unknown_constant_is_the_same_at_every_step():
    tables = {"state": {"x": [-1, 1]}, "step": {"x": "w"}, "claims": [{"show": "next(next(x)) <= next(x) + 1"}]}
    assert sa.verify(sa.Formulation(uncertain={"w": [-1, 1]}, **tables)).status == "refuted"
    assert sa.verify(sa.Formulation(uncertain={"w": {"range": [-1, 1], "constant": True}}, **tables))


def test_a_law_must_be_defined_at_each_step_that_uses_it():
    claim = claim_of("next(next(x)) <= 9", "a", **loop("-x * x / x"))
    assert not holds(claim.defined, {"x": 1})


def test_a_delayed_input_arrives_at_the_step_that_it_is_due():
    claim = claim_of("next(next(next(x))) == u_1 - (x + u_1)", "a", **loop("-x", timing={"delay": 1}))
    assert holds(claim.show, {"x": Fraction(1, 3), "u_1": 5})


def test_next_needs_a_value_only_after_the_step():
    claim = claim_of("next(1 / x) <= 1", state={"x": [-1, 1]}, step={"x": "x + 1"})
    assert holds(claim.show, {"x": 0}) and not holds(claim.defined, {"x": -1})


@pytest.mark.parametrize("timing", [{}, {"period": 0.1}])
@pytest.mark.parametrize(("x", "v", "rate"), [(1, 2, 0), (1, -2, -2), (0, -2, 0), (0, 2, 2), (0.5, 2, 2)])
def test_a_state_at_its_limit_moves_only_inward(timing, x, v, rate):
    state = {"x": {"range": [0, 1], "saturate": True}, "v": [-2, 2]}
    claim = claim_of(f"rate(x) == {rate}", state=state, flow={"x": "v", "v": 0}, timing=timing)
    assert holds(claim.show, {"x": x, "v": v})


def test_a_stop_holds_the_velocity_at_zero_and_leaves_it_no_rate_as_it_hits():
    tables = {"state": {"x": {"range": [0, 1], "stops": "v"}, "v": [-2, 2], "y": [0, 1]}}
    tables["flow"] = {"x": "v", "v": 3, "y": "v"}
    for x, v, rate in [(1, 0, 0), (1, -1, 3), (0, 0, 3), (0.5, 1, 3)]:
        assert holds(claim_of(f"rate(v) == {rate}", **tables).show, {"x": x, "v": v})
    assert not holds(claim_of("rate(v) <= 9", **tables).defined, {"x": 1, "v": 1})
    assert holds(claim_of("rate(y) == 0", **tables).show, {"x": 1, "v": 1})
    assert holds(claim_of("rate(v) == 3", timing={"period": 1}, **tables).show, {"x": 1, "v": 1})


@pytest.mark.parametrize("flag", ["saturate", "periodic"])
def test_a_stop_may_not_put_a_velocity_outside_its_own_limits(flag):
    state = {"x": {"range": [0, 1], "stops": "v"}, "v": {"range": [0.5, 1], flag: True}}
    with pytest.raises(sa.ModelError, match="sets v to 0, which is outside"):
        sa.Formulation(state=state, step={"x": "x + v", "v": "v"}, task={})


def spelled(name):
    return {
        "state": {"x": {"range": [0, 1], "stops": name}, PHI: [-1, 1]},
        "input": {f"u{PHI}": [-5, 5]},
        "sensor": {name: 3, f"u{name}_1": 1},
        "actuator": {f"u{name}": 2},
        "timing": {"delay": 1},
        "step": {"x": "x", name: f"{name} + u{name}"},
        "reset": {name: f"{name} / 2"},
        "task": {"start": {name: 0}},
        "actions": {"cancel": {f"u{name}": f"-{name}"}},
    }


def test_a_name_is_one_name_in_every_table_however_it_is_spelled():
    plain, other = (sa.Formulation(**spelled(name)) for name in (PHI, OTHER_PHI))
    assert plain.fingerprint == other.fingerprint and len(other.core.disturbances) == 3
    assert plain.replace(sensor={OTHER_PHI: 4}).core.states[1].sensor == 4
    with_constant = plain.replace(define={f"k{PHI}": 1}).define({f"k{OTHER_PHI}": 2})
    assert with_constant.reader().scope.number(f"k{PHI}").value is g.const(2)


@pytest.mark.parametrize("table", ["sensor", "step", "reset"])
def test_two_spellings_in_one_table_are_refused(table):
    tables = spelled(PHI)
    with pytest.raises(sa.ModelError, match="is also given as"):
        sa.Formulation(**tables | {table: tables[table] | {OTHER_PHI: 0}})


def test_a_name_cannot_pass_for_a_word_of_the_language_or_for_infinity():
    with pytest.raises(sa.ModelError, match="cannot be a name"):
        claim_of("1 > 0", state={"\N{FULLWIDTH LATIN CAPITAL LETTER T}rue": [0, 1]})
    with pytest.raises(sa.ModelError, match="inf is one of your names"):
        claim_of("x < 9", state={"x": [0, "inf"]}, define={"inf": 5})


@pytest.mark.parametrize("name", ["reaches", "reaches_and_remains"])
def test_a_lyapunov_function_needs_no_value_in_a_goal_where_nothing_reads_it(name):
    task = {"property": name, "lyapunov": "log(abs(x))", "goal": "abs(x) <= 0.5", "start": {"x": 3}}
    assert sa.verify(sa.Formulation(state={"x": [-4, 4]}, step={"x": "x / 2"}, task=task))
    assert not sa.verify(sa.Formulation(state={"x": [-4, 4]}, step={"x": "x / 2"}, task=task | {"goal": "x >= 1"}))


def test_a_fallback_needs_a_value_only_where_it_is_used():
    actions = {"root": {"u": "-sqrt(x)"}, "a": {"u": "0.5", "descend": {"fallback": "root", "rate": 0}}}
    core = sa.Formulation(**loop(0, task={"lyapunov": "x**2", "level": 1}) | {"actions": actions}).core
    assert holds(core.actions[1].defined, {"x": -1}) and not holds(core.actions[1].defined, {"x": -0.125})


def test_an_integer_state_must_stay_whole_even_with_no_action():
    with pytest.raises(sa.ModelError, match="may not be whole"):
        state = {"n": {"range": [0, 9], "integer": True}}
        claim_of("next(floor(n) - n) == 0", state=state, input={"u": [0, 1]}, step={"n": "n / 2"})


def test_the_operation_that_has_no_value_is_named():
    flow = {"x": "(1 / (x + 8) if x > 0 else 0) - x^(1/3)"}
    formulation = sa.Formulation(state={"x": [-8, 8]}, flow=flow, task={})
    why = formulation.why_undefined({"x": Fraction(-8)}, "run")
    assert "flow.x, x**(1/3)" in why and "sign(x) * abs(x)**(1/3)" in why
    assert formulation.why_undefined({"x": Fraction(1)}, "run") is None
    with_law = sa.Formulation(**loop("x - 1", step={"x": "log(u)"}, task={}))
    assert "log(u)" in with_law.why_undefined({"x": Fraction(0)}, "a")


HELD = {"state": {"x": [-1, 1]}, "input": {"u": [-9, 9]}, "flow": {"x": "u"}, "task": {}}
HELD["actions"] = {"home": {"u": "-x"}, "rest": {"u": 0}}


@pytest.mark.parametrize(
    "change",
    [
        {"simulation": {"step": 0.1}},
        {"simulation": {"tolerance": 100}},
        {"task": {"within": 3}},
        {"state": {"x": {"range": [-1, 1], "saturate": True}}},
    ],
)
def test_all_that_a_shield_reads_is_part_of_the_match(change):
    formulation = sa.Formulation(**HELD)
    assert not formulation.answers(formulation.replace(**change))
    assert formulation.answers(formulation.replace(simulation={"horizon": 7}, cost={"rate": 2}))


def test_the_order_of_the_actions_is_part_of_a_formulation():
    assert sa.Formulation(**HELD) != sa.Formulation(**HELD | {"actions": dict(reversed(HELD["actions"].items()))})


def test_a_statement_by_chance_is_asked_for_by_name_and_needs_noise():
    noisy = sa.Formulation(state={"x": [-1, 1]}, noise={"z": {"normal": 1}}, step={"x": "z"}, task={})
    named = noisy.replace(task={"property": "remains_by_chance"})
    assert (noisy.core.by_chance, named.core.by_chance, named.core.promise.name) == (False, True, "remains")
    assert not named.answers(noisy)
    with pytest.raises(sa.ModelError, match=r"about \[noise\], and there is none"):
        named.replace(noise=None, step={"x": 0})


def test_the_time_is_a_state_that_starts_at_zero_only_if_the_task_reads_it():
    timed = sa.Formulation(**loop("-x * time", task={"within": 3}))
    clock, start = timed.core.clock, timed.core.tasks[0].starts[0]
    assert (clock.box, start.ranges[-1].box, timed.states) == ((0, 3), (0, 0), ("x",))
    assert timed.core.dynamics[-1] is clock.symbol + 1
    assert sa.Formulation(**loop("-x", task={"within": 3})).core.clock is None
    assert sa.Formulation(**loop("-x * time", task={}, define={"time": 2})).core.clock is None
    with pytest.raises(sa.ModelError, match=r"actions: this reads `time`, which needs task\.within"):
        timed.replace(task={"within": None})
    with pytest.raises(sa.ModelError, match=r"task\.within: 2\.5 is not a whole number of steps"):
        timed.replace(task={"within": 2.5})


@pytest.mark.parametrize(
    ("tables", "show", "status"),
    [
        ({"flow": {"x": "-x"}}, "rate(x * exp(time)) == 0", "proved"),
        ({"flow": {"x": "-x"}}, "x * time <= 1000", "refuted"),
        ({"step": {"x": "time"}, "reset": {"x": "x + time"}}, "next(x) == 2 * time + 1", "proved"),
        ({"step": {"x": "time"}}, "next(next(x)) <= time", "refuted"),
    ],
)
def test_a_claim_holds_at_every_time(tables, show, status):
    assert sa.verify(sa.Formulation(state={"x": [-1, 1]}, claims=[{"show": show}], **tables)).status == status


def test_another_derivative_gets_its_own_core_model():
    formulation = sa.Formulation(state={"x": [0, 1]}, flow={"x": 1}, claims=[{"show": "rate(x**2) <= 1"}])
    assert formulation.lowered(calculus.derivative) is formulation.core
    assert formulation.lowered(lambda function, direction: g.ZERO).claims[0].show is g.TRUE


def test_threads_that_build_one_expression_get_one_node():
    found, interval = [[] for _ in range(4)], sys.getswitchinterval()
    threads = [threading.Thread(target=own.extend, args=((g.var(f"t{k}") for k in range(20_000)),)) for own in found]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert found[0] == found[1] == found[2] == found[3]


@pytest.mark.parametrize("mode", MODES)
def test_bounds_are_right_in_any_floating_point_mode_and_at_any_precision_of_flint(mode):
    tables = {"state": {"x": [1e-310, "exp(-700) / 3"], "y": [0.1, "pi"]}, "claims": [{"show": "x > 0"}]}
    usual = sa.Formulation(**tables)
    with ctx.workprec(2), in_mode(mode):
        other = pickle.loads(pickle.dumps(sa.Formulation(**tables)))
        boxes = [x.box for x in other.core.states]
    assert other == usual and boxes == [x.box for x in usual.core.states] and boxes[0][0] > 0


def test_a_proof_for_one_distribution_does_not_answer_for_another_with_the_same_numbers():
    tables = {"state": {"x": [-1, 1]}, "step": {"x": "x / 2 + z"}, "task": {"risk": 1e-3, "within": 3}}
    narrow = sa.Formulation(**tables, noise={"z": {"normal": 0.1, "truncate": [-1, 1]}})
    assert not narrow.answers(sa.Formulation(**tables, noise={"z": {"triangular": [-1, 0.1, 1]}}))


def test_a_verdict_says_that_it_leaves_out_the_parameters_with_no_setpoint():
    formulation = sa.Formulation(
        state={"x": [-1, 1]},
        parameter={"gain": [0, 3]},
        setpoint={"rest": {"range": [-1, 1], "when": "rest >= gain"}},
        step={"x": "gain * x"},
        task={"start": {"x": 0.5}},
    )
    assert "Nothing is promised where no value of it does" in str(sa.verify(formulation, jobs=1))
