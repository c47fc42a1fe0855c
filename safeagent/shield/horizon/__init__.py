"""The shield for a promise that ends: it allows whatever leaves a verified plan for the rest of the time."""
