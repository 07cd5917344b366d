"""Benchmarks against the hardware's own limits. docs/benchmarks.md gives the figures."""
