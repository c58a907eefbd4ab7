"""Compares a whole model on a backend with a reference, and finds the nodes to blame. `comparer.py` has the steps."""
