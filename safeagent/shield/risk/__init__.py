"""The shield for a task with a risk, and its test of the noise."""
