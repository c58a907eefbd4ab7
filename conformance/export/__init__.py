"""Writes cases as tests for a runtime's own repository."""
