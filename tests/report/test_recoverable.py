"""The maps of a shield with recovery."""

import pytest

import safeagent as sa
from safeagent import report
from tests.recovery.models import discs, dock, trolley
from tests.report.test_report import Page, meaning


def test_the_map_shows_where_a_trolley_can_still_stop():
    """At full braking, a speed of 1.8 takes 0.3 to lose."""
    axes = report.plot_recoverable(sa.Shield(trolley(), recovery=40))
    points = [(0, 0), (0.5, 1.8), (0.9, 1.8), (0.9, -1.8), (1.5, 0)]
    words = ["certified", "recoverable", "no plan is found", "recoverable", "unsafe"]
    assert [meaning(axes, *point) for point in points] == words


def test_the_shield_chooses_the_setpoints_and_the_parameters_are_those_given():
    shield = sa.Shield(discs(), recovery=20)
    axes = report.plot_recoverable(shield, plane=("p[0]", "p[1]"), at={"discs": [[1, 1], [-1, 1]], "v": [0, 0]})
    assert [meaning(axes, *point) for point in [(1, 1), (1, -1)]] == ["unsafe", "recoverable"]
    with pytest.raises(sa.ModelError, match="not told"):
        report.plot_recoverable(shield, plane="rest[0]")


def test_a_shields_page_has_the_maps_only_if_it_has_recovery():
    assert any(
        "Recoverable within 9" in text for text in Page(report.report_html(sa.Shield(dock(), recovery=9))).pictures
    )
    assert "recover" not in Page(report.report_html(sa.Shield(dock()))).text
    with pytest.raises(sa.ModelError, match="plot_region"):
        report.plot_recoverable(sa.Shield(dock()))
