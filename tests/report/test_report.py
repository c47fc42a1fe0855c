"""The report and its maps. What a map shows is read back from its pixels."""

import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import safeagent as sa
from safeagent import cli, report
from safeagent.certificate import Certificate
from safeagent.prove.tube.returning import find_returning
from safeagent.prove.verdict import Boxes

CASES = Path(__file__).parents[1] / "cases"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not any(name in ("href", "srcset") or name.startswith("on") for name, _ in attributes)
        if source := dict(attributes).get("src"):
            svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
            self.pictures.append(" ".join(text.strip() for text in svg.itertext()))

    def handle_data(self, data):
        self.text += data


def meaning(axes, x, y=None):
    """The words in the legend for the colour at a point."""
    pixels, (left, right, bottom, top) = axes.images[0].get_array(), axes.images[0].get_extent()
    row = 0 if y is None else int((y - bottom) / (top - bottom) * len(pixels))
    colour, legend = pixels[row, int((x - left) / (right - left) * pixels.shape[1])], axes.get_legend()
    patches = zip(legend.legend_handles, legend.texts, strict=True)
    return next(
        t.get_text() for h, t in patches if hasattr(h, "get_facecolor") and np.allclose(h.get_facecolor(), colour)
    )


def line(step, **task):
    return sa.Formulation(state={"x": [-2, 2]}, step={"x": step}, task=task)


def test_the_region_is_the_level_set_around_the_goal(verdict_of):
    axes = Figure().add_subplot()
    assert report.plot_region(verdict_of("pd-100-hz"), axes) is axes
    # The level is 0.104, and so the region ends at theta = 0.228.
    assert [meaning(axes, theta, 0) for theta in (0.04, 0.06, 0.22, 0.24)] == ["goal", *["certified"] * 2, "outside"]


def test_the_map_of_an_action_is_what_the_shield_allows(verdict_of):
    verdict = verdict_of("grid")
    strict, free = sa.Shield(verdict.certificate), sa.Shield(verdict.certificate, free_steps=1)
    for index, name in enumerate(strict.actions):
        axes = report.plot_action(verdict.certificate, name)
        assert (meaning(axes, 2, 1), meaning(axes, 4, 4)) == ("unsafe", "goal")
        for state in {(x, y) for x in range(5) for y in range(5)} - {(2, 1), (2, 2), (4, 4)}:
            allowed = int(strict.allowed(state)[index]) + int(free.allowed(state)[index])
            assert meaning(axes, *state) == ("not allowed", "only stays in the region", "descends")[allowed]


def test_without_a_proof_the_map_is_an_estimate_under_the_worst_disturbance():
    task = {"lyapunov": "abs(x)", "goal": "abs(x) <= 0.1", "start": {"x": [-1.5, 1.5]}}
    step = {"x": "3 if x < -1 else x / 2 + w"}
    verdict = sa.verify(sa.Formulation(state={"x": [-2, 2]}, uncertain={"w": [0, 0.25]}, step=step, task=task))
    axes = report.plot_action(verdict, "run")
    assert axes.get_title() == "run: estimate"
    found = [meaning(axes, x) for x in (-1.6, -1.2, 0.45, 0.55)]
    assert found == ["outside", "fails", "only stays in the region", "descends"]


def test_a_slice_pairs_each_position_with_its_velocity_and_can_be_moved(verdict_of):
    verdict = verdict_of("cartpole-v1")
    titles = Page(report.report_html(verdict)).pictures
    assert "at theta=0, omega=0" in titles[0]
    assert "at x=0, v=0" in titles[1]
    # L(x, 0, 0.1, 0) = 23.3 x**2 + 7.36 x + 0.925 is below 1 from x = -0.325 to 0.01.
    axes = report.plot_region(verdict, plane=("x", "v"), at={"theta": 0.1})
    assert [meaning(axes, x, 0) for x in (-0.35, -0.3, 0, 0.03)] == ["outside", "certified", "certified", "outside"]


def test_a_refutation_shows_its_state_and_trajectory(verdict_of):
    verdict = verdict_of("pd-20-hz")
    drawn = {line.get_label(): line.get_xydata() for line in report.plot_region(verdict).lines}
    assert drawn["counterexample"].tolist() == [[float(x) for x in verdict.state]]
    assert np.array_equal(drawn["its trajectory"], verdict.trajectory.states)
    page = Page(report.report_html(verdict))
    assert verdict.reason in page.text
    assert str(verdict.counterexample["theta"]) in page.text
    assert "promised" not in page.text


def test_very_many_undecided_boxes_are_drawn_to_the_pixel():
    low = np.random.default_rng(0).uniform([-1, 0], [1, 0.5], (200_000, 2))
    boxes, formulation = Boxes(("theta", "omega"), low, low + 1e-6), sa.load(CASES / "pendulum-mea.toml")
    verdict = sa.Unknown(formulation=formulation, reason="Time ran out.", advice="Wait longer.", undecided=boxes)
    image = report.plot_region(verdict).images[-1]
    painted, (left, right, bottom, top) = image.get_array()[..., 3] > 0, image.get_extent()
    counts = np.histogram2d(low[:, 1], low[:, 0], painted.shape, [[bottom, top], [left, right]])[0]
    assert np.array_equal(painted, counts > 0)
    assert re.search(r"(?s)Nothing is promised.*200,000.*Wait longer", Page(report.report_html(verdict)).text)


