"""Build a beer dataset from photos: `describe.py` writes rows, and `levels.py` shortens them."""
