"""Resume agents' conversations on vLLM from checkpoints in LMCache storage."""
