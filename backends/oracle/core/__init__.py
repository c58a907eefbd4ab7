"""What formulas are written with."""
