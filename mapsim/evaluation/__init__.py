"""Sample completions, score them, compare models, and check suites of limits."""
