"""Obligations, the tactics that discharge them, and synthesis."""
