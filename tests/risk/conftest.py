import pytest

from safeagent.prove.risk import schedule


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    """Coarser grids than by default, which are quicker and no less sound."""
    monkeypatch.setattr(schedule, "WORK_ON_PROPORTIONS", schedule.SECOND // 200)
    monkeypatch.setattr(schedule, "WORK_ON_A_TIGHT_BOUND", schedule.SECOND // 20)
    monkeypatch.setattr(schedule, "MOST_WORK", schedule.SECOND // 4)
