# Loads from the hub; for shards of your own, add --env_args '{"data_dir": "..."}'.
env_id: FutureXPast-v0
env_args:
  num_eval_examples: 60
  use_think: false  # a 135M model has no use for reasoning
max_completion_length: 16
format_warmup_steps: 10
max_steps: 20
prompts_per_step: 4
num_generations: 8
learning_rate: 2.0e-3
eval_steps: 0
