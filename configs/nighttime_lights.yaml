# Needs --env_args '{"root_path": "..."}'.
env_id: NighttimeLights-v0
env_args:
  accuracy_scale: log  # the relative scale is 0 for nearly every early guess
max_completion_length: 24
format_warmup_steps: 12
max_steps: 40
prompts_per_step: 6
num_generations: 16
learning_rate: 2.0e-3
max_eval_examples: 100
eval_steps: 0
