"""TRL's GRPO on an engine. This is the one place that knows TRL's private methods."""
