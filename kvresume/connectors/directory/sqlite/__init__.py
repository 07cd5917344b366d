"""The tree of checkpoints in SQLite, for a folder or for host memory."""
