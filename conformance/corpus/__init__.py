"""The corpus: a fixed set of cases that any harness can check with `allclose`."""
