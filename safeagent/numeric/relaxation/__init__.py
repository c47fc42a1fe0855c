"""The prover's arithmetic for a tree of cases. It allows more for rounding than the checker's does."""
