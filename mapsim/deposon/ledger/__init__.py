"""A hash-chained record of every path, and an independent verifier for it."""
