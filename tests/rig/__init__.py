"""vLLM's real scheduler and our real connectors on LMCache storage, around a stand-in model."""
