"""A replay: stored cases on each backend."""
