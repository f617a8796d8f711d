"""Collectives on arrays in GPU memory. `Group` imports this at its first such call."""
