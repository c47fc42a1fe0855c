"""LL and LL-E: learning which candidate is a Lyapunov function, from the violations that are seen."""
