"""The NumPy oracle: one module per op family, and in `core` what the formulas are written with."""
