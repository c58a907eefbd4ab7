"""Test cases: what they are, how they are drawn, and their form as models and folders."""
