# Needs --env_args '{"root_path": "..."}'.
env_id: NighttimeLights-v0
env_args:
  accuracy_scale: log  # the relative scale is 0 for nearly every early guess
format_warmup_steps: 10
max_steps: 80
prompts_per_step: 12
num_generations: 16
learning_rate: 3.0e-3
max_eval_examples: 100
eval_steps: 0
