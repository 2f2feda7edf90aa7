"""TRL's GRPO on an engine: the one place that knows TRL's private methods."""
