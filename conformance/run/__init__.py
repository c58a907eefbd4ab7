"""A run: generated cases of each op on each backend."""
