"""The built-in adapters. Each is one file in the form of a user's adapter, and imports nothing of ours."""
