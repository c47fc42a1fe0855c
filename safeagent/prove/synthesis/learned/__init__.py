"""A network as the Lyapunov or barrier function, trained on simulated paths and on the prover's counterexamples."""
