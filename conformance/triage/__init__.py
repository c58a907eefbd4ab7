"""Tells known failures from new ones, and groups the new ones into faults."""
