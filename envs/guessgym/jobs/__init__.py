"""A job: rows, reward functions and tools, as a game."""
