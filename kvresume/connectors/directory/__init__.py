"""The directory, which finds the longest checkpoint that is a prefix of a prompt."""
