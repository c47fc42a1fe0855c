"""Arithmetic, and the replay of each kind of evidence."""
