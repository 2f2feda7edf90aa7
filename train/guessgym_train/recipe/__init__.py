"""A whole run. `pipeline.py` tells it in order, and `step.py` tells one step of GRPO."""
