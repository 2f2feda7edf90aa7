# Loads from the hub; for files of your own, add --env_args '{"data_path": "..."}'.
env_id: SpamDetection-v0
env_args:
  max_chars: 200  # time grows with text length
format_warmup_steps: 10
max_steps: 60
prompts_per_step: 8
num_generations: 8
learning_rate: 2.0e-3
max_eval_examples: 200
eval_steps: 0
