"""Scripts that rewrite generated files."""
