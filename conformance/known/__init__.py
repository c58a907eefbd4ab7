"""Reads, matches and drafts known findings. The built-in ones are in `conformance/known_findings`."""
