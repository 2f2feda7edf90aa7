"""Scores with intervals, baselines and saved evaluations."""
