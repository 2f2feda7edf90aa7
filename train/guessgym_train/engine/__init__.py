"""Sampling replies and scoring them, on a prefix tree or plainly. It knows only token ids."""