def test_a_goal_thinner_than_a_pixel_is_marked():
    verdict = sa.verify(line("0.3", lyapunov="abs(x - 0.3)", goal="abs(x - 0.3) < 1e-6"))
    [marks] = [line for line in report.plot_region(verdict).lines if line.get_label() == "goal"]
    assert marks.get_xdata() == pytest.approx(0.3, abs=1e-6)


def test_a_path_is_broken_where_its_angle_wraps():
    run = sa.simulate(sa.load(CASES / "pendulum-mea.toml"), "full", [3, 1], repeat=1)
    theta = report.plot_path(run).lines[0].get_xdata()
    assert np.isnan(theta).sum() == 1
    assert np.nanmax(np.abs(np.diff(theta))) < 0.02


def test_a_claim_is_mapped_where_it_applies():
    claims = [{"name": "below", "given": "x > 0", "show": "y < x"}]
    verdict = sa.verify(sa.Formulation(state={"x": [-1, 1], "y": [-1, 1]}, claims=claims))
    [axes] = report.plot_verdict(verdict).axes
    assert [meaning(axes, *at) for at in ((-0.5, 0), (0.5, 0), (0.5, 0.9))] == ["does not apply", "holds", "fails"]


def test_a_table_is_coloured_by_its_ranks():
    certificate = Certificate.load(Path(sa.__file__).parent / "gym/certificates/gym-mountain-car.cert")
    axes, bar = report.plot_region(certificate).figure.axes
    assert bar.get_ylabel() == "actions to the goal, at most"
    assert certificate.step_bound <= bar.get_ylim()[1] <= certificate.tasks[0].cells.rank.max()
    assert meaning(axes, 0.55, 0.03) == "goal"


def test_a_proof_by_chance_does_not_read_like_a_sure_one():
    task = {"lyapunov": "abs(x)", "goal": "abs(x) <= 0.5", "start": {"x": 1}, "property": "reaches_by_chance"}
    noisy = sa.Formulation(state={"x": [-2, 2]}, noise={"n": {"normal": 0.01}}, step={"x": "x / 2 + n"}, task=task)
    verdict = sa.verify(noisy)
    for html in (report.report_html(verdict), verdict._repr_html_()):
        assert "Proved only with some probability" in html
        assert "actions to the goal, at most" not in html


def test_each_candidate_has_its_verdict():
    verdict = sa.verify(line("x / 2", candidates={"upside": "-abs(x)", "size": "abs(x)"}, goal="abs(x) <= 0.1"))
    assert re.search(r"upside\s*Refuted.*\s*size\s*Proved", Page(report.report_html(verdict)).text)


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '"><img src=x onerror=1>', "$\\frac$ {{ 7 }} 倒立\x01"])
def test_names_stay_text(name):
    task, claims = {"candidates": {name: "abs(x)"}, "goal": "x<-1.9 or abs(x)<0.1"}, [{"name": name, "show": "x<3"}]
    tables = {"state": {"x": [-2, 2], "y": [0, 1]}, "input": {"u": [0, 1]}, "step": {"x": "x", "y": "y"}}
    verdict = sa.verify(sa.Formulation(name=name, **tables, task=task, actions={name: {"u": 0}}, claims=claims))
    for html in (report.summary_html(verdict), report.report_html(verdict)):
        page = Page(html)
        assert name in page.text
        assert "script" not in page.tags
    assert name[:-1] in page.pictures[-1]


def test_formulas_are_typeset_without_changing_their_meaning():
    define = {"a": "x**2 * -1e-3", "b": "x ** 2**3", "c": "x**2e1", "theta": "1", "θ": "2", "omega": "x <= 1"}
    html = report.report_html(sa.verify(line("x / 2").replace(define=define)))
    for shown in ("x<sup>2</sup> · −1e−3", "x ^ 2<sup>3</sup>", "x^2e1", "<th>theta</th>", "<th>ω</th><td>x ≤ 1"):
        assert shown in html


def test_the_same_certificate_gives_the_same_page(verdict_of):
    certificate = verdict_of("pd-100-hz").certificate
    assert report.report_html(certificate) == report.report_html(certificate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "eats"}, "Did you mean east"),
        ({"plane": ("x", "x")}, "two different"),
        ({"at": {"z": 1}}, "at.z: there is no such state"),
    ],
)
def test_a_wrong_name_is_explained(verdict_of, options, message):
    with pytest.raises(sa.ModelError, match=message):
        report.plot_action(verdict_of("grid"), **{"action": "east"} | options)


