from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import safeagent as sa

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CASES = Path(__file__).parent / "cases"


@cache
def _verdict(name):
    return sa.verify(sa.load(CASES / f"{name}.toml"))


@pytest.fixture(scope="session")
def verdict_of():
    """The verdict on a file in tests/cases, found once."""
    return _verdict


@pytest.fixture(scope="session", autouse=True)
def _commands_start_empty():
    """`--memory` caps a command's whole process. What earlier tests left in this one is not the command's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("safeagent.cli.verdicts.resident", lambda: 0)
        yield
