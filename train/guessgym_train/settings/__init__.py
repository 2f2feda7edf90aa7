"""From what the user asked for to the settings of a run.

A `TrainConfig` is what the user wrote, in Python or as flags. A `Request` adds the settings of a
run that is resumed. `sources.choose_settings` then fills in the rest, and gives frozen `Settings`.
"""
