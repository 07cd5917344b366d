"""The status port: JSON for programs, and a live page for people."""
