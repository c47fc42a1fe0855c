"""Safety tests for your own test suite: strategies for Hypothesis, assertions, and a stateful machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safeagent.testing.conformance import *  # noqa: F403
    from safeagent.testing.machine import *  # noqa: F403
    from safeagent.testing.proofs import *  # noqa: F403
    from safeagent.testing.properties import *  # noqa: F403
    from safeagent.testing.risk import *  # noqa: F403
    from safeagent.testing.strategies import *  # noqa: F403
    from safeagent.testing.values import *  # noqa: F403

# Modules load on first use, so that a proof or a trajectory is tested without Hypothesis.
_NAMES = {
    "conformance": "assert_conforms assert_matches_law",
    "machine": "assert_shielded shield_machine",
    "proofs": "assert_proved",
    "properties": "assert_approaches assert_property assert_reaches assert_reaches_and_remains assert_remains "
    "assert_returns",
    "risk": "assert_within_risk simulate_risk",
    "strategies": "action_sequences agents boundary_states certified_states disturbances inputs start_states states "
    "tightest_states",
    "values": "State",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("hypothesis", "pytest"):
            raise
        advice = f'{name} needs the extra testing. In safeagent\'s folder: pip install ".[testing]"'
        raise ModuleNotFoundError(advice, name=error.name) from None


def __dir__() -> list[str]:
    return __all__
