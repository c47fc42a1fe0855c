"""Find a Lyapunov function: a table that counts the actions left, or a formula fitted to a template."""

from safeagent.prove.synthesis.choice import Method, Synthesized, synthesize

__all__ = ["Method", "Synthesized", "synthesize"]
