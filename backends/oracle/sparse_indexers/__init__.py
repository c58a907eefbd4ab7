"""Ops that choose which cache entries a sparse attention may read."""
