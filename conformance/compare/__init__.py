"""Holds a whole model on a backend against a reference, and finds the nodes to blame."""
