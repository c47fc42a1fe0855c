"""Finding tubes: over a finite time, into a set that returns, and the image of a given set."""
