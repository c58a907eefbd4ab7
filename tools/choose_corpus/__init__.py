"""Chooses the cases of the corpus. docs/corpus.md has the method."""
