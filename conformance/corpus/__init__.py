"""The corpus: a fixed set of cases that any harness can check with `allclose`. docs/corpus.md has its format."""
