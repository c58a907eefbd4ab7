"""Judging: the pytest suite, the command, tolerance rules, triage and known findings."""
