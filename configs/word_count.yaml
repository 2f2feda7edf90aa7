env_id: WordCount-v0
env_args:
  num_examples: 500
format_warmup_steps: 12
max_steps: 40
prompts_per_step: 6
num_generations: 16
learning_rate: 2.0e-3
eval_steps: 0