def test_the_starter_file_is_proved_and_never_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.run(["init"]) == 0
    assert cli.run(capsys.readouterr().out.splitlines()[-1].split()[1:]) == 0
    assert "Proved" in Page(Path("report.html").read_text(encoding="utf-8")).text
    Path("model.toml").write_text("mine")
    assert cli.run(["init"]) == 2
    assert Path("model.toml").read_text() == "mine"


def gliding(**task):
    return sa.Formulation(
        state={"p": {"shape": [2], "range": [-3, 3]}},
        parameter={"rate": [0.9, 1]},
        define={"turn": [[-1, 2], [-2, -1]]},
        flow={"p": "rate * (turn @ p)"},
        timing={"period": 0.1},
        task={"start": {"p": {"low": [1, -0.1], "high": [1.2, 0.1]}}, "within": 3, **task},
    )


def test_the_tubes_that_are_drawn_hold_the_closed_form_solution_and_little_more():
    verdict = sa.verify(gliding(goal="norm(p) <= 0.3", safe="p[1] >= -1"), jobs=1)
    band = report.plot_tubes(verdict, ["p[0]"]).axes[0].patches[0].get_data()
    t = band.edges[:-1]
    for x, rate in ((1, 0.9), (1.2, 1)):
        solution = x * np.exp(-rate * t) * np.cos(2 * rate * t)
        assert np.all((band.baseline <= solution) & (solution <= band.values))
    assert (band.values - band.baseline).max() < 0.7
    html = report.report_html(verdict)
    assert "The tubes against time" in html and "is missing" not in html and "Where each action" not in html
    assert "Parameters" in html and "[[−1, 2], [−2, −1]]" in html
    with pytest.raises(sa.ModelError, match="plot_tubes"):
        report.plot_action(verdict, verdict.formulation.actions[0])


def test_a_limit_that_applies_only_later_is_shaded_against_time_and_not_behind_the_whole_tube():
    verdict = sa.verify(gliding(safe="time < 2 or p[0] <= 0.5"), jobs=1)
    assert "unsafe" not in [text.get_text() for text in report.plot_region(verdict).get_legend().get_texts()]
    (shade,) = report.plot_tubes(verdict, ["p[0]"]).axes[0].images
    unsafe = shade.get_array()[..., 3] > 0
    assert unsafe[-1, -1] and not unsafe[-1, 0] and not unsafe[0, -1]  # Only where it is both high and late.


def test_the_tube_around_a_setpoint_is_drawn_for_one_setpoint_that_is_allowed():
    hover = sa.Formulation(
        state={"x": [-9, 9], "v": [-1, 1]},
        input={"u": [-20, 20]},
        setpoint={"rest": {"range": [-8, 8], "when": "abs(rest) >= 7", "guess": "x"}},
        step={"x": "x + v / 2", "v": "u"},
        task={"start": "abs(x - rest) <= 0.01 and abs(v) <= 0.01"},
        actions={"hold": {"u": "rest - x"}},
    )
    certificate = sa.Certificate(hover, (), (find_returning(hover.core)[0],))
    band = report.plot_tubes(certificate).axes[0].patches[-1].get_data()
    assert band.baseline.min() > 5 or band.values.max() < -5
    assert "The pictures show one case, with rest =" in report.report_html(certificate)


def test_a_refuted_promise_over_a_time_is_reported_with_its_run_and_the_limit_that_it_breaks():
    page = Page(report.report_html(sa.verify(gliding(safe="p[1] >= -0.5"), jobs=1)))
    assert "Refuted" in page.text and "is missing" not in page.text
    assert "from the counterexample" in page.pictures[0] and "unsafe" in page.pictures[0]


def test_of_many_states_those_that_the_task_reads_are_drawn_and_a_tube_holds_its_starts():
    task = {"start": {"x": [1, 2]}, "within": 2, "safe": "x[19] >= 0"}
    verdict = sa.verify(sa.Formulation(state={"x": {"shape": [20], "range": [-3, 3]}}, step={"x": "x / 4"}, task=task))
    assert [axes.get_ylabel() for axes in report.plot_tubes(verdict).axes] == [f"x[{k}]" for k in (*range(11), 19)]
    image = report.plot_region(verdict).images[-1]
    left, right, bottom, top = image.get_extent()
    assert image.get_array()[int((1.5 - bottom) / (top - bottom) * 280), int((1.5 - left) / (right - left) * 280), 3]


def test_a_set_that_returns_is_drawn_around_the_equilibrium():
    names = [f"x{k}" for k in range(6)]
    chain = sa.Formulation(
        state={name: [-2, 2] for name in names},
        step={name: f"0.5 * {name} + 0.3 * sin({names[k - 1]})" for k, name in enumerate(names)},
        task={"start": {name: [0.4, 0.5] for name in names}, "safe": "x0 + x1 <= 1.5"},
    )
    verdict = sa.Certificate(chain, (), (find_returning(chain.core)[0],))
    ellipsoid = report.plot_tubes(verdict).axes[0].patches[-1].get_data()
    assert len(ellipsoid.values) == verdict.tasks[0].samples
    assert (ellipsoid.baseline < 0).all() and (ellipsoid.values > 0).all()
    assert "is missing" not in report.report_html(verdict)
