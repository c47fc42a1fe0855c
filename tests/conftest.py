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
