"""What a runtime cannot do, as against what it does wrong. docs/first-run.md has the method."""
