# The default run, spelled out as a starting point for your own.
env_id: CzechBeer-v0
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format_warmup_steps: 20
max_steps: 360
prompts_per_step: 20
num_generations: 16
word_dropout: 0.55
word_dropout_ramp: 0.3
lora_layers: 15
learning_rate: 5.0e-3
