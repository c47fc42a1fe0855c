"""Branch and bound for networks: bounds that are passed backward, and the S-procedure on each case."""
