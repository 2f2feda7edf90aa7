# One GPU. Not yet run on one: see docs/scaling.md.
model_name_or_path: Qwen/Qwen3-4B
max_completion_length: 1024  # room to reason
sample_candidates: false  # a bare answer would leave the reasoning out
format_warmup_steps: 0  # so would the warm-up; this model follows the format as it is
negative_advantages: true
lora_layers: 0
use_muon: false
learning_rate: 2.0e-5
max_steps: 200
num_generations: 8
max_eval_examples: 120
prompts_per_step: 8
tree_token_budget: 4096
activation_checkpointing: true
