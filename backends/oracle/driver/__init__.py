"""The top layer of the oracle: it finds the formulas and rules of all ops, and applies them to a case."""
