"""Riedmiller's controller: a neural model of the plant, a neural evaluator, and one step of look-ahead."""
