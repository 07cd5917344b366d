"""The tree of checkpoints in Redis or Valkey, for a fleet."""
