"""What `audit` and `compare` share: running a user's model a stretch at a time, and its nodes as cases."""
