"""Sets that return, and the images of ellipsoids and polytopes: true tasks, their false twins, and forged evidence."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from scipy.linalg import expm, solve_discrete_lyapunov

import safeagent as sa
from safeagent.certificate import Certificate, InvalidCertificate, Ranks, Tree
from safeagent.certificate.ranks import RankCells
from safeagent.certificate.tube import LedToTable, Pieces, Returning
from safeagent.check.rules.invariance import image_jobs
from safeagent.model import graph as g
from safeagent.prove import schedule
from safeagent.prove.outcomes import Refutation, Undecided
from safeagent.prove.tube.images import find_image
from safeagent.prove.tube.returning import find_returning


def certificate_for(formulation):
    certificate = Certificate(formulation, tasks=(find_returning(formulation.core)[0],))
    return sa.check_certificate(Certificate.from_bytes(certificate.to_bytes())).certificate


def pendulum(period=0.05, gust=0.05, start=0.5, **task):
    return sa.Formulation(
        state={"a": [-1.2, 1.2], "w": [-4, 4]}, input={"u": [-3, 3]}, uncertain={"gust": [-gust, gust]},
        flow={"a": "w", "w": "sin(a) + u + gust"}, timing={"period": period}, sensor={"a": 0.001},
        actions={"pd": {"u": "clip(-5 * a - 3 * w, -3, 3)"}}, task={"start": {"a": [-start, start], "w": 0}} | task,
    )  # fmt: skip


def robot(clearance=0.5, needed=0.3, start="norm(p - rest) <= 0.05"):
    """The wind alone takes it 0.02 * sqrt(2) / 0.5 = 0.057 from its setpoint."""
    return sa.Formulation(
        state={"p": {"shape": [2], "range": [-3, 3]}},
        uncertain={"wind": {"shape": [2], "range": [-0.02, 0.02]}},
        parameter={"post": {"shape": [2], "range": [-1, 1]}},
        setpoint={"rest": {"shape": [2], "range": [-2.2, 2.2], "when": f"norm(post - rest) >= {clearance}"}},
        input={"u": {"shape": [2], "range": [-1, 1]}},
        step={"p": "p + u + wind"},
        actions={"hold": {"u": "0.5 * (rest - p)"}},
        task={"safe": f"norm(p - post) >= {needed}", "start": start},
    )


def chain(masses, **task):
    """Damped masses on springs, and the exact map of one sample."""
    K = -2 * np.eye(masses) + np.eye(masses, k=1) + np.eye(masses, k=-1)
    A = np.block([[np.zeros_like(K), np.eye(masses)], [K, -0.4 * np.eye(masses)]])
    start = {"x": {"low": [-0.01] * len(A), "high": [0.01] * len(A)}}
    formulation = sa.Formulation(
        state={"x": {"shape": [len(A)], "range": [-1, 1]}}, define={"A": A.tolist()} | task.pop("define", {}),
        flow={"x": "A @ x"}, timing={"period": 0.25}, task={"start": start} | task,
    )  # fmt: skip
    return formulation, expm(A / 4)


def test_starts_outside_the_ellipsoid_are_led_into_it():
    proof = certificate_for(pendulum(start=1.1)).tasks[0]
    assert 1.1**2 * proof.matrix[0, 0] > 1 and proof.starts[0].samples.max() > 0


def test_the_set_found_in_twenty_states_is_larger_than_lyapunovs_ellipsoid():
    formulation, A = chain(10)
    P = solve_discrete_lyapunov(A.T, np.eye(20))
    P *= np.diag(np.linalg.inv(P)).max()
    verdict = sa.synthesize(formulation, jobs=1)
    assert verdict.volume > math.pi**10 / math.factorial(10) / math.sqrt(np.linalg.det(P))


def test_the_ellipsoid_follows_the_setpoint_and_keeps_clear_of_every_obstacle():
    certificate = certificate_for(robot())
    assert certificate.tasks[0].centre == (g.var("rest[0]"), g.var("rest[1]"))
    for false in (robot(clearance=0.35), robot(needed=0.45), robot(start="norm(p - rest) <= 0.25")):
        with pytest.raises(InvalidCertificate):
            sa.check_certificate(replace(certificate, formulation=false))
    with pytest.raises(Undecided):
        find_returning(robot(clearance=0.35).core)


def test_advice_names_the_sampling_or_the_disturbance():
    with pytest.raises(Undecided) as slow:
        find_returning(pendulum(period=0.8).core)
    assert "shorten timing.period" in slow.value.advice
    with pytest.raises(Undecided) as windy:
        find_returning(pendulum(gust=2, safe="abs(a) <= 0.3", start=0).core)
    assert "uncertain" in windy.value.advice


def test_a_start_that_falls_is_refuted():
    with pytest.raises(Refutation):
        find_returning(pendulum(start=1.0, safe="abs(w) <= 0.5").core)


def with_samples(proof, samples):
    return replace(proof, starts=(replace(proof.starts[0], samples=np.full_like(proof.starts[0].samples, samples)),))


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda p: replace(p, samples=0), "at least one sample"),
        (lambda p: replace(p, samples=1), "not end in the ellipsoid"),
        (lambda p: replace(p, matrix=p.matrix / 4), "may be that the action"),
        (lambda p: replace(p, matrix=p.matrix * 1e5), "not end in the ellipsoid"),
        (lambda p: replace(p, matrix=p.matrix * [[1, 0], [0, -1]]), "not positive definite"),
        (lambda p: replace(p, matrix=p.matrix * np.nan), "malformed"),
        (lambda p: replace(p, matrix=np.triu(p.matrix)), "malformed"),
        (lambda p: replace(p, centre=(g.var("a"), g.ZERO)), "the centre moves"),
        (lambda p: replace(p, centre=()), "does not fit"),
        (lambda p: with_samples(p, 0), "not end in the ellipsoid"),
    ],
)
def test_a_forged_set_that_returns_is_rejected(forge, message):
    certificate = certificate_for(pendulum(start=1.1))
    with pytest.raises(InvalidCertificate, match=message):
        sa.check_certificate(replace(certificate, tasks=(forge(certificate.tasks[0]),)))


@pytest.mark.parametrize("other", [{"gust": 2.9}, {"period": 0.8}, {"goal": "a >= 1"}, {"safe": "abs(a) <= 0.4"}])
def test_a_set_that_returns_proves_no_false_twin(other):
    with pytest.raises(InvalidCertificate):
        sa.check_certificate(replace(certificate_for(pendulum()), formulation=pendulum(**other)))


def confirm(formulation, image):
    task = formulation.core.tasks[0]
    for job in image_jobs(formulation.core, task, task.level and task.level.data, image):
        job()


def image_of(formulation):
    task = formulation.core.tasks[0]
    return find_image(formulation.core, task, task.level and task.level.data, 0)


def test_a_given_ellipsoid_of_a_sampled_loop_is_proved_and_shielded():
    P = solve_discrete_lyapunov(chain(4)[1].T, np.eye(8)).round(3)
    largest = 1 / np.diag(np.linalg.inv(P)).max()
    true, too_large, askew = (
        chain(4, define={"P": M.tolist()}, lyapunov="x @ P @ x", level=round(share * largest, 3))[0]
        for M, share in ((P, 0.8), (P, 1.1), (np.eye(8), 0.01))
    )
    certificate = sa.verify(true, jobs=1).certificate
    assert certificate.tasks[0].images and sa.Shield(certificate).certified(np.zeros(8))
    for false in (too_large, askew):
        assert image_of(false) is None
        with pytest.raises(InvalidCertificate, match="may not be within"):
            confirm(false, replace(certificate.tasks[0].images[0], tree=Tree.whole(np.full(8, -9.0), np.full(8, 9.0))))


def bent(level):
    """0.5 x + x**2 keeps |x| <= r up to r = 0.5, and y is drawn to 1."""
    task = {"lyapunov": "x**2 + (y - 1)**2", "level": level, "start": {"x": 0, "y": 1}}
    return sa.Formulation(
        state={"x": [-2, 2], "y": [-2, 2]}, step={"x": "x / 2 + x**2", "y": "0.9 * y + 0.1"}, task=task
    )


def test_an_ellipsoid_is_cut_where_the_map_bends(monkeypatch):
    monkeypatch.setattr("safeagent.prove.tube.images.find_squares", lambda *_: None)
    image = image_of(bent(0.23))
    confirm(bent(0.23), image)
    assert len(image.tree) > 1 and image_of(bent(0.26)) is None
    with pytest.raises(InvalidCertificate, match="may not be within"):
        confirm(bent(0.23), replace(image, tree=Tree.whole(image.tree.low, image.tree.high)))
    with pytest.raises(InvalidCertificate, match="do not cover"):
        confirm(bent(0.23), replace(image, tree=Tree.whole(image.tree.low / 9, image.tree.high / 9)))


def diamond(push, most=0.6):
    """The map turns by a quarter and halves, so |x| + |y| <= 1 is kept if the push is below 0.5."""
    return sa.Formulation(
        state={"x": [-2, 2], "y": [-2, 2]}, input={"u": [-most, most]}, uncertain={"w": [-push, push]},
        step={"x": "u + w", "y": "-x / 2"}, actions={"turn": {"u": "y / 2"}},
        task={"safe": "abs(x + y) <= 1 and max(x - y, y - x) <= 1"},
    )  # fmt: skip


def test_a_polytope_is_kept_by_its_duals_and_by_no_others():
    image = image_of(diamond(0.49))
    confirm(diamond(0.49), image)
    for false in (diamond(0.51), diamond(0.49, most=0.49)):
        assert image_of(false) is None
        with pytest.raises(InvalidCertificate, match="do not show"):
            confirm(false, image)
    for duals in (0 * image.duals, image.duals - 1e-9, image.duals[1:], np.nan * image.duals):
        with pytest.raises(InvalidCertificate, match="duals"):
            confirm(diamond(0.49), replace(image, duals=duals))


def test_an_image_proves_no_descent():
    reaching = bent(0.23).replace(task={"goal": "x >= 1"})
    with pytest.raises(InvalidCertificate, match="only that an action keeps"):
        list(image_jobs(reaching.core, reaching.core.tasks[0], Fraction(23, 100), image_of(bent(0.23))))


def test_a_tube_reaches_a_goal_in_many_states_with_no_deadline():
    formulation, A = chain(5, goal="all(abs(x) <= 0.002)")
    verdict = sa.synthesize(formulation, jobs=1)
    needed = next(k for k in range(999) if 0.01 * abs(np.linalg.matrix_power(A, k)).sum(1).max() <= 0.002)
    assert verdict.method == "tube" and verdict.step_bound == needed


def edge(start=(0.8, 0.85), push=0.45):
    """`down` lowers x below 0.9, at first by less than a table loses to the sensor at each step."""
    return sa.Formulation(
        state={"x": [-1, 1]}, input={"u": [-1, 1]}, sensor={"x": 0.05}, step={"x": "1.5 * x + u"},
        actions={"up": {"u": push}, "down": {"u": -push}}, task={"start": {"x": start}},
    )  # fmt: skip


def test_starts_that_a_table_misses_are_led_into_it(monkeypatch):
    monkeypatch.setattr(schedule, "FIRST_TURN_OF_A_TABLE", schedule.SECOND / 20)
    certificate = sa.synthesize(edge(), jobs=1).certificate
    (proof,) = Certificate.from_bytes(certificate.to_bytes()).tasks
    assert isinstance(proof, LedToTable) and proof.action == 1
    cells = proof.table.cells
    everywhere = replace(cells, rank=np.zeros_like(cells.rank))
    for forged, message in [
        (with_samples(proof, 0), "not end in the table's cells"),
        (replace(proof, action=0), "may be that the action"),
        (replace(proof, table=replace(proof.table, cells=everywhere)), "without an action"),
    ]:
        with pytest.raises(InvalidCertificate, match=message):
            sa.check_certificate(replace(certificate, tasks=(forged,)))
    for false in (edge(start=(0.8, 0.91)), edge(push=0.42)):
        with pytest.raises(InvalidCertificate):
            sa.check_certificate(replace(certificate, formulation=false))


def test_a_table_cannot_take_over_at_a_time_that_only_a_hidden_state_tells():
    """`on` must end once x has passed 0.55, and not before. From one start that takes three steps, from one none."""
    seen = sa.Formulation(
        state={"x": [0, 1.1]}, input={"u": [0, 1]}, step={"x": "x + 0.25 if u > 0.5 else 1 if x > 0.55 else 9"},
        actions={"on": {"u": 1}, "off": {"u": 0}}, task={"start": [{"x": 0.1}, {"x": 1}]},
    )  # fmt: skip
    hidden = seen.replace(state={"x": {"range": [0, 1.1], "measured": False}})
    halves = Tree(np.array([0.0]), np.array([1.2]), np.array([0, -1, -1], np.int8), np.array([0.6]))
    keeps, after = np.array([[False, False], [False, True]]), np.zeros((2, 2), int)
    table = Ranks(cells=RankCells(halves, np.zeros(1), keeps, rank=np.array([-1, 0]), after=after))
    starts = tuple(
        Pieces(Tree.whole(*np.array([x.box for x in start.ranges]).T), np.array([samples]), np.array([1]))
        for start, samples in zip(hidden.core.tasks[0].starts, (3, 0), strict=True)
    )
    led = LedToTable(action=0, generators=9, starts=starts, table=table)
    sa.check_certificate(Certificate(seen, tasks=(led,)))
    with pytest.raises(InvalidCertificate, match="not measured"):
        sa.check_certificate(Certificate(hidden, tasks=(led,)))


def test_a_cut_of_a_whole_number_cannot_skip_the_starts_at_a_fractional_offset():
    """The start is unsafe for p = 0.5. There n - p is 1.5, which is between the boxes up to 1 and from 2."""
    false = sa.Formulation(
        state={"n": {"range": [-9, 9], "integer": True}}, parameter={"p": [0, 1]}, step={"n": "0"},
        task={"start": {"n": 2}, "safe": "abs(n - p - 1.5) >= 0.1"},
    )  # fmt: skip
    tree = Tree(np.array([0.99, 0]), np.array([2.01, 1]), np.array([0, -1, -1], np.int8), np.array([1.0]))
    starts = (Pieces(tree, np.ones(2, int), np.ones(2, int)),)
    forged = Returning(
        action=0, generators=9, starts=starts, centre=(g.var("p"),), matrix=np.array([[0.8]]), samples=1, substeps=1
    )
    with pytest.raises(InvalidCertificate, match="not whole"):
        sa.check_certificate(Certificate(false, tasks=(forged,)))


def test_an_unknown_constant_is_cut_until_the_set_returns():
    """It turns by an unknown angle and shrinks by a tenth. Over all angles at once, the error outweighs that."""
    turning = sa.Formulation(
        state={"x": [-1, 1], "y": [-1, 1]}, uncertain={"k": {"range": [0.2, 0.8], "constant": True}},
        step={"x": "0.9 * (x * cos(k) - y * sin(k))", "y": "0.9 * (x * sin(k) + y * cos(k))"},
        task={"start": {"x": [-0.1, 0.1], "y": 0}},
    )  # fmt: skip
    certificate = certificate_for(turning)
    (proof,) = certificate.tasks
    tree = proof.constants
    for constants, message in [(None, "tube|action"), (Tree.whole(tree.low, tree.low), "do not cover the constants")]:
        with pytest.raises(InvalidCertificate, match=message):
            sa.check_certificate(replace(certificate, tasks=(replace(proof, constants=constants),)))


@pytest.mark.parametrize("law", ["0.1", "0", "0.1 if x < 0 else -0.1", "-x * (1 - 1e-12)", "x**2 + 1", "-1e-13 * x"])
@pytest.mark.parametrize("limit", [1, math.inf])
def test_a_loop_with_no_plain_equilibrium_gets_an_answer_and_no_error(law, limit):
    walk = sa.Formulation(
        state={"x": [-limit, limit]}, input={"u": [-9, 9]}, sensor={"x": 1e-7}, step={"x": "x + u"},
        actions={"go": {"u": law}}, task={"start": {"x": 0.05}, "safe": "abs(x) <= 1"},
    )  # fmt: skip
    if law.startswith("-x"):
        assert certificate_for(walk).tasks[0].samples == 1
    else:
        with pytest.raises((Undecided, Refutation)):
            find_returning(walk.core)
