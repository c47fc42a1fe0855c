"""Lyapunov functions, barriers and laws from convex programs. All of it only proposes: the prover decides."""
