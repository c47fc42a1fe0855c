"""The search for a proof of a risk, or for a start from which it is exceeded."""
