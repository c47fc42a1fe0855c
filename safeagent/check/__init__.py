"""The small independent checker. It imports nothing from the prover, and searches for nothing."""
