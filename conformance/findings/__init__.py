"""Writes a fault up: its record, and the files of its folder."""
