"""Compiled arithmetic: the simulator, enclosures and the validated flow."""
