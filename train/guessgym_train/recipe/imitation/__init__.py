"""The stages before GRPO, in which the policy imitates replies that it is shown."""
