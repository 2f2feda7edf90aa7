"""Watching a run: its evaluations, curves, warnings and calibration."""
