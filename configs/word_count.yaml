env_id: WordCount-v0
env_args:
  num_examples: 2000
format_warmup_steps: 10
max_steps: 120
prompts_per_step: 12
num_generations: 48  # enough to try each of the 46 counts
learning_rate: 3.0e-3
max_eval_examples: 200
eval_steps: 0
