"""From a trained policy to a verdict."""

from safeagent.policies.loop import close_loop
from safeagent.policies.verdicts import verify_policy

__all__ = ["close_loop", "verify_policy"]
