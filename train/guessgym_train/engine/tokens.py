"""Text as an engine knows it."""

Tokens = tuple[int, ...]  # token ids
Pair = tuple[Tokens, Tokens]  # a prompt and a reply
