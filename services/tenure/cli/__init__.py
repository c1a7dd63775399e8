"""The `tenure` command, and the local stack that it starts."""
