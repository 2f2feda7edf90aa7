# Needs --env_args '{"data_path": "..."}'. With many labels, raise prompts_per_step and max_steps.
env_id: Classify-v0
format_warmup_steps: 10
max_steps: 60
prompts_per_step: 8
num_generations: 8
learning_rate: 2.0e-3
max_eval_examples: 200
eval_steps: 0
