"""Known findings: their format, and the built-in ones."""
