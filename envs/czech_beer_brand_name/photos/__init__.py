"""Building a beer dataset from photos."""
