# Needs --env_args '{"data_path": "FILE"}'. With labels at hand, they are the best teacher.
env_id: Classify-v0
fit_to_data: true  # chooses the prompt, batch, supervised steps, word dropout, cache and rows to calibrate on
format_warmup_steps: 0
max_steps: 0
lora_layers: 15
learning_rate: 4.0e-3
# For --max_steps N, which adds GRPO:
num_generations: 8
eval_steps: 0
