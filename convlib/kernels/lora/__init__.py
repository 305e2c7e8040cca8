"""Adding a low-rank product to a matrix."""
