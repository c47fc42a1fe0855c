"""Find a Lyapunov function: a table that counts the actions left, or a formula fitted to a template."""

from safeagent.prove.synthesis.choice import Synthesized, synthesize
from safeagent.prove.synthesis.formulas import Method

__all__ = ["Method", "Synthesized", "synthesize"]
