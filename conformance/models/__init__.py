"""What `audit` and `compare` share: running a user's model a few nodes at a time, and making cases of its nodes."""
