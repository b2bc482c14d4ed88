"""Writing to the evals table."""
