"""The outside world: vLLM, LMCache storage, the directory and the status server."""
