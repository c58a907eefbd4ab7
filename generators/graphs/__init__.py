"""Small graphs of standard ops, which an optimiser may fuse to a contrib op. docs/fusions.md has the method."""
