"""Results as records, and their renderings."""
