"""What is allowed, the monitor and the C export."""

from safeagent.shield.memory import Breach, Status
from safeagent.shield.record import Event, OutsideRegion, Record, Violation
from safeagent.shield.shield import Shield

__all__ = ["Breach", "Event", "OutsideRegion", "Record", "Shield", "Status", "Violation"]
