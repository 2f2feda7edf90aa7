"""Models behind an OpenAI-compatible API. Start at `api.py`, which tells one call."""
