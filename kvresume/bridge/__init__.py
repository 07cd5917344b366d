"""Decisions. Events and the time go in, commands come out.

Nothing here does I/O, reads a clock or imports vllm, lmcache or torch.
"""
