"""What a shield did and saw: its two errors, its counts and its log."""

import warnings
from collections import defaultdict, deque
from itertools import repeat
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    """An intervention, a use of the fallback, or a violation, after `step` calls of its episode's `filter`."""

    kind: Literal["intervention", "fallback", "violation"]
    reason: str
    step: int
    state: Any
    proposed: Any = None
    executed: Any = None
    next_state: Any = None


class OutsideRegion(RuntimeError):
    """The guarantee does not apply to this state, and no fallback was declared."""


class Violation(OutsideRegion):
    """A transition contradicts the certificate. The model is wrong, so neither safety nor the goal is promised."""

    def __init__(self, message: str, event: Event) -> None:
        super().__init__(message, event)
        self.event = event
        self.reason, self.state, self.action, self.next_state = (
            event.reason,
            event.state,
            event.executed,
            event.next_state,
        )

    def __str__(self) -> str:
        return str(self.args[0])


class Record:
    """Counts `episodes`, `steps`, `interventions`, `fallbacks` and `violations`. No decision reads it.

    The `first_violation` is kept for good, since nothing after it is promised.
    """

    def __init__(self, capacity: int = 1000) -> None:
        self.episodes = self.steps = 0
        self.first_violation: Event | None = None
        self._events: deque[tuple[Any, ...]] = deque(maxlen=capacity)
        self._counts: dict[tuple[str, str], int] = defaultdict(int)

    def add(self, event: tuple[Any, ...]) -> None:
        """Take the fields of an Event. A plain tuple is several times quicker to make."""
        self._counts[event[:2]] += 1
        self._events.append(event)

    def add_all(self, kind: str, reason: str, columns: list[list[Any]]) -> None:
        """Take events of one kind and reason, with a list for each further field."""
        self._counts[kind, reason] += len(columns[0])
        self._events.extend(zip(repeat(kind), repeat(reason), *columns))

    @property
    def log(self) -> list[Event]:
        """The latest events, by default 1,000."""
        return [Event(*fields) for fields in self._events]

    @property
    def reasons(self) -> dict[tuple[str, str], int]:
        """How often each kind of event had each reason."""
        return dict(self._counts)

    def _count(self, kind: str) -> int:
        return sum(count for (own, _), count in self._counts.items() if own == kind)

    @property
    def interventions(self) -> int:
        return self._count("intervention")

    @property
    def fallbacks(self) -> int:
        return self._count("fallback")

    @property
    def violations(self) -> int:
        return self._count("violation")

    def __repr__(self) -> str:
        names = ("episodes", "steps", "interventions", "fallbacks", "violations")
        return f"<Record: {', '.join(f'{getattr(self, name)} {name}' for name in names)}>"


def report_violation(shield: Any, record: Record, event: Event, lost: str, remedy: str) -> None:
    """Log it. Raise it with the `remedy`, unless the user declared how to go on; then warn of what is `lost`."""
    record.add(event)
    record.first_violation = record.first_violation or event
    claim = f"The plant is not the model of {shield.formulation.name!r}, so {lost}."
    if shield.fallback is None and shield.on_violation == "stop":
        action = shield.actions[event.executed] if isinstance(event.executed, int) else f"the inputs {event.executed}"
        raise Violation(
            f"{event.reason}: {action} led from {shield.describe(event.state)} to {shield.describe(event.next_state)}. "
            f"{claim} {remedy}, and prove it again.",
            event,
        )
    warnings.warn(f"{claim} See the shield's `record`.", RuntimeWarning, stacklevel=5)
