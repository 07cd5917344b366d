"""How many agents an engine serves within a limit on the time to first token."""
