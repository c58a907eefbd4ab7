"""Ops that generate text by running a language model in a loop."""
