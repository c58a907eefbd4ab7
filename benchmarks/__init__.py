"""Measurements of the suite itself. docs/benchmarks.md has their method and figures."""
