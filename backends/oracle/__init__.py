"""The NumPy oracle, which gives each output element of a case its right value and its allowance.

Its layers import only downwards:

- `driver` finds the formulas and rules of all ops, and validates and evaluates a case with them.
- `graphs` has the formulas of the standard ops, and evaluates a graph node by node.
- Each other module or package holds one family of contrib ops, or what a few families share.
- `core` has what all formulas are written with.
"""
