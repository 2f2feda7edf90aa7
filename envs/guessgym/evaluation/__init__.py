"""Scores with intervals, baselines, saved evaluations, and checks of an environment."""
